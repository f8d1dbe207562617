"""Split conformal prediction at each pixel position (the paper's section 2.2).

Each slice is a sample, and its score at a pixel position is the absolute error there. The margin of that position is
an order statistic of its scores.

"The paper" is STF-RUE, the publication that this package implements (see docs/paper.md).
"""

import math
from fractions import Fraction

import numpy as np

from opentps_stfrue.conformal.intervals import MAX_RADIUS_HU, IntervalRule, ScanErrors
from opentps_stfrue.conformal.sample_size import parse_alpha, require_patient_count


class PixelQuantileCalibrator:
    """The paper's PW-SCP, or PW-SCP-ADJ if `adjusted`. All scans must have the same number of rows and columns.

    Scores are whole HU, so a histogram for each pixel gives the exact order statistic. The histograms are
    [score, y, x] and count in 8 bits. Overflows are counted in a second array, which takes memory only where it is
    written: at the few scores that are frequent.
    """

    def __init__(self, adjusted: bool) -> None:
        self._is_adjusted = adjusted
        self._slice_count = 0
        self._max_score = 0
        self._counts = np.zeros(0, "u1")
        self._overflow_counts = np.zeros(0, "u2")

    def add_scan(self, errors: ScanErrors) -> None:
        """Add all pixels of each slice that has a voxel of the coverage mask."""
        if not self._counts.size:
            self._counts = np.zeros((MAX_RADIUS_HU + 1, *errors.error_hu.shape[1:]), "u1")
            self._overflow_counts = np.zeros(self._counts.shape, "u2")
        counts = self._counts.ravel()
        overflow_counts = self._overflow_counts.ravel()
        pixel_indices = np.arange(self._counts[0].size)
        for z in np.flatnonzero(errors.coverage_mask.any(axis=(1, 2))):
            scores = np.ceil(np.abs(errors.error_hu[z])).astype(np.intp).ravel()
            bins = scores * len(pixel_indices) + pixel_indices
            counts[bins] += 1
            overflow_counts[bins[counts[bins] == 0]] += 1
            self._slice_count += 1
            self._max_score = max(self._max_score, int(scores.max()))

    def fit_rule(self, alpha: float, patient_count: int) -> IntervalRule:
        """Take the ⌈(1 − α)(n + m)⌉-th smallest of each pixel's n scores as its margin.

        m is 1 or, if adjusted, the mean number of slices per patient.
        """
        require_patient_count(patient_count, alpha)
        unit_size = Fraction(self._slice_count, patient_count) if self._is_adjusted else 1
        rank = math.ceil((1 - parse_alpha(alpha)) * (self._slice_count + unit_size))
        cumulative_counts = np.zeros(self._counts.shape[1:], "i4")
        margin_hu = np.zeros(self._counts.shape[1:], "i4")
        for score in range(self._max_score):
            cumulative_counts += self._counts[score] + np.int32(256) * self._overflow_counts[score]
            margin_hu += cumulative_counts < rank
        return IntervalRule(0.0, margin_hu.astype("f4"))
