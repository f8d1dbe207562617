"""Timing one feature through Python, the command line or the GUI, each in a new process."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.measure import Figures, run_command, time_process
from benchmarks.speed.patients import PatientFiles
from opentps_stfrue.runtime.user_directories import get_cache_directory

_PYTHON_SCRIPT = """
import json, sys, opentps_stfrue
name, *arguments, keywords = json.loads(sys.argv[1])
getattr(opentps_stfrue, name)(*arguments, **keywords)
"""
_FUNCTIONS_BY_COMMAND = {"dose": "calculate_dose", "plan": "make_plan"}
_FLAGS_BY_KEYWORD = {"gantry_deg": "gantry", "dose_gy": "dose"}


@dataclass(frozen=True)
class CommandCall:
    """A command, with the arguments of its Python function."""

    command: str
    arguments: tuple[object, ...] = ()
    keywords: Mapping[str, object] = field(default_factory=dict)


def create_cold_cache_environment(work_directory: Path) -> dict[str, str]:
    """Return an environment whose cache has the user's kernels and compiled code, but nothing of any plan."""
    cache_directory = work_directory / "cache" / get_cache_directory().name
    cache_directory.mkdir(parents=True, exist_ok=True)
    for source in get_cache_directory().iterdir():
        if source.is_dir() and source.name != "plans" and not (cache_directory / source.name).exists():
            (cache_directory / source.name).symlink_to(source)
    cache_home = str(cache_directory.parent.resolve())
    return os.environ | {"XDG_CACHE_HOME": cache_home, "STFRUE_CACHE_GB": "2", "STFRUE_SITE": ""}


def time_cli(call: CommandCall, output_directory: Path, environment: dict[str, str] | None = None) -> Figures:
    record = run_command(call.command, output_directory, *_format_arguments(call), environment=environment)
    figures = {key: record[key] for key in ("wall_s", "peak_gb", "timings_s")}
    if call.command == "check":
        figures |= {key: record["dose"][key] for key in ("primaries", "noise_percent")}
    return figures


def time_python(call: CommandCall, output_directory: Path, environment: dict[str, str] | None = None) -> Figures:
    function_name = _FUNCTIONS_BY_COMMAND.get(call.command, call.command)
    arguments = json.dumps([function_name, *call.arguments, {**call.keywords, "out": output_directory}], default=str)
    return time_process([sys.executable, "-c", _PYTHON_SCRIPT, arguments], output_directory, environment)


def time_gui(patient: PatientFiles, steps: list[str], output_path: Path, environment: dict[str, str]) -> Figures:
    """Return the seconds to open the window, to load the patient, and from each click to its displayed result."""
    xvfb = ("xvfb-run", "--auto-servernum", "--server-args=-screen 0 1400x1000x24")
    figures_path = output_path.with_suffix(".json")
    arguments = (json.dumps(vars(patient), default=str), figures_path, *steps)
    time_process([*xvfb, sys.executable, "-m", "benchmarks.speed.gui_process", *arguments], output_path, environment)
    return json.loads(figures_path.read_text())


def _format_arguments(call: CommandCall) -> Iterator[object]:
    for argument in call.arguments:
        yield from argument if isinstance(argument, list) else [argument]
    for keyword, value in call.keywords.items():
        flag = _FLAGS_BY_KEYWORD.get(keyword, keyword).replace("_", "-")
        if isinstance(value, list):
            yield f"--{flag}={','.join(map(str, value))}"
        elif not isinstance(value, bool):
            yield f"--{flag}={value}"
        elif value:
            yield f"--{flag}"
        elif keyword != "aligned":
            yield f"--no-{flag}"
