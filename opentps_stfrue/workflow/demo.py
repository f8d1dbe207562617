"""`stfrue demo`: a whole check of a phantom, which needs no patient data and no site file."""

import shutil
from pathlib import Path
from threading import Event

from opentps_stfrue.results.directory import create_result_directory
from opentps_stfrue.results.record import Record
from opentps_stfrue.runtime.progress import ProgressListener, RunContext, Step
from opentps_stfrue.runtime.temporary_directory import create_temporary_directory
from opentps_stfrue.settings.options import CheckRequest
from opentps_stfrue.settings.paths import GENERIC_MACHINE, PathLike, validate_output_directory
from opentps_stfrue.settings.request import build_check_request
from opentps_stfrue.settings.site_file import Site
from opentps_stfrue.workflow.check import CheckResult, run_check
from opentps_stfrue.workflow.demo_patient import SKIN_LOSS_MM, DemoPatient, write_demo_patient

_INPUT_DIRECTORY_NAME = "inputs"


def demo(
    *, out: PathLike | None = None, progress: ProgressListener | None = None, cancel: Event | None = None
) -> CheckResult:
    """Check the demo patient, a neck phantom that has lost weight since it was planned.

    Args:
        out: A new or empty output directory, which also receives the patient's files, in `inputs`. By default nothing
            is written.
        progress: Called with the name of a step and its completed fraction, from 0 to 1.
        cancel: An event that stops the call when it is set.

    Returns:
        The result of the check.

    Raises:
        InputError: `out` cannot be used.
        Cancelled: `cancel` was set.
    """
    validate_output_directory(out)
    with create_temporary_directory() as temporary_directory:
        input_directory = temporary_directory / _INPUT_DIRECTORY_NAME
        patient = write_demo_patient(input_directory, progress=progress, cancel=cancel)
        result = run_check(_build_request(patient), None, progress, cancel)
        _mark_as_demo(result.record, input_directory)
        if out is not None:
            run = RunContext(progress, cancel, result.record["timings_s"])
            with create_result_directory(out, result.record) as directory, run.track_step(Step.WRITE):
                shutil.copytree(input_directory, directory / _INPUT_DIRECTORY_NAME)
                result.write_files(directory)
    return result


def _build_request(patient: DemoPatient) -> CheckRequest:
    return build_check_request(
        Site(),  # Ignore the user's site file.
        cbct=patient.cbct,
        pct=patient.pct,
        plan=patient.plan,
        structures=patient.structures,
        beam_model=GENERIC_MACHINE,
        scanner=GENERIC_MACHINE,
        aligned=True,
    )


def _mark_as_demo(record: Record, input_directory: Path) -> None:
    """Add the demo's warning to `record`, and make its temporary paths relative to the output directory."""
    record["command"] = "demo"
    record["inputs"] = {
        role: path and path.replace(str(input_directory), _INPUT_DIRECTORY_NAME)
        for role, path in record["inputs"].items()
    }
    record["dose"]["cross_check"]["source"] = record["inputs"]["plan"]
    warning = f"This is a phantom that lost {SKIN_LOSS_MM:g} mm at the skin, and its CBCT is simulated."
    record["warnings"].insert(0, warning)
