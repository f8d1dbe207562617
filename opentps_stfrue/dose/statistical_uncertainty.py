"""The statistical uncertainty of a dose that a stochastic engine calculated in batches.

A batch is an independent simulation that estimates the whole dose. The error of any statistic of the dose, such as a
DVH metric, is estimated by splitting the batches into two halves and comparing the statistic between the halves.
"""

from collections.abc import Callable
from functools import cache
from math import sqrt

import numpy as np

DEFAULT_BATCH_COUNT = 12
"""The batch count whose splits are orthogonal, so that they estimate an error most precisely."""

TARGET_RELATIVE_NOISE = 0.01
"""The standard error of a high-dose voxel, relative to its dose, that the default number of primaries achieves."""

_SPLIT_COUNT = 11
_PLACKETT_BURMAN_GENERATOR = (1, 1, 0, 1, 1, 1, 0, 0, 0, 1, 0)

type DoseStatistic = Callable[[np.ndarray], np.ndarray]
"""A function that reduces the doses of a region's voxels to one or several numbers."""


@cache
def get_batch_halves(batch_count: int) -> np.ndarray:
    """Return eleven splits of the batches into two halves, as a read-only boolean array [half, split, batch].

    Twelve batches get Plackett and Burman's design, whose splits are independent of each other. Any other count gets
    pseudo-random splits. These are the same on every call, because the errors of two doses that share their noise are
    subtracted split by split.

    With an odd count, each split omits one batch. Noise biases a percentile, so halves of unequal size would differ
    systematically, and that difference would be mistaken for a statistical error.
    """
    if batch_count < 2:
        raise ValueError(f"batch_count is {batch_count}. Expected at least 2.")
    if batch_count == DEFAULT_BATCH_COUNT:
        design = np.array([[0, *np.roll(_PLACKETT_BURMAN_GENERATOR, shift)] for shift in range(_SPLIT_COUNT)], bool)
        halves = np.array([design, ~design])
    else:
        rng = np.random.default_rng(0)
        ranks = np.array([rng.permutation(batch_count) for _ in range(_SPLIT_COUNT)])
        half_count = batch_count // 2
        halves = np.array([ranks < half_count, ranks >= batch_count - half_count])
    halves.flags.writeable = False
    return halves


def get_half_variance_ratio(batch_count: int) -> float:
    """Return the noise variance of a half, relative to that of all batches. It is 2 for an even `batch_count`."""
    return batch_count / (batch_count // 2)


def sample_statistic_errors(batch_doses_gy: np.ndarray, statistic: DoseStatistic) -> np.ndarray:
    """Sample the statistical error of `statistic`, evaluated on the mean of the batches.

    Args:
        batch_doses_gy: The doses [batch, voxel].
        statistic: The function of the voxel doses whose error is sampled.

    Returns:
        One error for each split, along the first axis. A single batch has no noise, and gives one error of zero.
    """
    if len(batch_doses_gy) == 1:
        return np.zeros_like([statistic(batch_doses_gy[0, :1])])
    return sample_estimator_errors(batch_doses_gy, lambda half_doses_gy: statistic(half_doses_gy.mean(axis=0)))


def sample_estimator_errors(batch_doses_gy: np.ndarray, estimator: DoseStatistic) -> np.ndarray:
    """Sample the statistical error of `estimator`, which takes the doses [batch, voxel] of some of the batches."""
    batch_count = len(batch_doses_gy)
    first_values, second_values = (
        np.array([estimator(batch_doses_gy[half]) for half in halves]) for halves in get_batch_halves(batch_count)
    )
    # The variance of the difference is the sum of the variances of the two halves.
    return (first_values - second_values) / sqrt(2 * get_half_variance_ratio(batch_count))


def compute_relative_noise(batch_doses_gy: np.ndarray) -> float:
    """Return the root-mean-square standard error of a voxel, relative to the mean of the doses [batch, voxel]."""
    doses_gy = batch_doses_gy.astype(float)
    return float(np.sqrt(doses_gy.var(axis=0, ddof=1).mean() / len(doses_gy)) / doses_gy.mean())


def compute_root_mean_square(errors: np.ndarray) -> np.ndarray:
    """Reduce samples of an error, along the first axis, to a standard error."""
    return np.sqrt(np.mean(np.square(errors), axis=0))
