"""The status of a course, from the records of its checks."""

import json
from datetime import date

import pytest

from opentps_stfrue.results.course_trend import PatientCourse, ScanResult
from tests.command_outputs import STORED

STORED_RECORD = json.loads((STORED / "result-1" / "result.json").read_text())
ZERO_OFFSET = {"shift_mm": [0, 0, 0], "rotation_deg": [0, 0, 0]}


def create_goal(structure, planning, sct, limit=60.0, **fields):
    """Return the record of a goal that asks for at least `limit`."""
    labels = {"structure": structure, "goal": "D95", "metric": "D95", "unit": "Gy(RBE)", "verdict": "uncalibrated"}
    values = {"planning": planning, "sct": sct, "limit": limit, "noise": 0, "interval_low": sct, "interval_high": sct}
    passes = {"planning_passes": planning >= limit, "estimate_passes": sct >= limit}
    return labels | values | passes | fields


def create_scan(day, *goals, not_assessable=(), warnings=()):
    record = STORED_RECORD | {
        "reasons": {"not assessable": list(not_assessable), "uncalibrated": []},
        "goals": goals,
        "targets": [],
        "beams": [],
        "alignment": STORED_RECORD["alignment"] | {"source": "as scanned", "residual": ZERO_OFFSET},
        "warnings": list(warnings),
    }
    return ScanResult("scan", date(2027, 3, day), "plan", record=record)


def test_course_with_an_unassessable_scan_is_not_stable():
    scans = (create_scan(1), create_scan(2, not_assessable=["a beam crosses unseen tissue"]), create_scan(3))
    assert [scan.status for scan in scans] == ["stable", "not assessable", "stable"]
    assert PatientCourse("a", scans).status == "not assessable"


def test_course_first_fails_with_a_goal_that_passed_at_planning():
    scans = tuple(
        create_scan(day, create_goal("Old", 50, 50), create_goal("New", 62, dose_gy))
        for day, dose_gy in ((1, 62), (15, 55))
    )
    assert str(PatientCourse("a", scans)) == (
        "the estimate first fails on 2027-03-15, for New, D95; Old, D95 already failed at planning"
    )
    assert PatientCourse("a", scans[:1]).status == "failed at planning"


@pytest.mark.parametrize(
    ("goal", "expected"),
    [
        (create_goal("A", 50, 45), "drifts"),
        (create_goal("A", 50, 45, noise=2), "failed at planning"),
        (create_goal("A", 50, 55), "failed at planning"),
        (create_goal("A", 66, 62), "drifts"),
        (create_goal("A", 62, 62, interval_low=54), "drifts"),
        (create_goal("A", 62, 62, interval_low=59), "stable"),
    ],
    ids=["worse", "worse within noise", "better", "half the margin lost", "may fail grossly", "may fail slightly"],
)
def test_scan_status_follows_its_goal(goal, expected):
    assert create_scan(1, goal).status == expected


def test_describe_scans_shows_every_warning_once():
    scans = (create_scan(1, warnings=["Generic."]), create_scan(2, warnings=["Generic.", "Far off."]))
    assert list(PatientCourse("a", scans).describe_scans()) == [
        "2027-03-01: stable",
        "2027-03-02: stable",
        "  warning: Far off.",
        "warning for every scan: Generic.",
    ]
