"""The cross-check against Eclipse's and RayStation's doses, by the `dose` command with DCPT's beam model."""

from functools import partial
from pathlib import Path

import pydicom
from pydicom.uid import generate_uid

from benchmarks.dose.commands import run_dose_command
from benchmarks.dose.small_inputs import prepare_dicom_dataset
from benchmarks.dose.water import write_plan03_phantom
from benchmarks.measure import Figures, run_benchmarks
from opentps_stfrue.treatment.plan import RBE
from tests import public_data

_ENGINES = ("mc", "fast", "mcsquare")


def _measure_cross_check(engine: str, work_directory: Path, small: bool, *inputs: object) -> Figures:
    options = ("--engine", engine, "--primaries", 36_000 if small else 2e6)
    record = run_dose_command("dose", work_directory / engine, *inputs, *options, small=small)
    cross_check = record["dose"]["cross_check"]
    return {
        "planned_gy": cross_check["stated_gy"],
        "recalculated_gy": cross_check["ours_gy"],
        "standard_error_gy": cross_check["error_gy"],
        "deviation_percent": 100 * cross_check["deviation"],
        "wall_s": record["wall_s"],
    }


def measure_eclipse(work_directory: Path, small: bool) -> Figures:
    """Cross-check `proton-head`, whose three beam doses are labelled PHYSICAL and include the RBE."""
    directory = prepare_dicom_dataset("proton-head", work_directory, small)
    (plan,) = directory.glob("RN*")
    inputs = ("--ct", directory, "--plan", plan, "--planned-dose", public_data.unpack_dataset("proton-head-doses"))
    engines = ("fast",) if small else _ENGINES
    return {engine: _measure_cross_check(engine, work_directory, small, *inputs) for engine in engines}


def _write_plan03_dose(plan: Path, output_path: Path, dose_type: str) -> Path:
    """Write RayStation's dose, which is of a base plan with beams along y, rotated about z onto the plan's beams.

    For the `dose_type` PHYSICAL it is divided by the RBE, which gives the scale of the plan's own beam doses.
    """
    (path,) = plan.parent.glob("RD*.3000.*")
    dataset = pydicom.dcmread(path)
    x_mm, y_mm, z_mm = dataset.ImagePositionPatient
    dataset.ImagePositionPatient = [-y_mm, x_mm, z_mm]
    dataset.ImageOrientationPatient = [0, 1, 0, -1, 0, 0]
    dataset.SOPInstanceUID = generate_uid()
    dataset.DoseType = dose_type
    if dose_type == "PHYSICAL":
        dataset.DoseGridScaling = f"{dataset.DoseGridScaling / RBE:.8e}"
    dataset.save_as(output_path)
    return output_path


def measure_raystation(dose_type: str, work_directory: Path, small: bool) -> Figures:
    """Cross-check `plan03` in water, against a dose with the DoseType `dose_type`."""
    ct, plan = write_plan03_phantom(work_directory)
    planned_dose = _write_plan03_dose(plan, work_directory / "planned.dcm", dose_type)
    inputs = ("--ct", ct, "--plan", plan, "--planned-dose", planned_dose)
    return {engine: _measure_cross_check(engine, work_directory, small, *inputs) for engine in _ENGINES}


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {
            "eclipse": measure_eclipse,
            "raystation": partial(measure_raystation, "EFFECTIVE"),
            "raystation-physical": partial(measure_raystation, "PHYSICAL"),
        },
    )
