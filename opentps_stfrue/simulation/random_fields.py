"""Spatially correlated random fields."""

import numpy as np


def generate_smooth_noise(shape: tuple[int, ...], scale_voxels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a float32 Gaussian random field with a standard deviation of about 1.

    Independent values on knots that are `scale_voxels` apart along each axis are interpolated with Gaussian weights.
    """
    knot_counts = np.ceil(np.array(shape) / scale_voxels).astype(int) + 2
    field = rng.standard_normal(knot_counts).astype("f4")
    for axis, size in enumerate(shape):
        knot_indices = np.arange(field.shape[axis])
        knot_distances = np.arange(size)[:, None] / scale_voxels[axis] + 0.5 - knot_indices
        weights = np.exp(-(knot_distances**2) / 0.8)
        weights /= np.linalg.norm(weights, axis=1, keepdims=True)  # This preserves the variance.
        field = np.moveaxis(np.tensordot(weights.astype("f4"), field, (1, axis)), 0, axis)
    return field
