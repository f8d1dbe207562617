"""Deciding whether a changed dose has enough histories."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from opentps_stfrue.dose.distribution import MIN_TISSUE_HU, DoseDistribution
from opentps_stfrue.dose.engines.base import MonitoredRegion
from opentps_stfrue.dose.statistical_uncertainty import compute_root_mean_square, sample_statistic_errors
from opentps_stfrue.imaging.grid import get_array_view, get_mask_array, resample_image

MAX_CHANGE_ERROR = 0.003
"""The standard error allowed in the change of a target's D95 or an organ's Dmean, relative to the high dose."""

MAX_OWN_VOXEL_NOISE = 0.022
"""The relative noise that a dose may add to its reference's in a high-dose voxel. It limits the bias of a DVH."""

_compute_d95 = partial(np.percentile, q=5)


class StoppingRule:
    """Measures the noise of changes from `reference`. Without a target in `regions`, the high-dose region is one."""

    def __init__(self, reference: DoseDistribution, regions: Sequence[MonitoredRegion]) -> None:
        self._high_dose_voxels = np.flatnonzero(reference.find_high_dose_region())
        self._high_dose_gy = reference.high_dose_gy if self._high_dose_voxels.size else 0.0
        is_tissue = get_array_view(reference.ct) > MIN_TISSUE_HU
        self._regions = [
            (voxels, region.is_target)
            for region in regions
            if (voxels := np.flatnonzero(get_mask_array(resample_image(region.mask, reference.ct)) & is_tissue)).size
        ]
        if self._high_dose_voxels.size and not any(is_target for _, is_target in self._regions):
            self._regions.append((self._high_dose_voxels, True))
        self._reference_errors_gy = self._sample_metric_errors(reference.batches)

    def compute_variance_ratio(self, batches: np.ndarray, own_variance: np.ndarray) -> float:
        """Return the largest ratio of a variance to its limit. The dose `batches` are precise enough if it is ≤ 1.

        Args:
            own_variance: The variance of each voxel, without the part that comes from the reference.
        """
        if not self._high_dose_gy:
            return 0.0
        errors_gy = self._sample_metric_errors(batches)
        # Where the doses are uncorrelated, more histories cannot reduce the reference's share of the change's error.
        reducible_errors_gy = np.minimum(
            compute_root_mean_square(errors_gy - self._reference_errors_gy), compute_root_mean_square(errors_gy)
        )
        metric_ratio = (reducible_errors_gy.max() / MAX_CHANGE_ERROR) ** 2
        voxel_ratio = own_variance.take(self._high_dose_voxels).mean() / MAX_OWN_VOXEL_NOISE**2
        return float(max(metric_ratio, voxel_ratio)) / self._high_dose_gy**2

    def _sample_metric_errors(self, batches: np.ndarray) -> np.ndarray:
        """Return samples [split, region] of the error in D95 of each target and in Dmean of each other region."""
        errors_gy = []
        for voxels, is_target in self._regions:
            doses_gy = batches.reshape(len(batches), -1).take(voxels, axis=1)
            if is_target:
                errors_gy.append(sample_statistic_errors(doses_gy, _compute_d95))
            else:
                errors_gy.append(sample_statistic_errors(doses_gy.mean(axis=1, keepdims=True), np.mean))
        return np.transpose(errors_gy)
