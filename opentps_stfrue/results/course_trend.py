"""The status of each scan and of a patient's whole course, from the records of the scans' checks.

The *estimate* is the dose on the synthetic CT (sCT). A goal's *margin* is the distance of its metric from its limit.
WET is water-equivalent thickness. A change of dose counts only by as much as it exceeds two standard errors of noise.

A scan *drifts* if its dose or anatomy has changed enough to precede a failure. It is *refused* if it cannot be checked.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from math import hypot
from typing import Any

from opentps_stfrue.analysis.dvh import DOSE_UNIT
from opentps_stfrue.imaging.registration.transforms import SetupOffset
from opentps_stfrue.results.course_schema import CourseStatus
from opentps_stfrue.results.record import Record, parse_record
from opentps_stfrue.results.schema import CheckRecord, GoalSection, MetricSection
from opentps_stfrue.settings.choices import AlignmentMethod

type TrendRow = dict[str, Any]
"""A row of `trend.csv` by column, without the empty cells. A metric's row also has `is_assessed`, for the figure."""

_DRIFT_DOSE_FRACTION = 0.03
_DRIFT_WET_MM = 3.0
_POSSIBLE_FAILURE_FRACTION = 0.05


@dataclass(frozen=True)
class ScanResult:
    """One scan of a course.

    Attributes:
        name: The path of the image file, or a description of the DICOM series.
        day: The date of the scan, or None if it has none.
        plan_label: The plan in force on that day.
        directory: The directory of the scan's check, relative to the patient's. None if the scan is refused.
        record: The content of that check's `result.json`. None if the scan is refused.
        refusal: Why the scan could not be checked, or "".
        is_internal_error: Whether a fault in the software, and not in the input, caused the refusal.
    """

    name: str
    day: date | None
    plan_label: str
    directory: str | None = None
    record: Record | None = None
    refusal: str = ""
    is_internal_error: bool = False

    @cached_property
    def summary(self) -> CheckRecord | None:
        """`record` as a typed model."""
        return None if self.record is None else parse_record(CheckRecord, self.record)

    @property
    def findings(self) -> dict[CourseStatus, list[str]]:
        """The reasons for each status that applies, with the most severe status first."""
        if self.summary is None:
            return {CourseStatus.REFUSED: [self.refusal]}
        failing_goals = [goal for goal in self.summary.goals if _is_assessed(goal) and not goal.estimate_passes]
        reasons_by_status = {
            CourseStatus.FAILS: [_describe_goal(goal) for goal in failing_goals if goal.planning_passes],
            CourseStatus.NOT_ASSESSABLE: list(self.summary.reasons.not_assessable),
            CourseStatus.DRIFTS: list(_describe_drifts(self.summary)),
            CourseStatus.FAILED_AT_PLANNING: [
                _describe_goal(goal) for goal in failing_goals if not goal.planning_passes
            ],
        }
        return {status: reasons for status, reasons in reasons_by_status.items() if reasons}

    @property
    def warnings(self) -> list[str]:
        return list(self.summary.warnings) if self.summary else []

    @property
    def status(self) -> CourseStatus:
        """The most severe status that applies."""
        return next(iter(self.findings), CourseStatus.STABLE)

    def has_any_status(self, *statuses: str) -> bool:
        return not self.findings.keys().isdisjoint(statuses)

    def make_trend_rows(self) -> list[TrendRow]:
        """Return a row for each quantity that the trend follows, or one row without a quantity if refused."""
        scan_cells = {"date": self.day or "", "scan": self.name, "plan": self.plan_label, "status": self.status.value}
        if self.summary is None:
            return [scan_cells]
        return [scan_cells | quantity_cells for quantity_cells in _generate_quantity_cells(self.summary)]


@dataclass(frozen=True)
class PatientCourse:
    """The scans of one patient in chronological order. `str` explains the status in a sentence."""

    name: str
    scans: tuple[ScanResult, ...]

    def find_first_scan(self, *statuses: str) -> ScanResult | None:
        """Return the first scan to which any of `statuses` applies."""
        return next((scan for scan in self.scans if scan.has_any_status(*statuses)), None)

    @property
    def first_flagged(self) -> ScanResult | None:
        """The first scan at which the estimate fails or drifts."""
        return self.find_first_scan(CourseStatus.FAILS, CourseStatus.DRIFTS)

    @property
    def status(self) -> CourseStatus:
        """The status of the course, which is stable only if every scan is."""
        if self.find_first_scan(CourseStatus.FAILS):
            return CourseStatus.FAILS
        if self.find_first_scan(CourseStatus.DRIFTS):
            return CourseStatus.DRIFTS
        if self.find_first_scan(CourseStatus.NOT_ASSESSABLE, CourseStatus.REFUSED):
            return CourseStatus.NOT_ASSESSABLE
        if self.find_first_scan(CourseStatus.FAILED_AT_PLANNING):
            return CourseStatus.FAILED_AT_PLANNING
        return CourseStatus.STABLE

    @property
    def common_warnings(self) -> list[str]:
        """The warnings that every checked scan has."""
        first_warnings, *other_warnings = [scan.warnings for scan in self.scans if scan.record] or [[]]
        return [warning for warning in first_warnings if all(warning in warnings for warnings in other_warnings)]

    def describe_scans(self) -> Iterator[str]:
        """Yield lines with each scan's status, reasons and particular warnings, and then the common warnings."""
        common_warnings = self.common_warnings
        for scan in self.scans:
            yield f"{scan.day or scan.name}: {scan.status}"
            if scan.record:
                yield from (f"  {status}: {'; '.join(reasons)}" for status, reasons in scan.findings.items())
            yield from (f"  warning: {warning}" for warning in scan.warnings if warning not in common_warnings)
        yield from (f"warning for every scan: {warning}" for warning in common_warnings)

    def __str__(self) -> str:
        clauses = []
        first_drift = self.find_first_scan(CourseStatus.DRIFTS)
        if first_drift:
            clauses.append(f"the estimate first drifts on {first_drift.day}")
        first_failure = self.find_first_scan(CourseStatus.FAILS)
        if first_failure:
            failing_goals = " and ".join(first_failure.findings[CourseStatus.FAILS])
            clauses.append(f"the estimate first fails on {first_failure.day}, for {failing_goals}")
        unassessed_count = sum(
            scan.has_any_status(CourseStatus.NOT_ASSESSABLE, CourseStatus.REFUSED) for scan in self.scans
        )
        if unassessed_count:
            clauses.append(f"{unassessed_count} of {len(self.scans)} scans could not be fully assessed")
        planning_failures = dict.fromkeys(
            goal for scan in self.scans for goal in scan.findings.get(CourseStatus.FAILED_AT_PLANNING, ())
        )
        if planning_failures:
            clauses.append(f"{' and '.join(planning_failures)} already failed at planning")
        return "; ".join(clauses) or f"no estimate fails or drifts in {len(self.scans)} scans"


def _is_assessed(metric: MetricSection) -> bool:
    return metric.sct is not None and not metric.unassessable_reason


def _describe_goal(goal: GoalSection) -> str:
    return f"{goal.structure}, {goal.goal}"


def _generate_quantity_cells(summary: CheckRecord) -> Iterator[TrendRow]:
    for goal in summary.goals:
        goal_cells = {"limit": goal.limit, "estimate_passes": goal.estimate_passes, "verdict": goal.verdict}
        yield _get_metric_cells(goal, _describe_goal(goal)) | goal_cells
    for target in summary.targets:
        yield _get_metric_cells(target, f"{target.structure}, {target.metric}")
    if summary.hot_spot:
        doses = {"planning": summary.hot_spot.planning_dose_gy, "value": summary.hot_spot.dose_gy}
        yield {"quantity": "Highest dose", "unit": DOSE_UNIT} | doses
    yield {"quantity": "Set-up error", "unit": "mm", "value": hypot(*summary.alignment.residual.shift_mm)}
    for beam in summary.beams:
        yield {"quantity": f"WET change, beam {beam.name}", "unit": "mm", "value": beam.wet_change_mm}
    body_volume = summary.body_volume_in_fov
    change_percent = 100 * (body_volume.daily_cc / body_volume.planning_cc - 1)
    yield {"quantity": "Body volume change", "unit": "%", "value": change_percent}


def _get_metric_cells(metric: MetricSection, quantity: str) -> TrendRow:
    return {
        "quantity": quantity,
        "unit": metric.unit,
        "planning": metric.planning,
        "value": metric.sct,
        "interval_low": metric.interval_low,
        "interval_high": metric.interval_high,
        "is_assessed": _is_assessed(metric),
    }


def _describe_drifts(summary: CheckRecord) -> Iterator[str]:
    """Yield the changes that precede a failure or cause one."""
    planning_maximum_gy = summary.hot_spot.planning_dose_gy if summary.hot_spot else 0.0
    yield from _describe_coverage_losses(summary.targets, planning_maximum_gy)
    for goal in filter(_is_assessed, summary.goals):
        change = _describe_goal_change(goal)
        if change:
            yield f"{_describe_goal(goal)} {change}"
    residual = SetupOffset(summary.alignment.residual.shift_mm, summary.alignment.residual.rotation_deg)
    if not residual.is_small and summary.alignment.source != AlignmentMethod.OUR_REGISTRATION:
        yield f"the patient lies {residual} from the planned position"
    for beam in summary.beams:
        if abs(beam.wet_change_mm) > _DRIFT_WET_MM:
            yield f"the path of beam {beam.name} has changed by {beam.wet_change_mm:+.1f} mm of water"


def _describe_coverage_losses(targets: Sequence[MetricSection], planning_maximum_gy: float) -> Iterator[str]:
    """Yield the targets that have lost over 3% of their D95, or of half the maximum dose if that is more."""
    for target in filter(_is_assessed, targets):
        if not target.planning or target.sct is None:
            continue
        loss_gy = target.planning - target.sct
        reference_gy = max(target.planning, planning_maximum_gy / 2)
        if loss_gy - _get_noise_allowance(target) > _DRIFT_DOSE_FRACTION * reference_gy:
            yield f"{target.structure} has lost {loss_gy / target.planning:.1%} of its D95"


def _describe_goal_change(goal: GoalSection) -> str | None:
    """Return a phrase for the way in which `goal` drifts, or None if it does not."""
    if goal.planning is None or goal.sct is None:
        return None
    planning_margin = abs(goal.planning - goal.limit)
    daily_margin = abs(goal.sct - goal.limit)
    noise_allowance = _get_noise_allowance(goal)
    if not goal.estimate_passes:
        is_worse = daily_margin - planning_margin - noise_allowance > _DRIFT_DOSE_FRACTION * goal.limit
        return "fails by more than at planning" if is_worse and not goal.planning_passes else None
    lost_margin = planning_margin - daily_margin - noise_allowance
    if goal.planning_passes and lost_margin > max(planning_margin / 2, _DRIFT_DOSE_FRACTION * goal.limit):
        return "has lost over half its margin"
    if goal.interval_low is not None and goal.interval_high is not None:
        # The estimate passes, so the limit is a minimum if the estimate lies above it.
        excess = goal.limit - goal.interval_low if goal.sct >= goal.limit else goal.interval_high - goal.limit
        if excess - noise_allowance > _POSSIBLE_FAILURE_FRACTION * goal.limit:
            return "may fail by over 5%, going by its interval"
    return None


def _get_noise_allowance(metric: MetricSection) -> float:
    return 2 * (metric.noise or 0.0)
