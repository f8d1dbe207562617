"""Loading a stored result. This imports neither torch nor OpenTPS, and reads only `result.json` at once."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath

import SimpleITK as sitk

from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.ct_role import DAILY_CT_ROLES, CtRole
from opentps_stfrue.results.course_schema import CourseRecord
from opentps_stfrue.results.images import IMAGE_SUFFIX, read_result_image, read_result_mask
from opentps_stfrue.results.record import DAMAGED_RESULT_REMEDY, RECORD_FILE_NAME, Record, parse_record, read_record
from opentps_stfrue.results.schema import (
    CheckRecord,
    DoseRecord,
    EvaluationRecord,
    PaperRecord,
    PlanRecord,
    PreparationRecord,
    ResultRecord,
    SynthesisRecord,
    TrainingRecord,
)
from opentps_stfrue.results.stored import (
    DEFORMATION_FIELD_FILE_NAME,
    DOSE_PREFIX,
    LazyMapping,
    StoredCheck,
    StoredCourse,
    StoredResult,
)

_CHECK_COMMANDS = ("check", "demo")
_RECORD_TYPE_BY_COMMAND: dict[str, type[ResultRecord]] = {
    "synthesize": SynthesisRecord,
    "dose": DoseRecord,
    "plan": PlanRecord,
    "prepare": PreparationRecord,
    "train": TrainingRecord,
    "evaluate": EvaluationRecord,
    "paper": PaperRecord,
}
_SYNTHESIS_IMAGE_NAMES = (*map(str, DAILY_CT_ROLES), "fov")
_CHECK_IMAGE_NAMES = (*_SYNTHESIS_IMAGE_NAMES, *(DOSE_PREFIX + role for role in CtRole))
_REQUIRED_IMAGE_NAMES_BY_COMMAND = {
    "synthesize": _SYNTHESIS_IMAGE_NAMES,
    "dose": ("dose",),
    "segment": ("body", "bone"),
}
_MASK_NAMES = ("fov", "body", "bone")


def load_result(directory: str | os.PathLike[str]) -> StoredResult:
    """Load the result that any command wrote, in this or an earlier version.

    Tables and images are read when they are accessed, and raise an `InputError` then if they are missing or damaged.

    Args:
        directory: The directory that the command wrote as its `out`.

    Returns:
        A `StoredCheck` for a check or demo, a `StoredCourse` for a course, and a `StoredResult` for any other command.

    Raises:
        InputError: `result.json` is missing or damaged, has a newer format, or names a file outside `directory`.
    """
    directory = Path(directory).absolute()
    record = read_record(directory)
    command = str(record.get("command"))
    if command in _CHECK_COMMANDS:
        return _create_stored_check(directory, record)
    if command == "course":
        return _create_stored_course(directory, record)
    summary = parse_record(_RECORD_TYPE_BY_COMMAND.get(command, ResultRecord), record, directory / RECORD_FILE_NAME)
    images = _find_images(directory, _REQUIRED_IMAGE_NAMES_BY_COMMAND.get(command, ()))
    return StoredResult(directory, record, summary, images)


def load_check(directory: str | os.PathLike[str]) -> StoredCheck:
    """Load a result as `load_result` does, and require it to be that of a check."""
    result = load_result(directory)
    if not isinstance(result, StoredCheck):
        raise InputError(
            f"{result.directory / RECORD_FILE_NAME}: the result is from the command {result.summary.command}, and a "
            "check was expected. Specify the output directory of a check."
        )
    return result


def _create_stored_check(directory: Path, record: Record) -> StoredCheck:
    summary = parse_record(CheckRecord, record, directory / RECORD_FILE_NAME)
    mask_loaders = {
        name: partial(read_result_mask, _resolve_recorded_path(directory, structure.file, IMAGE_SUFFIX))
        for name, structure in summary.structures.items()
    }
    images = _find_images(directory, _CHECK_IMAGE_NAMES)
    return StoredCheck(directory, record, summary, images, LazyMapping(mask_loaders))


def _create_stored_course(directory: Path, record: Record) -> StoredCourse:
    summary = parse_record(CourseRecord, record, directory / RECORD_FILE_NAME)
    scan_paths = [
        str(PurePosixPath(patient.directory, scan.directory))
        for patient in summary.patients
        for scan in patient.scans
        if scan.directory
    ]
    scan_loaders = {path: partial(load_check, _resolve_recorded_path(directory, path)) for path in scan_paths}
    return StoredCourse(directory, record, summary, {}, LazyMapping(scan_loaders))


def _find_images(directory: Path, required_names: Iterable[str]) -> LazyMapping[sitk.Image]:
    """Map the scalar images in `directory` by name. `required_names` are included even if their files are missing."""
    file_names = sorted({path.name for path in directory.glob(f"*{IMAGE_SUFFIX}")} - {DEFORMATION_FIELD_FILE_NAME})
    loaders = {}
    for name in (*required_names, *(file_name.removesuffix(IMAGE_SUFFIX) for file_name in file_names)):
        read_file = read_result_mask if name in _MASK_NAMES else read_result_image
        loaders[name] = partial(read_file, directory / f"{name}{IMAGE_SUFFIX}")
    return LazyMapping(loaders)


def _resolve_recorded_path(directory: Path, recorded_path: str, suffix: str = "") -> Path:
    """Return the path that a record names, and require it to lie in `directory`, also through symbolic links.

    Args:
        suffix: The required end of the name. A header format such as `.mhd` could name a file anywhere.
    """
    windows_path = PureWindowsPath(recorded_path)  # It accepts the separators and roots of every platform.
    is_relative = not (windows_path.anchor or ".." in windows_path.parts or "\0" in recorded_path)
    path = directory / recorded_path
    is_inside = is_relative and Path(os.path.realpath(path)).is_relative_to(os.path.realpath(directory))
    if not (is_inside and recorded_path.endswith(suffix)):
        expected = f"a {suffix} file" if suffix else "a path"
        raise InputError(
            f"{directory / RECORD_FILE_NAME}: the record names {recorded_path!r}, which is not {expected} inside the "
            f"result directory. {DAMAGED_RESULT_REMEDY}"
        )
    return path
