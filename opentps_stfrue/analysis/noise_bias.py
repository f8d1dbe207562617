"""Correction of the bias that Monte Carlo noise gives a dose-volume histogram (DVH).

Noise widens the distribution of a structure's voxel doses, which lowers D95 and raises D2.
"""

import math

import numpy as np

from opentps_stfrue.dose.statistical_uncertainty import (
    DoseStatistic,
    get_batch_halves,
    get_half_variance_ratio,
    sample_estimator_errors,
)

_MAX_VOXEL_COUNT = 4000


def estimate_quantile_bias(batch_doses_gy: np.ndarray) -> np.ndarray:
    """Estimate how far noise has moved each quantile of a structure's dose.

    The squared distance of a quantile from the median grows linearly with the noise variance: exactly for a normal
    distribution, and to first order for any other. Halves of the batches have twice the variance, so the line through
    both can be extrapolated to no noise (simulation extrapolation: Cook and Stefanski, 1994).

    Args:
        batch_doses_gy: [batch, point], where each of at least two batches estimates the whole dose.

    Returns:
        The bias of each dose in ascending order, in Gy.
    """
    halves = np.unique(np.concatenate(get_batch_halves(len(batch_doses_gy))), axis=0)
    variance_ratio = get_half_variance_ratio(len(batch_doses_gy))

    def extrapolate_to_zero_noise(full_value: np.ndarray, half_value: np.ndarray) -> np.ndarray:
        return (variance_ratio * full_value - half_value) / (variance_ratio - 1)

    full_gy = np.sort(batch_doses_gy.mean(axis=0, dtype=float))
    half_gy = np.mean([np.sort(batch_doses_gy[half].mean(axis=0, dtype=float)) for half in halves], axis=0)
    full_median_gy = np.median(full_gy)
    half_median_gy = np.median(half_gy)
    median_gy = extrapolate_to_zero_noise(full_median_gy, half_median_gy)
    squared_distance = extrapolate_to_zero_noise((full_gy - full_median_gy) ** 2, (half_gy - half_median_gy) ** 2)
    distance_gy = np.sqrt(squared_distance.clip(0)) * np.sign(full_gy - full_median_gy)
    return full_gy - np.sort(median_gy + distance_gy).clip(0)


def sample_correction_errors(batch_doses_gy: np.ndarray, statistic: DoseStatistic) -> np.ndarray:
    """Sample the statistical error that the removal of the bias adds to `statistic` of the doses [batch, voxel].

    The samples match those of `sample_statistic_errors` split by split. Their cost grows quickly with the voxel count,
    so a large structure is thinned out, and its errors are scaled by the square root of the fraction that remains.
    """
    stride = math.ceil(batch_doses_gy.shape[1] / _MAX_VOXEL_COUNT)

    def compute_correction(half_doses_gy: np.ndarray) -> np.ndarray:
        return statistic(remove_batch_bias(half_doses_gy)) - statistic(half_doses_gy.mean(axis=0))

    return sample_estimator_errors(batch_doses_gy[:, ::stride], compute_correction) / math.sqrt(stride)


def remove_batch_bias(batch_doses_gy: np.ndarray) -> np.ndarray:
    """Return the mean of the doses [batch, point] without the bias of their noise, in no particular order."""
    dose_gy = batch_doses_gy.mean(axis=0)
    has_noise = len(batch_doses_gy) > 1 and dose_gy.size
    return remove_quantile_bias(dose_gy, estimate_quantile_bias(batch_doses_gy)) if has_noise else dose_gy


def remove_quantile_bias(dose_gy: np.ndarray, bias_gy: np.ndarray) -> np.ndarray:
    """Subtract from `dose_gy` the bias of each quantile, as `estimate_quantile_bias` returns it.

    The result is in no particular order. It is rescaled to the mean of `dose_gy`, because noise does not bias the mean.
    """
    if not (dose_gy.size and bias_gy.any()):
        return dose_gy
    sorted_gy = np.sort(dose_gy)
    quantiles = np.linspace(0, 1, len(dose_gy))
    corrected_gy = (sorted_gy - np.interp(quantiles, np.linspace(0, 1, len(bias_gy)), bias_gy)).clip(0)
    if not corrected_gy.any():
        return dose_gy
    return corrected_gy * (sorted_gy.mean(dtype=float) / corrected_gy.mean())
