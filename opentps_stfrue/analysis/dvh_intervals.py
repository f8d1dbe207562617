"""Conformal intervals of dose-volume (DVH) metrics, and the scores on which they are calibrated.

An interval extends from the estimate by a factor times the metric's uncertainty scale. That scale is the metric's
sensitivity to the bound CTs, plus a floor. The bound CTs have the lower or the upper bound of each voxel's calibrated
HU interval. Calibration fits the factors, and a model bundle stores them by kind, such as "each target D%", and by
level.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import hypot

from opentps_stfrue.analysis.comparison import DoseComparison, StructureDose
from opentps_stfrue.analysis.dvh import MEAN_DOSE_METRIC, DvhMetric, DvhMetricKind, WorstCaseDirection, WorstCaseSpec
from opentps_stfrue.analysis.dvh_metrics import DvhMetricResult
from opentps_stfrue.analysis.metric_sensitivity import get_metric_scale
from opentps_stfrue.conformal.risk_control import FACTOR_STEP
from opentps_stfrue.conformal.scale_factors import FactorScore, ScaleFactors, look_up_factor
from opentps_stfrue.dose.scenarios import RobustnessSettings

_CALIBRATED_VOLUMES_PERCENT = (0, 2, 5, 20, 50, 80, 95, 98, 100)
_CALIBRATED_VOLUMES_CC = (0.03, 1, 10)
_CALIBRATED_DOSE_FRACTIONS = (0.1, 0.3, 0.5, 0.7, 0.9, 0.95, 1.05)
"""The dose levels of the calibrated Vx metrics, as fractions of the high dose."""

_FLOOR_FRACTION = 0.01
"""The fraction of the high dose, or of the structure's volume, that is added to a metric's sensitivity."""

_PER_STRUCTURE_PREFIX = "each "
"""The prefix of the stored factors that hold for every structure of a patient. Bundles before format 5 have none."""


def list_calibration_metrics(high_dose_gy: float) -> list[DvhMetric]:
    """Return the metrics on which factors are calibrated: each as a nominal value and as both default worst cases."""
    levels_gy = [round(dose_fraction * high_dose_gy, 1) for dose_fraction in _CALIBRATED_DOSE_FRACTIONS]
    nominal_metrics = [
        MEAN_DOSE_METRIC,
        *(DvhMetric(DvhMetricKind.DOSE_AT_VOLUME_PERCENT, percent) for percent in _CALIBRATED_VOLUMES_PERCENT),
        *(DvhMetric(DvhMetricKind.DOSE_AT_VOLUME_CC, volume_cc) for volume_cc in _CALIBRATED_VOLUMES_CC),
        *(DvhMetric(DvhMetricKind.VOLUME_PERCENT_AT_DOSE, level_gy) for level_gy in levels_gy),
        *(DvhMetric(DvhMetricKind.VOLUME_CC_AT_DOSE, level_gy) for level_gy in levels_gy),
    ]
    worst_cases = (None, *(WorstCaseSpec(direction, RobustnessSettings()) for direction in WorstCaseDirection))
    return [replace(metric, worst_case=worst_case) for worst_case in worst_cases for metric in nominal_metrics]


def add_dvh_intervals(comparison: DoseComparison, factors: ScaleFactors, has_one_target: bool = True) -> DoseComparison:
    """Return `comparison` with an interval for each assessable metric whose kind has a factor.

    The margins for noise, for undetermined anatomy and for the structure's position widen the interval.

    Args:
        comparison: The metrics, with their margins.
        factors: The calibrated factors of a model bundle.
        has_one_target: Whether each calibration plan had one target, so that a pooled target factor holds for it.
    """

    def add_interval(structure: StructureDose, result: DvhMetricResult) -> DvhMetricResult:
        kind, level = _get_factor_key(comparison, structure, result.definition)
        factor = look_up_factor(factors, _PER_STRUCTURE_PREFIX + kind, level)
        is_pooled = False
        if factor is None:  # An older bundle pools the structures, and also the levels of Vx.
            factor = look_up_factor(factors, kind, level if result.definition.is_dose else 0.0)
            is_pooled = not (has_one_target and comparison.is_treated_target(structure))
        if factor is None or result.unassessable_reason:
            return result
        factor = max(factor, FACTOR_STEP)  # With a factor of 0, rounding errors would fall outside the interval.
        half_width = factor * (result.sensitivity + _get_floor(comparison, structure, result)) + result.noise_margin
        # The position error is independent of the image error, so they add in quadrature, which still spans each.
        low = result.sct - hypot(half_width, result.position_margin_below) - result.anatomy_margin_below
        high = result.sct + hypot(half_width, result.position_margin_above) + result.anatomy_margin_above
        if result.unit == "%":
            high = min(high, 100.0)
        return replace(result, interval_low=max(low, 0.0), interval_high=high, is_pooled=is_pooled)

    return comparison.map_metrics(add_interval)


def compute_dvh_scores(
    comparison: DoseComparison, structure: StructureDose, true_values: Mapping[str, float]
) -> list[FactorScore]:
    """Compute the smallest factor whose interval contains the true value, for each metric name in `true_values`."""
    scores = []
    for name, true_value in true_values.items():
        result = structure.metrics[name]
        floor = _get_floor(comparison, structure, result)
        error_above = true_value - result.sct - result.anatomy_margin_above
        error_below = result.sct - true_value - result.anatomy_margin_below
        min_factor = max(error_above, error_below, 0.0) / (result.sensitivity + floor)
        is_sensitive = result.sensitivity > floor / 2
        kind, level = _get_factor_key(comparison, structure, result.definition)
        scores.append(FactorScore(_PER_STRUCTURE_PREFIX + kind, level, min_factor, is_sensitive))
    return scores


def format_factor_kind(role: str, metric: DvhMetric) -> str:
    """Return the key under which a bundle stores the factors of `metric` for the `role` "target" or "organ".

    The wording is part of the bundle format. With any other wording, stored factors would not be found.
    """
    kind = f"{role} {metric.kind}"
    if metric.worst_case is None:
        return kind
    setup_mm, range_percent = metric.worst_case.robustness
    return f"{kind} {metric.worst_case.direction} within {setup_mm:g} mm and {range_percent:g}%"


def _get_factor_key(comparison: DoseComparison, structure: StructureDose, metric: DvhMetric) -> tuple[str, float]:
    """Return the kind and the level of the factor of `metric`.

    Dx beyond the calibrated volumes in cm³ uses the equivalent percentage. The level of Vx is its dose as a fraction
    of the high dose, rounded to 0.05 and limited to the calibrated range.
    """
    is_calibrated_volume = _CALIBRATED_VOLUMES_CC[0] <= metric.level <= _CALIBRATED_VOLUMES_CC[-1]
    if metric.kind == DvhMetricKind.DOSE_AT_VOLUME_CC and not is_calibrated_volume:
        volume_percent = 100 * metric.level / max(structure.volume_cc, metric.level, 1e-9)
        metric = replace(metric, kind=DvhMetricKind.DOSE_AT_VOLUME_PERCENT, level=volume_percent)
    kind = format_factor_kind("target" if comparison.is_treated_target(structure) else "organ", metric)
    if metric.is_dose:
        return kind, metric.level
    dose_fraction = round(20 * metric.level / comparison.high_dose_gy) / 20
    return kind, min(max(dose_fraction, _CALIBRATED_DOSE_FRACTIONS[0]), _CALIBRATED_DOSE_FRACTIONS[-1])


def _get_floor(comparison: DoseComparison, structure: StructureDose, result: DvhMetricResult) -> float:
    """Return the uncertainty scale of a metric that the bound CTs do not change."""
    return _FLOOR_FRACTION * get_metric_scale(result.unit, comparison.high_dose_gy, structure.volume_cc)
