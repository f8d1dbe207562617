"""The unit of work of a course and of the GUI: a check request and an output directory.

A job can be pickled, so any `concurrent.futures.Executor` can run it: `executor.submit(job.run)`.
"""

import logging
import pkgutil
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any

from opentps_stfrue.errors import Cancelled, InputError
from opentps_stfrue.runtime.progress import ProgressListener
from opentps_stfrue.settings.options import CheckRequest

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckJob:
    request: CheckRequest
    output_directory: Path
    function_path: str = "opentps_stfrue.workflow.check:run_check"
    """`module:name` of the function to run, which takes `(request, output_directory, progress, cancel)`.

    The GUI names functions that run part of a check. Only the process that runs the job imports the function and torch.
    """

    def run(self, progress: ProgressListener | None = None, cancel: Event | None = None) -> Any:
        """Run the job in this process, and return the value of its function."""
        function = pkgutil.resolve_name(self.function_path)
        return function(self.request, self.output_directory, progress, cancel)


@dataclass(frozen=True)
class JobFailure:
    """Why a job wrote no result."""

    message: str
    is_internal_error: bool = False
    """Whether the cause is a fault in the software, and not in the input."""


def run_batch_job(job: CheckJob, cancel: Event | None = None) -> JobFailure | None:
    """Run `job` for its files alone, and return a failure instead of raising it, so that a batch keeps no images.

    A job whose output directory exists is skipped. It can be submitted twice: when a stopped course is resumed, or when
    its Dask worker dies after writing the result.
    """
    try:
        if not job.output_directory.exists():
            job.run(cancel=cancel)
    except InputError as error:
        return JobFailure(str(error))
    except Cancelled:
        raise
    except Exception as error:
        _logger.exception("A check failed.")
        message = f"The check failed with an internal error ({error!r}). Please report it."
        return JobFailure(message, is_internal_error=True)
    return None
