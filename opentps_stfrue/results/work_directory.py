"""The work directory `OUT.unfinished`, from which a long command resumes after an interruption."""

import json
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from opentps_stfrue.errors import InputError
from opentps_stfrue.runtime.temporary_directory import create_temporary_directory
from opentps_stfrue.settings.paths import PathLike

ARRAY_CACHE_NAME = "arrays"
"""The subdirectory of cached scans. They are valid for any settings, since each file name is a hash of its inputs."""

_SETTINGS_FILE_NAME = "unfinished.json"
_LOCK_FILE_NAME = "lock"
_MIN_RETAINED_WORK_S = 60
"""A new run that rejects its input sooner than this leaves no work directory."""


def get_work_directory(output_directory: PathLike) -> Path:
    """Return the path of the work directory, which lies beside `output_directory`."""
    final_directory = Path(output_directory).resolve()
    return final_directory.with_name(f"{final_directory.name}.unfinished")


@contextmanager
def open_work_directory(output_directory: PathLike, settings: Mapping[str, object]) -> Iterator[Path]:
    """Lock and yield the work directory, and delete it when the block succeeds.

    Args:
        settings: JSON values that an interrupted run must share with this one for its work to be resumed.
    """
    directory = get_work_directory(output_directory)
    json_settings = json.loads(json.dumps(settings))
    start_time = time.monotonic()
    try:
        is_new = _create_if_missing(directory, json_settings)
        try:  # The lock is released before each deletion, because Windows cannot delete an open file.
            with FileLock(directory / _LOCK_FILE_NAME, timeout=0):
                _require_same_settings(directory, json_settings)
                yield directory
        except InputError:
            if is_new and time.monotonic() - start_time < _MIN_RETAINED_WORK_S:
                shutil.rmtree(directory, ignore_errors=True)
            raise
        shutil.rmtree(directory)
    except Timeout:
        raise InputError(
            f"{output_directory}: another run is writing this directory. Wait for that run, or choose another `out`.",
            option="out",
        ) from None
    except OSError as error:
        raise InputError(
            f"{directory}: the work can't be kept ({error.strerror or error}). Free some disk space, and run the "
            "command again."
        ) from error


def _create_if_missing(directory: Path, settings: dict[str, object]) -> bool:
    """Create `directory` unless it exists, and return whether it is new.

    It appears atomically with its settings file, so a directory without that file belongs to the user.
    """
    if directory.exists():
        if not (directory / _SETTINGS_FILE_NAME).exists():
            raise InputError(
                f"{directory}: this name is needed for unfinished work. Move the directory, or choose another `out`.",
                option="out",
            )
        return False
    directory.parent.mkdir(parents=True, exist_ok=True)
    with create_temporary_directory(sibling_path=directory) as temporary_directory:
        staging_directory = temporary_directory / "work"
        staging_directory.mkdir(mode=0o700)  # It caches patients' scans.
        _write_settings(staging_directory, settings)
        staging_directory.rename(directory)
    return True


def _require_same_settings(directory: Path, settings: dict[str, object]) -> None:
    """Refuse to resume work that has other settings. If no work depends on them yet, replace them."""
    stored_settings = json.loads((directory / _SETTINGS_FILE_NAME).read_bytes())
    file_names = {path.name for path in directory.iterdir()}
    has_no_work = file_names <= {_SETTINGS_FILE_NAME, _LOCK_FILE_NAME, ARRAY_CACHE_NAME}
    if has_no_work and stored_settings != settings:
        _write_settings(directory, settings)
        return
    for name, value in settings.items():
        stored_value = stored_settings.get(name)
        if stored_value != value:
            # The only mapping is a dataset split, which is long and names patients.
            values = "" if isinstance(value, dict) else f", which was {stored_value} and is now {value}"
            raise InputError(
                f"{directory}: the directory holds an unfinished run that differs in its {name}{values}. Repeat that "
                "run's command to resume it, or delete this directory to restart."
            )


def _write_settings(directory: Path, settings: dict[str, object]) -> None:
    (directory / _SETTINGS_FILE_NAME).write_text(json.dumps(settings, indent=1), encoding="utf-8")
