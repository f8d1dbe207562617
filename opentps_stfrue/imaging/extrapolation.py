"""Smooth extrapolation of a field beyond the region in which it is known."""

import numpy as np
from scipy import ndimage

from opentps_stfrue.imaging.arrays import compute_block_means
from opentps_stfrue.imaging.cells import interpolate_blocks

_BLOCK_SHAPE = np.array([2, 2, 2])

_MIN_KNOWN_FRACTION = 0.05
"""A block that has less known weight than this takes part of its value from the next coarser level."""


def extrapolate_smoothly(values: np.ndarray, is_known: np.ndarray, level_count: int) -> np.ndarray:
    """Continue `values` [z, y, x] outside `is_known`, by the pull-push algorithm (Gortler et al., 1996).

    A voxel takes the mean of the known values at the finest scale that has some. Each of `level_count` levels doubles
    the scale, and the result fades to 0 a few times `2 ** level_count` voxels from `is_known`.
    """
    return _fill_from_coarser_level(np.where(is_known, values, 0).astype("f4"), is_known.astype("f4"), level_count)


def _fill_from_coarser_level(weighted_values: np.ndarray, weights: np.ndarray, level_count: int) -> np.ndarray:
    if not level_count:
        return weighted_values
    coarse_values, coarse_weights = (
        ndimage.gaussian_filter(compute_block_means(array, _BLOCK_SHAPE), 0.4, mode="nearest", radius=1)
        for array in (weighted_values, weights)
    )
    gain = 1 / coarse_weights.clip(_MIN_KNOWN_FRACTION)
    coarse = _fill_from_coarser_level(coarse_values * gain, coarse_weights * gain, level_count - 1)
    return weighted_values + (1 - weights) * interpolate_blocks(coarse, _BLOCK_SHAPE, weights.shape)
