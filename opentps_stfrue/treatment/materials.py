"""The materials of a scanner table and of the range shifters, as plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

WATER_RADIATION_LENGTH_MM = 360.8

_WATER_ELECTRONS_PER_G = 3.343e23
_REFERENCE_ENERGY_MEV = 100


@dataclass(frozen=True)
class Medium:
    """Uniform matter, described by two properties per millimetre that are relative to water's."""

    rsp: float
    """The relative stopping power."""
    scattering_power: float


@dataclass(frozen=True, eq=False)
class StoppingPowerTable:
    """The mass stopping power for protons, by kinetic energy."""

    energies_mev: np.ndarray
    mev_cm2_per_g: np.ndarray

    def interpolate(self, energy_mev: float | np.ndarray) -> np.ndarray:
        """Return the mass stopping power in MeV cm²/g."""
        return np.asarray(np.interp(energy_mev, self.energies_mev, self.mev_cm2_per_g))


@dataclass(frozen=True)
class NuclearData:
    """The atomic weight of an element, and its nuclear cross sections as the text of MCsquare's tables."""

    atomic_weight: float
    model: str
    """`ICRU` for an element that has the three tables, and `proton-proton` for hydrogen."""
    elastic_table: str | None = field(repr=False)
    inelastic_table: str | None = field(repr=False)
    prompt_gamma_table: str | None = field(repr=False)


class RelativeMassProperties(NamedTuple):
    """The properties of one gram of a material, relative to those of one gram of water."""

    stopping_power: float
    """At 100 MeV."""
    electron_count: float
    scattering_power: float


@dataclass(frozen=True, eq=False)
class Material:
    """An element, which has `nuclear_data`, or a mixture, which has `components`."""

    name: str
    number: int
    """The number in MCsquare's list of materials."""
    density_g_cc: float
    electrons_per_cc: float
    radiation_length_g_cm2: float
    stopping_power: StoppingPowerTable = field(repr=False)
    pstar_stopping_power: StoppingPowerTable | None = field(default=None, repr=False)
    """NIST's table, where MCsquare ships one. No engine calculates with it."""
    components: tuple["Material", ...] = field(default=(), repr=False)
    mass_percentages: tuple[float, ...] = ()
    """One for each component."""
    nuclear_data: NuclearData | None = None

    def compute_relative_properties(self, water: "Material") -> RelativeMassProperties:
        """Return the properties of a gram of this material relative to a gram of `water`."""
        stopping_power = self.stopping_power.interpolate(_REFERENCE_ENERGY_MEV)
        return RelativeMassProperties(
            float(stopping_power / water.stopping_power.interpolate(_REFERENCE_ENERGY_MEV)),
            self.electrons_per_cc / self.density_g_cc / _WATER_ELECTRONS_PER_G,
            WATER_RADIATION_LENGTH_MM / 10 / self.radiation_length_g_cm2,
        )
