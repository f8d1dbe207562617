"""An executor that runs one call in a new Python process, which can be killed at any moment with all its descendants.

The process runs `worker.py`, which describes the protocol. The general-purpose pools do not give the guarantees that
the GUI needs. `ProcessPoolExecutor` and pebble kill only the worker, so that MCsquare goes on running. loky kills the
descendants, but lets a worker finish its call after the parent has crashed. None of them reports progress.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread
from typing import Any

import psutil

from opentps_stfrue.errors import Cancelled
from opentps_stfrue.runtime.progress import ProgressListener
from opentps_stfrue.workflow.jobs import worker
from opentps_stfrue.workflow.jobs.worker import MessageType

_CANCEL_POLL_INTERVAL_S = 0.03
_LOG_TAIL_LENGTH = 2000


class SubprocessExecutor(ThreadPoolExecutor):
    """Runs one call in a process that starts at once. No process outlives `shutdown` or the `with` block.

    The process is a new interpreter, never a fork, and does not import this process's main module.

    Args:
        work_directory: An existing directory for the process's log and temporary files. If this process dies, the
            worker deletes the directory.
        preload_module: A module that the worker imports while the caller prepares the call.
        cancel: Setting this event kills the process, and the future raises `Cancelled`.
    """

    def __init__(self, work_directory: Path, preload_module: str, cancel: Event) -> None:
        super().__init__(max_workers=1)
        self._log_path = work_directory / "log"
        self._cancel = cancel
        self._has_call = False
        self._is_finished = Event()
        with self._log_path.open("wb") as log:
            self._process = psutil.Popen(
                [sys.executable, "-P", "-m", worker.__name__, str(work_directory), preload_module],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | {"TMPDIR": str(work_directory)},
            )
        self._supervisor = Thread(target=self._kill_process_tree_when_done, daemon=True)
        self._supervisor.start()

    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Schedule `function(*args, **kwargs)`. All three, and the result, must be picklable.

        The exception is a keyword argument `progress`: that listener stays in this process, and `function` gets a
        proxy for it. An `InputError` or `EngineError` keeps its type and attributes. Any other error becomes a
        `RuntimeError` with the worker's traceback, since unpickling it could import the worker's libraries here.
        """
        if self._has_call:
            raise RuntimeError("A SubprocessExecutor runs only one call. Create another executor.")
        self._has_call = True
        progress = kwargs.pop("progress", None)
        return super().submit(self._run_call, (function, args, kwargs, progress is not None), progress)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Kill the process and its descendants: after the call has finished if `wait`, and otherwise at once."""
        try:
            super().shutdown(wait, cancel_futures=cancel_futures)
        finally:
            self._is_finished.set()
            self._supervisor.join()
            for pipe in (self._process.stdout, self._process.stdin):
                with suppress(OSError):
                    pipe.close()

    def _run_call(self, call: object, progress: ProgressListener | None) -> Any:
        try:
            pickle.dump(call, self._process.stdin, protocol=worker.PICKLE_PROTOCOL)
            self._process.stdin.flush()
            return self._receive_result(progress)
        except (EOFError, OSError, pickle.UnpicklingError):
            if self._cancel.is_set():
                raise Cancelled("Cancelled.") from None
            log_tail = self._log_path.read_text(errors="replace")[-_LOG_TAIL_LENGTH:]
            raise RuntimeError(
                f"The calculation stopped without a result, possibly for lack of memory. Its log ends with:\n{log_tail}"
            ) from None

    def _receive_result(self, progress: ProgressListener | None) -> Any:
        while True:
            match pickle.load(self._process.stdout):
                case (MessageType.PROGRESS, step, fraction_done) if progress is not None:
                    progress(step, fraction_done)
                case (MessageType.ERROR, error):
                    raise error
                case (MessageType.RESULT, result):
                    return result

    def _kill_process_tree_when_done(self) -> None:
        while not (self._is_finished.wait(_CANCEL_POLL_INTERVAL_S) or self._cancel.is_set()):
            pass
        processes: list[psutil.Process] = [self._process]
        with suppress(psutil.NoSuchProcess):
            self._process.suspend()  # Otherwise it could start another MCsquare after its children are listed.
            processes = [*self._process.children(recursive=True), self._process]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
