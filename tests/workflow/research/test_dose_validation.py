"""The dose steps of `calibrate` and `evaluate`, with the starter's network on small neck phantoms."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

import opentps_stfrue as stfrue
from opentps_stfrue.datasets.dataset import open_dataset
from opentps_stfrue.dose.engines.registry import ENGINES
from opentps_stfrue.errors import EngineNotApplicableError
from opentps_stfrue.runtime.progress import RunContext, ignore_progress
from opentps_stfrue.settings.site_file import Site
from opentps_stfrue.synthesis.bundle.calibration import PlanTraits
from opentps_stfrue.synthesis.bundle.storage import load_bundle
from opentps_stfrue.workflow.research.dose_options import resolve_dose_options
from opentps_stfrue.workflow.research.dose_validation import fit_dose_calibration, iterate_dose_validations


def compute_true_mean_target_dose_gy(check_arguments, machine_arguments):
    """Sample the dose on the true CT at the target's voxels, moved by the shift that a check finds."""
    true_ct = check_arguments["pct"].with_name("ct.nii.gz")
    true_dose = stfrue.calculate_dose(true_ct, check_arguments["plan"], cross_check=False, **machine_arguments).dose
    shift_mm = stfrue.check(**check_arguments, aligned=True, anchor=False).record["structures"]["CTV"]["shift_mm"]
    target_mask = stfrue.read_structures(check_arguments["structures"], check_arguments["pct"])["CTV"].imageArray
    indices = np.argwhere(target_mask) + np.divide(shift_mm, true_dose.spacing)
    return ndimage.map_coordinates(true_dose.imageArray, indices.T, order=1).mean()


@pytest.mark.usefixtures("skip_figures")
def test_calibrate_makes_research_plan_and_evaluate_scores_dose_against_true_ct(
    dose_dataset, machine_arguments, check_arguments, tmp_path
):
    calibration = stfrue.calibrate("starter", dose_dataset, out=tmp_path / "model", alpha=0.5, **machine_arguments)
    expected_summary = {"patients": 1, "research_plans": 1, "engine": "fast", "heterogeneous_plans": 0}
    assert calibration.record["model"]["dose"] == expected_summary

    result = stfrue.evaluate(calibration.folder, dose_dataset, out=tmp_path / "scores", **machine_arguments)

    scores = {row["image"]: row for row in result.patients}
    assert scores["sCT"]["gamma_percent"] > 95 > scores["planning CT"]["gamma_percent"]
    assert scores["sCT"]["ray_half_width_mm"] < scores["sCT"]["voxel_ray_half_width_mm"]
    assert "coverage_organ_V" in scores["sCT"]
    mean_dose_row = next(row for row in result.dose if (row["structure"], row["metric"]) == ("CTV", "Dmean"))
    expected_gy = compute_true_mean_target_dose_gy(check_arguments, machine_arguments)
    assert mean_dose_row["truth"] == pytest.approx(expected_gy, abs=0.05)
    assert (tmp_path / "scores" / "dose.csv").exists()


def test_fit_dose_calibration_counts_patients_by_kind_of_plan():
    scans = [("a", True, ""), ("a", True, ""), ("b", True, "lung"), ("b", False, "lung"), ("c", True, "")]
    validations = [
        SimpleNamespace(
            patient=patient,
            plan_traits=PlanTraits(is_research_plan=is_research_plan, heterogeneity=heterogeneity),
            compute_scores=list,
        )
        for patient, is_research_plan, heterogeneity in scans
    ]
    calibration = fit_dose_calibration(validations, 0.5, "fast")
    assert (calibration.patient_count, calibration.research_patient_count) == (3, 2)
    assert calibration.heterogeneous_patient_count == 1


def test_iterate_dose_validations_keeps_nominal_metrics_if_only_scenario_engine_refuses(
    dose_dataset, machine_arguments, monkeypatch
):
    """The engine has MCsquare's registry entry, which delegates the scenarios, but runs the fast engine's code."""

    def reject_anatomy(*_):
        raise EngineNotApplicableError("lung")

    monkeypatch.setattr("opentps_stfrue.pipeline.daily_doses.require_scenario_engine", reject_anatomy)
    engine_spec = replace(ENGINES["mcsquare"], import_path=ENGINES["fast"].import_path, is_stochastic=False)
    monkeypatch.setitem(ENGINES, "mcsquare", engine_spec)
    scans = open_dataset(dose_dataset).select_patients(["p2"])
    run = RunContext()
    options = resolve_dose_options(
        scans, None, machine_arguments["beam_model"], machine_arguments["scanner"], "mcsquare", run
    )

    ((validation, _),) = iterate_dose_validations(load_bundle("starter"), scans, options, run, ignore_progress)

    kinds = {score.kind for score in validation.compute_scores()}
    assert "each target D%" in kinds
    assert not any("lowest" in kind for kind in kinds)


def test_iterate_dose_validations_monte_carlo_engine_scores_worst_cases(dose_dataset, machine_arguments):
    scans = open_dataset(dose_dataset).select_patients(["p2"])
    run = RunContext()
    machine = (machine_arguments["beam_model"], machine_arguments["scanner"])
    options = resolve_dose_options(scans, Site(primaries=12_000), *machine, "mc", run)

    ((validation, _),) = iterate_dose_validations(load_bundle("starter"), scans, options, run, ignore_progress)

    assert any("lowest" in score.kind for score in validation.compute_scores())
