"""Finding the patients in a directory, and each patient's scans with the inputs of their checks. No voxels are read.

A scan that cannot be checked is *refused*: it stays in the course, with the error message in place of its inputs.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

from opentps_stfrue.dicom.index import DicomIndex, DicomObject, DicomObjectType, index_directory, iterate_files
from opentps_stfrue.dicom.patient_id import has_conflicting_patient_ids, is_distinctive_patient_id
from opentps_stfrue.dicom.plan_timeline import PlanTimeline, parse_dicom_date
from opentps_stfrue.dicom.redaction import redact_identifiers
from opentps_stfrue.dicom.selection import InputSelector
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.directory_layout import find_image_files, find_planning_files, list_subdirectories
from opentps_stfrue.imaging.image_io import get_image_suffix
from opentps_stfrue.imaging.sidecar import read_cbct_sidecars
from opentps_stfrue.pipeline.inputs.discovery import DOSE_ROLES, Inputs, gather_inputs
from opentps_stfrue.results.directory import make_file_names
from opentps_stfrue.runtime.progress import ProgressCallback
from opentps_stfrue.settings.choices import InputRole
from opentps_stfrue.settings.paths import PathLike

_IDENTITY_KEYWORDS = ("PatientID", "PatientName", "PatientBirthDate")
_YEAR_FIRST_DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)[-_.]?(\d\d)[-_.]?(\d\d)(?!\d)")


@dataclass(frozen=True)
class CourseScan:
    """One CBCT, with either the inputs of its check or the reason why it is refused."""

    name: str
    day: date | None = None
    time: str = ""
    """The DICOM time of the acquisition, if known."""
    plan_label: str = ""
    inputs: Inputs | None = None
    refusal: str = ""


@dataclass(frozen=True)
class CoursePatient:
    name: str
    """A name for reports, which does not identify the patient."""
    scans: tuple[CourseScan, ...]
    """In chronological order, with the undated scans last."""
    identities: tuple[dict[str, str], ...] = field(default=(), repr=False)
    """The ID, name and birth date in each DICOM object of the directory, for redaction."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class CourseSelection:
    """The user's choices that decide which inputs each scan gets."""

    plans: Mapping[date, PathLike] = field(default_factory=dict)
    """The path or UID of each plan, by its first treatment day. If empty, the plans' own dates decide."""
    explicit_inputs: Mapping[str, PathLike] = field(default_factory=dict)
    """The path or UID of the planning CT and of the structures, by role, where the user named them."""
    alignment_roles: frozenset[str] = frozenset()
    """The roles of the further inputs that the alignment needs."""
    needs_equal_fractions: bool = False
    """Whether there are goals that do not state the number of fractions that their doses are for."""


def find_patients(
    directory: Path, selection: CourseSelection, report_progress: ProgressCallback
) -> dict[Path, CoursePatient]:
    """Return the patient in `directory`, or the cohort in its subdirectories, by directory within the course's output.

    A single patient's directory is `Path()`. An error in one patient of a cohort refuses only that patient.
    """
    has_explicit_inputs = selection.plans or selection.explicit_inputs
    patient_directories = [] if has_explicit_inputs else find_patient_directories(directory)
    if not patient_directories:
        return {Path(): find_patient(directory, selection)}

    patients = []
    for index, patient_directory in enumerate(patient_directories):
        report_progress(index / len(patient_directories))
        try:
            patients.append(find_patient(patient_directory, selection))
        except InputError as error:
            patients.append(_make_refused_patient(patient_directory, str(error)))
    # The padding makes equal names distinct keys, and `make_file_names` strips it.
    file_names = make_file_names(patient.name + " " * index for index, patient in enumerate(patients))
    return {Path("patients", name): patient for name, patient in zip(file_names.values(), patients, strict=True)}


def find_patient_directories(directory: Path) -> list[Path]:
    """Return the subdirectories if two of them hold the plans or planning CTs of different patients, and else [].

    Subdirectories without a distinctive Patient ID could be one patient's replans. They count as different patients
    only if one of them also holds scans.
    """
    patient_ids = set()
    anonymous_count = 0
    has_scans = False
    subdirectories = list_subdirectories(directory)
    for subdirectory in subdirectories:
        with suppress(InputError):  # `find_patient` reports the error later.
            index = index_directory(subdirectory, error_messages=[])
            plans = index.get_objects(DicomObjectType.PLAN)
            if plans or InputRole.PCT in find_image_files(subdirectory):
                plan_patient_ids = [plan.patient_id for plan in plans if is_distinctive_patient_id(plan.patient_id)]
                if plan_patient_ids:
                    patient_ids.add(min(plan_patient_ids))
                else:
                    anonymous_count += 1
                has_scans = has_scans or bool(InputSelector(index).find_cbcts() or _find_image_scans(subdirectory))
        if len(patient_ids) + (anonymous_count if has_scans else 0) > 1:
            return subdirectories
    return []


def find_patient(directory: Path, selection: CourseSelection) -> CoursePatient:
    """Find one patient's scans, and for each the plan in force on its day and the other inputs of its check."""
    damaged_file_errors: list[str] = []
    index = index_directory(directory, error_messages=damaged_file_errors)
    selector = InputSelector(index)
    timeline = _create_plan_timeline(selector, selection.plans)
    cbcts: list[DicomObject | Path] = [*selector.select_course_scans(timeline.plans), *_find_image_scans(directory)]
    if not cbcts:
        raise index.create_missing_error(
            "CBCT", "Export the treatment days' scans, or name each file like cbct-2027-03-01.nii.gz."
        )
    scans = [_create_scan(cbct, index, timeline, selection) for cbct in cbcts]
    timeline.require_unambiguous_order({scan.plan_label for scan in scans}, directory)
    if selection.needs_equal_fractions:
        _require_equal_fractions(scans, directory)
    scans += [CourseScan("a damaged file", refusal=message) for message in damaged_file_errors]
    scans.sort(key=lambda scan: (scan.day or date.max, scan.time, scan.name))
    patient = _create_patient(directory, (*timeline.plans, *index.objects), scans)
    return replace(patient, warnings=tuple(selector.warnings))


def _make_refused_patient(directory: Path, refusal: str) -> CoursePatient:
    dicom_objects: Sequence[DicomObject] = ()
    with suppress(InputError):
        dicom_objects = index_directory(directory, error_messages=[]).objects
    return _create_patient(directory, dicom_objects, [CourseScan("the folder", refusal=refusal)])


def _create_patient(
    directory: Path, dicom_objects: Sequence[DicomObject], scans: Sequence[CourseScan]
) -> CoursePatient:
    """Name the patient after `directory` or, if that name identifies anyone, after the first object's Patient ID."""
    identities = []
    for dicom_object in dicom_objects:
        with suppress(InputError):
            identities.append({keyword: dicom_object[keyword] for keyword in _IDENTITY_KEYWORDS})
    name = directory.name
    if redact_identifiers(name, identities) != name:
        name = redact_identifiers(identities[0]["PatientID"], identities)
    return CoursePatient(name or "patient", tuple(scans), tuple(identities))


def _create_plan_timeline(selector: InputSelector, explicit_plans: Mapping[date, PathLike]) -> PlanTimeline:
    if not explicit_plans:
        return PlanTimeline.from_plan_dates(selector.select_course_plans())
    plans_by_start_date = {}
    for start_date, path_or_uid in explicit_plans.items():
        plan = selector.resolve_option(InputRole.PLAN, path_or_uid)
        if plan is None:
            raise InputError(
                f"`plan` is {path_or_uid}, which is not a proton plan (RT Ion Plan). Specify the plan's file or UID.",
                "plan",
            )
        plans_by_start_date[start_date] = plan
    return PlanTimeline.from_start_dates(plans_by_start_date)


def _require_equal_fractions(scans: Sequence[CourseScan], directory: Path) -> None:
    fraction_counts = sorted({scan.inputs.plan.fraction_count for scan in scans if scan.inputs})
    if len(fraction_counts) > 1:
        raise InputError(
            f"{directory}: the plans have different numbers of fractions ({', '.join(map(str, fraction_counts))}), "
            'so one dose limit cannot hold for all of them. Add a line such as "Fractions, 35" to the goals, with the '
            "number of fractions that the limits are for.",
            "goals",
        )


def _create_scan(
    cbct: DicomObject | Path, index: DicomIndex, timeline: PlanTimeline, selection: CourseSelection
) -> CourseScan:
    """Select the inputs for a DICOM series or an image file. An `InputError` becomes the scan's refusal."""
    if isinstance(cbct, Path):
        path = cbct
        relative_path = cbct.relative_to(index.directory).as_posix()
        scan = CourseScan(relative_path, _parse_date_in_path(relative_path))
        date_remedy = "Put the date in the file's name, as in cbct-2027-03-01.nii.gz."
    else:
        path = cbct.paths[0]
        dicom_date, dicom_time = cbct.timestamp
        scan = CourseScan(str(cbct), parse_dicom_date(dicom_date), dicom_time)
        date_remedy = "Export the scan with its acquisition date."
    try:
        if isinstance(cbct, DicomObject) and has_conflicting_patient_ids(cbct.patient_id, timeline.plans[0].patient_id):
            raise InputError(
                f"{path}: the scan's Patient ID differs from the plan's. Move the scan to its own patient's directory."
            )
        if scan.day is None:
            raise InputError(
                f"{path}: the scan has no date, so its plan and its position in the course are unknown. {date_remedy}"
            )
        plan = timeline.get_active_plan(scan.day, scan.time, path)
        scan = replace(scan, plan_label=timeline.get_label(plan))
        sources: dict[str, Any] = {InputRole.CBCT: path, InputRole.PLAN: plan.paths[0]}
        if not InputSelector(index).find_planning_ct_candidates(plan):
            sources |= _find_planning_images(plan.paths[0], index.directory)
        sources |= selection.explicit_inputs
        read_cbct_sidecars(path)  # Read here, so that a damaged sidecar refuses only this scan.
        return replace(scan, inputs=gather_inputs(index, sources, {*DOSE_ROLES, *selection.alignment_roles}))
    except InputError as error:
        return replace(scan, refusal=str(error))


def _find_planning_images(plan_path: Path, patient_directory: Path) -> dict[str, Path]:
    """Return the nearest image file named `pct`, and the `structures` beside it, searching upwards from the plan."""
    parent_directories = [parent for parent in plan_path.parents if parent.is_relative_to(patient_directory)]
    for directory in (*parent_directories, patient_directory):
        planning_ct_path = find_image_files(directory).get(InputRole.PCT)
        if planning_ct_path and planning_ct_path.is_file():
            paths: dict[str, Path] = {InputRole.PCT: planning_ct_path}
            structures_path = find_planning_files(directory).get(InputRole.STRUCTURES)
            if structures_path:
                paths[InputRole.STRUCTURES] = structures_path
            return paths
    return {}


def _find_image_scans(directory: Path) -> list[Path]:
    """Return the image files with "cbct" in their path, except masks and the CTs that a dataset pairs with a CBCT."""

    def is_cbct(path: Path) -> bool:
        relative_path = path.relative_to(directory).as_posix().lower()
        stem = path.name.lower().partition(".")[0]
        is_other_image = stem in ("mask", "pct") or (stem == "ct" and "cbct" in find_image_files(path.parent))
        return "cbct" in relative_path and "structures/" not in relative_path and not is_other_image

    return [path for path in iterate_files(directory) if get_image_suffix(path) and is_cbct(path)]


def _parse_date_in_path(path_text: str) -> date | None:
    """Return the last valid date that is written year first. Day and month could be confused in any other order."""
    for year, month, day in reversed(_YEAR_FIRST_DATE.findall(path_text)):
        with suppress(ValueError):
            return date(int(year), int(month), int(day))
    return None
