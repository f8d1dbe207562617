"""A coarse grid whose cells are blocks of whole voxels, and fast filters on it. Arrays are [z, y, x]."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from opentps_stfrue.imaging.arrays import compute_block_means, compute_block_shape, get_neighbour_slices


@dataclass(frozen=True)
class CellGrid:
    """A partition of a volume into cells.

    Attributes:
        shape: The shape of the volume, in voxels.
        block_shape: The shape of one cell, in voxels.
        spacing_mm: The size of one cell.
    """

    shape: tuple[int, ...]
    block_shape: np.ndarray
    spacing_mm: np.ndarray

    @classmethod
    def from_volume(cls, shape: tuple[int, ...], voxel_spacing_mm: np.ndarray, max_cell_mm: float) -> Self:
        """Return the grid of the largest cells that fit in `max_cell_mm`. A cell has at least one voxel."""
        block_shape = compute_block_shape(shape, voxel_spacing_mm, max_cell_mm)
        return cls(shape, block_shape, voxel_spacing_mm * block_shape)

    @property
    def cell_cc(self) -> float:
        """The volume of one cell in cm³."""
        return float(self.spacing_mm.prod()) / 1000

    def average(self, volume: np.ndarray) -> np.ndarray:
        """Return the mean of `volume` in each cell."""
        return compute_block_means(volume, self.block_shape)

    def sample(self, volume: np.ndarray) -> np.ndarray:
        """Return the value of the first voxel of each cell."""
        return volume[tuple(slice(None, None, size) for size in self.block_shape)]

    def expand(self, cells: np.ndarray) -> np.ndarray:
        """Return a volume in which each voxel has the value of its cell."""
        for axis in (2, 1, 0):
            cells = cells.take(np.arange(self.shape[axis]) // self.block_shape[axis], axis)
        return cells

    def blur(self, cells: np.ndarray, sigma_mm: float, in_plane: bool = False) -> np.ndarray:
        """Apply a Gaussian filter. A wide one runs on larger blocks, so its cost does not grow with `sigma_mm`."""
        sigma = sigma_mm / self.spacing_mm * (not in_plane, 1, 1)
        block_shape = np.clip((sigma / 1.5).astype(int), 1, cells.shape)
        if (block_shape == 1).all():
            return ndimage.gaussian_filter(cells.astype("f4", copy=False), sigma, mode="nearest", truncate=2.5)
        coarse = compute_block_means(cells, block_shape)
        coarse = ndimage.gaussian_filter(coarse, sigma / block_shape, mode="nearest", truncate=3)
        return interpolate_blocks(coarse, block_shape, cells.shape)


def interpolate_blocks(coarse: np.ndarray, block_shape: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Interpolate `coarse`, which has one value for each block of `block_shape` elements, linearly to `shape`."""
    for axis in np.flatnonzero(block_shape > 1)[::-1]:
        fractional_index = ((np.arange(shape[axis], dtype="f4") + 0.5) / int(block_shape[axis]) - 0.5).clip(0)
        index = fractional_index.astype(int)
        weight = (fractional_index % 1).reshape(-1, *[1] * (2 - axis))
        coarse = coarse.take(index, axis) * (1 - weight) + coarse.take(index + 1, axis, mode="clip") * weight
    return coarse


def filter_maximum(values: np.ndarray) -> np.ndarray:
    """Return the maximum of each 3 × 3 × 3 neighbourhood, several times faster than SciPy's general filter."""
    for axis in range(values.ndim):
        following, preceding = get_neighbour_slices(axis)
        source = values
        values = source.copy()
        np.maximum(values[following], source[preceding], out=values[following])
        np.maximum(values[preceding], source[following], out=values[preceding])
    return values
