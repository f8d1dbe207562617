"""Conformal risk control with the miscoverage loss (the paper's section 2.2).

An interval grows with a whole-numbered threshold λ. The score of a voxel is the smallest λ at which its interval
includes the true value. The loss of a sample, which is a slice or a patient, is the fraction of its voxels whose score
exceeds λ, so the bound B of the loss is 1. Calibration selects the smallest λ at which the expected loss of a new
sample is at most α.

"The paper" is STF-RUE, the publication that this package implements (see docs/paper.md).
"""

from collections import defaultdict
from fractions import Fraction

import numpy as np

from opentps_stfrue.conformal.intervals import TISSUE_LOWER_LIMITS_HU, IntervalRule, ScanErrors
from opentps_stfrue.conformal.sample_size import parse_alpha, require_patient_count

RADIUS_OFFSET_HU = 8.0
"""Added to each heuristic radius before it is scaled, so that a radius near zero cannot cause a huge factor."""

FACTOR_STEP = 0.01
"""The resolution of a calibrated scale factor: the factor is λ times this step."""


class MiscoverageLoss:
    """The total loss of the calibration samples as a function of λ, stored as a weighted histogram of scores."""

    def __init__(self) -> None:
        self._histogram: np.ndarray = np.zeros(1)

    @property
    def sample_count(self) -> Fraction:
        """The total weight of the added samples that had at least one score."""
        return Fraction(self._histogram.sum()).limit_denominator(10_000)

    def add_scores(self, scores: np.ndarray, weight: float) -> None:
        """Add the one-dimensional `scores` of one sample, which together count as `weight` samples."""
        if scores.size:
            histogram = np.bincount(np.ceil(scores).clip(0).astype(np.intp)) * (weight / scores.size)
            shorter, longer = sorted((self._histogram, histogram), key=len)
            longer[: len(shorter)] += shorter
            self._histogram = longer

    def find_threshold(self, alpha: float, sample_count: Fraction | int, unit_size: Fraction | int = 1) -> int:
        """Return inf{λ ≥ 0: n / (n + m) R(λ) + B m / (n + m) ≤ α}, where R is the mean loss.

        n is `sample_count`. m is `unit_size`, the number of samples that form one exchangeable unit. If n is too small
        for any λ, as for a tissue that few patients have, return the λ that covers all scores.
        """
        max_total_loss = max(float(parse_alpha(alpha) * (sample_count + unit_size) - unit_size), 0)
        total_losses = np.append(np.cumsum(self._histogram[:0:-1])[::-1], 0)  # At each λ: the weight above it.
        return int(np.argmax(total_losses <= max_total_loss * (1 + 1e-12)))


class SliceRiskCalibrator:
    """The paper's PW-CRC, or PW-CRC-ADJ if `adjusted`: each slice is a sample, and λ HU are added to both radii."""

    def __init__(self, adjusted: bool) -> None:
        self._is_adjusted = adjusted
        self._slice_count = 0
        self._loss = MiscoverageLoss()

    def add_scan(self, errors: ScanErrors) -> None:
        """Add each slice that has a voxel of the coverage mask as one sample."""
        scores = np.maximum(-errors.error_hu - errors.lower_radius_hu, errors.error_hu - errors.upper_radius_hu)
        for slice_scores, slice_mask in zip(scores, errors.coverage_mask, strict=True):
            self._loss.add_scores(slice_scores[slice_mask], 1.0)
            self._slice_count += bool(slice_mask.any())

    def fit_rule(self, alpha: float, patient_count: int) -> IntervalRule:
        """Fit the margin. If adjusted, the exchangeable unit is the mean number of slices per patient."""
        require_patient_count(patient_count, alpha)
        unit_size = Fraction(self._slice_count, patient_count) if self._is_adjusted else 1
        return IntervalRule(1.0, float(self._loss.find_threshold(alpha, self._slice_count, unit_size)))


class PatientRiskCalibrator:
    """Risk control in which each patient is one sample, whatever their number of scans and slices.

    If `adaptive`, λ scales the heuristic radii, and each tissue class also gets its own λ. Otherwise λ is one margin in
    HU, and the heuristic radii are ignored.
    """

    def __init__(self, adaptive: bool) -> None:
        self._is_adaptive = adaptive
        self._region_losses: dict[int, MiscoverageLoss] = defaultdict(MiscoverageLoss)
        self._tissue_losses = [MiscoverageLoss() for _ in TISSUE_LOWER_LIMITS_HU]

    def add_scan(self, errors: ScanErrors) -> None:
        """Add the scan's scores to the loss of each of its regions and tissue classes."""
        scores = np.abs(errors.error_hu, dtype="f4")
        if self._is_adaptive:
            radius_hu = np.where(errors.error_hu < 0, errors.lower_radius_hu, errors.upper_radius_hu)
            scores /= (radius_hu + np.float32(RADIUS_OFFSET_HU)) * FACTOR_STEP
        for region_index, region_mask in enumerate((errors.coverage_mask, *errors.additional_masks)):
            self._region_losses[region_index].add_scores(scores[region_mask], errors.scan_weight)
        if self._is_adaptive and errors.tissue_classes is not None:
            scores = scores[errors.coverage_mask]
            tissue_classes = errors.tissue_classes[errors.coverage_mask]
            for tissue_class, loss in enumerate(self._tissue_losses):
                loss.add_scores(scores[tissue_classes == tissue_class], errors.scan_weight)

    def fit_rule(self, alpha: float, patient_count: int) -> IntervalRule:
        """Fit the smallest λ that controls the risk in every region. A tissue's λ counts the patients that have it."""
        require_patient_count(patient_count, alpha)
        threshold = max(loss.find_threshold(alpha, patient_count) for loss in self._region_losses.values())
        if not self._is_adaptive:
            return IntervalRule(0.0, float(threshold))
        threshold = max(threshold, 1)
        factor = round(threshold * FACTOR_STEP, 2)
        tissue_multipliers = tuple(
            max(loss.find_threshold(alpha, loss.sample_count) / threshold, 1.0) for loss in self._tissue_losses
        )
        return IntervalRule(factor, factor * RADIUS_OFFSET_HU, tissue_multipliers)
