"""Tabulating the physics of a machine's materials by level, which is an interval of the residual range in water."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import ndtri

from opentps_stfrue.dose.engines.monte_carlo import transport
from opentps_stfrue.dose.physics.nuclear_collisions import Collision, ElasticScattering, list_collisions
from opentps_stfrue.dose.physics.scattering import compute_scattering_power
from opentps_stfrue.dose.physics.slowing_down import RangeTable
from opentps_stfrue.errors import InputError
from opentps_stfrue.treatment.materials import Material, NuclearData

_LEVEL_STARTS_MM = np.r_[0, 1, 3, 7, 13, 21, 31, np.arange(43, 500, 14)]
"""The dose rate is nearly linear within each level. The last value ends the highest level."""

_SAMPLES_PER_LEVEL = 32
_MIN_SCATTERING_RANGE_MM = 0.5
"""The scattering power diverges at the end of the range, where no deflection can move dose any more."""

_SCATTERING_POWER_FACTOR = 0.97
"""Fitted to MCsquare's spot widths in water, which are slightly narrower than its constant gives in small steps."""

_MIN_ELASTIC_RANGE_MM = 3.0
"""Below this, elastic collisions are frequent, and cannot move dose by more than a fraction of a voxel."""


@dataclass(frozen=True, eq=False)
class MachinePhysics:
    """The tables of the transport, and the materials in the order of their indices, which start at 1."""

    tables: transport.PhysicsTables
    ranges: RangeTable
    materials: tuple[Material, ...]

    def get_material_index(self, material: Material) -> int:
        return 1 + self.materials.index(material)


@lru_cache(maxsize=4)
def tabulate_physics(materials: tuple[Material, ...], water: Material) -> MachinePhysics:
    """Tabulate `materials`. `water` defines the residual range and the dose.

    Raises:
        InputError: A material has an element without nuclear data.
    """
    ranges = RangeTable.from_water(water)
    widths_mm = np.diff(_LEVEL_STARTS_MM)
    edges_mm = _LEVEL_STARTS_MM[:-1, None] + widths_mm[:, None] * np.linspace(0, 1, _SAMPLES_PER_LEVEL + 1)
    sample_ranges_mm = (edges_mm[:, 1:] + edges_mm[:, :-1]) / 2  # [level, sample]
    sample_energies_mev = ranges.get_energy_mev(sample_ranges_mm)
    all_materials = (water, *materials)  # No voxel of the first index is transported, so water can have it.

    water_stopping_power = water.stopping_power.interpolate(sample_energies_mev)
    scattering_energies_mev = ranges.get_energy_mev(sample_ranges_mm.clip(_MIN_SCATTERING_RANGE_MM))
    material_table = np.empty((len(widths_mm), len(all_materials), 2), "f4")
    for index, material in enumerate(all_materials):
        mass_per_range = water_stopping_power / material.stopping_power.interpolate(sample_energies_mev)
        material_table[:, index, 0] = 1 / mass_per_range.mean(axis=1)
        scattering_power = compute_scattering_power(scattering_energies_mev, 10 * material.radiation_length_g_cm2)
        material_table[:, index, 1] = _SCATTERING_POWER_FACTOR * scattering_power.mean(axis=1)

    collisions, mass_fractions = _list_channels(all_materials, ranges)
    cross_sections = np.array(
        [collision.compute_cross_section_cm2_per_g(sample_energies_mev) for collision in collisions]
    )
    is_elastic = np.array([isinstance(collision, ElasticScattering) for collision in collisions])
    cross_sections[is_elastic[:, None, None] & (sample_ranges_mm < _MIN_ELASTIC_RANGE_MM)] = 0
    # Events per millimetre of residual range, as [level, material, channel].
    event_rates = cross_sections.mean(axis=2).T[:, None] * mass_fractions / 10 / material_table[:, :, :1]
    candidate_rates = event_rates.sum(axis=2).max(axis=1).clip(1e-9)
    outcomes, local_fractions = _tabulate_outcomes(collisions, sample_ranges_mm.mean(axis=1), ranges)

    local_mev_per_mm = np.einsum("c,cls,cl->ls", mass_fractions[0], cross_sections, local_fractions) / 10
    dose_rates = np.diff(ranges.get_energy_mev(edges_mm)) / np.diff(edges_mm) + local_mev_per_mm * sample_energies_mev
    levels = np.empty((len(widths_mm), 4))
    levels[:, transport.LEVEL_START_MM] = _LEVEL_STARTS_MM[:-1]
    levels[:, transport.LEVEL_CANDIDATE_RATE] = candidate_rates
    for level, start_mm in enumerate(_LEVEL_STARTS_MM[:-1]):
        # The least-squares line conserves the level's energy and its mean depth.
        line = np.polyfit(sample_ranges_mm[level] - start_mm, dose_rates[level], 1)
        levels[level, [transport.LEVEL_DOSE_SLOPE, transport.LEVEL_DOSE_RATE]] = line

    tables = transport.PhysicsTables(
        level_lookup=np.repeat(np.arange(len(widths_mm)), widths_mm * transport.LEVEL_LOOKUP_PER_MM),
        levels=levels,
        materials=material_table,
        channel_probabilities=(event_rates.cumsum(axis=2) / candidate_rates[:, None, None]).astype("f4"),
        outcomes=outcomes,
        normal_quantiles=_compute_normal_quantiles(),
    )
    return MachinePhysics(tables, ranges, materials)


def _list_channels(materials: Sequence[Material], ranges: RangeTable) -> tuple[list[Collision], np.ndarray]:
    """Return every kind of collision with every element, and the [material, channel] mass fraction of that element."""
    fractions_by_element: dict[NuclearData, np.ndarray] = {}
    for index, material in enumerate(materials):
        for element, mass_fraction in _iterate_elements(material):
            fractions_by_element.setdefault(element, np.zeros(len(materials)))[index] += mass_fraction
    channels = [
        (collision, mass_fractions)
        for element, mass_fractions in fractions_by_element.items()
        for collision in list_collisions(element, ranges)
    ]
    return [collision for collision, _ in channels], np.column_stack([fractions for _, fractions in channels])


def _iterate_elements(material: Material) -> Iterator[tuple[NuclearData, float]]:
    element = material.nuclear_data
    if element and (element.model == "proton-proton" or (element.elastic_table and element.inelastic_table)):
        yield element, 1.0
    elif not material.components:
        raise InputError(
            f'The material "{material.name}" has no nuclear cross sections, which the Monte Carlo engine needs. '
            "Use another material in the scanner table or the beam model."
        )
    for component, mass_percent in zip(material.components, material.mass_percentages, strict=True):
        for component_element, mass_fraction in _iterate_elements(component):
            yield component_element, mass_fraction * mass_percent / 100


def _tabulate_outcomes(
    collisions: Sequence[Collision], level_ranges_mm: np.ndarray, ranges: RangeTable
) -> tuple[np.ndarray, np.ndarray]:
    """Return `PhysicsTables.outcomes`, and the [channel, level] fraction of the energy that is absorbed locally."""
    outcome_count = 2**transport.OUTCOME_BITS
    table = np.empty((len(collisions), len(level_ranges_mm), outcome_count, 3), "f4")
    local_fractions = np.empty(table.shape[:2])
    for channel, collision in enumerate(collisions):
        for level, range_mm in enumerate(level_ranges_mm):
            energy_mev = float(ranges.get_energy_mev(range_mm))
            outcomes = collision.list_outcomes(energy_mev, outcome_count)
            range_fractions = ranges.get_range_mm(energy_mev * outcomes.energy_fractions) / range_mm
            table[channel, level] = np.column_stack([range_fractions.clip(max=1), outcomes.cosines, outcomes.weights])
            local_fractions[channel, level] = outcomes.local_energy_fraction
    return table, local_fractions


def _compute_normal_quantiles() -> np.ndarray:
    count = 2**transport.NORMAL_QUANTILE_BITS
    quantiles = ndtri((np.arange(count) + 0.5) / count)
    return (quantiles / quantiles.std()).astype("f4")
