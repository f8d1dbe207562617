"""Creating a result directory atomically: it appears complete or not at all."""

import re
import shutil
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from opentps_stfrue.errors import InputError
from opentps_stfrue.results.record import Record, write_record
from opentps_stfrue.runtime.temporary_directory import create_temporary_directory
from opentps_stfrue.settings.paths import PathLike, validate_output_directory

_MAX_FILE_NAME_LENGTH = 55
_FORBIDDEN_CHARACTER = re.compile(r'[<>:"/\\|?*\x00-\x1f]')
_WINDOWS_DEVICE_NAME = re.compile(r"(?i)^(con|prn|aux|nul|com\d|lpt\d)(?=\.|$)")


@dataclass(frozen=True)
class Written:
    """The result of a command whose output is only files.

    Attributes:
        folder: The directory that the command wrote.
        record: The content of its `result.json`.
    """

    folder: Path
    record: Record


@contextmanager
def create_result_directory(output_directory: PathLike, record: Record) -> Iterator[Path]:
    """Yield a hidden directory to fill. On exit, write `record` into it and rename it to `output_directory`."""
    with _create_directory_atomically(output_directory) as directory:
        yield directory
        write_record(record, directory)


@contextmanager
def copy_result_directory(source_directory: Path, output_directory: PathLike) -> Iterator[Path]:
    """Yield a hidden copy of `source_directory` to add files to. On exit, rename it to `output_directory`."""
    validate_output_directory(output_directory)
    with _create_directory_atomically(output_directory) as directory:
        shutil.copytree(source_directory, directory, dirs_exist_ok=True)
        yield directory


def make_file_names(names: Iterable[str]) -> dict[str, str]:
    """Map each name to a file name that is valid on every platform, and distinct even if letter case is ignored."""
    file_names: dict[str, str] = {}
    used_names = set()
    for name in names:
        base_name = _FORBIDDEN_CHARACTER.sub("_", unicodedata.normalize("NFC", name))
        base_name = base_name[:_MAX_FILE_NAME_LENGTH].strip(". ")
        base_name = _WINDOWS_DEVICE_NAME.sub(r"\1_", base_name) or "structure"
        file_name = base_name
        collision_count = 0
        while file_name.casefold() in used_names:
            collision_count += 1
            file_name = base_name + ("_" if collision_count == 1 else f"_{collision_count}")
        file_names[name] = file_name
        used_names.add(file_name.casefold())
    return file_names


@contextmanager
def _create_directory_atomically(output_directory: PathLike) -> Iterator[Path]:
    final_directory = Path(output_directory).resolve()
    try:
        final_directory.parent.mkdir(parents=True, exist_ok=True)
        with create_temporary_directory(sibling_path=final_directory) as temporary_directory:
            directory = temporary_directory / "result"
            directory.mkdir()
            yield directory
            validate_output_directory(output_directory)  # Another run may have finished first.
            with suppress(FileNotFoundError):
                final_directory.rmdir()  # Windows cannot rename onto a directory, even an empty one.
            directory.replace(final_directory)
    except OSError as error:
        raise InputError(
            f"{output_directory}: the results can't be written ({error.strerror or error}). Choose another `out`.",
            option="out",
        ) from error
