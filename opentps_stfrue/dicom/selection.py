"""Select the DICOM objects of a check by their references to each other.

An RT Ion Plan references its structure set, a structure set its planning CT, an RT Dose its plan, and a Spatial
Registration the two scans. Nothing is guessed: where these references leave several candidates, an `InputError` lists
the option that selects each. The command line, the course and the GUI all select their inputs here.
"""

import filecmp
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from opentps_stfrue.dicom.index import (
    PLUGIN_MANUFACTURER,
    DicomIndex,
    DicomObject,
    DicomObjectType,
    index_directory,
    is_dicom_file,
)
from opentps_stfrue.dicom.patient_id import has_conflicting_patient_ids
from opentps_stfrue.dicom.readers.rt_dose import DoseFiles, find_complete_dose_sets, validate_dose_headers
from opentps_stfrue.dicom.readers.slice_geometry import find_series
from opentps_stfrue.dicom.readers.spatial_registration import ScanUids, find_registration_matrix
from opentps_stfrue.errors import InputError
from opentps_stfrue.settings.choices import InputRole
from opentps_stfrue.settings.paths import require_readable_path
from opentps_stfrue.treatment.plan import ScheduledBeam

UNREFERENCED_STRUCTURE_SET_WARNING = (
    "These are not the structures that the plan refers to, so its contours and density overrides may differ."
)

_OBJECT_TYPE_BY_ROLE = {
    InputRole.PCT: DicomObjectType.CT_SERIES,
    InputRole.STRUCTURES: DicomObjectType.STRUCTURE_SET,
    InputRole.PLAN: DicomObjectType.PLAN,
    InputRole.PLANNED_DOSE: DicomObjectType.DOSE,
    InputRole.CBCT: DicomObjectType.CT_SERIES,
    InputRole.REG: DicomObjectType.REGISTRATION,
}
_SELECTION_ORDER = (InputRole.PLAN, InputRole.STRUCTURES, InputRole.PCT, InputRole.CBCT, InputRole.REG)
"""Each role follows from the references of those before it."""

type SelectedObjects = dict[InputRole, DicomObject | None]
"""The object in each role, or None where it is not selected or is not DICOM."""


@dataclass(frozen=True)
class InputSelector:
    """Selects the inputs of a check or a course from an index.

    The arguments of a `select_*` method are the objects that are already known. Each is None if it is not selected
    yet, or is not DICOM. The method raises an `InputError` if the index has no suitable object, or several.
    """

    index: DicomIndex
    warnings: list[str] = field(default_factory=list)
    """Receives a warning for each selection that the user should verify."""

    def resolve_option(self, role: InputRole, value: object) -> DicomObject | None:
        """Return the object that an option names by UID or by path, which may lie outside the index.

        Return None if `value` is neither a UID nor the path of a DICOM object of the role's type.
        """
        if not isinstance(value, str | os.PathLike):
            return None
        object_type = _OBJECT_TYPE_BY_ROLE[role]
        if not is_filesystem_path(value):
            return self._get_by_uid(role, str(value))
        path = require_readable_path(value)
        if path.is_file() and (indexed_object := self.index.find_by_path(path)):
            return indexed_object if indexed_object.object_type == object_type else None
        if object_type == DicomObjectType.CT_SERIES and (path.is_dir() or is_dicom_file(path)):
            series = find_series(path)
            return self.index.find_by_path(series.paths[0]) or series
        if not path.is_file():
            return None
        return next(iter(index_directory(path, paths=[path]).get_objects(object_type)), None)

    def select_inputs(
        self, known_objects: Mapping[InputRole, DicomObject | None], missing_roles: Collection[InputRole]
    ) -> SelectedObjects:
        """Return `known_objects` with an object for each of `missing_roles`. The registration may remain None.

        The planned dose is left to `select_planned_dose`, which needs the plan's beams.
        """
        selected = {role: known_objects.get(role) for role in InputRole}
        for role in _SELECTION_ORDER:
            if role in missing_roles:
                selected[role] = self._select_role(role, selected)
        cbct = selected[InputRole.CBCT]
        planning_ct = selected[InputRole.PCT]
        if cbct and planning_ct and cbct.uid == planning_ct.uid:
            raise InputError(
                f"{self.index.directory}: the CBCT and the planning CT are one series. Select another with `cbct`.",
                InputRole.CBCT,
            )
        return selected

    def select_unambiguous_inputs(self, known_objects: Mapping[InputRole, DicomObject | None]) -> SelectedObjects:
        """Return `known_objects` with an object for each other role that has exactly one candidate."""
        selected = {role: known_objects.get(role) for role in InputRole}
        for role in _SELECTION_ORDER * 2:  # A later role can resolve an earlier one that was ambiguous.
            with suppress(InputError):
                selected[role] = selected[role] or self._select_role(role, selected)
        return selected

    def select_plan(
        self,
        cbct: DicomObject | None,
        planning_ct: DicomObject | None,
        structure_set: DicomObject | None,
        dose: DicomObject | None,
    ) -> DicomObject:
        """Select the treatment plan that is consistent with the other objects."""
        plans = self._find_plans(cbct, planning_ct, structure_set, dose)
        if not plans:
            raise self._create_missing_error("proton plan (RT Ion Plan)", InputRole.PLAN)
        return self._require_single(plans, "plan", InputRole.PLAN)

    def select_structure_set(self, plan: DicomObject | None, planning_ct: DicomObject | None) -> DicomObject:
        """Select the structure set that `plan` references, or else one that can belong to the planning CT."""
        structure_sets = self.index.get_objects(DicomObjectType.STRUCTURE_SET)
        referenced_uids = _get_structure_set_uids(plan) if plan else set()
        referenced_sets = [structure_set for structure_set in structure_sets if structure_set.uid in referenced_uids]
        if referenced_sets:
            return self._require_single(referenced_sets, "structure set", InputRole.STRUCTURES)
        other_scans = [
            scan for scan in self._find_scans() if (scan is not planning_ct if planning_ct else scan.is_cone_beam)
        ]
        candidates = [
            structure_set
            for structure_set in structure_sets
            if _has_compatible_frame(structure_set, plan)
            and _has_compatible_frame(structure_set, planning_ct)
            and not any(_is_contoured_on(structure_set, scan) for scan in other_scans)
        ]
        if not candidates:
            raise self._create_missing_error("structure set of the planning CT", InputRole.STRUCTURES)
        if referenced_uids:
            self.warnings.append(UNREFERENCED_STRUCTURE_SET_WARNING)
        return self._require_single(candidates, "structure set", InputRole.STRUCTURES)

    def select_planning_ct(
        self, plan: DicomObject | None, structure_set: DicomObject | None, cbct: DicomObject | None
    ) -> DicomObject:
        """Select the series that `structure_set` references, or else the CT in the plan's frame of reference."""
        scans = [
            scan
            for scan in self._find_scans()
            if scan is not cbct and _has_compatible_frame(scan, plan or structure_set)
        ]
        scans = _prefer_matching(scans, lambda scan: _has_compatible_patient(scan, cbct))
        if not scans:
            raise self._create_missing_error("planning CT in the plan's frame of reference", InputRole.PCT)
        if structure_set and structure_set.referenced_series.series_uids:
            contoured_scans = [scan for scan in scans if _is_contoured_on(structure_set, scan)]
            if not contoured_scans:
                message = "the CT that the structures were drawn on is missing. Export that CT, or select another"
                raise self._create_choice_error(scans, message, InputRole.PCT)
            return self._require_single(contoured_scans, "planning CT", InputRole.PCT)
        candidates = [scan for scan in scans if not scan.is_cone_beam]
        if not candidates:
            message = "the directory holds CBCTs, and no planning CT. Export the planning CT, or select a scan"
            raise self._create_choice_error(scans, message, InputRole.PCT)
        if structure_set is None:
            candidates = self._prefer_contoured_scans(candidates, cbct)
        return self._require_single(candidates, "planning CT", InputRole.PCT)

    def select_cbct(self, planning_ct: DicomObject | None, plan: DicomObject | None) -> DicomObject:
        """Select the scan of the treatment day, which is no older than the planning CT.

        A scan that is not marked as a CBCT is a candidate only if it is newer than every marked one.
        """
        scans = [
            scan
            for scan in self._find_scans()
            if scan is not planning_ct and _has_compatible_patient(scan, planning_ct or plan)
        ]
        if not scans:
            raise self._create_missing_error("CBCT of this patient", InputRole.CBCT)
        marked_scans = [
            scan for scan in scans if scan.is_cone_beam and not (planning_ct and _compare_dates(scan, planning_ct) < 0)
        ]
        unmarked_scans = [
            scan
            for scan in scans
            if not scan.is_cone_beam
            and planning_ct
            and not _precedes_treatment(scan, planning_ct)
            and all(_compare_dates(scan, marked_scan) > 0 for marked_scan in marked_scans)
        ]
        if not marked_scans and not unmarked_scans:
            message = "no scan is a CBCT from after the planning CT. Export the CBCT, or select a scan"
            raise self._create_choice_error(scans, message, InputRole.CBCT)
        if not marked_scans:
            self.warnings.append("Nothing marks the chosen scan as a CBCT. Check that it is the treatment day's.")
        return self._require_single([*marked_scans, *unmarked_scans], "CBCT", InputRole.CBCT)

    def select_registration(self, cbct: DicomObject, planning_ct: DicomObject) -> DicomObject | None:
        """Select the rigid registration of the two scans, if there is one. Those with equal matrices count as one."""
        registrations = self.index.get_objects(DicomObjectType.REGISTRATION)
        registration_by_matrix: dict[bytes, DicomObject] = {}
        for registration in registrations:
            with registration.translate_errors():
                matrix = find_registration_matrix(
                    registration.header, _get_scan_uids(cbct), _get_scan_uids(planning_ct)
                )
            if matrix is not None:
                registration_by_matrix.setdefault((matrix.round(4) + 0).tobytes(), registration)  # -0.0 + 0 is 0.0
        has_same_frame = cbct.frame_of_reference_uids == planning_ct.frame_of_reference_uids
        if has_same_frame and list(registration_by_matrix) == [np.eye(4).tobytes()]:
            return None  # The identity adds nothing to the shared frame of reference.
        if registration_by_matrix:
            return self._require_single(list(registration_by_matrix.values()), "treatment match", InputRole.REG)
        if registrations or "Deformable Spatial Registration" in self.index.ignored_file_counts:
            self.warnings.append("No rigid registration in the folder links this CBCT's images to the planning CT.")
        return None

    def select_planned_dose(
        self, plan_uid: str, schedule: Sequence[ScheduledBeam], specified_dose: DicomObject | None = None
    ) -> tuple[DicomObject, ...]:
        """Select the RT Doses whose sum is the dose of the whole plan. The tuple is empty if there are none.

        With `specified_dose`, return the complete set that contains it, or else that dose alone.
        """
        plan_uids = _get_plan_uids(specified_dose) if specified_dose else {plan_uid}
        doses = [
            dose
            for dose in self.index.get_objects(DicomObjectType.DOSE)
            if _get_plan_uids(dose) == plan_uids and not _is_plugin_output(dose)
        ]
        dose_sets = find_complete_dose_sets(doses, schedule)
        if specified_dose:
            return next((dose_set for dose_set in dose_sets if specified_dose in dose_set), (specified_dose,))
        if not dose_sets:
            if doses:
                self.warnings.append(
                    "The folder's doses of this plan do not add up to all of it in Gy, and were not used."
                )
            return ()
        dose_sets = _prefer_matching(dose_sets, lambda dose_set: dose_set[0]["DoseSummationType"] == "PLAN")
        dose_sets = _prefer_matching(dose_sets, lambda dose_set: dose_set[0]["DoseType"] == "EFFECTIVE")
        self._require_single([dose_set[0] for dose_set in dose_sets], "planned dose", InputRole.PLANNED_DOSE)
        return dose_sets[0]

    def select_course_plans(self) -> list[DicomObject]:
        """Select the approved plans, or all that are not rejected if none is approved."""
        candidates = [plan for plan in self._find_plans(None) if plan["ApprovalStatus"] != "REJECTED"]
        plans = _prefer_matching(candidates, lambda plan: plan["ApprovalStatus"] == "APPROVED")
        if not plans:
            raise self._create_missing_error("proton plan (RT Ion Plan)", InputRole.PLAN)
        if has_conflicting_patient_ids(*(plan.patient_id for plan in plans)):
            message = (
                "the directory holds several patients' plans. Use one directory for each patient, or select a plan"
            )
            raise self._create_choice_error(plans, message, InputRole.PLAN)
        drafts = [plan for plan in candidates if plan not in plans]
        if any(not any(_has_compatible_frame(draft, plan) for plan in plans) for draft in drafts):
            message = "a plan on a CT of its own is not approved. Specify each plan that was treated, as DAY=UID"
            raise self._create_choice_error(candidates, message, InputRole.PLAN)
        self.warnings.extend(f"The plan {draft} is not approved, and was not used." for draft in drafts)
        return [require_single_version(plan, InputRole.PLAN) for plan in plans]

    def select_course_scans(self, plans: Sequence[DicomObject]) -> list[DicomObject]:
        """Select the daily scans of a course.

        These are all CBCTs, and each other scan that is neither from the day of a planning CT nor older than the first.
        """
        candidates = sorted(
            (scan for plan in plans for scan in self.find_planning_ct_candidates(plan)), key=lambda scan: scan.timestamp
        )
        structure_sets = [
            structure_set
            for structure_set in self.index.get_objects(DicomObjectType.STRUCTURE_SET)
            if any(structure_set.uid in _get_structure_set_uids(plan) for plan in plans)
        ]
        planning_cts = [scan for scan in candidates if _has_contours(scan, structure_sets)] or candidates[:1]
        unmarked_scans = [
            scan
            for scan in self._find_scans()
            if not scan.is_cone_beam
            and scan not in planning_cts
            and not any(_compare_dates(scan, planning_ct) == 0 for planning_ct in planning_cts)
            and not (planning_cts and _compare_dates(scan, planning_cts[0]) < 0)
        ]
        self.warnings.extend(
            f"Nothing marks {scan} as a CBCT. Check that it is a treatment day's." for scan in unmarked_scans
        )
        return [*self.find_cbcts(), *unmarked_scans]

    def find_cbcts(self) -> list[DicomObject]:
        """Return the series that are marked as CBCTs."""
        return [scan for scan in self._find_scans() if scan.is_cone_beam]

    def find_fan_beam_cts(self) -> list[DicomObject]:
        """Return the series that are not marked as CBCTs."""
        return [scan for scan in self._find_scans() if not scan.is_cone_beam]

    def find_planning_ct_candidates(self, plan: DicomObject) -> list[DicomObject]:
        """Return the series in the frame of reference of `plan` that are not marked as CBCTs."""
        return [
            scan for scan in self.find_fan_beam_cts() if scan.frame_of_reference_uids & plan.frame_of_reference_uids
        ]

    def _select_role(self, role: InputRole, selected: SelectedObjects) -> DicomObject | None:
        plan = selected[InputRole.PLAN]
        structure_set = selected[InputRole.STRUCTURES]
        planning_ct = selected[InputRole.PCT]
        cbct = selected[InputRole.CBCT]
        match role:
            case InputRole.PLAN:
                return self.select_plan(cbct, planning_ct, structure_set, selected[InputRole.PLANNED_DOSE])
            case InputRole.STRUCTURES:
                return self.select_structure_set(plan, planning_ct)
            case InputRole.PCT:
                return self.select_planning_ct(plan, structure_set, cbct)
            case InputRole.CBCT:
                return self.select_cbct(planning_ct, plan)
            case InputRole.REG if cbct and planning_ct:
                return self.select_registration(cbct, planning_ct)
        return None

    def _get_by_uid(self, role: InputRole, uid: str) -> DicomObject:
        object_type = _OBJECT_TYPE_BY_ROLE[role]
        for dicom_object in self.index.get_objects(object_type):
            if dicom_object.uid == uid:
                return require_single_version(dicom_object, role)
        raise InputError(
            f"{self.index.directory}: the directory holds no {object_type} with the UID {uid}. "
            f"Omit `{role}` to list the candidates.",
            role,
        )

    def _find_scans(self) -> list[DicomObject]:
        """Return the CT series that are volumes, without the synthetic CTs that this package wrote."""
        all_series = self.index.get_objects(DicomObjectType.CT_SERIES)
        return [series for series in all_series if series.slice_count > 2 and not _is_plugin_output(series)]

    def _find_plans(
        self,
        cbct: DicomObject | None,
        planning_ct: DicomObject | None = None,
        structure_set: DicomObject | None = None,
        dose: DicomObject | None = None,
    ) -> list[DicomObject]:
        """Return the plans that best match the other objects. An earlier criterion takes precedence."""
        criteria: tuple[Callable[[DicomObject], bool], ...] = (
            lambda plan: _has_compatible_patient(plan, cbct) and _has_compatible_frame(plan, planning_ct),
            lambda plan: structure_set is not None and structure_set.uid in _get_structure_set_uids(plan),
            lambda plan: dose is not None and plan.uid in _get_plan_uids(dose),
            lambda plan: any(_has_compatible_patient(plan, scan) for scan in self._find_scans()),
            lambda plan: plan["PlanIntent"] not in ("VERIFICATION", "MACHINE_QA"),
        )
        plans = self.index.get_objects(DicomObjectType.PLAN)
        for criterion in criteria:
            plans = _prefer_matching(plans, criterion)
        return plans

    def _prefer_contoured_scans(self, scans: list[DicomObject], cbct: DicomObject | None) -> list[DicomObject]:
        """Prefer the scans that a plan's structure set references, or that any does if no plan references one."""
        structure_sets = _prefer_matching(
            self.index.get_objects(DicomObjectType.STRUCTURE_SET),
            lambda candidate: any(candidate.uid in _get_structure_set_uids(plan) for plan in self._find_plans(cbct)),
        )
        return _prefer_matching(scans, lambda scan: _has_contours(scan, structure_sets))

    def _require_single(self, candidates: Sequence[DicomObject], description: str, role: InputRole) -> DicomObject:
        """Return the only one of `candidates`, or raise an `InputError` that lists them."""
        if len(candidates) > 1:
            message = f"{len(candidates)} objects could be the {description}. Pick one"
            raise self._create_choice_error(candidates, message, role)
        return require_single_version(candidates[0], role)

    def _create_missing_error(self, description: str, role: InputRole) -> InputError:
        remedy = f"Add the missing files to the export, or specify them with `{role}`."
        return self.index.create_missing_error(description, remedy)

    def _create_choice_error(self, candidates: Sequence[DicomObject], message: str, role: InputRole) -> InputError:
        """Create an error with one line for each candidate, oldest first: the option that selects it, and its label."""
        has_several_patients = len({candidate.patient_id for candidate in candidates}) > 1
        lines = [f"{self.index.directory}: {message}:"]
        for candidate in sorted(candidates, key=lambda candidate: candidate.timestamp):
            patient = f", patient ID {candidate.redact_text(candidate['PatientID'])}" if has_several_patients else ""
            lines.append(f"  `{role}={candidate.uid}`   {candidate}{patient}")
        return InputError("\n".join(lines))


def require_single_version(dicom_object: DicomObject, option: str) -> DicomObject:
    """Return `dicom_object`, unless two files with its UID differ, as when an object is edited without a new UID.

    `option` is the keyword with which the user can select one of the files.
    """
    if dicom_object.object_type == DicomObjectType.CT_SERIES:
        return dicom_object
    for other_path in dicom_object.paths[1:]:
        if not filecmp.cmp(dicom_object.paths[0], other_path, shallow=False):
            raise InputError(
                f"{dicom_object.paths[0]}: {other_path} has the same UID, and differs. Pick one with `{option}=FILE`."
            )
    return dicom_object


def create_dose_files(doses: Sequence[DicomObject]) -> DoseFiles:
    """Return the files of the doses that `InputSelector.select_planned_dose` selected, with validated headers."""
    paths = tuple(require_single_version(dose, InputRole.PLANNED_DOSE).paths[0] for dose in doses)
    source = f"{paths[0]} and {len(paths) - 1} more" if len(paths) > 1 else str(paths[0])
    return validate_dose_headers(DoseFiles(source, paths))


def is_filesystem_path(value: object) -> bool:
    """Return whether `value` is a filesystem path rather than a DICOM UID.

    A string of only digits and dots is treated as a UID unless that path exists.
    """
    return isinstance(value, str | os.PathLike) and (Path(value).exists() or not re.fullmatch(r"[\d.]+", str(value)))


def _is_contoured_on(structure_set: DicomObject, scan: DicomObject) -> bool:
    """Return whether `structure_set` references the series `scan`, or one of its images."""
    return structure_set.referenced_series.refers_to(scan.uid, scan.instance_uids)


def _has_contours(scan: DicomObject, structure_sets: Sequence[DicomObject]) -> bool:
    return any(_is_contoured_on(structure_set, scan) for structure_set in structure_sets)


def _prefer_matching[T](items: list[T], predicate: Callable[[T], bool]) -> list[T]:
    """Return the items that satisfy `predicate`, or all if none does.

    An unsuitable object is refused later by its reader, whose message can state the cause.
    """
    return list(filter(predicate, items)) or items


def _get_structure_set_uids(plan: DicomObject) -> set[str]:
    return plan.get_referenced_uids("ReferencedStructureSetSequence")


def _get_plan_uids(dose: DicomObject) -> set[str]:
    return dose.get_referenced_uids("ReferencedRTPlanSequence")


def _get_scan_uids(scan: DicomObject) -> ScanUids:
    return ScanUids(scan["FrameOfReferenceUID"], scan.instance_uids)


def _has_compatible_frame(dicom_object: DicomObject, other: DicomObject | None) -> bool:
    """Return whether the two objects share a frame of reference, or either one's is unknown."""
    if other is None:
        return True
    frame_uids = dicom_object.frame_of_reference_uids
    other_frame_uids = other.frame_of_reference_uids
    return not frame_uids or not other_frame_uids or not frame_uids.isdisjoint(other_frame_uids)


def _has_compatible_patient(dicom_object: DicomObject, other: DicomObject | None) -> bool:
    """Return whether the two objects have the same Patient ID, or either one's is unknown."""
    return other is None or not has_conflicting_patient_ids(dicom_object.patient_id, other.patient_id)


def _compare_dates(scan: DicomObject, other: DicomObject) -> float:
    """Return a number that is negative if `scan` is older than `other`, 0 on the same day, and positive if it is newer.

    The result is NaN if a date is unknown, so that every comparison with it is false.
    """
    dates = [dicom_object.timestamp[0] for dicom_object in (scan, other)]
    date_numbers = [float(date) if date.isdecimal() else np.nan for date in dates]
    return date_numbers[0] - date_numbers[1]


def _precedes_treatment(scan: DicomObject, planning_ct: DicomObject) -> bool:
    """Return whether `scan` is older than the planning CT, or from its session, such as a contrast scan or a phase."""
    date_order = _compare_dates(scan, planning_ct)
    return date_order < 0 or (date_order == 0 and scan.frame_of_reference_uids == planning_ct.frame_of_reference_uids)


def _is_plugin_output(dicom_object: DicomObject) -> bool:
    return dicom_object["Manufacturer"] == PLUGIN_MANUFACTURER
