"""The verdicts on the goals of a plan, from the calibrated interval of each dose-volume metric.

A verdict says whether the estimate can be relied on. The estimate is reported whatever the verdict.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import isnan

from opentps_stfrue.analysis.comparison import DoseComparison
from opentps_stfrue.analysis.dvh_metrics import DvhMetricResult
from opentps_stfrue.analysis.goals.model import Goal
from opentps_stfrue.analysis.goals.verdict import Verdict
from opentps_stfrue.analysis.planned_dose_check import PlannedDoseCheck
from opentps_stfrue.imaging.registration.transforms import SetupOffset

_MAX_TARGET_MEAN_DEVIATION = 0.02
"""The intervals are uncalibrated if the recalculated target dose deviates by more from the planning system's."""

_MAX_STATED_DOSE_DEVIATION = 0.05
"""The same for a point dose or a prescription, which says less about the beam model than a dose distribution does."""

_VERDICTS_WORST_FIRST = (Verdict.NOT_MET, Verdict.NOT_ASSESSABLE, Verdict.UNCALIBRATED, Verdict.UNCERTAIN, Verdict.MET)
_POOLED_REASON = "the model's intervals were calibrated on the average over several structures, so calibrate it again"

type MetricKey = tuple[str, str]
"""The name of a structure, and the name of one of its metrics."""


@dataclass(frozen=True)
class GoalVerdict:
    """A goal, the values of its metric, and the verdict on it."""

    goal: Goal
    metric: DvhMetricResult
    verdict: Verdict

    @property
    def estimate_passes(self) -> bool:
        """Whether the value on the synthetic CT passes the goal, regardless of its interval."""
        return self.goal.is_satisfied_by(self.metric.sct)

    @property
    def planning_passes(self) -> bool:
        """Whether the value on the planning CT passes the goal."""
        return self.goal.is_satisfied_by(self.metric.planning)

    def __str__(self) -> str:
        estimate = f"{self.metric.sct:.2f} {self.metric.unit} {'passes' if self.estimate_passes else 'fails'}"
        planning_note = "" if self.estimate_passes or self.planning_passes else ", as at planning"
        return f"{self.goal.structure}, {self.goal.text}: {self.verdict} (the estimate of {estimate}{planning_note})"


@dataclass(frozen=True)
class PlanAssessment:
    """The verdicts of a check. The deciding metrics are those of the goals or, without goals, the targets' D95.

    Attributes:
        verdict: The worst verdict of the deciding metrics.
        unassessable_reasons: Why deciding metrics are not assessable, with one sentence for each cause.
        uncalibrated_reasons: Why the intervals of some or all metrics are only indicative.
        unassessable_structures: Why a structure is not assessable, by its name. A structure with goals is assessed on
            their metrics, and any other on all of its metrics.
        structure_verdicts: The worst of `metric_verdicts` over those metrics, by structure name.
        metric_verdicts: Whether each metric is not assessable or uncalibrated, and otherwise `Verdict.NONE`.
        goals: The verdict on each goal.
    """

    verdict: Verdict
    unassessable_reasons: tuple[str, ...]
    uncalibrated_reasons: tuple[str, ...]
    unassessable_structures: dict[str, str]
    structure_verdicts: dict[str, Verdict]
    metric_verdicts: dict[MetricKey, Verdict]
    goals: tuple[GoalVerdict, ...] = ()

    @property
    def reasons(self) -> tuple[str, ...]:
        """Why some goals or metrics are neither met, not met nor uncertain."""
        return self.unassessable_reasons + self.uncalibrated_reasons


def mark_unconfirmed_position(comparison: DoseComparison, unconfirmed_residual: SetupOffset | None) -> DoseComparison:
    """Mark every metric as not assessable if the patient is far from the planning position, and may have been moved.

    Args:
        comparison: The metrics.
        unconfirmed_residual: The offset from the planning position, or None if the position of the CBCT is confirmed
            to be the treatment position.
    """
    if unconfirmed_residual is None or unconfirmed_residual.is_small:
        return comparison
    reason = (
        f"depends on the treatment position: as scanned, the patient is {unconfirmed_residual} from the planning "
        "position (give the treatment match with `reg`, or confirm this position with `aligned`)"
    )
    return comparison.map_metrics(lambda _, result: replace(result, unassessable_reason=reason))


def assess_plan(
    comparison: DoseComparison,
    out_of_domain_reasons: Sequence[str],
    generic_parts: Sequence[str],
    planned_dose_check: PlannedDoseCheck | None,
    goals: Sequence[Goal] = (),
) -> PlanAssessment:
    """Give a verdict to each metric, each goal, each structure and the whole check.

    Args:
        comparison: The metrics with their intervals. They must include the metric of each goal.
        out_of_domain_reasons: How the scan or the plan differs from those on which the model was calibrated.
        generic_parts: The parts of the machine, such as "beam model", that are OpenTPS's generic ones.
        planned_dose_check: The comparison with the planning system's dose, if that dose is known.
        goals: The goals, resolved for the plan.
    """
    results = {
        (structure.name, name): result
        for structure in comparison.structures
        for name, result in structure.metrics.items()
    }
    global_reasons = _get_global_reasons(results.values(), out_of_domain_reasons, generic_parts, planned_dose_check)
    metric_verdicts = {key: _assess_metric(result, bool(global_reasons)) for key, result in results.items()}

    goal_keys = [(goal.structure, goal.metric.name) for goal in goals]
    goal_verdicts = []
    for goal, key in zip(goals, goal_keys, strict=True):
        result = results[key]
        goal_verdict = metric_verdicts[key] or assess_goal(goal, result.interval_low, result.interval_high)
        goal_verdicts.append(GoalVerdict(goal, result, goal_verdict))

    deciding_results = {key: results[key] for key in goal_keys or _get_default_deciding_keys(comparison)}
    if goals:
        verdict = _get_worst_verdict(goal_verdict.verdict for goal_verdict in goal_verdicts)
    else:
        default_verdict = Verdict.UNCALIBRATED if global_reasons else Verdict.NO_GOALS
        verdict = _get_worst_verdict(metric_verdicts[key] for key in deciding_results) or default_verdict

    structure_verdicts = {}
    unassessable_structures = {}
    for structure in comparison.structures:
        structure_goal_keys = [key for key in goal_keys if key[0] == structure.name]
        keys = structure_goal_keys or [(structure.name, name) for name in structure.metrics]
        structure_verdicts[structure.name] = _get_worst_verdict(metric_verdicts[key] for key in keys)
        reasons = [results[key].unassessable_reason for key in keys if results[key].unassessable_reason]
        if reasons:
            unassessable_structures[structure.name] = reasons[0]

    return PlanAssessment(
        verdict=verdict,
        unassessable_reasons=_get_unassessable_reasons(deciding_results),
        uncalibrated_reasons=tuple(global_reasons or _get_missing_interval_reasons(deciding_results)),
        unassessable_structures=unassessable_structures,
        structure_verdicts=structure_verdicts,
        metric_verdicts=metric_verdicts,
        goals=tuple(goal_verdicts),
    )


def assess_goal(goal: Goal, interval_low: float, interval_high: float) -> Verdict:
    """Return the verdict on `goal` for an interval of its metric. A NaN interval is uncalibrated."""
    if isnan(interval_low):
        return Verdict.UNCALIBRATED
    low_passes = goal.is_satisfied_by(interval_low)
    high_passes = goal.is_satisfied_by(interval_high)
    if low_passes != high_passes:
        return Verdict.UNCERTAIN
    return Verdict.MET if low_passes else Verdict.NOT_MET


def _assess_metric(result: DvhMetricResult, is_check_uncalibrated: bool) -> Verdict:
    if result.unassessable_reason:
        return Verdict.NOT_ASSESSABLE
    if is_check_uncalibrated or result.is_pooled or isnan(result.interval_low):
        return Verdict.UNCALIBRATED
    return Verdict.NONE


def _get_worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    distinct_verdicts = set(verdicts)
    return next((verdict for verdict in _VERDICTS_WORST_FIRST if verdict in distinct_verdicts), Verdict.NONE)


def _get_default_deciding_keys(comparison: DoseComparison) -> list[MetricKey]:
    """Return the metrics that decide a check without goals: the targets' D95, or without targets every D2."""
    targets = list(filter(comparison.is_treated_target, comparison.targets)) or comparison.targets
    if targets:
        return [(target.name, "D95") for target in targets]
    return [(structure.name, "D2") for structure in comparison.structures if structure.volume_cc]


def _get_global_reasons(
    results: Collection[DvhMetricResult],
    out_of_domain_reasons: Sequence[str],
    generic_parts: Sequence[str],
    planned_dose_check: PlannedDoseCheck | None,
) -> list[str]:
    """Return the reasons that make every metric uncalibrated."""
    reasons = list(out_of_domain_reasons)
    assessable_results = [result for result in results if not result.unassessable_reason]
    if assessable_results and all(isnan(result.interval_low) for result in assessable_results):
        reasons.append("no dose metric has a calibrated interval")
    reasons += [f"the {part} is OpenTPS's generic one" for part in generic_parts]
    if planned_dose_check:
        reasons += _get_planned_dose_reasons(planned_dose_check)
    return reasons


def _get_planned_dose_reasons(check: PlannedDoseCheck) -> list[str]:
    if check.is_target_mean and abs(check.deviation) > _MAX_TARGET_MEAN_DEVIATION:
        return [f"our target dose on the planning CT is {check.deviation:+.1%} off the planning system's"]
    if abs(check.deviation) - 2 * check.standard_error_gy / check.stated_gy > _MAX_STATED_DOSE_DEVIATION:
        return [f"our dose on the planning CT is {check.deviation:+.1%} off what the plan states"]
    return []


def _get_missing_interval_reasons(results: Mapping[MetricKey, DvhMetricResult]) -> list[str]:
    """Return the reasons that make only some of `results` uncalibrated."""
    reasons = [_POOLED_REASON] if any(result.is_pooled for result in results.values()) else []
    for (structure_name, metric_name), result in results.items():
        if isnan(result.interval_low) and not result.unassessable_reason:
            reasons.append(f"{structure_name} {metric_name} has no calibrated interval")
    return reasons


def _get_unassessable_reasons(results: Mapping[MetricKey, DvhMetricResult]) -> tuple[str, ...]:
    """Return one sentence for each cause, which names the metrics that it affects."""
    names_by_reason = defaultdict(list)
    for key, result in results.items():
        if result.unassessable_reason:
            names_by_reason[result.unassessable_reason].append(" ".join(key))
    return tuple(
        f"{'each of ' if len(names) > 1 else ''}{', '.join(names)} {reason}"
        for reason, names in names_by_reason.items()
    )
