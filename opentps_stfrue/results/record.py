"""Creating, writing and reading a record: the plain dictionary that `result.json` holds."""

import json
import platform
from datetime import UTC, datetime
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from opentps_stfrue.errors import InputError, translate_read_errors
from opentps_stfrue.results.schema import ResultRecord, Section
from opentps_stfrue.runtime.progress import RunContext

FORMAT_VERSION = 1
RECORD_FILE_NAME = "result.json"
DAMAGED_RESULT_REMEDY = "Restore the result from a copy, or run its command again."

_RECORDED_PACKAGES = ("opentps-stfrue", "opentps", "torch", "SimpleITK", "numpy", "pydicom")

type Record = dict[str, Any]
"""The content of `result.json`, with its stored keys. `schema.py` describes them."""


def create_record(command: str, run: RunContext, *section_groups: Section, **sections: object) -> Record:
    """Create the record of a command.

    Args:
        run: The record shares its `timings_s` and `warnings`, so that it includes those of later steps.
        section_groups: Models whose keys become top-level keys.
        sections: Further top-level keys. A value is a `Section` or plain JSON.
    """
    record: Record = {
        "format_version": FORMAT_VERSION,
        "command": command,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": _get_versions(),
        "model": None,
        "seed": None,
    }
    record |= {key: value.to_dict() if isinstance(value, Section) else value for key, value in sections.items()}
    for group in section_groups:
        record |= group.to_dict()
    return record | {"timings_s": run.timings_s, "warnings": run.warnings}


def write_record(record: Record, directory: Path) -> None:
    """Write `result.json` into `directory`."""
    (directory / RECORD_FILE_NAME).write_text(json.dumps(record, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def read_record(directory: Path) -> Record:
    """Read the `result.json` of `directory`, and require a format version that this package supports."""
    path = directory / RECORD_FILE_NAME
    with translate_read_errors(path, "a result", DAMAGED_RESULT_REMEDY):
        if not path.exists():
            raise InputError(f"{path}: the file does not exist. Specify a directory that a command wrote as its `out`.")
        record = json.loads(path.read_bytes())
        version = record.get("format_version") if isinstance(record, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError(f"format_version is {version!r}, and a positive integer was expected")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path}: the result has format {version}, and this version of opentps-stfrue reads formats up to "
            f"{FORMAT_VERSION}. Upgrade opentps-stfrue."
        )
    return record


def parse_record[T: ResultRecord](record_type: type[T], record: Record, source: Path | str = RECORD_FILE_NAME) -> T:
    """Validate `record` as a `record_type`. An `InputError` names `source` and the first invalid key."""
    try:
        return record_type.model_validate(record, by_alias=True, by_name=False)
    except ValidationError as error:
        first_error = error.errors()[0]
        key_path = ".".join(map(str, first_error["loc"]))
        raise InputError(
            f"{source}: the key {key_path} is missing or invalid ({first_error['msg']}). {DAMAGED_RESULT_REMEDY}"
        ) from error


def _get_versions() -> dict[str, str]:
    """Return the versions of Python and of the recorded packages that are installed."""
    versions = {"python": platform.python_version()}
    for name in _RECORDED_PACKAGES:
        distribution = next(iter(distributions(name=name)), None)
        if distribution is not None:
            versions[name] = distribution.version
    return versions
