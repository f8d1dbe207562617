"""The patient's surroundings in the CBCT, the synthetic CT (sCT) and the network's output, on cells of about 4 mm."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from opentps_stfrue.imaging.arrays import AIR_HU
from opentps_stfrue.imaging.cells import CellGrid, filter_maximum

_CELL_MM = 4.0


@dataclass(frozen=True)
class Surroundings:
    """Cell means as [z, y, x]. Images are in attenuation, which is HU + 1000: air is 0 and water is 1000.

    A voxel is "outside" if it is in the field of view and clear of the patient.

    Attributes:
        grid: The cells.
        cbct: The uncorrected CBCT, including the patient.
        sct: The sCT, including the patient. Its surroundings are still the planning CT's.
        body_fraction: The fraction of each cell that is patient.
        outside_fraction: The fraction of each cell that is outside.
        outside_cbct: The CBCT, with every voxel that is not outside counted as 0.
        outside_sct: The sCT, likewise.
        outside_network: The network's output, likewise.
        has_network: The cells for which the network has an output.
    """

    grid: CellGrid
    cbct: np.ndarray
    sct: np.ndarray
    body_fraction: np.ndarray
    outside_fraction: np.ndarray
    outside_cbct: np.ndarray
    outside_sct: np.ndarray
    outside_network: np.ndarray
    has_network: np.ndarray

    @classmethod
    def from_voxels(
        cls,
        cbct_hu: np.ndarray,
        sct_hu: np.ndarray,
        network_hu: np.ndarray,
        body: np.ndarray,
        outside: np.ndarray,
        has_network: np.ndarray,
        spacing_mm: np.ndarray,
    ) -> Self:
        """Average images and masks that are on one grid of voxels."""
        grid = CellGrid.from_volume(body.shape, spacing_mm, _CELL_MM)

        def average_attenuation(hu: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
            return (grid.average(hu if mask is None else np.where(mask, hu, np.float32(AIR_HU))) - AIR_HU).clip(0)

        return cls(
            grid=grid,
            cbct=average_attenuation(cbct_hu),
            sct=average_attenuation(sct_hu),
            body_fraction=grid.average(body),
            outside_fraction=grid.average(outside),
            outside_cbct=average_attenuation(cbct_hu, outside),
            outside_sct=average_attenuation(sct_hu, outside),
            outside_network=average_attenuation(network_hu, outside),
            has_network=grid.sample(has_network),
        )

    @cached_property
    def outside(self) -> np.ndarray:
        """The mask of the cells with enough outside voxels to compare."""
        return self.outside_fraction > 0.3

    @cached_property
    def device_peak(self) -> np.ndarray:
        """The largest smoothed attenuation of the sCT's devices in each cell and its neighbours."""
        return filter_maximum(self.smooth(self.outside_sct))

    def smooth(self, values: np.ndarray) -> np.ndarray:
        """Blur so that a shell that shifted by 2 mm, or by half a cell, differs from itself by a third of its peak."""
        return self.grid.blur(values, max(3.0, 0.9 * self.grid.spacing_mm[1]))

    def normalise(self, outside_mean: np.ndarray) -> np.ndarray:
        """Convert a mean over whole cells to the mean over their outside voxels."""
        return outside_mean / self.outside_fraction.clip(0.01)
