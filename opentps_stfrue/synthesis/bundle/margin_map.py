"""Bounds with one margin for each pixel position, as the per-pixel conformal methods produce them.

A margin is the half-width of a voxel's HU interval, and a margin map holds one for each in-plane position. A position
is measured from the centre of the body that the CBCT shows, so scans of any size share one map.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class PixelGrid:
    """The pixel positions of an axial slice.

    Attributes:
        shape: The number of rows and columns.
        centre: The (y, x) index from which positions are measured.
        zoom: The height and width of a pixel, in pixels of the margin map.
    """

    shape: tuple[int, ...]
    centre: tuple[int, ...]
    zoom: tuple[float, ...] = (1.0, 1.0)

    @classmethod
    def create_square(cls, size: int) -> Self:
        """Create the grid of a margin map with `size` rows and columns."""
        return cls((size, size), (size // 2, size // 2))

    def resample(self, array: np.ndarray, target: "PixelGrid", fill_value: float) -> np.ndarray:
        """Resample `array` [..., y, x] from this grid to `target` by nearest neighbour, padded with `fill_value`."""
        for axis in (-2, -1):
            offsets = (np.arange(target.shape[axis]) - target.centre[axis]) * target.zoom[axis] / self.zoom[axis]
            indices = np.rint(offsets).astype(int) + self.centre[axis]
            array = array.take(indices, axis, mode="clip")
            np.moveaxis(array, axis, 0)[(indices < 0) | (indices >= self.shape[axis])] = fill_value
        return array


@dataclass(frozen=True)
class MarginMap:
    """The calibrated margin of each pixel position. Both arrays are square [y, x].

    Attributes:
        margin_hu: The distance from the synthetic CT to each of its bounds.
        calibrated_mask: The positions at which any calibration patient had a voxel that counted in the coverage.
            Elsewhere the margin is that of air, and too small for tissue.
    """

    margin_hu: np.ndarray
    calibrated_mask: np.ndarray

    def resample_margins(self, grid: PixelGrid) -> np.ndarray:
        """Return the margins on `grid`. Positions outside the map get its largest margin."""
        return PixelGrid.create_square(len(self.calibrated_mask)).resample(self.margin_hu, grid, self.margin_hu.max())

    def compute_uncalibrated_fraction(self, body: np.ndarray, grid: PixelGrid) -> float:
        """Return the fraction of the mask `body`, which is on `grid`, that lies outside `calibrated_mask`."""
        is_calibrated = PixelGrid.create_square(len(self.calibrated_mask)).resample(self.calibrated_mask, grid, False)
        return float((body & ~is_calibrated).sum() / max(body.sum(), 1))
