"""List and preselect the inputs of a check among an OpenTPS patient's data, and tag the results that are added."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opentps.core.data import Patient, PatientData, RTStruct
from opentps.core.data.images import CTImage, ROIMask
from opentps.core.data.plan import ProtonPlan, RTPlan

from opentps_stfrue.dicom.index import DicomIndex, DicomObject, DicomObjectType
from opentps_stfrue.dicom.selection import InputSelector
from opentps_stfrue.imaging.scan import ReferencedSeries
from opentps_stfrue.opentps_adapter.plans import get_couch_angle
from opentps_stfrue.settings.choices import InputRole

ALL_MASKS = "All masks"
"""The candidate that stands for all of a patient's masks, as one set of structures."""

_FORM_ROLES = (InputRole.PCT, InputRole.CBCT, InputRole.PLAN, InputRole.STRUCTURES)


def set_result_tag(data: PatientData, tag: str) -> None:
    """Mark `data` as a result, so that it is never offered as an input. The tag survives OpenTPS's Copy and Save."""
    data.stfrueTag = str(tag)  # A saved patient must not hold an enum of this package.


def get_result_tag(data: PatientData) -> str | None:
    return getattr(data, "stfrueTag", None)


def get_input_data(patient: Patient | None, data_type: type) -> list[PatientData]:
    """Return the patient's objects of `data_type` that are not results."""
    return [data for data in patient.getPatientDataOfType(data_type) if not get_result_tag(data)] if patient else []


def get_input_masks(patient: Patient | None) -> list[ROIMask]:
    return get_input_data(patient, ROIMask)


def get_input_candidates(patient: Patient | None) -> dict[str, list[Any]]:
    """Return the objects that the user can select as `pct`, `cbct`, `plan` and `structures`."""
    cts = get_input_data(patient, CTImage)
    structures = get_input_data(patient, RTStruct) + ([ALL_MASKS] if get_input_masks(patient) else [])
    return {"pct": cts, "cbct": cts, "plan": get_input_data(patient, RTPlan), "structures": structures}


def suggest_inputs(patient: Patient | None, pct: CTImage | None = None, plan: RTPlan | None = None) -> dict[str, Any]:
    """Return the candidate that `InputSelector` selects for each input, or None where it finds none or several.

    `pct` and `plan` are the user's own selections, from which the other inputs may follow.
    """
    objects = _describe_candidates(patient)
    known_objects = {
        role: next((loaded_object for loaded_object in objects if loaded_object.data is data), None)
        for role, data in ((InputRole.PCT, pct), (InputRole.PLAN, plan))
    }
    selected = InputSelector(DicomIndex(Path(), tuple(objects), Counter())).select_unambiguous_inputs(known_objects)
    return {role.value: getattr(selected[role], "data", None) for role in _FORM_ROLES}


def restore_couch_angles(patient: Patient) -> None:
    """Set `couchAngle` on each beam, which OpenTPS's dose panel uses and its DICOM reader leaves at 0."""
    for plan in patient.getPatientDataOfType(ProtonPlan):
        for beam in plan.beams:
            beam.couchAngle = get_couch_angle(beam)


def create_opentps_patient(name: str, data: Iterable[PatientData]) -> Patient:
    patient = Patient(name=name, id=name)
    patient.appendPatientDataList(list(data))
    return patient


@dataclass(frozen=True, eq=False, kw_only=True)
class _LoadedObject(DicomObject):
    """An OpenTPS object as a candidate for `InputSelector`. It has no files, so its attributes are explicit."""

    data: Any
    paths: tuple[Path, ...] = ()
    instance_uids: frozenset[str] = frozenset()
    attributes: Mapping[str, str | None] = field(default_factory=dict)
    """Values by DICOM keyword."""
    structure_set_uids: frozenset[str] = frozenset()
    """The UIDs of the structure sets that a plan references."""
    contoured_series: ReferencedSeries = field(default_factory=ReferencedSeries)
    """The images that a structure set references."""

    def __getitem__(self, keyword: str) -> str:
        return str(self.attributes.get(keyword) or "")

    def __str__(self) -> str:
        return self.object_type

    def get_referenced_uids(self, sequence_keyword: str) -> set[str]:
        return set(self.structure_set_uids) if sequence_keyword == "ReferencedStructureSetSequence" else set()

    @property
    def referenced_series(self) -> ReferencedSeries:
        return self.contoured_series

    @property
    def slice_count(self) -> int:
        return int(self.data.gridSize[2])


def _describe_candidates(patient: Patient | None) -> list[_LoadedObject]:
    scans = [_describe_ct(ct) for ct in get_input_data(patient, CTImage)]
    plans = [_describe_plan(plan) for plan in get_input_data(patient, RTPlan)]
    structure_sets = [_describe_structure_set(structures, scans) for structures in get_input_data(patient, RTStruct)]
    # Masks reference no scan, so they would make a structure set that does reference one ambiguous.
    contoured_uids = {uid for structure_set in structure_sets for uid in structure_set.referenced_series.series_uids}
    has_contoured_ct = any(scan.uid in contoured_uids and not scan.is_cone_beam for scan in scans)
    if get_input_masks(patient) and not has_contoured_ct:
        structure_sets.append(_LoadedObject(DicomObjectType.STRUCTURE_SET, ALL_MASKS, data=ALL_MASKS))
    return [*scans, *plans, *structure_sets]


def _describe_ct(ct: CTImage) -> _LoadedObject:
    return _LoadedObject(
        DicomObjectType.CT_SERIES,
        str(id(ct)),  # A copy in OpenTPS can keep the Series Instance UID.
        data=ct,
        instance_uids=frozenset(ct.sopInstanceUIDs or ()),
        attributes={
            "SeriesDescription": ct.name,
            "ManufacturerModelName": getattr(ct, "dicomTags", {}).get("ManufacturerModelName"),
            "FrameOfReferenceUID": ct.frameOfReferenceUID,
        },
    )


def _describe_plan(plan: RTPlan) -> _LoadedObject:
    references = getattr(plan, "referencedStructureSetSequence", [])
    return _LoadedObject(
        DicomObjectType.PLAN,
        str(id(plan)),
        data=plan,
        attributes={"FrameOfReferenceUID": getattr(plan, "frameOfReferenceUID", None)},
        structure_set_uids=frozenset(filter(None, (item.get("ReferencedSOPInstanceUID") for item in references))),
    )


def _describe_structure_set(structures: RTStruct, scans: list[_LoadedObject]) -> _LoadedObject:
    """Describe a structure set. OpenTPS keeps the UIDs of its images, by which its series is found among `scans`."""
    image_uids = frozenset(uid for contour in structures.contours for uid in contour.referencedSOPInstanceUIDs)
    series_uids = frozenset(scan.uid for scan in scans if scan.instance_uids & image_uids)
    return _LoadedObject(
        DicomObjectType.STRUCTURE_SET,
        structures.sopInstanceUID,
        data=structures,
        contoured_series=ReferencedSeries(series_uids=series_uids, instance_uids=image_uids),
    )
