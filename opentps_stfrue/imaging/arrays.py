"""Operations on volumes as plain [z, y, x] arrays. This module does not import SimpleITK, which training lacks."""

from collections.abc import Callable, Sequence

import numpy as np

from opentps_stfrue.runtime.parallel import map_in_threads

AIR_HU = -1000.0

type Box = tuple[slice, ...]
"""A rectangular region of a volume, as one slice per axis in [z, y, x] order."""


def find_bounding_box(mask: np.ndarray, margin: Sequence[float] | np.ndarray | float = 0) -> Box:
    """Return the smallest box around a nonempty `mask`, enlarged by `margin` voxels and clipped to the array."""
    box = []
    for axis, axis_margin in enumerate(np.ceil(np.broadcast_to(margin, mask.ndim)).astype(int)):
        other_axes = tuple(other_axis for other_axis in range(mask.ndim) if other_axis != axis)
        indices = np.flatnonzero(mask.any(axis=other_axes))
        start = max(indices[0] - axis_margin, 0)
        stop = min(indices[-1] + 1 + axis_margin, mask.shape[axis])
        box.append(slice(int(start), int(stop)))
    return tuple(box)


def compute_block_shape(shape: Sequence[int], spacing_mm: np.ndarray, max_block_mm: float) -> np.ndarray:
    """Return how many whole voxels fit in `max_block_mm` along each axis: at least 1, and at most `shape`."""
    return np.clip((max_block_mm / spacing_mm + 1e-3).astype(int), 1, shape)


def compute_block_means(array: np.ndarray, block_shape: np.ndarray) -> np.ndarray:
    """Return the float32 mean of each block of `block_shape` voxels. An incomplete block repeats its last voxel."""
    for axis, block_size in enumerate(block_shape):
        block_starts = np.arange(0, array.shape[axis], block_size)
        total = array.take(block_starts, axis).astype("f4", copy=False)
        for offset in range(1, block_size):
            total += array.take(block_starts + offset, axis, mode="clip")
        array = total / np.float32(block_size)
    return array


def map_slices(function: Callable[[np.ndarray], np.ndarray], volume: np.ndarray) -> np.ndarray:
    """Apply `function` to each slice of `volume` in threads, and return a float32 volume of the same shape.

    This is faster than one call on the volume, because the temporary arrays of a slice fit in the processor's cache.
    """
    result = np.empty(volume.shape, "f4")
    map_in_threads(lambda z: np.copyto(result[z], function(volume[z])), range(len(volume)))
    return result


def find_constant_slices(values: np.ndarray) -> np.ndarray:
    """Return, for each slice, whether all of its values are equal."""
    return values.min(axis=(1, 2)) == values.max(axis=(1, 2))


def find_centre_yx(mask: np.ndarray) -> tuple[int, int]:
    """Return the row and column at the centre of the bounding box of a nonempty `mask`."""
    _, rows, columns = find_bounding_box(mask)
    return (rows.start + rows.stop) // 2, (columns.start + columns.stop) // 2


def get_neighbour_slices(axis: int) -> tuple[Box, Box]:
    """Return the index of all elements but the first along `axis`, and the index of their preceding neighbours."""
    leading_axes = (slice(None),) * axis
    return (*leading_axes, slice(1, None)), (*leading_axes, slice(None, -1))
