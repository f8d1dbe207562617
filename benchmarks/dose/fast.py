"""The accuracy of the fast engine, against MCsquare. R80 is the depth of the distal 80% of the peak dose."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import pymedphys
import SimpleITK as sitk

from benchmarks.dose.references import CASE_BUILDERS, SETUP_SHIFT, load_dcpt_machine, load_pencil_beam_model, open_case
from benchmarks.measure import Figures, run_benchmarks
from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.engines.anchored import compute_anchored_dose
from opentps_stfrue.dose.engines.base import DoseScenario
from opentps_stfrue.dose.engines.pencil_beam.applicability import measure_heterogeneity
from opentps_stfrue.dose.engines.pencil_beam.calculation import calculate_pencil_beam_doses
from opentps_stfrue.dose.engines.pencil_beam.kernels import find_r80_mm
from opentps_stfrue.dose.physics.range_energy import compute_water_range_mm
from opentps_stfrue.imaging.grid import get_array_view, get_mask_array, get_spacing_zyx, resample_image
from opentps_stfrue.opentps_adapter.machine_reader import load_machine
from opentps_stfrue.opentps_adapter.mcsquare.runner import simulate_dose, simulate_scenarios
from opentps_stfrue.runtime.progress import ignore_progress
from opentps_stfrue.synthesis.segmentation import segment_body
from opentps_stfrue.treatment.machine import Machine
from opentps_stfrue.treatment.plan import Beam, Layer, Plan, RangeShifterSetting

_MAX_NOISE = dict.fromkeys(CASE_BUILDERS, (0.007, 0.014)) | {
    "water": (0.007, 0.02),
    "head": (0.007, 0.02),
    "pancreas": (0.007, 0.025),
    "pt_3": (0.007, 0.02),
    "thorax": (0.01, 0.014),
}
"""MCsquare's noise on the planning CT and on the changed CTs. At 0.7% throughout, two cores need about four hours."""


def _create_spot_scenario(energy_mev: float, range_shifter: str | None, machine: Machine) -> DoseScenario:
    """Return one spot in a water tank, with voxels of 1 mm in depth and 10 mm across."""
    tank = sitk.Image([16, int(1.1 * compute_water_range_mm(energy_mev)) + 20, 16], sitk.sitkFloat32)
    tank.SetSpacing([10, 1, 10])
    tank.SetOrigin([-75, -49.5, -75])
    layer = Layer(energy_mev, np.zeros((1, 2)), np.ones(1), RangeShifterSetting(180, None) if range_shifter else None)
    beam = Beam("1", 0, 0, (0, 0, 0), (layer,), range_shifter)
    return DoseScenario(tank, machine.resolve_plan(Plan("spot", (beam,), 1)))


def _compute_r80_and_output(dose_gy: np.ndarray) -> np.ndarray:
    """Return R80 and the plateau dose. By reciprocity, a spot's dose in 100 × 100 mm is that on such a field's axis."""
    depth_dose = dose_gy[3:13, :, 3:13].sum(axis=(0, 2))
    r80_mm = find_r80_mm(np.arange(len(depth_dose)) + 0.5, depth_dose)
    plateau_index = int(min(20, r80_mm / 3))
    return np.array([r80_mm, depth_dose[plateau_index - 3 : plateau_index + 3].mean()])


def measure_energies(work_directory: Path, small: bool) -> Figures:
    """Compare R80, and the output at 20 mm or a third of the range, at each energy of both beam models."""
    dcpt = load_dcpt_machine()
    generic = load_machine("generic", "generic")
    series = {
        "DCPT": (dcpt, None, slice(40, 41) if small else slice(None)),
        "DCPT with RS_5CM": (dcpt, "RS_5CM", slice(17, 18) if small else slice(17, None, 7)),
        "generic": (generic, None, slice(1, 2) if small else slice(1, None)),
    }
    figures = {}
    for name, (machine, range_shifter, energy_slice) in series.items():
        energies_mev = machine.beam_model.nominal_energies_mev[energy_slice]
        scenarios = [_create_spot_scenario(float(energy_mev), range_shifter, machine) for energy_mev in energies_mev]
        model = load_pencil_beam_model(machine, scenarios[0].plan)
        fast_doses = [calculate_pencil_beam_doses([ct], plan, model)[0].batches[0] for ct, plan in scenarios]
        reference_doses = simulate_scenarios(scenarios, machine, 60_000, np.random.default_rng(1), ignore_progress)
        fast = np.array(list(map(_compute_r80_and_output, fast_doses)))
        reference = np.array(list(map(_compute_r80_and_output, reference_doses)))
        errors = np.column_stack([fast[:, 0] - reference[:, 0], 100 * (fast[:, 1:] / reference[:, 1:] - 1)])
        figures[name] = {
            "energies": len(energies_mev),
            **dict(zip(("r80_mm", "output_percent"), np.abs(errors).max(axis=0).round(3), strict=True)),
            "mean": errors.mean(axis=0).round(3).tolist(),
            "worst_mev": energies_mev[np.abs(errors).argmax(axis=0)].tolist(),
        }
    return figures


def find_gamma_region(ct: sitk.Image, is_phantom: bool = False) -> np.ndarray:
    """Return the body with its gas. For a phantom add all solids, because the head's beams stop in the block below."""
    return segment_body(get_array_view(ct), get_spacing_zyx(ct)) | (is_phantom & (get_array_view(ct) > -300))


def compute_pymedphys_gamma(
    reference_gy: np.ndarray, evaluated_gy: np.ndarray, spacing_mm: np.ndarray, region: np.ndarray
) -> float:
    """Return pymedphys's pass rate in percent at 2%/2 mm, with its early exits enabled."""
    axes_mm = tuple(step_mm * np.arange(size) for step_mm, size in zip(spacing_mm, reference_gy.shape, strict=True))
    gamma = pymedphys.gamma(
        axes_mm,
        (reference_gy * region).astype(float),
        axes_mm,
        evaluated_gy.astype(float),
        2,
        2,
        lower_percent_dose_cutoff=10,
        max_gamma=1.1,
        skip_once_passed=True,
    )
    return float(100 * (gamma[~np.isnan(gamma)] <= 1).mean())


def compare_with_reference(reference: DoseDistribution, evaluated: DoseDistribution, is_phantom: bool) -> Figures:
    """Return the gamma pass rate, and the errors in the voxels that gamma tests, relative to the maximum dose.

    The variance of the reference's noise is subtracted from the mean square error.
    """
    reference_gy = get_array_view(reference.mean)
    evaluated_gy = get_array_view(evaluated.mean)
    region = find_gamma_region(reference.ct, is_phantom)
    max_gy = reference_gy[region].max()
    tested_mask = region & (reference_gy > 0.1 * max_gy)
    high_dose_mask = evaluated.find_high_dose_region()
    errors_gy = (evaluated_gy - reference_gy)[tested_mask]
    noise_variance = reference.batches[:, tested_mask].var(axis=0, ddof=1).mean() / len(reference.batches)
    figures = {
        "gamma_percent": compute_pymedphys_gamma(reference_gy, evaluated_gy, get_spacing_zyx(reference.ct), region),
        "rms_percent": 100 * np.sqrt(max(np.mean(errors_gy**2) - noise_variance, 0)) / max_gy,
        "worst_percent": 100 * np.abs(errors_gy).max() / max_gy,
        "high_dose_percent": 100 * (evaluated_gy[high_dose_mask].mean() / reference_gy[high_dose_mask].mean() - 1),
    }
    return {name: round(float(value), 2) for name, value in figures.items()}


def _compute_d95(dose: DoseDistribution, target: sitk.Image) -> float:
    return float(np.percentile(get_array_view(dose.resample_to_grid(target))[get_mask_array(target)], 5))


def _compute_noiseless_d95(dose: DoseDistribution, target: sitk.Image) -> float:
    """Extrapolate D95 to zero noise, which widens a DVH. Half of the 12 batches have twice the variance."""
    half_doses = [replace(dose, batches=dose.batches[np.roll(np.arange(12), shift)[:6]]) for shift in range(0, 12, 3)]
    return 2 * _compute_d95(dose, target) - float(np.mean([_compute_d95(half, target) for half in half_doses]))


def measure_agreement(case_name: str, work_directory: Path, small: bool) -> Figures:
    """Compare the doses on the planning CT, after 4 mm of weight loss, and after a 3 mm shift.

    The target stays at its planned position. For the shift it is also moved with the patient, by whole voxels.
    """
    case = open_case(case_name, work_directory, small)
    is_phantom = case_name in ("water", "head")
    machine = load_dcpt_machine()
    cts = case.load_cts()
    model = load_pencil_beam_model(machine, case.plan)
    fast = dict(zip(cts, calculate_pencil_beam_doses(list(cts.values()), case.plan, model), strict=True))
    reference = {
        anatomy: case.calculate_reference(anatomy, _MAX_NOISE[case_name][anatomy != "planning"], small)
        for anatomy in cts
    }
    anchored = {
        anatomy: compute_anchored_dose(reference["planning"], fast["planning"], dose) for anatomy, dose in fast.items()
    }
    beams = measure_heterogeneity([cts["planning"]], case.plan, machine.source_axis_distances_mm, model.hu_table)
    figures: Figures = {
        "spots": case.plan.spot_count,
        "voxel_mm": np.round(cts["planning"].GetSpacing(), 2).tolist(),
        "heterogeneity": list(map(asdict, beams)),
    }
    for anatomy in cts:
        doses_by_engine = {"fast": fast} if anatomy == "planning" else {"fast": fast, "anchored": anchored}
        figures[anatomy] = {
            engine: compare_with_reference(reference[anatomy], doses[anatomy], is_phantom)
            for engine, doses in doses_by_engine.items()
        }
        figures[anatomy]["noise_percent"] = round(100 * reference[anatomy].relative_noise, 2)

    target = case.get_target_mask(fast["planning"])

    def compute_d95_changes(anatomy: str, daily_target: sitk.Image) -> Figures:
        planning_mask = target & resample_image(cts["planning"] > -900, target)
        daily_mask = daily_target & resample_image(cts[anatomy] > -900, daily_target)
        estimators = {
            "mcsquare": (_compute_d95, reference),
            "mcsquare without noise": (_compute_noiseless_d95, reference),
            "fast": (_compute_d95, fast),
            "anchored": (_compute_d95, anchored),
        }
        changes_gy = {
            name: compute_d95(doses[anatomy], daily_mask) - compute_d95(doses["planning"], planning_mask)
            for name, (compute_d95, doses) in estimators.items()
        }
        changes_gy["standard error"] = reference[anatomy].estimate_standard_error(
            get_mask_array(resample_image(daily_mask, cts[anatomy])), partial(np.percentile, q=5)
        )
        return {name: round(100 * float(change_gy) / case.prescription_gy, 2) for name, change_gy in changes_gy.items()}

    figures["d95_change_percent"] = {
        "weight loss": compute_d95_changes("weight loss", target),
        "shift": compute_d95_changes("shift", target),
        "shift with the target": compute_d95_changes("shift", resample_image(target, target, 0, SETUP_SHIFT)),
    }
    return figures


def measure_limits(work_directory: Path, small: bool) -> Figures:
    """Compare one beam of the water case through a slab of lung, or past a rod. The phantoms are constant along z."""
    machine = load_dcpt_machine()
    hu_table = machine.get_hu_table()
    plan = open_case("water", work_directory, small).plan
    plan = replace(plan, beams=plan.beams[:1])
    lung_hu, titanium_hu, steel_hu = hu_table.find_hu_by_density(np.array([0.26, 4.5, 8.0]))
    y_mm, x_mm = np.mgrid[-49:50:2, -129:100:2].astype(float)
    inserts = {
        f"lung {thickness_mm} mm": ((x_mm < 70) & (x_mm > 70 - thickness_mm), lung_hu) for thickness_mm in (20, 40, 80)
    }
    rods = (("3071 HU", 6, 3071), ("titanium", 2, titanium_hu), ("titanium", 6, titanium_hu), ("steel", 6, steel_hu))
    for material, width_mm, hu in rods:
        inserts[f"{material} {width_mm} mm"] = ((np.abs(y_mm - 1) < width_mm / 2) & (np.abs(x_mm - 60) < 3), hu)

    figures = {}
    for name, (mask, hu) in list(inserts.items())[2::3] if small else inserts.items():
        ct = sitk.GetImageFromArray(np.stack([mask * np.float32(hu)] * 3))
        ct.SetSpacing([2, 2, 40])
        ct.SetOrigin([-129, -49, -40])
        reference = simulate_dose(ct, plan, machine, 24_000 if small else 2_400_000, np.random.default_rng(0))
        (fast,) = calculate_pencil_beam_doses([ct], plan, load_pencil_beam_model(machine, plan))
        (heterogeneity,) = measure_heterogeneity([ct], plan, machine.source_axis_distances_mm, hu_table)
        figures[name] = asdict(heterogeneity) | compare_with_reference(reference, fast, is_phantom=False)
        figures[name]["noise_percent"] = round(100 * reference.relative_noise, 2)
    return figures


if __name__ == "__main__":
    agreement_cases = {f"fast-{name}": partial(measure_agreement, name) for name in CASE_BUILDERS}
    run_benchmarks(__doc__, {"energies": measure_energies, "limits": measure_limits} | agreement_cases)
