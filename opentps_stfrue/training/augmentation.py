"""Random affine transforms of a slice, for data augmentation and for the paper's perturbation of the priors.

The priors are the body and bone masks that the network receives.

"The paper" is STF-RUE, the publication that this package implements (see docs/paper.md).
"""

import numpy as np


def draw_affine(
    rng: np.random.Generator, size: float, max_rotation_deg: float, max_shift: float, max_scale: float
) -> np.ndarray:
    """Draw a 2 × 3 matrix that maps (y, x, 1) about a slice's centre. Each parameter is uniform within ± its maximum.

    `max_shift` is a fraction of `size`, the slice's side in pixels. `max_scale` is the relative change of size.
    """
    limits = (np.radians(max_rotation_deg), max_scale, max_shift * size, max_shift * size)
    angle, scale, shift_y, shift_x = rng.uniform(-1, 1, 4) * limits
    cos = np.cos(angle) / (1 + scale)
    sin = np.sin(angle) / (1 + scale)
    return np.array([[cos, -sin, shift_y], [sin, cos, shift_x]])


def apply_affine(
    image: np.ndarray, matrix: np.ndarray, centre_yx: tuple[int, ...], shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Sample a window of `shape` from `image` [..., y, x], at `centre_yx` + `matrix` × each pixel's (y, x, 1).

    The sampling is by nearest neighbour, because interpolation would smooth the noise that the network must learn.

    Returns:
        The window, and the mask of its pixels that lie inside `image`. The others repeat the edge of `image`.
    """
    y, x = (np.arange(length, dtype="f4") - length // 2 for length in shape)
    rows, columns = (
        np.rint((y_factor * y + shift + centre)[:, None] + x_factor * x).astype(np.intp)
        for (y_factor, x_factor, shift), centre in zip(matrix.tolist(), centre_yx, strict=True)
    )
    height, width = image.shape[-2:]
    flat_indices = rows.clip(0, height - 1) * width + columns.clip(0, width - 1)
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    return image.reshape(*image.shape[:-2], -1).take(flat_indices, axis=-1), is_inside
