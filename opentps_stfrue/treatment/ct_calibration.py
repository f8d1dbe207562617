"""The calibration of a CT scanner: the density and the material of each CT number, in Hounsfield units (HU).

`CtCalibration` holds the user's two tables. `HuTable` expands them to one row for each whole HU, with the relative
stopping power (RSP): the energy that a proton loses per millimetre, relative to water.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.interpolate import interp1d

from opentps_stfrue.treatment.materials import Material

METAL_HU = 2500.0
"""From this HU on, a voxel counts as metal whatever its density: a 12-bit CT saturates at about 3000 HU."""

METAL_G_CC = 3.0
"""Above this density, a voxel counts as metal whatever its HU."""

_MIN_HU = -1000.0
_MAX_HU = 32768.0

_MAX_EXTRAPOLATED_G_CC_PER_HU = 0.002
"""Bone rises by a quarter of this. A steeper last segment is a step to a metal's density."""

_STEEP_G_CC_PER_HU = 0.02
"""Where a table is steeper, rounding to whole HU would change the mass."""

_PLATEAU_G_CC = 1e-5
"""The tolerance within which a density counts as that of a plateau, where several HU have one density."""


@dataclass(frozen=True)
class HuTable:
    """The properties of each whole HU. All fields are columns of equal length."""

    hu: np.ndarray
    density: np.ndarray
    """In g/cm³. The other properties are relative to water."""
    rsp: np.ndarray
    electron_density: np.ndarray
    scattering_power: np.ndarray

    @cached_property
    def increasing_rows(self) -> np.ndarray:
        """The indices of the rows that are denser than all rows before them."""
        return np.flatnonzero(np.diff(np.maximum.accumulate(self.density), prepend=-1) > 0)

    @cached_property
    def is_metal(self) -> np.ndarray:
        """For each row, whether it counts as metal."""
        return (self.density > METAL_G_CC) | (self.hu >= METAL_HU)

    def find_rows(self, hu: np.ndarray) -> np.ndarray:
        """Return the index of the nearest row to each of `hu`."""
        return (np.rint(hu).clip(self.hu[0], self.hu[-1]) - self.hu[0]).astype("u2")

    def look_up(self, column: np.ndarray, hu: np.ndarray) -> np.ndarray:
        """Return the float32 value of `column`, which must be proportional to density, at each of `hu`.

        The value is that of the nearest row, and is interpolated only where the density rises steeply.
        """
        rows = self.find_rows(hu)
        values = column.astype("f4")[rows]
        if not self._is_steep.any():
            return values
        is_steep = self._is_steep[rows]
        if not is_steep.any():
            return values
        values = np.array(values)
        density = np.interp(np.asarray(hu)[is_steep], self.hu, self.density)
        values[is_steep] *= density / self.density[rows[is_steep]]
        return values

    def find_hu_by_density(self, density: np.ndarray) -> np.ndarray:
        """Return the HU with each density in g/cm³.

        The result is rounded to 0.01 HU, so that a rounding error cannot move part of a uniform tissue across the
        boundary between two materials.
        """
        return np.interp(density, *self._inverse_table).round(2)

    def find_hu_by_stopping_power(self, rsp: np.ndarray, preferred_hu: np.ndarray) -> np.ndarray:
        """Return the HU with each stopping power. Where several materials reach it, take the HU nearest the preferred.

        Density alone does not identify a metal: two materials can share it, and differ by 25% in stopping power.
        """
        rsp_per_density = self.rsp / np.maximum(self.density, 1e-9)
        material_starts = np.flatnonzero(np.abs(np.diff(rsp_per_density, prepend=-1)) > 1e-6)
        best_hu = np.array(preferred_hu, float)
        preferred_error = np.abs(self.look_up(self.rsp, best_hu) - rsp)
        best_cost = np.where(preferred_error < 1e-4, 0, np.inf)
        for start, stop in zip(material_starts, [*material_starts[1:], len(self.hu)], strict=True):
            knots_hu = np.concatenate([[self.hu[start] - 0.49], self.hu[start:stop], [self.hu[stop - 1] + 0.49]])
            knots_rsp = np.maximum.accumulate(rsp_per_density[start] * np.interp(knots_hu, self.hu, self.density))
            hu = np.interp(rsp, knots_rsp, knots_hu).clip(self.hu[0], self.hu[-1])
            cost = 1e6 * np.abs(rsp - rsp.clip(knots_rsp[0], knots_rsp[-1])) + np.abs(hu - preferred_hu)
            best_hu = np.where(cost < best_cost, hu, best_hu)
            best_cost = np.minimum(cost, best_cost)
        return best_hu

    @cached_property
    def _is_steep(self) -> np.ndarray:
        """For each row, whether the density changes steeply on either side."""
        is_steep_step = np.abs(np.diff(self.density)) > _STEEP_G_CC_PER_HU
        return (np.append(is_steep_step, False) | np.append(False, is_steep_step)) & (self.density > 0)

    @cached_property
    def _inverse_table(self) -> tuple[np.ndarray, np.ndarray]:
        """Densities and their HU. A plateau's density maps to its first HU, and the next rise starts at its last."""
        rows = self.increasing_rows
        gap_indices = np.flatnonzero(np.diff(rows) > 1)
        plateau_starts = rows[gap_indices]
        plateau_stops = rows[gap_indices + 1]
        is_plateau = self.density[plateau_stops] - self.density[plateau_starts] > 3 * _PLATEAU_G_CC
        plateau_starts = plateau_starts[is_plateau]
        plateau_stops = plateau_stops[is_plateau]
        plateau_density = self.density[plateau_starts]
        density = np.concatenate(
            [self.density[rows], plateau_density + _PLATEAU_G_CC, plateau_density + 2 * _PLATEAU_G_CC]
        )
        hu = self.hu[np.concatenate([rows, plateau_starts, plateau_stops - 1])]
        order = np.argsort(density)
        return density[order], hu[order]


@dataclass(frozen=True, eq=False)
class CtCalibration:
    """A scanner's density table, which is interpolated linearly, and its material table. Both are sorted by HU."""

    density_hu: np.ndarray
    densities_g_cc: np.ndarray
    material_start_hu: np.ndarray
    """The lowest HU of each material."""
    materials: tuple[Material, ...]
    water: Material
    """The reference for relative stopping powers."""
    material_directory: str | None = None
    """The directory of MCsquare's material files, if it is not the one that OpenTPS ships."""

    @cached_property
    def hu_table(self) -> HuTable:
        """The properties of every HU that a CT can hold."""
        hu = np.arange(_MIN_HU, _MAX_HU)
        density = self.compute_densities(hu)
        properties = np.array([material.compute_relative_properties(self.water) for material in self.materials])
        return HuTable(hu, density, *(density * properties[self.find_material_indices(hu)].T))

    def compute_densities(self, hu: np.ndarray) -> np.ndarray:
        """Interpolate the density table. Above it, a tissue's slope is extrapolated and a metal's density is held."""
        last_slope = np.diff(self.densities_g_cc)[-1] / np.diff(self.density_hu)[-1]
        if last_slope > _MAX_EXTRAPOLATED_G_CC_PER_HU:
            hu = hu.clip(max=self.density_hu[-1])
        return np.maximum(interp1d(self.density_hu, self.densities_g_cc, fill_value="extrapolate")(hu), 0)

    def compute_extended_density_table(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the HU and the densities of the density table, with one more row above every HU that a CT can hold."""
        hu = np.union1d(self.density_hu, [_MAX_HU])
        return hu, self.compute_densities(hu)

    def get_material(self, hu: float) -> Material:
        """Return the material of a voxel with the CT number `hu`."""
        return self.materials[self.find_material_indices(np.array([hu]))[0]]

    def find_material_indices(self, hu: np.ndarray) -> np.ndarray:
        """Return the index in `materials` of each of `hu`."""
        return (np.searchsorted(self.material_start_hu, hu, "right") - 1).clip(0)
