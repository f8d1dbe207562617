"""The stated noise against the spread over seeds, and the bias against a converged dose."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from benchmarks.dose.references import ReferenceCase, load_dcpt_machine, open_case
from benchmarks.measure import Figures
from opentps_stfrue.analysis.dvh import DEFAULT_METRIC_NAMES, DEFAULT_METRICS
from opentps_stfrue.analysis.dvh_metrics import DoseOnCt
from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.engines.base import EngineOptions, MonitoredRegion, create_scenarios
from opentps_stfrue.dose.engines.registry import create_engine
from opentps_stfrue.dose.statistical_uncertainty import compute_root_mean_square
from opentps_stfrue.imaging.arrays import find_bounding_box
from opentps_stfrue.imaging.grid import get_array_view, get_mask_array
from opentps_stfrue.imaging.structures.model import Structure
from opentps_stfrue.runtime.progress import ignore_progress

D95_INDEX = DEFAULT_METRIC_NAMES.index("D95")

_CONVERGED_PRIMARIES_RATIO = 12


def calculate_dose_pair(
    case: ReferenceCase, engine_name: str, primaries: int | None, seed: int
) -> list[DoseDistribution]:
    """Return the doses on the planning CT and after weight loss."""
    cts = case.load_cts()
    regions = [MonitoredRegion(case.target, is_target=True)] if case.target else []
    engine = create_engine(engine_name, load_dcpt_machine(), EngineOptions(primaries, seed, monitored_regions=regions))
    return engine.calculate_doses(create_scenarios([cts["planning"], cts["weight loss"]], case.plan), ignore_progress)


def measure_target_metrics(dose: DoseDistribution, target: sitk.Image) -> tuple[np.ndarray, np.ndarray]:
    """Return the default DVH metrics as a check computes them, and samples [split, metric] of their errors."""
    mask = get_mask_array(target)
    box = find_bounding_box(mask)
    structure = Structure("target", box, mask[box])
    dose_on_ct = DoseOnCt(dose, dose.resample_to_grid(target), target >= 0)
    values_gy, _ = dose_on_ct.compute_metrics(structure, DEFAULT_METRICS)
    return values_gy, dose_on_ct.sample_metric_errors(structure, DEFAULT_METRICS)


def _compare_with_spread(values: Sequence[np.ndarray], stated_errors: Sequence[np.ndarray], scale: float) -> Figures:
    stated = float(np.sqrt(np.mean(np.square(stated_errors))))
    spread = float(np.sqrt(np.var(values, axis=0, ddof=1).mean()))
    return {"stated_percent": round(100 * stated / scale, 3), "stated_over_spread": round(stated / spread, 2)}


def measure_noise(work_directory: Path, small: bool) -> Figures:
    """Repeat the default doses of one case with 10 seeds, and with 40, which measure the spread twice as well."""
    case = open_case("pt_288" if small else "dental-1", work_directory, small)
    primaries = 24_000 if small else None
    planning_dose, _ = calculate_dose_pair(case, "mc", primaries, 1000)
    region = planning_dose.find_high_dose_region()
    samples: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
    metrics_gy = []
    for seed in range(10 if small else 40):
        doses = calculate_dose_pair(case, "mc", primaries, seed)
        (planning_gy, planning_errors), (daily_gy, daily_errors) = (
            measure_target_metrics(dose, case.target) for dose in doses
        )
        metrics_gy.append([planning_gy, daily_gy])
        seed_samples = {
            "planning D95": (planning_gy[D95_INDEX], compute_root_mean_square(planning_errors)[D95_INDEX]),
            "daily D95": (daily_gy[D95_INDEX], compute_root_mean_square(daily_errors)[D95_INDEX]),
            "change in D95": (
                (daily_gy - planning_gy)[D95_INDEX],
                compute_root_mean_square(daily_errors - planning_errors)[D95_INDEX],
            ),
        }
        for role, dose in zip(("planning", "daily"), doses, strict=True):
            errors_gy = dose.batches[:, region].std(axis=0, ddof=1) / np.sqrt(dose.batch_count)
            seed_samples[f"{role} voxel"] = (get_array_view(dose.mean)[region], errors_gy)
        for name, sample in seed_samples.items():
            samples.setdefault(name, []).append(sample)

    figures: Figures = {
        f"{count} seeds": {
            name: _compare_with_spread(*zip(*pairs[:count], strict=True), case.prescription_gy)
            for name, pairs in samples.items()
        }
        for count in sorted({10, len(metrics_gy)})
    }
    converged_doses = calculate_dose_pair(case, "mc", _CONVERGED_PRIMARIES_RATIO * planning_dose.primaries, 1001)
    converged_gy = [measure_target_metrics(dose, case.target)[0] for dose in converged_doses]
    biases_percent = (100 * (np.mean(metrics_gy, axis=0) - converged_gy) / case.prescription_gy).round(2).tolist()
    figures["bias_percent"] = {
        role: dict(zip(DEFAULT_METRIC_NAMES, biases, strict=True))
        for role, biases in zip(("planning", "daily"), biases_percent, strict=True)
    }
    return figures
