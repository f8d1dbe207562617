"""Executing the jobs of a course, in this process or on Dask."""

from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Executor, Future, wait
from functools import partial
from pathlib import Path
from threading import Event

from opentps_stfrue.errors import Cancelled
from opentps_stfrue.runtime.progress import ProgressCallback
from opentps_stfrue.workflow.jobs.check_job import CheckJob, JobFailure, run_batch_job
from opentps_stfrue.workflow.jobs.serial_executor import SerialExecutor

_POLL_INTERVAL_S = 0.2


def execute_jobs(
    jobs: Mapping[Path, CheckJob],
    scheduler_address: str | None,
    worker_count: int | None,
    report_progress: ProgressCallback,
    cancel: Event | None,
) -> dict[Path, JobFailure]:
    """Run all `jobs`, and return the failures under the keys of their jobs.

    Args:
        jobs: The jobs, by check directory.
        scheduler_address: The address of the user's Dask scheduler, or None to use this computer.
        worker_count: The number of local Dask workers. With 0 the jobs run in this process, and None selects as many
            workers as fit the computer.
        report_progress: Called with the fraction of jobs that are done. It raises `Cancelled` to stop the run.
        cancel: An event that also interrupts a job that runs in this process.
    """
    if not jobs or (not scheduler_address and worker_count == 0):
        outcomes = _run_on_executor(
            SerialExecutor(), partial(run_batch_job, cancel=cancel), jobs.values(), report_progress
        )
    else:
        from opentps_stfrue.workflow.jobs.dask_executor import get_default_worker_count, open_dask_executor

        worker_count = min(worker_count or get_default_worker_count(), len(jobs))
        with open_dask_executor(scheduler_address, worker_count) as executor:
            outcomes = _run_on_executor(executor, run_batch_job, jobs.values(), report_progress)
    return {directory: failure for directory, failure in zip(jobs, outcomes, strict=True) if failure}


def _run_on_executor(
    executor: Executor,
    run_job: Callable[[CheckJob], JobFailure | None],
    jobs: Collection[CheckJob],
    report_progress: ProgressCallback,
) -> list[JobFailure | None]:
    futures: list[Future[JobFailure | None]] = []
    for job in jobs:  # A `SerialExecutor` finishes each job in `submit`.
        report_progress(sum(future.done() for future in futures) / len(jobs))
        futures.append(executor.submit(run_job, job))
    while pending_futures := wait(futures, _POLL_INTERVAL_S).not_done:
        report_progress(1 - len(pending_futures) / len(jobs))
    return [_get_outcome(future) for future in futures]


def _get_outcome(future: Future[JobFailure | None]) -> JobFailure | None:
    """Return a job's failure, or None. `run_batch_job` raises only `Cancelled`, so any other error is Dask's."""
    try:
        return future.result()
    except Cancelled:
        raise
    except Exception as error:
        from distributed import KilledWorker

        if isinstance(error, KilledWorker):
            return JobFailure("Each worker that tried this scan died. Reduce `workers`, or provide more memory.")
        return JobFailure(f"Dask lost this scan ({error!r}). Run the command again.", is_internal_error=True)
