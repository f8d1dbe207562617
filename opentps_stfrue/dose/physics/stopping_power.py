"""Proton stopping powers by Bethe's formula, without shell or density corrections."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

PROTON_MASS_MEV = 938.272

AIR_RSP = 0.00106
"""The relative stopping power of the air outside the CT, as in MCsquare. The beam model includes its scattering."""

_ELECTRON_MASS_EV = 510_999.0
_BETHE_MEV_CM2_PER_MOL = 0.307075


@dataclass(frozen=True)
class Absorber:
    """The two properties of a material that Bethe's formula needs."""

    electron_mol_per_g: float
    """The ratio Z/A of atomic number to atomic weight."""
    excitation_ev: float
    """The mean excitation energy I."""

    @classmethod
    def from_elements(cls, mass_fractions: Mapping[str, float]) -> Self:
        """Combine keys of `ELEMENTS` by Bragg's additivity rule. The fractions need not be normalised."""
        elements = [ELEMENTS[name] for name in mass_fractions]
        fractions = np.array(list(mass_fractions.values())) / sum(mass_fractions.values())
        electrons_mol = fractions * [element.electron_mol_per_g for element in elements]
        log_excitation = np.average(np.log([element.excitation_ev for element in elements]), weights=electrons_mol)
        return cls(float(electrons_mol.sum()), float(np.exp(log_excitation)))

    def compute_stopping_power(self, energy_mev: float | np.ndarray) -> np.ndarray:
        """Return the mass stopping power in MeV cm²/g."""
        gamma_squared = (1 + np.asarray(energy_mev) / PROTON_MASS_MEV) ** 2
        beta_squared = 1 - 1 / gamma_squared
        stopping_number = np.log(2 * _ELECTRON_MASS_EV * (gamma_squared - 1) / self.excitation_ev) - beta_squared
        return _BETHE_MEV_CM2_PER_MOL * self.electron_mol_per_g * stopping_number / beta_squared

    def compute_mass_stopping_ratio(self) -> float:
        """Return the mass stopping power at 100 MeV relative to water's."""
        return float(self.compute_stopping_power(100.0) / WATER.compute_stopping_power(100.0))


WATER = Absorber(0.55509, 75.0)

ELEMENTS = {
    "hydrogen": Absorber(1 / 1.008, 19.2),
    "carbon": Absorber(6 / 12.011, 81.0),
    "nitrogen": Absorber(7 / 14.007, 82.0),
    "oxygen": Absorber(8 / 15.999, 106.0),
    "aluminium": Absorber(13 / 26.982, 166.0),
    "silicon": Absorber(14 / 28.085, 173.0),
    "phosphorus": Absorber(15 / 30.974, 173.0),
    "calcium": Absorber(20 / 40.078, 191.0),
    "titanium": Absorber(22 / 47.867, 233.0),
    "iron": Absorber(26 / 55.845, 286.0),
    "copper": Absorber(29 / 63.546, 322.0),
    "silver": Absorber(47 / 107.868, 470.0),
    "tantalum": Absorber(73 / 180.948, 718.0),
    "tungsten": Absorber(74 / 183.84, 727.0),
    "gold": Absorber(79 / 196.967, 790.0),
    "lead": Absorber(82 / 207.2, 823.0),
}
"""By MCsquare's names. The excitation energies of hydrogen to oxygen are those in condensed compounds."""

_METAL_G_CC = {"aluminium": 2.70, "titanium": 4.54, "iron": 7.87, "silver": 10.5, "tantalum": 16.65, "gold": 19.32}


def estimate_metal_rsp(density: float, is_electron_density: bool) -> float:
    """Estimate a metal's relative stopping power by interpolation between pure metals of similar density.

    Args:
        density: The mass density, or the electron density if `is_electron_density`, relative to water.
    """
    metals = [ELEMENTS[name] for name in _METAL_G_CC]
    scales = np.array(
        [metal.electron_mol_per_g / WATER.electron_mol_per_g if is_electron_density else 1 for metal in metals]
    )
    ratios = np.array([metal.compute_mass_stopping_ratio() for metal in metals])
    return density * float(np.interp(density, scales * list(_METAL_G_CC.values()), ratios / scales))
