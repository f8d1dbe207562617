"""Commissioning the fast engine: fitting its kernels to a Monte Carlo engine's doses of thin beams.

The beams are simulated in the scanner table's material at 0 HU, without a range shifter (the open beam) and behind
each range shifter that a plan uses. They have one energy and no divergence: the beam model's spreads are added
analytically later. The kernels therefore do not depend on the beam model's optics, and are cached on disk.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.dose.engines.base import DoseScenario
from opentps_stfrue.dose.engines.pencil_beam.kernels import (
    RELATIVE_DEPTHS,
    Kernels,
    PencilBeamSimulation,
    Slab,
    fit_kernel_weights,
)
from opentps_stfrue.dose.engines.pencil_beam.model import PencilBeamModel, ShifterKey, get_shifter_key
from opentps_stfrue.dose.physics.range_energy import compute_energy_for_range_mev
from opentps_stfrue.dose.physics.stopping_power import AIR_RSP
from opentps_stfrue.runtime.cache import DiskCache, NamedArrays
from opentps_stfrue.runtime.hashing import compute_code_digest, compute_digest
from opentps_stfrue.runtime.progress import ProgressCallback, ignore_progress, scale_progress
from opentps_stfrue.runtime.user_directories import get_cache_directory
from opentps_stfrue.treatment.machine import Machine
from opentps_stfrue.treatment.materials import Medium
from opentps_stfrue.treatment.plan import RBE, Beam, Layer, Plan, RangeShifterSetting

type ReferenceEngine = Callable[
    [Sequence[DoseScenario], Machine, int, np.random.Generator, ProgressCallback], list[np.ndarray]
]
"""Simulates each scenario on a machine with a number of primaries, and returns the [z, y, x] doses in Gy(RBE)."""

_ENERGY_COUNT = 10
_PRIMARIES = 100_000

# A phantom has this many voxels across the beam and along it.
_STRIP_COUNT = 120
_DEPTH_STEP_COUNT = 260

_SHIFTER_AIR_GAP_MM = 300.0
_CACHE_LIMIT_BYTES = 1e8

_SOURCE_DIGEST = compute_code_digest(
    "dose/engines/pencil_beam/commissioning.py",
    "dose/engines/pencil_beam/kernels.py",
    "dose/physics/*.py",
    "treatment/*.py",
    "opentps_adapter/images.py",
    "opentps_adapter/machine_conversion.py",
    "opentps_adapter/material_reader.py",
    "opentps_adapter/plans.py",
    "opentps_adapter/mcsquare/machine_files.py",
    "opentps_adapter/mcsquare/runner.py",
)
"""The code that the kernels depend on. After a change to it, no cached kernel is reused."""


def list_shifter_keys(plan: Plan) -> tuple[ShifterKey, ...]:
    """Return, in sorted order, the range shifters for which a resolved plan needs kernels."""
    keys = {
        get_shifter_key(beam.range_shifter, layer.shifter.wet_mm)
        for beam in plan.beams
        for layer in beam.layers
        if beam.range_shifter and layer.shifter and layer.shifter.wet_mm
    }
    return tuple(sorted(keys))


def commission_model(
    machine: Machine,
    shifter_keys: Sequence[ShifterKey],
    reference_engine: ReferenceEngine,
    report_progress: ProgressCallback = ignore_progress,
) -> PencilBeamModel:
    """Return a model with the kernels of the open beam and of each of `shifter_keys`."""
    table = machine.get_hu_table()
    water = Medium(*(float(table.look_up(column, np.zeros(1))[0]) for column in (table.rsp, table.scattering_power)))
    kernels: dict[ShifterKey | None, Kernels] = {}
    keys = [None, *shifter_keys]  # The fit behind a range shifter needs the kernels of the open beam.
    for index, key in enumerate(keys):
        report_key_progress = scale_progress(report_progress, index / len(keys), (index + 1) / len(keys))
        kernels[key] = _load_or_fit_kernels(
            machine, water, key, kernels.get(None), reference_engine, report_key_progress
        )
    shifter_media = {key.name: machine.compute_shifter_medium(key.name) for key in shifter_keys}
    return PencilBeamModel(machine.beam_model, table, water, shifter_media, kernels)


def _load_or_fit_kernels(
    machine: Machine,
    water: Medium,
    shifter: ShifterKey | None,
    open_beam: Kernels | None,
    reference_engine: ReferenceEngine,
    report_progress: ProgressCallback,
) -> Kernels:
    slab = Slab(machine.compute_shifter_medium(shifter.name), shifter.wet_mm) if shifter else None
    slab_wet_mm = slab.wet_mm if slab else 0.0
    min_range_mm = max(slab_wet_mm / 5, 4)
    max_range_mm = max(380 - slab_wet_mm, 100)
    ranges_mm = np.linspace(np.sqrt(min_range_mm), np.sqrt(max_range_mm), _ENERGY_COUNT) ** 2
    energies_mev = compute_energy_for_range_mev(ranges_mm + slab_wet_mm).round(2)

    def fit_kernels() -> NamedArrays:
        simulations = _simulate_thin_beams(
            machine, water, shifter, energies_mev, ranges_mm, reference_engine, report_progress
        )
        return {
            "ranges_mm": np.array([simulation.range_mm for simulation in simulations]),
            "weights": np.array([fit_kernel_weights(simulation, water, slab, open_beam) for simulation in simulations]),
        }

    calibration = machine.ct_calibration
    water_material = (calibration.get_material(0).name, float(calibration.compute_densities(np.zeros(1))[0]))
    shifter_material = shifter and machine.get_range_shifter(shifter.name).material.name
    cache_key = compute_digest(
        _SOURCE_DIGEST, AIR_RSP, RBE, water_material, water, energies_mev, slab, shifter_material
    )
    arrays = DiskCache(get_cache_directory() / "kernels", _CACHE_LIMIT_BYTES).get_or_compute(cache_key, fit_kernels)
    return Kernels(energies_mev, arrays["ranges_mm"], arrays["weights"], slab_wet_mm)


def _simulate_thin_beams(
    machine: Machine,
    water: Medium,
    shifter: ShifterKey | None,
    energies_mev: np.ndarray,
    ranges_mm: np.ndarray,
    reference_engine: ReferenceEngine,
    report_progress: ProgressCallback,
) -> list[PencilBeamSimulation]:
    """Simulate one beam for each energy, in a phantom that is scaled to its approximate range behind the shifter."""
    air_gap_mm = _SHIFTER_AIR_GAP_MM if shifter else 1.0
    strip_widths_mm = (1.6 * ranges_mm + 3 * air_gap_mm * bool(shifter)) / _STRIP_COUNT
    wet_steps_mm = 1.1 * RELATIVE_DEPTHS[-1] * ranges_mm / _DEPTH_STEP_COUNT
    scenarios = [
        DoseScenario(_create_phantom(width_mm, step_mm), _create_single_spot_plan(energy_mev, shifter, air_gap_mm))
        for energy_mev, width_mm, step_mm in zip(energies_mev, strip_widths_mm, wet_steps_mm / water.rsp, strict=True)
    ]
    nozzle_distance_mm = air_gap_mm + 2 * shifter.wet_mm if shifter else air_gap_mm
    thin_beam_machine = _create_thin_beam_machine(machine, energies_mev, strip_widths_mm, nozzle_distance_mm)
    # The highest energy takes longest, so it starts first.
    rng = np.random.default_rng(0)
    doses = reference_engine(scenarios[::-1], thin_beam_machine, _PRIMARIES, rng, report_progress)[::-1]
    return [
        PencilBeamSimulation(
            dose_gy_mm2=dose.sum(axis=0) * width_mm**2 * _STRIP_COUNT / 3 / RBE,
            depths_mm=(np.arange(_DEPTH_STEP_COUNT) + 0.5) * step_mm + AIR_RSP * air_gap_mm,
            strip_edges_mm=(np.arange(_STRIP_COUNT + 1) - _STRIP_COUNT / 2) * width_mm,
            spot_size_mm=width_mm,
            air_gap_mm=air_gap_mm,
        )
        for dose, width_mm, step_mm in zip(doses, strip_widths_mm, wet_steps_mm, strict=True)
    ]


def _create_phantom(strip_width_mm: float, depth_step_mm: float) -> sitk.Image:
    """Create a block of 0 HU with a square cross-section, whose entrance face is centred on the origin."""
    phantom = sitk.Image([_STRIP_COUNT, _DEPTH_STEP_COUNT, 3], sitk.sitkFloat32)
    phantom.SetSpacing([strip_width_mm, depth_step_mm, strip_width_mm * _STRIP_COUNT / 3])
    phantom.SetOrigin([strip_width_mm * (1 - _STRIP_COUNT) / 2, depth_step_mm / 2, -strip_width_mm * _STRIP_COUNT / 3])
    return phantom


def _create_single_spot_plan(energy_mev: float, shifter: ShifterKey | None, air_gap_mm: float) -> Plan:
    setting = RangeShifterSetting(air_gap_mm, shifter.wet_mm) if shifter else None
    layer = Layer(energy_mev, spots_mm=np.zeros((1, 2)), mu=np.ones(1), shifter=setting)
    beam = Beam("1", 0, 0, isocentre_mm=(0, 0, 0), layers=(layer,), range_shifter=shifter.name if shifter else None)
    return Plan("commissioning", (beam,), fraction_count=1)


def _create_thin_beam_machine(
    machine: Machine, energies_mev: np.ndarray, spot_sizes_mm: np.ndarray, nozzle_distance_mm: float
) -> Machine:
    """Return `machine` with a beam model of one proton per MU, and with negligible energy spread and divergence."""
    ones = np.ones(len(energies_mev))
    optics_shape = (2, 2, len(energies_mev))
    beam_model = replace(
        machine.beam_model,
        nominal_energies_mev=energies_mev,
        mean_energies_mev=energies_mev,
        energy_spreads_percent=1e-4 * ones,
        protons_per_mu=ones,
        gaussian_weights=np.array([ones, 0 * ones]),
        spot_sizes_mm=np.broadcast_to(spot_sizes_mm, optics_shape),
        divergences_rad=np.full(optics_shape, 1e-5),
        correlations=np.full(optics_shape, 0.1),
        nozzle_distance_mm=nozzle_distance_mm,
    )
    return replace(machine, beam_model=beam_model)
