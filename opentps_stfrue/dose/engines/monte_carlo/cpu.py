"""Running the transport on the CPU. One thread simulates a whole batch, so no dose depends on the core count."""

from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from threading import Event

import numpy as np

from opentps_stfrue.dose.engines.monte_carlo.problem import TransportProblem
from opentps_stfrue.dose.engines.monte_carlo.transport import transport_on_cpu
from opentps_stfrue.runtime.parallel import CORE_COUNT
from opentps_stfrue.runtime.progress import ProgressCallback

_HISTORIES_PER_CALL = 200_000
"""A thread can be stopped only between two calls. Each call scores from zero, which limits the float32 rounding."""

_POLL_INTERVAL_S = 0.1


def simulate_on_cpu(
    problem: TransportProblem,
    streams: np.ndarray,
    history_count: int,
    scores: np.ndarray,
    report_progress: ProgressCallback,
) -> None:
    """Add the scores of `history_count` histories of each of `streams` to that stream's row of `scores`."""
    completed_counts = np.zeros(len(streams))
    stop_event = Event()

    def simulate_batch(batch: int) -> None:
        for start in range(0, history_count, _HISTORIES_PER_CALL):
            if stop_event.is_set():
                return
            stop = min(start + _HISTORIES_PER_CALL, history_count)
            (call_scores,) = problem.create_scores(1)
            arguments = (streams[batch], history_count, start, stop, call_scores)
            transport_on_cpu(problem.physics, problem.source, problem.grids, *arguments)
            scores[batch] += call_scores
            completed_counts[batch] = stop

    try:
        run_stoppable_tasks(
            simulate_batch, range(len(streams)), lambda: report_progress(float(completed_counts.mean()) / history_count)
        )
    finally:
        stop_event.set()


def run_stoppable_tasks(run_task: Callable[[int], None], indices: Iterable[int], poll: Callable[[], None]) -> None:
    """Call `run_task` for each of `indices` on all cores. An exception, such as a cancel in `poll`, ends it at once."""
    pool = ThreadPoolExecutor(CORE_COUNT)
    try:
        pending = {pool.submit(run_task, index) for index in indices}
        while pending:
            finished, pending = wait(pending, _POLL_INTERVAL_S, FIRST_EXCEPTION)
            for future in finished:
                future.result()
            poll()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # A thread that is still compiling must not delay a cancel.
