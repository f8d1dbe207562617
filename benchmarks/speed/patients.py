"""The inputs of the speed benchmark, in three sizes."""

import shutil
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import numpy as np

from benchmarks.dose import check
from benchmarks.dose.commands import MACHINE_ARGUMENTS
from benchmarks.measure import run_command
from opentps_stfrue.imaging.image_io import read_image, write_image
from tests import public_data
from tests.builders.image_space_cbct import change_weight, simulate_image_space_cbct


@dataclass(frozen=True)
class PatientFiles:
    """The keyword arguments of a check."""

    cbct: Path
    pct: Path
    plan: Path
    structures: Path
    beam_model: Path | str = public_data.BEAM_MODEL
    scanner: str = "generic"
    aligned: bool = True


def write_course(directory: Path, scan_count: int, work_directory: Path) -> PatientFiles:
    """Write a head and neck test patient with a research plan and daily simulated CBCTs, and return the last day."""
    source = public_data.unpack_dataset("head-neck") / "pt_315"
    plan_directory = _create_plan_path(work_directory, "pt_315")
    inputs = (
        "--ct",
        source / "ct.nii.gz",
        "--structures",
        source / "structures",
        *MACHINE_ARGUMENTS,
        "--engine",
        "fast",
    )
    prescription = ("--target", "PTV70", "--gantry", "90,270", "--dose", 70, "--fractions", 35)
    run_command("plan", plan_directory, *inputs, *prescription)
    structures = shutil.copytree(source / "structures", directory / "structures", dirs_exist_ok=True)
    planning_ct = shutil.copyfile(source / "ct.nii.gz", directory / "pct.nii.gz")
    plan = shutil.copyfile(plan_directory / "plan.dcm", directory / "plan.dcm")
    for day_index in range(scan_count):
        rng = np.random.default_rng(day_index)
        cbct = directory / f"cbct-{date(2027, 3, 1) + timedelta(day_index)}.nii.gz"
        write_image(simulate_image_space_cbct(change_weight(read_image(planning_ct).image, 4.0, rng), rng), cbct)
    return PatientFiles(cbct, planning_ct, plan, structures)


def _create_plan_path(work_directory: Path, patient: str) -> Path:
    """Return the directory of a patient's plan, which all cases share."""
    parent = work_directory.parent / "references" / patient
    parent.mkdir(parents=True, exist_ok=True)
    return parent / "plan"


def _prepare_small_patient(work_directory: Path) -> PatientFiles:
    return write_course(work_directory / "patient", 1, work_directory)


def _prepare_clinical_patient(work_directory: Path) -> PatientFiles:
    """Return the pancreas patient, whose CBCT is real."""
    directory = public_data.unpack_dataset("pancreas")
    plan_directory = _create_plan_path(work_directory, "pancreas")
    check.make_pancreas_plan(plan_directory, small=False)
    structures = directory / "planning-ct-structures.dcm"
    plan = plan_directory / "plan.dcm"
    return PatientFiles(directory / "cbct", directory / "planning-ct", plan, structures, aligned=False)


def _prepare_large_patient(work_directory: Path) -> PatientFiles:
    directory = public_data.unpack_dataset("proton-head")
    cbct = work_directory / "cbct.nii.gz"
    check.write_head_cbct(cbct)
    return PatientFiles(cbct, directory, next(directory.glob("RN*")), next(directory.glob("RS*")))


PATIENT_BUILDERS = {
    "small": _prepare_small_patient,
    "clinical": _prepare_clinical_patient,
    "large": _prepare_large_patient,
}


def prepare_patient(size: str, work_directory: Path, small: bool) -> PatientFiles:
    return PATIENT_BUILDERS["small" if small else size](work_directory)
