"""The beam model of a treatment machine, as plain data: the protons that leave the nozzle, and the range shifters.

The phase space at the nozzle is the sum of two Gaussians. Each has a size, a divergence and a correlation between
position and angle, separately for x and y. All columns are tabulated by the nominal energy that a plan states.
"""

from dataclasses import dataclass

import numpy as np

from opentps_stfrue.treatment.materials import Material

BINARY_RANGE_SHIFTER = "binary"
"""The type of a range shifter that is either in or out. No engine calculates another type."""


@dataclass(frozen=True)
class RangeShifterSpec:
    """A range shifter that a plan can select by `name`."""

    name: str
    """The ID, without white space."""
    material: Material
    density_g_cc: float
    wet_mm: float
    """The water-equivalent thickness, for a plan that states none."""
    shifter_type: str = BINARY_RANGE_SHIFTER


@dataclass(frozen=True, eq=False)
class BeamModel:
    """The content of an MCsquare beam data library (BDL). The last axis of each array is the nominal energy."""

    nominal_energies_mev: np.ndarray
    mean_energies_mev: np.ndarray
    energy_spreads_percent: np.ndarray
    """The standard deviation, as a percentage of the nominal energy."""
    protons_per_mu: np.ndarray
    gaussian_weights: np.ndarray
    """[Gaussian, energy]"""
    spot_sizes_mm: np.ndarray
    """[Gaussian, x or y, energy]: the standard deviation at the nozzle."""
    divergences_rad: np.ndarray
    """[Gaussian, x or y, energy]"""
    correlations: np.ndarray
    """[Gaussian, x or y, energy]"""
    nozzle_distance_mm: float
    """From the isocentre to the nozzle exit."""
    source_axis_distances_mm: tuple[float, float]
    """From the isocentre to the scanning magnets for x and for y."""
    range_shifters: tuple[RangeShifterSpec, ...] = ()

    @property
    def binary_range_shifters(self) -> list[RangeShifterSpec]:
        return [shifter for shifter in self.range_shifters if shifter.shifter_type == BINARY_RANGE_SHIFTER]

    def interpolate_column(self, column: np.ndarray, energy_mev: float) -> np.ndarray:
        """Interpolate one of this model's arrays linearly at a nominal energy, which removes its last axis."""
        row_count = len(self.nominal_energies_mev)
        fractional_index = np.interp(energy_mev, self.nominal_energies_mev, np.arange(row_count))
        row = min(int(fractional_index), row_count - 2)
        return column[..., row] + (fractional_index - row) * (column[..., row + 1] - column[..., row])

    def compute_protons_per_mu(self, energy_mev: float | np.ndarray) -> np.ndarray:
        """Return the number of protons in one monitor unit at each nominal energy."""
        return np.asarray(np.interp(energy_mev, self.nominal_energies_mev, self.protons_per_mu))
