"""What the benchmarks share: a resumable command line, and the cost of a process from its start.

A case is a function `(work_directory, small) -> Figures`. `small` selects the smoke run that the tests use.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tests.public_data import ROOT

type Figures = dict[str, Any]


def run_benchmarks(description: str | None, cases: dict[str, Callable[[Path, bool], Figures]]) -> None:
    """Measure the selected cases that have no stored figures in the work directory, and print the figures of all."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(cases)}; all by default")
    parser.add_argument("--small", action="store_true", help="a quick, noisy version")
    parser.add_argument("--work", type=Path, default=ROOT / "build" / "benchmarks", help="delete it to measure again")
    arguments = parser.parse_args()
    for name in arguments.cases or cases:
        work_directory = arguments.work / (f"{name}-small" if arguments.small else name)
        work_directory.mkdir(parents=True, exist_ok=True)
        figures_path = work_directory / "figures.json"
        if not figures_path.exists():
            figures_path.write_text(json.dumps(cases[name](work_directory, arguments.small), indent=1))
        print(name, figures_path.read_text())


def get_peak_memory_bytes() -> int:
    """Return the peak resident memory of this process."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def time_process(command: Sequence[object], output_path: Path, environment: dict[str, str] | None = None) -> Figures:
    """Return the wall time and peak memory of `command`. They are stored beside `output_path`, so it runs only once."""
    cost_path = output_path.with_suffix(".cost.json")
    if not cost_path.exists():
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=sys.stderr, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        cost = {"wall_s": round(time.perf_counter() - start, 1), "peak_gb": round(usage.ru_maxrss / 1e6, 2)}
        cost_path.write_text(json.dumps(cost))
    return json.loads(cost_path.read_text())


def run_command(
    command: str, output_directory: Path, *arguments: object, environment: dict[str, str] | None = None
) -> Figures:
    """Run a `stfrue` command in a new process, and return its `result.json` with its wall time and peak memory."""
    command_line = [sys.executable, "-m", "opentps_stfrue", command, "--out", output_directory, *arguments]
    cost = time_process(command_line, output_directory, environment)
    return json.loads((output_directory / "result.json").read_text()) | cost
