"""The calls that the speed benchmark times."""

import subprocess
import timeit
from functools import partial
from pathlib import Path

from benchmarks.measure import Figures
from benchmarks.speed.interfaces import CommandCall, create_cold_cache_environment, time_cli, time_gui, time_python
from benchmarks.speed.patients import PatientFiles
from tests import public_data
from tests.programs import STFRUE

_GUI_STEPS = {"synthesize": "generate", "further-check": "check"}


def measure_start(work_directory: Path, small: bool) -> Figures:
    """Return the slowest of five runs of each command that calculates nothing."""
    arguments_by_name = {
        "help_s": ["--help"],
        "check_help_s": ["check", "--help"],
        "missing_file_s": ["check", work_directory / "missing", "--out", work_directory / "out"],
    }
    figures = {}
    for name, arguments in arguments_by_name.items():
        run = partial(subprocess.run, [STFRUE, *arguments], capture_output=True)
        figures[name] = round(max(timeit.repeat(run, number=1, repeat=1 if small else 5)), 2)
    return figures


def create_clinical_calls(patient: PatientFiles) -> dict[str, CommandCall]:
    machine = {"beam_model": patient.beam_model, "scanner": patient.scanner, "engine": "fast"}
    scans = {"cbct": patient.cbct, "pct": patient.pct, "aligned": patient.aligned}
    return {
        "segment": CommandCall("segment", (patient.pct,)),
        "synthesize": CommandCall("synthesize", (), scans),
        "dose": CommandCall("dose", (), {"ct": patient.pct, "plan": patient.plan, "structures": "none", **machine}),
        "further-check": CommandCall("check", (), vars(patient) | machine),
    }


def measure_clinical(
    patient: PatientFiles, work_directory: Path, calls: dict[str, CommandCall] | None = None
) -> Figures:
    """Time each call through each interface. Only the further check and the GUI use the plan's cached results."""
    calls = calls or create_clinical_calls(patient)
    environment = create_cold_cache_environment(work_directory)
    figures = {}
    for name, call in calls.items():
        if name == "further-check":
            figures["first-check"] = {"cli": time_cli(call, work_directory / "first-check", environment)}
            figures[name] = _time_cli_and_python(call, work_directory / name, environment)
        else:
            figures[name] = _time_cli_and_python(call, work_directory / name, environment | {"STFRUE_CACHE_GB": "0"})
    gui_steps = [_GUI_STEPS[name] for name in calls if name in _GUI_STEPS]
    if len(gui_steps) > 1:
        gui_steps.insert(0, "preview")
    if gui_steps:
        figures["gui"] = time_gui(patient, gui_steps, work_directory / "gui", environment)
    return figures


def measure_first_check(patient: PatientFiles, work_directory: Path, options: dict[str, object]) -> Figures:
    """Time a plan's first check and, unless MCsquare calculates all its doses, the check after it."""
    call = CommandCall("check", (), vars(patient) | options)
    environment = create_cold_cache_environment(work_directory)
    run_names = ["first"] if options.get("engine") == "mcsquare" else ["first", "further"]
    return {name: time_cli(call, work_directory / name, environment) for name in run_names}


def measure_research(work_directory: Path, small: bool) -> Figures:
    """Time the research commands on one training patient, three calibration patients and one test patient."""
    splits_by_ct = {
        ct_path: split
        for split, count in {"train": 1, "calibration": 3, "test": 1}.items()
        for ct_path in list(public_data.list_cts("head-neck", split).values())[-count:]
    }
    simulation = CommandCall("simulate", (list(splits_by_ct),))
    figures = {"simulate": _time_cli_and_python(simulation, work_directory / "simulate")}
    rows = [f"{ct_path.parent.name},{split}\n" for ct_path, split in splits_by_ct.items()]
    (work_directory / "simulate-cli" / "split.csv").write_text("".join(["patient,split\n", *rows]))
    dataset = work_directory / "prepare-cli"
    patient_directory = public_data.unpack_dataset("head-neck") / "pt_288"
    plan_options = {
        "ct": patient_directory / "ct.nii.gz",
        "structures": patient_directory / "structures",
        "target": "PTV70",
        "dose_gy": 70,
        "gantry_deg": [30, 140],
        "range_shifter": "RS_5CM",
        "beam_model": public_data.BEAM_MODEL,
        "scanner": "generic",
        "engine": "fast",
    }
    calls = [
        CommandCall("prepare", (work_directory / "simulate-cli",)),
        CommandCall("train", (dataset,), {"network": "guided", "steps": 2 if small else 50}),
        CommandCall("calibrate", ("starter", dataset), {"alpha": 0.4, "dose": False}),
        CommandCall("evaluate", ("starter", dataset), {"dose": False}),
        CommandCall("plan", (), plan_options),
    ]
    return figures | {call.command: _time_cli_and_python(call, work_directory / call.command) for call in calls}


def _time_cli_and_python(call: CommandCall, output_prefix: Path, environment: dict[str, str] | None = None) -> Figures:
    return {
        interface: time_call(call, output_prefix.with_name(f"{output_prefix.name}-{interface}"), environment)
        for interface, time_call in {"cli": time_cli, "python": time_python}.items()
    }
