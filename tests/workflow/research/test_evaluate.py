"""`stfrue evaluate`: the choice of test patients, and the image scores."""

import csv

import pytest

import opentps_stfrue as stfrue
from tests.builders.cohort import PATIENTS, copy_patients
from tests.programs import run_cli


def test_evaluate_command_scores_test_patients_of_bundle_beside_baselines(
    calibrated_model, patients_by_role, prepared_cohort, tmp_path
):
    process = run_cli("evaluate", calibrated_model, prepared_cohort, "--out", tmp_path / "scores")
    assert process.returncode == 0, process.stderr
    assert "CBCT: simulated. Priors: stale" in process.stdout
    with (tmp_path / "scores" / "patients.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["patient"] for row in rows} == set(patients_by_role["test"])
    mae_hu = {row["image"]: float(row["mae_hu"]) for row in rows}
    assert list(mae_hu) == ["sCT", "raw CBCT", "planning CT", "deformed planning CT"]
    assert mae_hu["sCT"] < mae_hu["raw CBCT"]
    assert mae_hu["deformed planning CT"] < mae_hu["planning CT"]


def test_evaluate_dataset_with_one_replaced_patient_keeps_split(calibrated_model, patients_by_role, cohort, tmp_path):
    dataset = copy_patients(cohort, PATIENTS, tmp_path)
    (dataset / patients_by_role["calibration"][0]).rename(dataset / "new")
    result = stfrue.evaluate(calibrated_model, dataset, slices=2)
    assert {row["patient"] for row in result.patients} == set(patients_by_role["test"])
    assert any("lacks 1 of" in warning for warning in result.record["warnings"])


def test_evaluate_starter_on_simulation_of_its_training_patient_raises(shared_data, tmp_path):
    dataset = stfrue.simulate([shared_data("head-neck") / "pt_13" / "ct.nii.gz"], out=tmp_path / "dataset").folder
    with pytest.raises(stfrue.InputError, match="pt_13: starter was trained on this patient"):
        stfrue.evaluate("starter", dataset)
