"""Choosing between the CPU and a CUDA device for the transport."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import numpy as np

from opentps_stfrue.dose.engines.monte_carlo.cpu import simulate_on_cpu
from opentps_stfrue.dose.engines.monte_carlo.problem import TransportProblem
from opentps_stfrue.errors import EngineError
from opentps_stfrue.runtime.progress import ProgressCallback, ignore_progress

type Simulator = Callable[[TransportProblem, np.ndarray, int, np.ndarray, ProgressCallback], None]

_TEST_HISTORY_COUNT = 20_000
_MAX_TEST_DIFFERENCE = 0.01
"""Both devices simulate the same histories, but rounding sends a few of them on different paths."""

_CPU_REMEDY = "Set the environment variable CUDA_VISIBLE_DEVICES to -1, so that the CPU calculates the dose."

_verified_simulators: set[Simulator] = set()


def select_simulator(problem: TransportProblem) -> Simulator:
    """Return the CUDA simulator if it is available, and else the CPU's. At first use it is verified on `problem`."""
    simulate = _find_cuda_simulator()
    if simulate is None:
        return simulate_on_cpu
    if simulate not in _verified_simulators:
        require_agreement_with_cpu(simulate, problem)
        _verified_simulators.add(simulate)
    return simulate


def require_agreement_with_cpu(
    simulate: Simulator, problem: TransportProblem, history_count: int = _TEST_HISTORY_COUNT
) -> None:
    """Raise an `EngineError` unless `simulate` gives the CPU's scores for the same `history_count` histories."""
    cpu_scores, device_scores = problem.create_scores(2)[:, None]
    streams = np.ones(1, np.uint64)
    simulate_on_cpu(problem, streams, history_count, cpu_scores, ignore_progress)
    try:
        simulate(problem, streams, history_count, device_scores, ignore_progress)
    except Exception as error:  # The driver and the compiler have no common base class for their errors.
        raise EngineError(f"The dose calculation failed on the GPU: {error} {_CPU_REMEDY}") from error
    difference = np.abs(device_scores - cpu_scores).sum(dtype=float) / max(cpu_scores.sum(dtype=float), 1e-30)
    if not difference <= _MAX_TEST_DIFFERENCE:
        raise EngineError(
            f"The GPU's dose differs from the CPU's by {difference:.1%} in a test with the same protons. {_CPU_REMEDY}"
        )


@cache
def _find_cuda_simulator() -> Simulator | None:
    if find_spec("numba_cuda") is None:
        return None
    from numba import cuda  # The import takes a second.

    if not cuda.is_available():
        return None
    from opentps_stfrue.dose.engines.monte_carlo.cuda import simulate_on_cuda

    return simulate_on_cuda
