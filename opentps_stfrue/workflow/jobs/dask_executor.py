"""An executor on a Dask cluster: the user's own, or a private one on this computer."""

import logging
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager

import dask
import psutil
from distributed import Client, LocalCluster

from opentps_stfrue.errors import InputError
from opentps_stfrue.runtime.parallel import CORE_COUNT
from opentps_stfrue.runtime.temporary_directory import create_temporary_directory

_CORES_PER_WORKER = 4
_BYTES_PER_WORKER = 6e9
_CONNECTION_TIMEOUT_S = 10
_LOCAL_CLUSTER_CONFIG: dict[str, object] = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,  # Only the dashboard would show its samples.
    "distributed.nanny.pre-spawn-environ": {},  # The default changes the environment of this process too.
}


def get_default_worker_count() -> int:
    """Return how many checks fit this computer's cores and free memory. One check uses several cores by itself."""
    count_by_memory = int(psutil.virtual_memory().available / _BYTES_PER_WORKER)
    return max(min(CORE_COUNT // _CORES_PER_WORKER, count_by_memory), 1)


@contextmanager
def open_dask_executor(scheduler_address: str | None, worker_count: int) -> Iterator[Executor]:
    """Yield an executor on the scheduler at `scheduler_address` or, if that is None, on `worker_count` local workers.

    If a worker dies, Dask submits its call to another worker, so a call can run twice. After repeated deaths, the
    call's future raises `distributed.KilledWorker`. Leaving the context cancels the calls that are unfinished.
    """
    with ExitStack() as stack:
        if scheduler_address is None:
            cluster = stack.enter_context(_start_local_cluster(worker_count))
        try:
            client = Client(scheduler_address or cluster, set_as_default=False, timeout=_CONNECTION_TIMEOUT_S)
        except (OSError, ValueError) as error:
            raise InputError(
                f"`scheduler` is {scheduler_address}, where no Dask scheduler answers ({error}). Check the address.",
                "scheduler",
            ) from error
        yield stack.enter_context(client).get_executor(pure=False)


@contextmanager
def _start_local_cluster(worker_count: int) -> Iterator[LocalCluster]:
    """Start a cluster that accepts only local connections with this run's TLS key, since it runs any code it gets."""
    with (
        create_temporary_directory() as temporary_directory,
        dask.config.set(_LOCAL_CLUSTER_CONFIG | {"temporary-directory": str(temporary_directory)}),
        LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            host="127.0.0.1",
            security=True,
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=None,
            silence_logs=logging.ERROR,
            env={"OMP_NUM_THREADS": str(max(CORE_COUNT // worker_count, 1))},
        ) as cluster,
    ):
        yield cluster
