"""Whole checks of the demo patient in 6 mm voxels."""

import csv
import json
import threading
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from opentps.core.data import DVH

import opentps_stfrue as stfrue
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.opentps_adapter.images import to_ct_image, to_roi_mask
from opentps_stfrue.opentps_adapter.plans import to_proton_plan
from opentps_stfrue.simulation.phantom import create_neck_phantom
from opentps_stfrue.synthesis.bundle.storage import load_bundle, save_bundle
from tests.builders.dicom_files import FRAME, write_rtdose
from tests.builders.image_space_cbct import simulate_image_space_cbct
from tests.builders.plans import create_spot_plan

GENERIC_MACHINE = {"beam_model": "generic", "scanner": "generic"}


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_metrics(directory):
    return {(row["structure"], row["metric"]): row for row in read_rows(directory / "metrics.csv")}


@pytest.fixture(scope="module")
def planning_ct(small_patient):
    return sitk.ReadImage(small_patient["pct"], sitk.sitkFloat32)


@pytest.fixture
def write_planned_dose(check_directory, tmp_path):
    """A function that writes the planning dose of the shared check, times `scale`, as an RT Dose."""
    planning_dose = sitk.ReadImage(check_directory / "dose_planning.nii.gz")
    return lambda scale: write_rtdose(tmp_path / "rd.dcm", planning_dose * scale)


def test_check_output_directory_has_documented_files(check_directory, planning_ct):
    stems = ["sct", "lower", "upper", "fov", "dose_planning", "dose_sct", "dose_lower", "dose_upper", "structures/CTV"]
    assert all(sitk.ReadImage(check_directory / f"{stem}.nii.gz").IsSameImageGeometryAs(planning_ct) for stem in stems)
    assert (check_directory / "metrics.csv").read_text().splitlines()[0] == (
        "structure,metric,unit,planning,sct,change,noise,lower_ct,upper_ct,interval_low,interval_high,goal,"
        "estimate_passes,verdict"
    )
    record = json.loads((check_directory / "result.json").read_text())
    assert {"format_version", "inputs", "versions", "model", "settings", "seed", "warnings"} <= record.keys()
    assert record["timings_s"]["dose"] > 0
    assert any("generic" in reason for reason in record["reasons"]["uncalibrated"])
    assert [path.name for path in check_directory.parent.iterdir()] == ["result"]


def test_check_tables_equal_opentps_dvh_of_written_images(run_quick_check, tmp_path):
    """The fast engine is used, because the metrics of a noisy dose are corrected for their bias.

    The voxels are 3 mm, because percentiles of fewer voxels depend on how they are interpolated.
    """
    output_directory = tmp_path / "out"
    ct, masks = create_neck_phantom(3.0)
    structures = [to_roi_mask(masks["CTV"], "CTV")]
    run_quick_check(
        pct=to_ct_image(ct, "pct"), structures=structures, aligned=True, contours="fixed", out=output_directory
    )
    dose = stfrue.read_ct(output_directory / "dose_sct.nii.gz")
    opentps_dvh = DVH(stfrue.read_structures(output_directory / "structures", dose)["CTV"], dose)
    metrics = read_metrics(output_directory)
    for name in ("Dmean", "D95", "D2"):
        assert float(metrics["CTV", name]["sct"]) == pytest.approx(getattr(opentps_dvh, name), abs=0.1)
    rows = [row for row in read_rows(output_directory / "dvh.csv") if row["structure"] == "CTV"]
    doses_gy, volumes_percent = np.array([(row["dose_gy"], row["sct"]) for row in rows], float).T
    assert np.interp(opentps_dvh.D50, doses_gy, volumes_percent) == pytest.approx(50, abs=2)


def test_check_unchanged_patient_shows_no_change_beyond_noise(run_quick_check, small_patient):
    result = run_quick_check(cbct=small_patient["pct"], aligned=True, engine="mcsquare", primaries=24_000)
    for structure in result.comparison.structures:
        for metric in structure.metrics.values():
            assert abs(metric.change) <= 4 * metric.noise + 0.01, (structure.name, metric)
    assert all(abs(beam.wet_change_mm) < 0.5 for beam in result.beams)


def test_check_poor_cbct_of_unchanged_patient_keeps_range(run_quick_check, planning_ct):
    cbct = simulate_image_space_cbct(planning_ct, np.random.default_rng(3), field_mm=210)
    result = run_quick_check(cbct=to_ct_image(cbct, "cbct"), aligned=True)
    assert all(abs(beam.wet_change_mm) < 1 for beam in result.beams)


def test_check_beams_beside_fov_get_a_wider_interval(run_quick_check, planning_ct):
    def check_unchanged_patient(field_mm):
        cbct = simulate_image_space_cbct(planning_ct, np.random.default_rng(0), field_mm=field_mm)
        result = run_quick_check(cbct=to_ct_image(cbct, "cbct"), aligned=True)
        return next(structure for structure in result.comparison.structures if structure.name == "CTV").metrics["D95"]

    narrow, wide = map(check_unchanged_patient, (120, 400))
    assert narrow.interval_low < narrow.planning < narrow.interval_high
    assert narrow.interval_high - narrow.interval_low > 2 * (wide.interval_high - wide.interval_low)


def test_check_beams_outside_uncalibrated_fov_are_not_assessable_but_keep_estimate(
    run_quick_check, planning_ct, tmp_path
):
    starter = load_bundle("starter")
    calibration = starter.card.calibration.copy_with_changes(outside_fov=None)
    save_bundle(replace(starter, card=starter.card.copy_with_changes(calibration=calibration)), tmp_path / "model")
    narrow_cbct = simulate_image_space_cbct(planning_ct, np.random.default_rng(0), field_mm=120)
    answer = run_quick_check(
        cbct=to_ct_image(narrow_cbct, "cbct"), model=tmp_path / "model", aligned=True, out=tmp_path / "out"
    ).answer
    metrics = read_metrics(tmp_path / "out")
    assert "that the CBCT does not show" in answer.unassessable_reasons[0]
    assert answer.verdict == metrics["CTV", "D95"]["verdict"] == "not assessable"
    assert metrics["CTV", "D95"]["interval_low"] == ""
    assert metrics["RightParotid", "Dmean"]["verdict"] == "uncalibrated"  # No beam reaches it.
    assert all(row["change"] for row in metrics.values())


def test_check_structure_outside_fov_without_dose_is_assessed(run_quick_check, small_patient):
    short_cbct = sitk.ReadImage(small_patient["cbct"])[:, :, 3:-3]
    result = run_quick_check(cbct=to_ct_image(short_cbct, "cbct"), aligned=True)
    assert result.record["structures"]["SpinalCord"]["outside_fov_cc"] > 0
    assert result.answer.verdict == "uncalibrated"
    assert set(result.answer.structure_verdicts.values()) == {"uncalibrated"}


@pytest.mark.parametrize(("aligned", "expected"), [(False, "not assessable"), (True, "uncalibrated")])
def test_check_5_mm_setup_error_needs_confirmation(run_quick_check, planning_ct, aligned, expected):
    cbct = to_ct_image(simulate_image_space_cbct(planning_ct, np.random.default_rng(0)), "cbct", FRAME)
    cbct.origin = cbct.origin + np.array([0, 5, 0])
    result = run_quick_check(cbct=cbct, pct=to_ct_image(planning_ct, "pct", FRAME), aligned=aligned)
    assert result.answer.verdict == expected


@pytest.mark.parametrize(("scale", "is_reason"), [(1.0, False), (1.05, True)])
def test_check_planned_dose_over_2_percent_off_is_uncalibrated(run_quick_check, write_planned_dose, scale, is_reason):
    answer = run_quick_check(planned_dose=write_planned_dose(scale), aligned=True).answer
    assert any("planning system" in reason for reason in answer.uncalibrated_reasons) == is_reason


def test_check_unknown_engine_raises_before_reading(run_quick_check, tmp_path):
    with pytest.raises(stfrue.InputError, match='no dose engine "pencil"') as error_info:
        run_quick_check(engine="pencil", cbct=tmp_path / "absent")
    assert error_info.value.option == "engine"


def test_check_cancelled_during_dose_leaves_no_output(run_quick_check, tmp_path):
    cancel = threading.Event()
    steps = []

    def cancel_during_dose(step, completed_fraction):
        steps.append(step)
        if step == "dose" and completed_fraction > 0.05:
            cancel.set()

    with pytest.raises(stfrue.Cancelled):
        run_quick_check(out=tmp_path / "out", primaries=24_000, progress=cancel_during_dose, cancel=cancel)
    expected_steps = ["read", "priors", "align", "harmonise", "network", "bounds", "anatomy", "dose"]
    assert list(dict.fromkeys(steps)) == expected_steps
    assert list(tmp_path.iterdir()) == []


def test_calculate_dose_far_off_but_too_noisy_to_refuse_warns(small_patient, write_planned_dose, monkeypatch):
    monkeypatch.setattr("opentps_stfrue.dose.distribution.DoseDistribution.estimate_standard_error", lambda *_: 10.0)
    options = GENERIC_MACHINE | {"engine": "fast", "planned_dose": write_planned_dose(1.3)}
    result = stfrue.calculate_dose(small_patient["pct"], small_patient["plan"], **options)
    assert "too noisy to tell" in str(result.record["warnings"])


def test_calculate_dose_default_primaries_give_1_percent_noise(small_patient, planning_ct):
    plan = create_spot_plan(100, 90, spots=[(x, y) for x in (-12, 0, 12) for y in (-12, 0, 12)])
    result = stfrue.calculate_dose(small_patient["pct"], to_proton_plan(plan), **GENERIC_MACHINE)
    assert result.noise == pytest.approx(0.01, rel=0.15)
    is_air = get_array_view(planning_ct).T < -990
    assert (result.dose.imageArray[is_air] > 0).mean() < 0.02
