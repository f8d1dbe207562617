"""One `calibrate` on a DICOM archive of simulated patients, and then a check of a further patient's export.

Each repeat CT is from the day after its CBCT: it differs in posture and position, and has its own frame of reference.
"""

import csv
import time
from collections import Counter
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import opentps_stfrue as stfrue
from benchmarks.dose import dosed_patients
from benchmarks.dose.dosed_patients import SHARED_DIRECTORY
from benchmarks.dose.small_inputs import prepare_small_neck
from benchmarks.measure import Figures, run_benchmarks
from opentps_stfrue.datasets.pairing import PAIRS_FILE_NAME
from opentps_stfrue.imaging.image_io import read_image
from opentps_stfrue.opentps_adapter.machine_reader import load_machine
from opentps_stfrue.pipeline.inputs.loading import load_plan
from opentps_stfrue.settings.site_file import Site
from opentps_stfrue.simulation.deformation import AnatomicalVariation
from tests import public_data
from tests.builders.dicom_archive import CBCT_ATTRIBUTES, write_planning, write_scan
from tests.builders.dicom_export import read_first_dataset

_PATIENT_COUNT = 30
_POSTURE_CHANGE = AnatomicalVariation(0, deformation_mm=1, bend_mm=2, shift_mm=3, rotation_deg=1)


def _write_export(ct_path: Path, directory: Path, site: Site, work_directory: Path, has_repeat_ct: bool) -> bool:
    """Write a patient's export, unless the CBCT shows no target. Return whether it was written."""
    planned_directory = dosed_patients.make_planned_patient(ct_path, work_directory)
    if planned_directory is None:
        return False
    files = dosed_patients.simulate_patient(ct_path, work_directory).entries[0].files
    planning_ct = read_image(files["pct"])
    masks = {
        path.name.partition(".")[0]: read_image(path).image > 0 for path in (planned_directory / "structures").iterdir()
    }
    plan = load_plan(planned_directory / "plan.dcm", planning_ct)
    machine = load_machine(site.beam_model, site.scanner)
    frame = write_planning(directory, planning_ct.image, "20270104", plan=plan, masks=masks, machine=machine)
    write_scan(read_image(files["cbct"]).image, directory / "daily", "20270201", frame=frame, **CBCT_ATTRIBUTES)
    if has_repeat_ct:
        repeat_ct = _POSTURE_CHANGE.create_planning_ct(read_image(files["ct"]).image, np.random.default_rng(0))
        write_scan(sitk.Round(repeat_ct), directory / "repeat", "20270202", offset_mm=(15, -20, 40))
    return True


def measure_archive(work_directory: Path, small: bool) -> Figures:
    """A `small` run calibrates on one patient at α = 0.5, and checks that same patient."""
    shared_directory = work_directory if small else SHARED_DIRECTORY
    site = dosed_patients.create_site(shared_directory)
    archive, export, model = (work_directory / name for name in ("archive", "export/further", "model"))
    if small:
        ct_paths = [prepare_small_neck(work_directory)] * 2
    else:
        ct_paths = [
            path for split in ("calibration", "test") for path in public_data.list_cts("head-neck", split).values()
        ]
    if not export.exists():
        written_count = 0
        for ct_path in ct_paths:
            is_last = written_count == (1 if small else _PATIENT_COUNT)
            directory = export if is_last else archive / f"patient-{ct_path.parent.name}"
            written_count += _write_export(ct_path, directory, site, shared_directory, has_repeat_ct=not is_last)
            if export.exists():
                break
    start = time.perf_counter()
    if not model.exists():
        stfrue.calibrate("starter", archive, out=model, site=site, engine="fast", alpha=0.5 if small else 0.1)
    calibration_s = round(time.perf_counter() - start)
    goals = work_directory / "goals.txt"
    roi_names = [roi.ROIName for roi in read_first_dataset(export / "planning.rs").StructureSetROISequence]
    target = next(name for name in roi_names if name.startswith("PTV"))
    goals.write_text(f"{target}, Dmean >= 50 Gy\n{target}, Dmean >= 80 Gy\n")  # The prescription is 70 Gy.
    record = stfrue.check(folder=export, site=site, model=model, goals=goals, aligned=True).record
    return {
        "calibration_s": calibration_s,
        "pairs": Counter(row["outcome"] for row in csv.DictReader((model / PAIRS_FILE_NAME).read_text().splitlines())),
        "calibration_patients": record["model"]["calibration_patients"],
        "dose_calibration": record["model"]["dose"],
        "reasons": record["reasons"],
        "verdicts": [goal["verdict"] for goal in record["goals"]],
    }


if __name__ == "__main__":
    run_benchmarks(__doc__, {"archive": measure_archive})
