"""Validation of paths and of typed option values. It needs no heavy import, so the command line can do it at once."""

import os
from collections.abc import Iterable
from pathlib import Path

from opentps_stfrue.errors import InputError

type PathLike = str | os.PathLike[str]

GENERIC_MACHINE = "generic"
"""The value of `beam_model` and `scanner` that selects the example files of OpenTPS."""
STARTER_MODEL = "starter"
"""The value of `model` that selects the model bundle in the package."""
"""The value of `model` that selects the bundle in the package."""


def require_readable_path(path: PathLike) -> Path:
    """Return `path` as a `Path`, or raise an `InputError` if it is missing or cannot be read."""
    if not os.access(path, os.R_OK):
        exists = os.path.exists(path)  # noqa: PTH110 - Path.exists raises PermissionError
        cause = "there is no permission to read it" if exists else "there is no such file or directory"
        raise InputError(f"{path}: {cause}. Check the path and its permissions.")
    return Path(path)


def is_none_keyword(value: object) -> bool:
    """Return whether `value` is the text "none", which turns off an input that would otherwise be found or required."""
    return value is not None and str(value).lower() == "none"


def require_machine_paths(beam_model: PathLike | None, scanner: PathLike | None) -> tuple[str, str]:
    """Return `beam_model` and `scanner` as text, or raise an `InputError` unless each is "generic" or readable.

    Neither has a default, because OpenTPS's beam model can give many times the true dose of a clinical plan.
    """
    if not beam_model:
        raise InputError(
            "No beam model is specified. Specify your machine's MCsquare beam data library with `beam_model` or in a "
            "site file. `beam_model=generic` selects OpenTPS's, which suits only plans that were made with that model.",
            "beam_model",
        )
    if not scanner:
        raise InputError(
            "No scanner is specified. Specify your CT's MCsquare scanner directory with `scanner` or in a site file. "
            "`scanner=generic` selects OpenTPS's.",
            "scanner",
        )
    for path in (beam_model, scanner):
        if path != GENERIC_MACHINE:
            require_readable_path(path)
    return str(beam_model), str(scanner)


def parse_overrides(entries: Iterable[str]) -> dict[str, str]:
    """Parse entries such as "Bowel gas=planning" into a scope for each structure name. Blank entries are skipped."""
    overrides = {}
    for entry in filter(str.strip, entries):
        structure_name, _, scope = entry.rpartition("=")
        if not structure_name.strip():
            raise InputError(
                f'`overrides` is "{entry.strip()}". Expected NAME=planning, NAME=all or NAME=none.', "overrides"
            )
        overrides[structure_name.strip()] = scope.strip()
    return overrides


def validate_output_directory(output_directory: PathLike | None) -> None:
    """Raise an `InputError` unless `output_directory` is None, or a finished result can be renamed to it."""
    if output_directory is None:
        return

    def create_error(cause: str, remedy: str) -> InputError:
        return InputError(f"{output_directory}: {cause}. Specify {remedy} with `out`.", "out")

    directory = Path(output_directory).absolute()
    nearest_existing = next(filter(os.path.exists, (directory, *directory.parents)))
    exists = nearest_existing == directory
    if not nearest_existing.is_dir():
        raise create_error(f"{nearest_existing.name} is a file, not a directory", "another directory")
    modified_directories = (directory, directory.parent) if exists else (nearest_existing,)
    if not all(os.access(path, os.R_OK | os.W_OK | os.X_OK) for path in modified_directories):
        raise create_error("there is no permission to write there", "another directory")
    if exists and any(directory.iterdir()):
        raise create_error("the output directory already holds files", "a new or empty directory")
    if directory.is_mount() or directory.resolve() == Path.cwd():
        raise create_error(
            "the output directory is a mount point or the working directory, and cannot be replaced atomically",
            "a subdirectory",
        )
