"""Temporary directories. They may hold patient data, so only their owner can enter them.

A process holds a lock file in each of its directories. If it is killed, the next process on the same host finds the
lock free and deletes the directory.
"""

import errno
import platform
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from opentps_stfrue.errors import Cancelled, InputError

_LOCK_FILE_NAME = ".lock"

_HOST_MARKER_NAME = f".used-on-{platform.node()}"
"""Only directories with this file are deleted, because a lock may be invisible to other hosts on a network drive."""

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MIN_FREE_BYTES = 100_000


@contextmanager
def create_temporary_directory(sibling_path: Path | None = None) -> Iterator[Path]:
    """Create a private directory, and delete it on exit. Also delete those that killed runs left at its location.

    Args:
        sibling_path: An output path. The directory is then a hidden one next to it, on the same file system, so that
            its content can be renamed to that path atomically. By default, it is in the system's temporary directory.

    Raises:
        InputError: The disk is full.
    """
    parent = sibling_path.parent if sibling_path else Path(tempfile.gettempdir())
    prefix = ".stfrue-" if sibling_path else "stfrue-"
    _delete_abandoned_directories(parent, prefix)
    try:
        with (
            tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as directory,
            FileLock(Path(directory, _LOCK_FILE_NAME), thread_local=False),
        ):
            Path(directory, _HOST_MARKER_NAME).touch()
            with _detect_full_disk(directory):
                yield Path(directory)
    except OSError as error:
        cause = _find_disk_full_error(error)
        if cause is None:
            raise
        remedy = "choose another `out`" if sibling_path else "set TMPDIR to another directory"
        raise InputError(
            f"{sibling_path or parent}: cannot be written ({cause.strerror}). Make room on the disk, or {remedy}."
        ) from error


def _delete_abandoned_directories(parent: Path, prefix: str) -> None:
    for marker_path in parent.glob(f"{prefix}*/{_HOST_MARKER_NAME}"):
        with suppress(OSError):
            # This raises `Timeout`, an `OSError`, while the process that created the directory is running.
            with FileLock(marker_path.with_name(_LOCK_FILE_NAME), timeout=0):
                pass
            shutil.rmtree(marker_path.parent)  # After the release, because Windows cannot delete an open file.


def _find_disk_full_error(error: BaseException | None) -> OSError | None:
    """Search `error` and its chain of causes, because pydicom wraps the original error in another."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _DISK_FULL_ERRNOS:
            return error
        error = error.__cause__
    return None


@contextmanager
def _detect_full_disk(directory: str) -> Iterator[None]:
    """Convert an unexpected error to ENOSPC if the disk is full: ITK, NumPy and MCsquare do not report that cause."""
    try:
        yield
    except (InputError, Cancelled):
        raise
    except Exception as error:
        if shutil.disk_usage(directory).free < _MIN_FREE_BYTES:
            raise OSError(errno.ENOSPC, "No space left on device") from error
        raise
