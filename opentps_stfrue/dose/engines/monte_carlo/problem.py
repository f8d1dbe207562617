"""Converting a plan on a CT to the arrays that the transport reads, and its scores back to a dose."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from scipy import constants

from opentps_stfrue.dose.engines.base import DoseScenario
from opentps_stfrue.dose.engines.monte_carlo import transport
from opentps_stfrue.dose.engines.monte_carlo.physics_tables import MachinePhysics, tabulate_physics
from opentps_stfrue.dose.physics.nuclear_collisions import MAX_ENERGY_MEV
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.treatment.beam_model import BeamModel
from opentps_stfrue.treatment.machine import Machine
from opentps_stfrue.treatment.plan import RBE, Beam, Layer, Plan

_GY_MM3_PER_MEV = 1e6 * constants.electron_volt / 1e-6
"""The dose of 1 MeV in 1 mm³ of water."""

_MIN_DENSITY_G_CC = 1e-6
_SHIFTER_WIDTH_MM = 4000.0
_MAX_ENERGY_SPREAD_PERCENT = 3.0
"""A wider spread reaches beyond the range tables, and is no longer normal in range."""


class _Grid(NamedTuple):
    """The [z, y, x] voxels of one grid without its border, with its outer corner and its voxel size as (x, y, z)."""

    densities: np.ndarray
    materials: np.ndarray
    corner_mm: np.ndarray
    voxel_mm: np.ndarray


@dataclass(frozen=True, eq=False)
class TransportProblem:
    """The input of the transport for one plan on one CT.

    Attributes:
        protons_per_mu: For each spot.
        proton_count: The protons of the whole plan in all fractions.
    """

    physics: transport.PhysicsTables
    source: transport.SourceTables
    grids: transport.VoxelGrids
    protons_per_mu: np.ndarray
    proton_count: float

    @property
    def gy_per_score(self) -> float:
        """The factor from a score to Gy(RBE), if each history were one proton."""
        return RBE * _GY_MM3_PER_MEV / float(self.grids.geometry[0, 1].prod())

    def create_scores(self, count: int) -> np.ndarray:
        """Return `count` rows of zeros, each of which the transport can score in."""
        return np.zeros((count, len(self.grids.densities)), "f4")

    def get_ct_view(self, scores: np.ndarray) -> np.ndarray:
        """Return the part of `scores` that lies in the CT, with its last axis as [z, y, x]."""
        shape = tuple(self.grids.layouts[0, 2::-1])
        return scores[..., : np.prod(shape)].reshape(*scores.shape[:-1], *shape)[..., 1:-1, 1:-1, 1:-1]


def load_machine_physics(machine: Machine) -> MachinePhysics:
    """Tabulate all materials of `machine`, so that the random numbers of a history do not depend on the CT."""
    shifter_materials = (shifter.material for shifter in machine.beam_model.binary_range_shifters)
    materials = tuple(dict.fromkeys((*machine.ct_calibration.materials, *shifter_materials)))
    return tabulate_physics(materials, machine.ct_calibration.water)


def create_problem(scenario: DoseScenario, machine: Machine) -> TransportProblem:
    """Convert `scenario`. Raise an `InputError` for an energy beyond the physics tables."""
    ct, plan = scenario
    physics = load_machine_physics(machine)
    beam_model = machine.beam_model
    grids = [_create_ct_grid(ct, machine, physics)]
    grid_indices = {}
    layer_rows = []
    optics = []
    for beam_index, beam in enumerate(plan.beams):
        for layer in beam.layers:
            row = np.zeros(6)
            row[transport.LAYER_BEAM] = beam_index
            row[transport.LAYER_START_DISTANCE_MM] = beam_model.nozzle_distance_mm
            if layer.shifter:
                key = (beam.range_shifter, layer.shifter)
                if key not in grid_indices:
                    grid_indices[key] = len(grids)
                    grids.append(_create_shifter_grid(beam, layer, machine, physics))
                shifter_grid = grids[grid_indices[key]]
                row[transport.LAYER_SHIFTER_GRID] = grid_indices[key]
                row[transport.LAYER_START_DISTANCE_MM] = shifter_grid.corner_mm[2] + shifter_grid.voxel_mm[2]
            gaussian_weights = beam_model.interpolate_column(beam_model.gaussian_weights, layer.energy_mev)
            row[transport.LAYER_FIRST_GAUSSIAN_WEIGHT] = gaussian_weights[0] / gaussian_weights.sum()
            row[[transport.LAYER_RANGE_MM, transport.LAYER_RANGE_SIGMA_MM]] = _compute_range(
                layer, plan, machine, physics
            )
            layer_rows.append(row)
            optics.append(_compute_optics(beam_model, layer.energy_mev, row[transport.LAYER_START_DISTANCE_MM]))

    spot_layers = np.repeat(np.arange(len(layer_rows)), [len(layer.mu) for layer in plan.layers])
    protons_per_mu = beam_model.compute_protons_per_mu(np.array([layer.energy_mev for layer in plan.layers]))[
        spot_layers
    ]
    cumulative_protons = np.cumsum(np.concatenate([layer.mu for layer in plan.layers]) * protons_per_mu)
    spots_mm = np.concatenate([layer.spots_mm for layer in plan.layers]).astype(float)
    source = transport.SourceTables(
        cumulative_fractions=cumulative_protons / max(cumulative_protons[-1], np.finfo(float).tiny),
        spot_axes=np.stack([spots_mm, -spots_mm / machine.source_axis_distances_mm], axis=-1),
        spot_layers=spot_layers,
        layers=np.array(layer_rows),
        optics=np.array(optics),
        beam_frames=np.array([[*beam.compute_axes(), beam.isocentre_mm] for beam in plan.beams], float),
    )
    proton_count = plan.fraction_count * float(cumulative_protons[-1])
    return TransportProblem(physics.tables, source, _concatenate_grids(grids), protons_per_mu, proton_count)


def _compute_range(layer: Layer, plan: Plan, machine: Machine, physics: MachinePhysics) -> tuple[float, float]:
    """Return the mean range of the layer's protons, and its standard deviation by energy spread and straggling."""
    model = machine.beam_model
    mean_mev = float(model.interpolate_column(model.mean_energies_mev, layer.energy_mev))
    spread_percent = float(model.interpolate_column(model.energy_spreads_percent, layer.energy_mev))
    if mean_mev > MAX_ENERGY_MEV:
        raise InputError(
            f"{plan.source}: the plan uses a mean energy of {mean_mev:g} MeV, and the nuclear cross sections of the "
            f"Monte Carlo engine end at {MAX_ENERGY_MEV:g} MeV. Use a plan with lower energies."
        )
    if spread_percent > _MAX_ENERGY_SPREAD_PERCENT:
        raise InputError(
            f"{machine.beam_model_source}: EnergySpread is {spread_percent:g}% at {layer.energy_mev:g} MeV, and the "
            f"Monte Carlo engine allows {_MAX_ENERGY_SPREAD_PERCENT:g}%. Correct the beam model, or use "
            "`engine=mcsquare`."
        )
    spread_mev = layer.energy_mev * spread_percent / 100
    shortest_mm, longest_mm = physics.ranges.get_range_mm(np.array([mean_mev - spread_mev, mean_mev + spread_mev]))
    sigma_mm = np.hypot((longest_mm - shortest_mm) / 2, physics.ranges.get_straggling_mm(mean_mev))
    return (shortest_mm + longest_mm) / 2, float(sigma_mm)


def _compute_optics(model: BeamModel, energy_mev: float, start_distance_mm: float) -> np.ndarray:
    """Return one layer's `SourceTables.optics`: the Cholesky factor at the nozzle, projected to the start distance."""
    correlations = model.interpolate_column(model.correlations, energy_mev).clip(-1, 1)
    divergences_rad = model.interpolate_column(model.divergences_rad, energy_mev)
    factors = np.zeros((2, 2, 2, 2))
    factors[..., 0, 0] = model.interpolate_column(model.spot_sizes_mm, energy_mev)
    factors[..., 1, 0] = divergences_rad * correlations
    factors[..., 1, 1] = divergences_rad * np.sqrt(1 - correlations**2)
    return np.array([[1, model.nozzle_distance_mm - start_distance_mm], [0, 1]]) @ factors


def _create_ct_grid(ct: sitk.Image, machine: Machine, physics: MachinePhysics) -> _Grid:
    calibration = machine.ct_calibration
    table = machine.get_hu_table()
    hu = get_array_view(ct)
    material_indices = np.array([physics.get_material_index(material) for material in calibration.materials], "u1")
    materials = material_indices[calibration.find_material_indices(table.hu)][table.find_rows(hu)]
    voxel_mm = np.array(ct.GetSpacing())
    return _Grid(table.look_up(table.density, hu), materials, ct.GetOrigin() - voxel_mm / 2, voxel_mm)


def _create_shifter_grid(beam: Beam, layer: Layer, machine: Machine, physics: MachinePhysics) -> _Grid:
    """Return the range shifter as one wide voxel in the beam frame."""
    assert beam.range_shifter and layer.shifter and layer.shifter.wet_mm
    shifter = machine.get_range_shifter(beam.range_shifter)
    thickness_mm = layer.shifter.wet_mm / machine.compute_shifter_medium(beam.range_shifter).rsp
    return _Grid(
        np.full((1, 1, 1), shifter.density_g_cc),
        np.full((1, 1, 1), physics.get_material_index(shifter.material)),
        np.array([-_SHIFTER_WIDTH_MM / 2, -_SHIFTER_WIDTH_MM / 2, layer.shifter.distance_mm]),
        np.array([_SHIFTER_WIDTH_MM, _SHIFTER_WIDTH_MM, thickness_mm]),
    )


def _concatenate_grids(grids: list[_Grid]) -> transport.VoxelGrids:
    densities = [np.pad(grid.densities, 1).clip(_MIN_DENSITY_G_CC) for grid in grids]
    materials = [np.pad(grid.materials, 1, constant_values=transport.OUTSIDE_MATERIAL) for grid in grids]
    first_voxels = np.cumsum([0, *(array.size for array in densities[:-1])])
    return transport.VoxelGrids(
        densities=np.concatenate(densities, axis=None, dtype="f4"),
        materials=np.concatenate(materials, axis=None).astype("u1"),
        layouts=np.column_stack([[array.shape[::-1] for array in densities], first_voxels]).copy(),
        geometry=np.array([[grid.corner_mm - grid.voxel_mm, grid.voxel_mm] for grid in grids]),
    )
