"""Running `stfrue` commands with the benchmarks' machine: DCPT's beam model and OpenTPS's generic scanner."""

import json
import time
from pathlib import Path

from benchmarks.measure import Figures, run_command
from tests import public_data

MACHINE_ARGUMENTS = ("--beam-model", public_data.BEAM_MODEL, "--scanner", "generic")


def run_dose_command(command: str, output_directory: Path, *arguments: object, small: bool) -> Figures:
    """Run a command on the benchmarks' machine, and return its `result.json` with its cost.

    A `small` run stays in this process, which saves the imports. It has a wall time, but no peak memory.
    """
    if not small:
        return run_command(command, output_directory, *arguments, *MACHINE_ARGUMENTS)
    from tests.programs import run_cli  # It imports pytest, which would count in the peak memory of a full run.

    start = time.perf_counter()
    record_path = output_directory / "result.json"
    if not record_path.exists():
        process = run_cli(command, "--out", output_directory, *arguments, *MACHINE_ARGUMENTS)
        if process.returncode:
            raise RuntimeError(f"stfrue {command} exited with status {process.returncode}: {process.stderr}")
    return json.loads(record_path.read_text()) | {"wall_s": round(time.perf_counter() - start, 1)}
