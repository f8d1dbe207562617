"""The panel beside the command line: its cost, the longest stalls of the window, and how soon Cancel ends all work.

xvfb-run -a -s "-screen 0 1400x1000x24" python -m benchmarks.gui.responsiveness
"""

import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType

import psutil
from PyQt5.QtCore import QTimer

from benchmarks.dose.check import make_pancreas_plan
from benchmarks.dose.commands import MACHINE_ARGUMENTS
from benchmarks.dose.small_inputs import prepare_dicom_dataset
from benchmarks.measure import Figures, run_benchmarks, run_command
from opentps_stfrue import write_demo_patient
from tests import public_data
from tests.gui.window import WindowDriver, process_events, wait_until

type Arguments = tuple[object, ...]

_SAMPLING_INTERVAL_S = 0.005


def _is_in_opentps(frame: FrameType | None) -> bool:
    """Return whether the innermost frame of OpenTPS, VTK or this package belongs to OpenTPS or VTK."""
    while frame and not frame.f_globals.get("__name__", "").startswith(("opentps.", "opentps_stfrue.", "vtk")):
        frame = frame.f_back
    return frame is not None and not frame.f_globals["__name__"].startswith("opentps_stfrue.")


@contextmanager
def _record_stalls(figures: Figures) -> Iterator[None]:
    """Add to `figures` the longest gap between two timer events, with and without the time spent in OpenTPS's code."""
    last_event_time = time.perf_counter()
    opentps_s = 0.0
    gaps_s = [0.0]
    gaps_without_opentps_s = [0.0]
    stop_event = threading.Event()

    def record_gap() -> None:
        nonlocal last_event_time, opentps_s
        event_time = time.perf_counter()
        gaps_s.append(event_time - last_event_time)
        gaps_without_opentps_s.append(event_time - last_event_time - opentps_s)
        last_event_time = event_time
        opentps_s = 0.0

    def sample_main_thread() -> None:
        nonlocal opentps_s
        last_sample_time = time.perf_counter()
        while not stop_event.wait(_SAMPLING_INTERVAL_S):
            sample_time = time.perf_counter()
            if _is_in_opentps(sys._current_frames()[threading.main_thread().ident]):
                opentps_s += sample_time - max(last_sample_time, last_event_time)
            last_sample_time = sample_time

    timer = QTimer(interval=round(1000 * _SAMPLING_INTERVAL_S), timeout=record_gap)
    timer.start()
    threading.Thread(target=sample_main_thread).start()
    try:
        yield
    finally:
        stop_event.set()
        timer.stop()
    figures["longest_stall_ms"] = round(1000 * max(gaps_s))
    figures["longest_stall_ours_ms"] = round(1000 * max(gaps_without_opentps_s))


def measure_tasks(
    window: WindowDriver,
    work_directory: Path,
    commands_by_task: Mapping[str, Arguments],
    cancel_fractions: Sequence[float] = (0.01, 0.15, 0.5),
) -> Figures:
    """Time tasks of the panel, and then the cancellation of checks.

    Args:
        commands_by_task: The equivalent command line of each task, or () if it has none. One task must be `check`.
        cancel_fractions: When to cancel, as fractions of a check's duration. The slowest cancellation is reported.
    """
    figures: Figures = {}
    for task, command_line in commands_by_task.items():
        figures[task] = {}
        start = time.perf_counter()
        with _record_stalls(figures[task]):
            window.run_task(task)
        figures[task]["gui_s"] = round(time.perf_counter() - start, 1)
        if command_line:
            command, *arguments = command_line
            figures[task]["cli_s"] = run_command(command, work_directory / command, *arguments)["wall_s"]
    check_s = figures["check"]["gui_s"]
    figures["cancel_s"] = max(_time_cancellation(window, fraction * check_s) for fraction in cancel_fractions)
    return figures


def _time_cancellation(window: WindowDriver, delay_s: float) -> float:
    window.click_button("check")
    process_events(round(1000 * delay_s))
    start = time.perf_counter()
    window.panel.cancel_button.click()
    wait_until(lambda: not window.panel.runner.is_busy and not psutil.Process().children(recursive=True))
    return round(time.perf_counter() - start, 2)


def _measure_all_tasks(
    window: WindowDriver, work_directory: Path, scan_arguments: Arguments, dose_arguments: Arguments, primaries: int
) -> Figures:
    window.form.primaries_box.setValue(primaries)
    commands_by_task = {
        "preview": (),
        "generate": ("synthesize", *scan_arguments),
        "check": ("check", *scan_arguments, *dose_arguments, "--primaries", primaries),
    }
    return measure_tasks(window, work_directory, commands_by_task)


_get_shared_window = cache(WindowDriver)


def _get_empty_window() -> WindowDriver:
    """Return the process's one window, without the patient of the previous case."""
    window = _get_shared_window()
    for patient in window.controller.patientList.patients:
        window.controller.patientList.remove(patient)
    return window


def measure_demo(work_directory: Path, small: bool) -> Figures:
    window = _get_empty_window()
    window.run_task("demo")
    with tempfile.TemporaryDirectory() as directory:
        files = write_demo_patient(directory)
        scans = ("--cbct", files.cbct, "--pct", files.pct, "--aligned")
        dose = ("--plan", files.plan, "--structures", files.structures, "--beam-model=generic", "--scanner=generic")
        return _measure_all_tasks(window, work_directory, scans, dose, 24_000 if small else 1_000_000)


def measure_pancreas(work_directory: Path, small: bool) -> Figures:
    """Measure the pancreas, loaded through OpenTPS's DICOM import, with the plan of `benchmarks.dose.check`."""
    directory = prepare_dicom_dataset("pancreas", work_directory, small)
    window = _get_empty_window()
    plan_directory = work_directory.with_name(work_directory.name.removeprefix("gui-")) / "plan"
    make_pancreas_plan(plan_directory, small)
    window.load_dicom(directory, plan_directory / "plan.dcm")
    paths = {
        "pct": directory / "planning-ct",
        "cbct": directory / "cbct",
        "structures": directory / "planning-ct-structures.dcm",
    }
    for keyword, path in paths.items():
        window.select_loaded_data(keyword, path)
    window.type_text("beam_model", public_data.BEAM_MODEL)
    window.type_text("scanner", "generic")
    scans = ("--cbct", paths["cbct"], "--pct", paths["pct"])
    dose = ("--plan", plan_directory / "plan.dcm", "--structures", paths["structures"], *MACHINE_ARGUMENTS)
    return _measure_all_tasks(window, work_directory, scans, dose, 24_000 if small else 500_000)


if __name__ == "__main__":
    run_benchmarks(__doc__, {"gui-demo": measure_demo, "gui-pancreas": measure_pancreas})
