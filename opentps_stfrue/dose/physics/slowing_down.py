"""How a proton slows down in water: its range in the continuous slowing down approximation (CSDA), and straggling."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.integrate import cumulative_trapezoid

from opentps_stfrue.dose.physics.stopping_power import PROTON_MASS_MEV
from opentps_stfrue.treatment.materials import Material

_MIN_ENERGY_MEV = 0.5
_ENERGY_COUNT = 4000
_BOHR_MEV2_MM2 = 2.606e-23
"""4π (r_e m_e c²)²: the variance of the energy loss per millimetre, divided by the electrons per mm³."""


@dataclass(frozen=True, eq=False)
class RangeTable:
    """The CSDA range in water at 1 g/cm³, and the standard deviation of the true range, by kinetic energy."""

    energies_mev: np.ndarray
    ranges_mm: np.ndarray
    straggling_mm: np.ndarray

    @classmethod
    def from_water(cls, water: Material) -> Self:
        """Integrate the stopping power of `water`, and Bohr's variance with its relativistic factor (ICRU 49)."""
        energies_mev = np.geomspace(_MIN_ENERGY_MEV, water.stopping_power.energies_mev[-1], _ENERGY_COUNT)
        mev_per_mm = water.stopping_power.interpolate(energies_mev) / 10
        beta_squared = 1 - (PROTON_MASS_MEV / (energies_mev + PROTON_MASS_MEV)) ** 2
        electrons_per_mm3 = water.electrons_per_cc / water.density_g_cc / 1000
        variance_rate = _BOHR_MEV2_MM2 * electrons_per_mm3 * (1 - beta_squared / 2) / (1 - beta_squared)
        ranges_mm = _MIN_ENERGY_MEV / mev_per_mm[0] + cumulative_trapezoid(1 / mev_per_mm, energies_mev, initial=0)
        variances_mm2 = cumulative_trapezoid(variance_rate / mev_per_mm**3, energies_mev, initial=0)
        return cls(np.r_[0, energies_mev], np.r_[0, ranges_mm], np.r_[0, np.sqrt(variances_mm2)])

    def get_range_mm(self, energy_mev: np.ndarray | float) -> np.ndarray:
        return np.asarray(np.interp(energy_mev, self.energies_mev, self.ranges_mm))

    def get_energy_mev(self, range_mm: np.ndarray | float) -> np.ndarray:
        return np.asarray(np.interp(range_mm, self.ranges_mm, self.energies_mev))

    def get_straggling_mm(self, energy_mev: np.ndarray | float) -> np.ndarray:
        return np.asarray(np.interp(energy_mev, self.energies_mev, self.straggling_mm))
