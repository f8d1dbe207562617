"""The dose of each spot on its own, for the optimiser. It always runs on the CPU."""

import numpy as np
from scipy import sparse

from opentps_stfrue.dose.engines.monte_carlo.cpu import run_stoppable_tasks
from opentps_stfrue.dose.engines.monte_carlo.problem import TransportProblem
from opentps_stfrue.dose.engines.monte_carlo.transport import transport_on_cpu
from opentps_stfrue.runtime.progress import ProgressCallback

_HISTORIES_PER_SPOT = 4000
_SPOTS_PER_TASK = 16
_ROULETTE_FRACTION = 0.004
"""A voxel under this fraction of its spot's maximum is raised to it or dropped at random, which keeps its mean."""


def simulate_dose_influence(
    problem: TransportProblem, region: np.ndarray, seed: int, report_progress: ProgressCallback
) -> sparse.csc_array:
    """Return Gy(RBE) per MU as [voxel of the boolean mask `region`, spot]."""
    spot_count = len(problem.protons_per_mu)
    region_voxels = problem.get_ct_view(np.arange(len(problem.grids.densities)))[region]
    columns: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def simulate_spots(first_spot: int) -> None:
        (scores,) = problem.create_scores(1)
        for spot in range(first_spot, min(first_spot + _SPOTS_PER_TASK, spot_count)):
            rng = np.random.default_rng([seed, spot])
            source = problem.source._replace(cumulative_fractions=(np.arange(spot_count) >= spot).astype(float))
            stream = rng.integers(2**64, dtype=np.uint64)
            history_count = _HISTORIES_PER_SPOT
            transport_on_cpu(problem.physics, source, problem.grids, stream, history_count, 0, history_count, scores)
            region_scores = scores[region_voxels]
            scores[region_voxels] = 0
            rows = np.flatnonzero(region_scores > 0)
            threshold = _ROULETTE_FRACTION * region_scores.max(initial=0)
            rows = rows[region_scores[rows] > threshold * rng.random(len(rows))]
            gy_per_score = np.float32(problem.gy_per_score * problem.protons_per_mu[spot] / history_count)
            columns[spot] = rows.astype("i4"), region_scores[rows].clip(threshold) * gy_per_score

    first_spots = range(0, spot_count, _SPOTS_PER_TASK)
    run_stoppable_tasks(simulate_spots, first_spots, lambda: report_progress(len(columns) / spot_count))
    rows, values = zip(*(columns.pop(spot) for spot in range(spot_count)), strict=True)
    column_starts = np.cumsum([0, *map(len, rows)])
    shape = (len(region_voxels), spot_count)
    return sparse.csc_array((np.concatenate(values), np.concatenate(rows), column_starts), shape=shape)
