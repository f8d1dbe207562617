"""Smoke runs of the benchmarks of whole checks, against known truths. No time is asserted."""

import pytest

from benchmarks.dose import archive, check, course, cut_field, decisions, events
from benchmarks.synthesis import validity
from opentps_stfrue.conformal.registry import CONFORMAL_METHODS

pytestmark = pytest.mark.usefixtures("shared_data")


@pytest.fixture(scope="module")
def neck_directory(tmp_path_factory):
    """A work directory in which the small neck patient is simulated and planned only once."""
    return tmp_path_factory.mktemp("neck")


@pytest.fixture
def skip_reports(monkeypatch):
    """Do not render the checks' reports, which take a fifth of the time and which no benchmark reads."""
    monkeypatch.setattr("opentps_stfrue.workflow.check.write_check_report", lambda result: None)


def test_validity_methods_that_count_patients_cover_a_new_patient(tmp_path):
    figures = validity.measure_validity(tmp_path, small=True)
    assert figures["equal"].keys() == figures["unequal"].keys() == CONFORMAL_METHODS.keys()
    for name, method in CONFORMAL_METHODS.items():
        if method.counts_patients:
            scores = figures["equal"][name]
            assert scores["coverage"] >= 1 - validity.ALPHA - 3 * scores["standard_error"], name


def test_decisions_intervals_calibrated_on_a_patient_hold_its_truth(neck_directory):
    assert decisions.measure_splits(decisions.score_rays, neck_directory, small=True)["ray_coverage"]["mean"] == 1
    figures = decisions.measure_splits(decisions.score_intervals, neck_directory, small=True)
    assert {score["mean"] for name, score in figures.items() if name.startswith("coverage")} == {1}
    figures = decisions.measure_splits(decisions.score_verdicts, neck_directory, small=True)
    assert figures["failing_called_met"]["mean"] == figures["holding_called_not_met"]["mean"] == 0
    assert decisions.measure_leave_one_out("head and neck", neck_directory, small=True)["ray_coverage"] == 1
    assert decisions.measure_gamma(neck_directory, small=True)["min_sct_percent"] > 95


def test_events_get_no_wrong_verdict(neck_directory):
    figures = events.measure_events(neck_directory, small=True)
    assert len(figures["by_kind"]) == len(events.SMALL_EVENT_NAMES)
    assert figures["refused"] == figures["without_truth"] == 0
    assert figures["failing_called_met_percent"] <= 0.5
    assert figures["holding_called_not_met_percent"] <= 2
    assert figures["gross_failures"] > 0
    assert figures["gross_failures_called_met"] == figures["gross_failures_in_a_stable_course"] == 0
    assert figures["assessed_percent"] >= 95
    # The target of 75% is for all days of all patients. A day with new matter has wide intervals, and misses it.
    for kind in ("nothing", "shift"):
        assert figures["by_kind"][kind]["right_verdict_percent"] >= 75, kind
    assert figures["largest_d95_change_by_moving_percent"] < 0.5


def test_archive_calibration_gives_a_further_export_verdicts(neck_directory):
    figures = archive.measure_archive(neck_directory, small=True)
    assert figures["pairs"] == {"paired": 1}
    assert figures["verdicts"] == ["met", "not met"]


def test_cut_field_intervals_hold_the_truth(tmp_path):
    figures = cut_field.measure_cut_field(tmp_path, small=True)
    assert figures["outside_ray_half_width_mm"] > figures["outside_ray_error_mm"]
    assert figures["dvh_coverage"] >= 0.9


@pytest.mark.usefixtures("skip_reports")
def test_course_weight_loss_is_flagged_within_one_scan_of_the_truth(tmp_path):
    figures = course.measure_course(8.0, tmp_path, small=True)
    assert abs(figures["first_flagged"] - figures["truly_first"]) <= 1


def test_course_propagated_stomach_is_nearer_to_the_contour_on_the_real_cbct(tmp_path):
    dice = course.measure_stomach(tmp_path, small=True)["Stomach_duo_planCT"]
    assert min(dice["deformed"], dice["rigid"]) > dice["fixed"]


def test_check_real_pancreas_cbct_is_checked_as_scanned(tmp_path):
    figures = check.measure_pancreas(tmp_path, small=True)
    assert figures["plan"]["plan"]["target_gy"]["D95"] > 0.9 * 50
    assert figures["check"]["alignment"]["source"] == "as scanned"


@pytest.mark.usefixtures("skip_reports")
def test_check_head_phantom_has_the_clinical_dose_and_the_true_wet_change(tmp_path):
    figures = check.measure_head(tmp_path, small=True)
    assert figures["dose"]["cross_check"]["ours_gy"] == pytest.approx(8.64, rel=0.04)
    assert [beam["wet_change_mm"] for beam in figures["beams"]] == pytest.approx(figures["true_wet_change_mm"], abs=2)
