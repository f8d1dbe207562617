"""Calibrate the starter's network again, as `stfrue calibrate` does, but store each patient's plan and doses.

python -m benchmarks.dose.calibrate_starter --out DIR

Once DIR's bundle has replaced the starter, `benchmarks.dose.decisions` reuses these patients.
Delete `build/decisions` before a new calibration.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import opentps_stfrue as stfrue
from benchmarks.dose import dosed_patients
from benchmarks.synthesis import starter_data
from opentps_stfrue.synthesis.bundle.storage import ModelBundle, load_bundle, save_bundle
from opentps_stfrue.workflow.research.calibrate import merge_site_bundles
from opentps_stfrue.workflow.research.dose_validation import fit_dose_calibration


def calibrate_site(model: Path | str, body_site: str) -> ModelBundle:
    """Return `model` with the calibration of one body site."""
    voxel_model = dosed_patients.SHARED_DIRECTORY / "bounds" / body_site
    if not voxel_model.exists():
        dataset = starter_data.prepare_held_out_set(starter_data.DATASETS_BY_SITE[body_site], "calibration")
        stfrue.calibrate(model, dataset, out=voxel_model, dose=False)
    bundle = load_bundle(voxel_model)
    calibration = bundle.card.calibration
    patients = dosed_patients.load_patients(body_site, "calibration", model=voxel_model)
    validations = (patient.validation for patient in patients if patient.validation)
    dose = fit_dose_calibration(validations, calibration.alpha, dosed_patients.ENGINES_BY_SITE[body_site])
    card = bundle.card.copy_with_changes(name="starter", calibration=calibration.copy_with_changes(dose=dose))
    return replace(bundle, card=card)


def calibrate_starter(model: Path | str, output_directory: Path) -> None:
    site_bundles = [calibrate_site(model, body_site) for body_site in starter_data.DATASETS_BY_SITE]
    save_bundle(merge_site_bundles(site_bundles), output_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="starter")
    arguments = parser.parse_args()
    calibrate_starter(arguments.model, arguments.out)


if __name__ == "__main__":
    main()
