"""Where straight lines enter and leave a voxel grid. Unlike `ray_tracing`, this module does not import numba."""

import numpy as np


def intersect_rays_with_grid(
    starts: np.ndarray, steps: np.ndarray, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of t at which each line `start + t * step` enters and leaves a grid of `shape`.

    `starts` and `steps` are [line, axis], in voxel indices. If a line misses the grid, its exit precedes its entry.
    """
    steps = np.where(np.abs(steps) < 1e-12, 1e-12, steps)
    lower_face_t = (-0.5 - starts) / steps
    upper_face_t = (np.array(shape) - 0.5 - starts) / steps
    return np.minimum(lower_face_t, upper_face_t).max(axis=1), np.maximum(lower_face_t, upper_face_t).min(axis=1)
