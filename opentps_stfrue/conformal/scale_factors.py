"""Scale factors for the intervals of dose metrics, calibrated by conformal risk control over patients.

The half-width of a metric's interval is a heuristic scale times a factor. There is one factor for each kind of metric,
such as the dose to a percentage of a volume, and each level of that kind, such as the 95 of D95%.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from opentps_stfrue.conformal.risk_control import FACTOR_STEP, MiscoverageLoss
from opentps_stfrue.conformal.sample_size import compute_min_patient_count

type ScaleFactors = dict[str, tuple[tuple[float, float], ...]]
"""For each kind of metric, its (level, factor) pairs in ascending order of level."""

_MAX_FACTOR = 1000.0


class FactorScore(NamedTuple):
    """The calibration score of one metric of one structure."""

    kind: str
    level: float
    min_factor: float
    """The smallest factor at which the interval includes the true value."""
    is_sensitive: bool
    """Whether the metric is likely to change at all. The insensitive ones must not hide the misses of the others."""


class FactorCalibrator:
    """Calibrates one factor. The loss of a patient is the fraction of their scores that exceed it."""

    def __init__(self) -> None:
        self._loss = MiscoverageLoss()

    def add_scan(self, min_factors: np.ndarray, scan_weight: float) -> None:
        """Add the scores of one scan. `scan_weight` is one over the number of its patient's scans."""
        self._loss.add_scores((min_factors.clip(max=_MAX_FACTOR) / FACTOR_STEP).round(6), scan_weight)

    def has_enough_patients(self, alpha: float) -> bool:
        """Return whether `fit_factor` can guarantee the miscoverage `alpha`."""
        return self._loss.sample_count >= compute_min_patient_count(alpha)

    def fit_factor(self, alpha: float) -> float:
        """Return the smallest valid factor. With too few patients, return the largest score, without a guarantee."""
        return round(self._loss.find_threshold(alpha, self._loss.sample_count) * FACTOR_STEP, 2)


def calibrate_factors(scans: Iterable[tuple[Sequence[FactorScore], float]], alpha: float) -> ScaleFactors:
    """Calibrate a factor for each kind and level that enough patients have.

    A scan counts as missed if any of its structures is. The factor therefore holds for every named structure, whereas
    an average over structures would let the accurate ones hide the misses of another. The factor must also hold among
    only the scans with a sensitive score. If too few patients have one, the factor covers all of those scores, and is
    at least the factor of the sensitive scores of all kinds together.

    Args:
        scans: The scores of each scan, and its weight: one over the number of its patient's scans.
        alpha: The miscoverage rate.
    """
    calibrators: dict[tuple[str, float], FactorCalibrator] = defaultdict(FactorCalibrator)
    sensitive_calibrators: dict[tuple[str, float], FactorCalibrator] = defaultdict(FactorCalibrator)
    pooled_calibrator = FactorCalibrator()
    for scores, scan_weight in scans:
        score_groups = defaultdict(list)
        for score in scores:
            score_groups[score.kind, score.level].append(score)
        sensitive_maxima = []
        for key, group in score_groups.items():
            calibrators[key].add_scan(np.array([max(score.min_factor for score in group)]), scan_weight)
            sensitive_factors = [score.min_factor for score in group if score.is_sensitive]
            if sensitive_factors:
                sensitive_calibrators[key].add_scan(np.array([max(sensitive_factors)]), scan_weight)
                sensitive_maxima.append(max(sensitive_factors))
        pooled_calibrator.add_scan(np.array(sensitive_maxima), scan_weight)

    factors = defaultdict(list)
    for (kind, level), calibrator in sorted(calibrators.items()):
        if calibrator.has_enough_patients(alpha):
            sensitive_calibrator = sensitive_calibrators[kind, level]
            factor = max(calibrator.fit_factor(alpha), sensitive_calibrator.fit_factor(alpha))
            if not sensitive_calibrator.has_enough_patients(alpha):
                factor = max(factor, pooled_calibrator.fit_factor(alpha))
            factors[kind].append((level, factor))
    return {kind: tuple(pairs) for kind, pairs in factors.items()}


def look_up_factor(factors: ScaleFactors, kind: str, level: float) -> float | None:
    """Return the factor at `level`: between two calibrated levels the larger of theirs, and None outside them."""
    pairs = factors.get(kind, ())
    factors_below = [factor for calibrated_level, factor in pairs if calibrated_level <= level]
    factors_above = [factor for calibrated_level, factor in pairs if calibrated_level >= level]
    return max(factors_below[-1], factors_above[0]) if factors_below and factors_above else None
