"""Running the transport on a CUDA device, with one thread for each history."""

from typing import Any, NamedTuple

import numpy as np
from numba import cuda
from numba.extending import overload

from opentps_stfrue.dose.engines.monte_carlo.problem import TransportProblem
from opentps_stfrue.dose.engines.monte_carlo.transport import (
    PhysicsTables,
    SourceTables,
    VoxelGrids,
    add_dose,
    transport_histories,
)
from opentps_stfrue.runtime.progress import ProgressCallback

_THREADS_PER_BLOCK = 64
_HISTORIES_PER_LAUNCH = 1_000_000
"""A launch cannot be cancelled, and a slow GPU needs about half a second for this many histories."""

vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 needs this alias to compile, and NumPy 2.5 lacks it.


def _add_dose_atomically(dose: np.ndarray, index: np.uint64, value: float) -> None:
    cuda.atomic.add(dose, np.int64(index), value)


overload(add_dose, target="cuda", strict=False)(lambda dose, index, value: _add_dose_atomically)


@cuda.jit
def _transport_on_cuda(
    physics: PhysicsTables,
    source: SourceTables,
    grids: VoxelGrids,
    stream: np.uint64,
    history_count: int,
    start: int,
    stop: int,
    dose: np.ndarray,
) -> None:
    history = start + cuda.grid(1)
    transport_histories(physics, source, grids, stream, history_count, history, min(history + 1, stop), dose)


def simulate_on_cuda(
    problem: TransportProblem,
    streams: np.ndarray,
    history_count: int,
    scores: np.ndarray,
    report_progress: ProgressCallback,
) -> None:
    """Do what `cpu.simulate_on_cpu` does. The device sums in float64, so the order of its threads hardly matters."""
    tables = [_copy_to_device(arrays) for arrays in (problem.physics, problem.source, problem.grids)]
    for batch, stream in enumerate(streams):
        device_scores = cuda.to_device(np.zeros(scores.shape[1]))
        for start in range(0, history_count, _HISTORIES_PER_LAUNCH):
            stop = min(start + _HISTORIES_PER_LAUNCH, history_count)
            launch = _transport_on_cuda[-(-(stop - start) // _THREADS_PER_BLOCK), _THREADS_PER_BLOCK]
            launch(*tables, stream, history_count, start, stop, device_scores)
            cuda.synchronize()
            report_progress((batch + stop / history_count) / len(streams))
        scores[batch] += device_scores.copy_to_host()


def _copy_to_device(arrays: NamedTuple) -> Any:
    return arrays._make(cuda.to_device(np.ascontiguousarray(array)) for array in arrays)
