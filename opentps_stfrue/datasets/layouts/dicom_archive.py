"""A clinic's archive: a directory for each patient, with a DICOM export that has any file names, at any depth.

A repeat CT is a fan-beam CT from after the planning CT's day. It is the reference for each CBCT of a near day.
"""

import re
from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path
from typing import NamedTuple

from opentps_stfrue.datasets.entry import DatasetEntry
from opentps_stfrue.datasets.pairing import MAX_DAYS_APART, PairingOutcome, ScanPairing
from opentps_stfrue.dicom.index import DicomIndex, DicomObject, DicomObjectType, index_directory
from opentps_stfrue.dicom.plan_timeline import PlanTimeline, parse_dicom_date
from opentps_stfrue.dicom.selection import InputSelector
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.directory_layout import find_image_files, list_subdirectories

_AVERAGE_CT_PATTERN = re.compile(r"(?<![a-z])(average|ave|avg|mean|aip)(?![a-z])", re.IGNORECASE)
"""It finds the average among the series of a 4D CT. A CBCT is an average over the breathing cycle too."""


class _PlanningObjects(NamedTuple):
    plan: DicomObject
    structure_set: DicomObject
    ct: DicomObject
    start_date: date


def is_dicom_archive(directory: Path) -> bool:
    """Return whether a subdirectory has a proton plan and DICOM scans that the default layout does not name."""
    return any(map(_is_export, list_subdirectories(directory)))


def _is_export(patient_directory: Path) -> bool:
    directories = (patient_directory, *list_subdirectories(patient_directory))
    named_roles = {role for directory in directories for role in find_image_files(directory)}
    if "pct" in named_roles:
        return False
    index = index_directory(patient_directory, error_messages=[])
    # An export's planning CT can be in a directory named "ct", which in the default layout is the reference CT.
    min_ct_count = 2 if {"ct", "cbct"} <= named_roles else 1
    return (
        bool(index.get_objects(DicomObjectType.PLAN)) and len(InputSelector(index).find_fan_beam_cts()) >= min_ct_count
    )


def pair_archive_scans(directory: Path) -> tuple[list[DatasetEntry], list[ScanPairing]]:
    """Return an entry for each CBCT that has a repeat CT, and what became of every CBCT."""
    entries = []
    pairings = []
    for patient_directory in list_subdirectories(directory):
        try:
            results = list(_pair_patient_scans(index_directory(patient_directory)))
        except InputError as error:
            results = [
                (ScanPairing(patient_directory.name, "", PairingOutcome.INCOMPLETE_EXPORT, None, str(error)), None)
            ]
        pairings += [pairing for pairing, _ in results]
        entries += [entry for _, entry in results if entry]
    return entries, pairings


def _pair_patient_scans(index: DicomIndex) -> Iterator[tuple[ScanPairing, DatasetEntry | None]]:
    selector = InputSelector(index)
    plannings = _find_planning_objects(selector)
    cbcts = sorted(selector.find_cbcts(), key=lambda cbct: cbct.timestamp)
    if not cbcts:
        raise index.create_missing_error("series that is marked as a CBCT", "Export the treatment days' scans.")
    first_planning_date = _get_date(plannings[0].ct) or date.min
    repeat_cts = {
        ct: day
        for ct in selector.find_fan_beam_cts()
        if (day := _get_date(ct)) and day > first_planning_date and ct is not plannings[0].ct
    }
    patient = index.directory.name
    for number, cbct in enumerate(cbcts, start=1):
        scan = f"cbct-{number}"
        day = _get_date(cbct)
        candidates = _find_nearest_cts(repeat_cts, day) if day else []
        if day is None:
            yield ScanPairing(patient, scan, PairingOutcome.NO_DATE, None, f"{cbct}."), None
        elif not candidates:
            yield ScanPairing(patient, scan, PairingOutcome.NO_REPEAT_CT, None, f"{cbct}."), None
        elif len(candidates) > 1:
            detail = f"Keep one of these: {'; '.join(map(str, candidates))}."
            yield ScanPairing(patient, scan, PairingOutcome.SEVERAL_REPEAT_CTS, None, detail), None
        else:
            (repeat_ct,) = candidates
            planning = _select_planning(plannings, day, repeat_cts[repeat_ct])
            detail = f"CBCT: {cbct}. Repeat CT: {repeat_ct}. Planning CT: {planning.ct}. Plan: {planning.plan}."
            entry = DatasetEntry(
                patient=patient,
                scan=scan,
                has_planning=True,
                files={"cbct": cbct.paths[0], "ct": repeat_ct.paths[0], "pct": planning.ct.paths[0]},
                planning_files={"plan": planning.plan.paths[0], "structures": planning.structure_set.paths[0]},
            )
            yield ScanPairing(patient, scan, PairingOutcome.PAIRED, (repeat_cts[repeat_ct] - day).days, detail), entry


def _find_planning_objects(selector: InputSelector) -> list[_PlanningObjects]:
    """Return the plans in chronological order, each with the structure set and the CT that it references."""
    timeline = PlanTimeline.from_plan_dates(selector.select_course_plans())
    plannings = []
    for plan, (start_date, _) in zip(timeline.plans, timeline.start_times, strict=True):
        structure_set = selector.select_structure_set(plan, None)
        planning_ct = selector.select_planning_ct(plan, structure_set, None)
        plannings.append(_PlanningObjects(plan, structure_set, planning_ct, start_date))
    return plannings


def _find_nearest_cts(dates_by_ct: dict[DicomObject, date], day: date) -> list[DicomObject]:
    """Return the series of the day nearest to `day`, the earlier of two, or only its average CT if it has one."""
    near_dates = [ct_date for ct_date in dates_by_ct.values() if abs((ct_date - day).days) <= MAX_DAYS_APART]
    nearest_date = min(sorted(near_dates), key=lambda ct_date: abs(ct_date - day), default=None)
    cts = [ct for ct, ct_date in dates_by_ct.items() if ct_date == nearest_date]
    return [ct for ct in cts if _AVERAGE_CT_PATTERN.search(ct["SeriesDescription"])] or cts


def _select_planning(plannings: Sequence[_PlanningObjects], cbct_date: date, repeat_date: date) -> _PlanningObjects:
    """Return the last plan that had started by `cbct_date` and whose CT is older than the repeat CT.

    A replan is made on a repeat CT. As the planning CT of its own reference, it would leak the truth into the model.
    """
    replans = [
        planning
        for planning in plannings[1:]
        if planning.start_date <= cbct_date and (_get_date(planning.ct) or date.max) < repeat_date
    ]
    return [plannings[0], *replans][-1]


def _get_date(series: DicomObject) -> date | None:
    return parse_dicom_date(series.timestamp[0])
