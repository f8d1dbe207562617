"""The efficiency beside MCsquare's: the reciprocal of the time multiplied by the variance. Run nothing else meanwhile.

The variance is estimated from the independent batches. No dose is smoothed, so it is the mean squared error against the
engine's own converged dose.
"""

import time
from pathlib import Path

import numpy as np

from benchmarks.dose.references import ReferenceCase, open_case
from benchmarks.measure import Figures
from benchmarks.monte_carlo.noise import D95_INDEX, calculate_dose_pair, measure_target_metrics
from opentps_stfrue.dose.statistical_uncertainty import compute_root_mean_square
from opentps_stfrue.opentps_adapter.mcsquare.executable import select_executable

_CASE_NAMES = ("lung-2", "dental-2", "pancreas-sphere")
_PRIMARIES = {"mc": 4_800_000, "mcsquare": 960_000}
"""Enough that each engine's fixed cost is about a tenth of its time."""


def _measure_engine(case: ReferenceCase, engine_name: str, primaries: int) -> Figures:
    start_s = time.perf_counter()
    doses = calculate_dose_pair(case, engine_name, primaries, seed=0)
    dose_time_s = (time.perf_counter() - start_s) / len(doses)
    planning_errors, daily_errors = (measure_target_metrics(dose, case.target)[1][:, D95_INDEX] for dose in doses)
    change_error_gy = (
        compute_root_mean_square(daily_errors - planning_errors)
        if doses[1].is_correlated
        else np.hypot(compute_root_mean_square(daily_errors), compute_root_mean_square(planning_errors))
    )
    return {
        "dose_time_s": round(dose_time_s, 3),
        "histories_per_s": round(primaries / dose_time_s),
        "noise_percent": 100 * doses[0].relative_noise,
        "d95_change_error_percent": 100 * float(change_error_gy) / case.prescription_gy,
    }


def measure_efficiency(work_directory: Path, small: bool) -> Figures:
    """Return how much sooner each case's dose, and its change in D95 after weight loss, reach a given noise."""
    figures: Figures = {"mcsquare_build": select_executable().name}
    for name in ("pt_288",) if small else _CASE_NAMES:
        case = open_case(name, work_directory, small)
        calculate_dose_pair(case, "mc", 1200, seed=0)  # Load the compiled code.
        ours, peer = (
            _measure_engine(case, engine_name, 12_000 if small else primaries)
            for engine_name, primaries in _PRIMARIES.items()
        )
        time_ratio = peer["dose_time_s"] / ours["dose_time_s"]
        figures[name] = {"mc": ours, "mcsquare": peer} | {
            gain_name: round(time_ratio * (peer[error_name] / ours[error_name]) ** 2, 1)
            for gain_name, error_name in (("dose_gain", "noise_percent"), ("change_gain", "d95_change_error_percent"))
        }
    return figures
