"""Single spots in water. R80 is the depth of the distal 80% of the peak dose."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy.optimize import curve_fit

from benchmarks.dose.references import load_dcpt_machine
from benchmarks.measure import Figures
from opentps_stfrue.dose.engines.base import DoseScenario, EngineOptions
from opentps_stfrue.dose.engines.pencil_beam.kernels import find_r80_mm
from opentps_stfrue.dose.engines.registry import create_engine
from opentps_stfrue.dose.physics.range_energy import compute_water_range_mm
from opentps_stfrue.dose.physics.stopping_power import AIR_RSP
from opentps_stfrue.opentps_adapter.mcsquare.runner import simulate_scenarios
from opentps_stfrue.runtime.progress import ignore_progress
from opentps_stfrue.treatment.machine import Machine
from opentps_stfrue.treatment.plan import Beam, Layer, Plan, RangeShifterSetting

PSTAR_RANGES_MM = {70: 40.80, 100: 77.18, 150: 157.7, 200: 259.6, 250: 379.4}
"""The CSDA range in liquid water by energy in MeV, from NIST's PSTAR (Standard Reference Database 124)."""

_SURFACE_MM = -50.0
_LATERAL_VOXEL_MM = 10 / 3
_LATERAL_VOXEL_COUNT = 60
_FIELD_SIZES_MM = (20, 40, 60, 100, 200)
_DEPTH_FRACTIONS = (0.1, 0.5, 0.9)


def _create_spot_scenario(energy_mev: float, range_shifter: str | None, machine: Machine) -> DoseScenario:
    """Return one spot in a tank of water that is 200 mm wide, with voxels of 1 mm in depth."""
    depth_count = int(1.1 * compute_water_range_mm(energy_mev)) + 10
    water_hu = machine.get_hu_table().find_hu_by_density(np.ones(1)).item()
    tank = sitk.Image([_LATERAL_VOXEL_COUNT, depth_count, _LATERAL_VOXEL_COUNT], sitk.sitkFloat32) + water_hu
    tank.SetSpacing([_LATERAL_VOXEL_MM, 1, _LATERAL_VOXEL_MM])
    corner_mm = -_LATERAL_VOXEL_MM * (_LATERAL_VOXEL_COUNT - 1) / 2
    tank.SetOrigin([corner_mm, _SURFACE_MM + 0.5, corner_mm])
    layer = Layer(energy_mev, np.zeros((1, 2)), np.ones(1), RangeShifterSetting(180, None) if range_shifter else None)
    beam = Beam("1", 0, 0, (0, 0, 0), (layer,), range_shifter)
    return DoseScenario(tank, machine.resolve_plan(Plan("spot", (beam,), 1)))


def _simulate_spot(scenario: DoseScenario, machine: Machine, primaries: int) -> np.ndarray:
    (dose,) = create_engine("mc", machine, EngineOptions(primaries)).calculate_doses([scenario], ignore_progress)
    return dose.batches.mean(axis=0, dtype=float)


def _find_r80_mm(dose_gy: np.ndarray) -> float:
    return find_r80_mm(np.arange(dose_gy.shape[1]) + 0.5, dose_gy.sum(axis=(0, 2)))


def _describe_spot(dose_gy: np.ndarray) -> dict[str, list[float]]:
    """Measure a spot [z, depth, x]. By reciprocity, its dose within a square is that on the axis of such a field."""
    r80_mm = _find_r80_mm(dose_gy)

    def get_plane(depth_mm: float) -> np.ndarray:
        return dose_gy[:, max(int(depth_mm) - 2, 0) : int(depth_mm) + 3].mean(axis=1, dtype=float)

    def compute_output(plane_gy: np.ndarray, field_mm: float) -> float:
        margin = (_LATERAL_VOXEL_COUNT - round(field_mm / _LATERAL_VOXEL_MM)) // 2
        return float(plane_gy[margin : len(plane_gy) - margin, margin : len(plane_gy) - margin].sum())

    def fit_sigma_mm(plane_gy: np.ndarray) -> float:
        profile = plane_gy.sum(axis=0) + plane_gy.sum(axis=1)
        offsets_mm = _LATERAL_VOXEL_MM * (np.arange(len(profile)) - (len(profile) - 1) / 2)
        parameters, _ = curve_fit(
            lambda x, peak, sigma: peak * np.exp(-0.5 * (x / sigma) ** 2), offsets_mm, profile / profile.max(), (1, 6)
        )
        return abs(float(parameters[1]))

    return {
        "r80_mm": [r80_mm],
        "output_percent": [compute_output(get_plane(min(20, r80_mm / 3)), 100)],
        "sigma_percent": [fit_sigma_mm(get_plane(fraction * r80_mm)) for fraction in _DEPTH_FRACTIONS],
        "field_output_percent": [compute_output(get_plane(r80_mm / 2), field_mm) for field_mm in _FIELD_SIZES_MM],
    }


def _describe_reference_spot(path: Path, scenario: DoseScenario, machine: Machine, primaries: int) -> Figures:
    if not path.exists():
        doses = simulate_scenarios([scenario], machine, primaries // 2, np.random.default_rng(1), ignore_progress, 2)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(_describe_spot(np.mean(doses, axis=0))))
    return json.loads(path.read_text())


def measure_spots(work_directory: Path, small: bool) -> Figures:
    """Return the differences from MCsquare at ten energies, and the largest of each kind."""
    machine = load_dcpt_machine()
    all_energies_mev = machine.beam_model.nominal_energies_mev
    reference_directory = work_directory.parent / ("references-small" if small else "references") / "spots"
    figures = {}
    for range_shifter, min_energy_mev in ((None, 0), ("RS_5CM", 100)):
        usable_mev = all_energies_mev[all_energies_mev >= min_energy_mev]
        energies_mev = usable_mev[np.linspace(0, len(usable_mev) - 1, 10).round().astype(int)]
        errors: dict[str, dict[float, list[float]]] = {}
        for energy_mev in (energies_mev[1:2] if small else energies_mev).tolist():
            scenario = _create_spot_scenario(energy_mev, range_shifter, machine)
            path = reference_directory / f"{range_shifter}-{energy_mev:g}.json"
            reference = _describe_reference_spot(path, scenario, machine, 30_000 if small else 160_000)
            for name, values in _describe_spot(
                _simulate_spot(scenario, machine, 120_000 if small else 600_000)
            ).items():
                error = np.subtract(values, reference[name]) * (
                    1 if name == "r80_mm" else 100 / np.array(reference[name])
                )
                errors.setdefault(name, {})[energy_mev] = error.round(2).tolist()
        figures[range_shifter or "open"] = {
            name: {"worst": np.abs(list(by_energy.values())).max(), "by_energy": str(by_energy)}
            for name, by_energy in errors.items()
        }
    return figures


def measure_nist_ranges(work_directory: Path, small: bool) -> Figures:
    """Return the percent difference of a monoenergetic beam's R80 from NIST's range, by energy in MeV."""
    machine = load_dcpt_machine()
    calibration = machine.ct_calibration
    water_calibration = replace(calibration, materials=(calibration.water,) * len(calibration.materials))
    figures = {}
    for energy_mev, nist_mm in PSTAR_RANGES_MM.items():
        scenario = _create_spot_scenario(200, None, machine)  # The model's own mean energy replaces this one.
        tank = _create_spot_scenario(min(energy_mev, 240), None, machine).ct
        model = replace(
            machine.beam_model,
            mean_energies_mev=np.full_like(machine.beam_model.mean_energies_mev, energy_mev),
            energy_spreads_percent=np.zeros_like(machine.beam_model.energy_spreads_percent),
        )
        water_machine = replace(machine, beam_model=model, ct_calibration=water_calibration)
        dose_gy = _simulate_spot(scenario._replace(ct=tank), water_machine, 12_000 if small else 240_000)
        air_mm = AIR_RSP * (model.nozzle_distance_mm + _SURFACE_MM)
        figures[str(energy_mev)] = round(100 * ((_find_r80_mm(dose_gy) + air_mm) / nist_mm - 1), 2)
    return figures
