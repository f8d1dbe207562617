"""The nuclear collisions of a proton with one element, as lists of equally likely outcomes.

An outcome has one outgoing proton, whose weight stands for all emitted particles. A deuteron or an alpha particle is
replaced by a proton of the same range, with the weight that conserves its energy. The energy of heavy recoils and of
particles with a range under 1 mm is *local*: it is absorbed at the collision. Neutrons and photons escape.

The emission tables are read as MCsquare reads them: each value is the probability of its bin of energy or angle, not a
density within it. That gives softer and more forward secondaries than ICRU 63 has. A beam model's protons per MU were
fitted with that reading, and the exact one would raise the entrance dose by up to 3% (docs/monte-carlo.md).
"""

from dataclasses import dataclass

import numpy as np
from scipy import constants

from opentps_stfrue.dose.physics.nuclear_data import (
    EMISSION_ANGLES_DEG,
    EmissionSpectrum,
    parse_elastic_table,
    parse_inelastic_table,
)
from opentps_stfrue.dose.physics.slowing_down import RangeTable
from opentps_stfrue.dose.physics.stopping_power import PROTON_MASS_MEV
from opentps_stfrue.treatment.materials import NuclearData

MAX_ENERGY_MEV = 250.0
"""The highest energy of ICRU 63's tables that MCsquare ships."""

_LOCAL_RANGE_MM = 1.0
_MIN_PROTON_PROTON_MEV = 10.0
_WATER_HYDROGEN_MASS_FRACTION = 0.1119
_ATOMIC_MASS_MEV = constants.value("atomic mass constant energy equivalent in MeV")
_MASS_AND_CHARGE = {"proton": (1, 1), "deuteron": (2, 1), "alpha": (4, 2)}
_SPECTRUM_POINT_COUNT = 200
_BIN_EDGE_COSINES = np.cos(np.radians(np.r_[0, (EMISSION_ANGLES_DEG[1:] + EMISSION_ANGLES_DEG[:-1]) / 2, 180]))


@dataclass(frozen=True, eq=False)
class CollisionOutcomes:
    """The equally likely outcomes of one kind of collision at one energy.

    Attributes:
        energy_fractions: The outgoing proton's kinetic energy, relative to the incident one's.
        cosines: The cosine of its angle to the incident direction.
        weights: The factor on the weight of the history.
        local_energy_fraction: The mean local energy, relative to the incident energy.
    """

    energy_fractions: np.ndarray
    cosines: np.ndarray
    weights: np.ndarray
    local_energy_fraction: float


class ProtonProtonScattering:
    """Elastic scattering on hydrogen, isotropic in the centre-of-mass frame (Fippel and Soukup, Med Phys 31:2263)."""

    def __init__(self, ranges: RangeTable) -> None:
        self._local_mev = float(ranges.get_energy_mev(_LOCAL_RANGE_MM))

    def compute_cross_section_cm2_per_g(self, energies_mev: np.ndarray) -> np.ndarray:
        per_gram_of_water = 0.315 * energies_mev**-1.126 + 3.78e-6 * energies_mev
        return (energies_mev > _MIN_PROTON_PROTON_MEV) * per_gram_of_water / _WATER_HYDROGEN_MASS_FRACTION

    def list_outcomes(self, energy_mev: float, count: int) -> CollisionOutcomes:
        """Both outgoing protons have the same uniform spectrum, so one with twice the weight stands for both."""
        local_fraction = min(self._local_mev / energy_mev, 1.0)
        fractions = local_fraction + (1 - local_fraction) * _get_strata(count)
        cosines = np.sqrt(
            fractions * (energy_mev + 2 * PROTON_MASS_MEV) / (fractions * energy_mev + 2 * PROTON_MASS_MEV)
        )
        return CollisionOutcomes(fractions, cosines, np.full(count, 2 * (1 - local_fraction)), local_fraction**2)


class ElasticScattering:
    """Elastic scattering on a nucleus, by over 5°. Multiple scattering includes the smaller angles."""

    def __init__(self, element: NuclearData) -> None:
        self._records = parse_elastic_table(element.elastic_table or "")
        self._energies_mev = np.array([record.energy_mev for record in self._records])
        self._atomic_weight = element.atomic_weight

    def compute_cross_section_cm2_per_g(self, energies_mev: np.ndarray) -> np.ndarray:
        barn = np.interp(energies_mev, self._energies_mev, [record.cross_section_barn for record in self._records], 0)
        return _convert_to_cm2_per_g(barn, self._atomic_weight)

    def list_outcomes(self, energy_mev: float, count: int) -> CollisionOutcomes:
        record = self._records[np.abs(self._energies_mev - energy_mev).argmin()]
        angles_deg = np.linspace(record.angles_deg[0], 180, 701)
        log_barn_per_sr = np.interp(angles_deg, record.angles_deg, np.log(record.barn_per_sr.clip(1e-12)))
        densities = np.exp(log_barn_per_sr) * np.sin(np.radians(angles_deg))
        cosines = np.cos(np.radians(_compute_quantiles(angles_deg, densities, _get_strata(count))))

        # Relativistic two-body kinematics. The momentum transfer gives the recoil's energy, and that the angle.
        nucleus_mev = self._atomic_weight * _ATOMIC_MASS_MEV
        momentum_squared = energy_mev * (energy_mev + 2 * PROTON_MASS_MEV)
        invariant_mass_squared = (PROTON_MASS_MEV + nucleus_mev) ** 2 + 2 * nucleus_mev * energy_mev
        recoil_mev = nucleus_mev * momentum_squared * (1 - cosines) / invariant_mass_squared
        outgoing_mev = energy_mev - recoil_mev
        outgoing_squared = outgoing_mev * (outgoing_mev + 2 * PROTON_MASS_MEV)
        recoil_squared = recoil_mev * (recoil_mev + 2 * nucleus_mev)
        laboratory_cosines = (momentum_squared + outgoing_squared - recoil_squared) / (
            2 * np.sqrt(momentum_squared * outgoing_squared)
        )
        fractions = outgoing_mev / energy_mev
        return CollisionOutcomes(fractions, laboratory_cosines.clip(-1, 1), np.ones(count), 1 - fractions.mean())


class InelasticCollision:
    """A collision that breaks up a nucleus, with the emission spectra of the nearest tabulated energy."""

    def __init__(self, element: NuclearData, ranges: RangeTable) -> None:
        self._records = parse_inelastic_table(element.inelastic_table or "")
        self._energies_mev = np.array([record.energy_mev for record in self._records])
        self._atomic_weight = element.atomic_weight
        self._ranges = ranges

    def compute_cross_section_cm2_per_g(self, energies_mev: np.ndarray) -> np.ndarray:
        barn = np.interp(energies_mev, self._energies_mev, [record.cross_section_barn for record in self._records], 0)
        return _convert_to_cm2_per_g(barn, self._atomic_weight)

    def list_outcomes(self, energy_mev: float, count: int) -> CollisionOutcomes:
        record = self._records[np.abs(self._energies_mev - energy_mev).argmin()]
        local_mev = record.recoil_energy_fraction * record.energy_mev
        proton_energies_mev = [np.empty(0)]
        proton_counts = [np.empty(0)]
        angle_densities = [np.empty((0, len(EMISSION_ANGLES_DEG)))]
        for particle, spectrum in record.spectra.items():
            energies_mev, counts, densities = _refine_spectrum(spectrum)
            mass, charge = _MASS_AND_CHARGE[particle]
            ranges_mm = mass / charge**2 * self._ranges.get_range_mm(energies_mev / mass)
            is_transported = ranges_mm > _LOCAL_RANGE_MM
            local_mev += (counts * energies_mev)[~is_transported].sum()
            proton_energies_mev.append(self._ranges.get_energy_mev(ranges_mm[is_transported]))
            proton_counts.append((counts * energies_mev)[is_transported] / proton_energies_mev[-1])
            angle_densities.append(densities[is_transported])
        counts = np.concatenate(proton_counts)
        local_fraction = local_mev / record.energy_mev
        if not counts.any():
            return CollisionOutcomes(np.zeros(count), np.ones(count), np.zeros(count), local_fraction)

        indices = np.searchsorted(np.cumsum(counts) / counts.sum(), _get_strata(count))
        all_energies_mev = np.concatenate(proton_energies_mev)
        energies_mev = all_energies_mev[indices]
        # The weight makes these few outcomes carry exactly the energy of the whole spectrum.
        weights = np.full(count, counts @ all_energies_mev / energies_mev.mean())
        cosines = _sample_cosines(np.concatenate(angle_densities)[indices])
        return CollisionOutcomes((energies_mev / record.energy_mev).clip(max=1), cosines, weights, local_fraction)


type Collision = ProtonProtonScattering | ElasticScattering | InelasticCollision


def list_collisions(element: NuclearData, ranges: RangeTable) -> list[Collision]:
    """Return the kinds of collision that a proton can have with `element`."""
    if element.model == "proton-proton":
        return [ProtonProtonScattering(ranges)]
    return [InelasticCollision(element, ranges), ElasticScattering(element)]


def _convert_to_cm2_per_g(barn: np.ndarray, atomic_weight: float) -> np.ndarray:
    return barn * 1e-24 * constants.Avogadro / atomic_weight


def _get_strata(count: int) -> np.ndarray:
    """Return the midpoints of `count` equal parts of the interval from 0 to 1."""
    return (np.arange(count) + 0.5) / count


def _compute_quantiles(values: np.ndarray, densities: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    cumulative = np.r_[0, np.cumsum((densities[1:] + densities[:-1]) * np.diff(values))]
    return np.interp(probabilities, cumulative / cumulative[-1], values)


def _refine_spectrum(spectrum: EmissionSpectrum) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return closely spaced energies, the number of particles at each, and their [energy, angle] densities."""
    energies_mev = spectrum.energies_mev[-1] * _get_strata(_SPECTRUM_POINT_COUNT)
    edges_mev = np.linspace(0, spectrum.energies_mev[-1], _SPECTRUM_POINT_COUNT + 1)
    counts = np.diff(np.interp(edges_mev, spectrum.energies_mev, np.cumsum(spectrum.barn_per_mev), left=0))
    densities = [np.interp(energies_mev, spectrum.energies_mev, column) for column in spectrum.barn_per_mev_sr.T]
    return energies_mev, spectrum.multiplicity * counts / counts.sum(), np.column_stack(densities)


def _sample_cosines(densities: np.ndarray) -> np.ndarray:
    """Return one cosine for each row of `densities`, which has a weight for each of `EMISSION_ANGLES_DEG`.

    The rows get the quantiles of the golden-ratio sequence, which covers the angles evenly at every energy.
    """
    cumulative = np.pad(np.cumsum(densities + 1e-30, axis=1), ((0, 0), (1, 0)))
    probabilities = (0.5 + constants.golden * np.arange(len(densities))) % 1
    thresholds = probabilities * cumulative[:, -1]
    rows = np.arange(len(densities))
    bins = (cumulative < thresholds[:, None]).sum(axis=1).clip(1) - 1
    bin_fractions = (thresholds - cumulative[rows, bins]) / (cumulative[rows, bins + 1] - cumulative[rows, bins])
    return _BIN_EDGE_COSINES[bins] + bin_fractions * np.diff(_BIN_EDGE_COSINES)[bins]
