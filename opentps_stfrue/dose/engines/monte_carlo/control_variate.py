"""Reducing the noise of a changed dose with a precise reference dose, by the method of control variates.

The *baseline* is the reference's scenario, simulated with the same few histories as the changed dose. The reference
minus the baseline has the expected value zero, so adding any multiple of it to the changed dose gives no bias. It
removes the noise that the changed dose shares with the baseline. No dose is smoothed, so no distal edge moves.
"""

import numpy as np
from scipy import ndimage

_WINDOW_VOXELS = 5
"""The weights are estimated over a cube of this size, so that they hardly depend on one voxel's noise."""


def apply_control_variate(
    batches: np.ndarray, baseline: np.ndarray, reference: np.ndarray, shift_voxels: np.ndarray
) -> np.ndarray:
    """Add `weight × (reference − baseline)` to `batches`. All three arrays are [batch, z, y, x].

    The weight is the local regression coefficient of `batches` on `baseline`. It is 1 where the anatomy is unchanged,
    which reproduces the reference exactly, and 0 where the two have no tracks in common.

    Args:
        shift_voxels: The (z, y, x) displacement of the beams from the reference's, by which the noise has moved too.

    Returns:
        The part of each voxel's variance that more histories would reduce, which leaves out the reference's.
    """
    dose_mean = batches.mean(axis=0)
    baseline_mean = baseline.mean(axis=0)
    covariance = np.zeros_like(dose_mean)
    variance = np.zeros_like(dose_mean)
    dose_variance = np.zeros_like(dose_mean)
    for batch, baseline_batch in zip(batches, baseline, strict=True):
        baseline_error = _shift_array(baseline_batch - baseline_mean, shift_voxels)
        dose_error = batch - dose_mean
        covariance += baseline_error * dose_error
        dose_variance += dose_error * dose_error
        variance += baseline_error * baseline_error
    local_covariance, local_variance = (ndimage.uniform_filter(sums, _WINDOW_VOXELS) for sums in (covariance, variance))
    # Where the baseline has no tracks, its variance is 0, and the reference's rare tracks are the best estimate.
    has_tracks = local_variance > np.finfo("f4").eps ** 2 * variance.max()
    weights = np.divide(local_covariance, local_variance, out=np.ones_like(variance), where=has_tracks).clip(0, 1)
    for batch, baseline_batch, reference_batch in zip(batches, baseline, reference, strict=True):
        batch += weights * _shift_array(reference_batch - baseline_batch, shift_voxels)
    batches[:, batches.sum(axis=0) < 0] = 0
    return (dose_variance - weights * (2 * covariance - weights * variance)) / (len(batches) * (len(batches) - 1))


def _shift_array(values: np.ndarray, shift_voxels: np.ndarray) -> np.ndarray:
    """Shift `values` with linear interpolation. They wrap around at the faces, which keeps their mean at zero."""
    for axis in np.flatnonzero(shift_voxels):
        whole_voxels, fraction = divmod(float(shift_voxels[axis]), 1)
        values = np.roll(values, int(whole_voxels), axis)
        values = (1 - fraction) * values + fraction * np.roll(values, 1, axis)
    return values
