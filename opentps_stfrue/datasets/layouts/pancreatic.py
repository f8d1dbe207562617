"""The layout of TCIA's Pancreatic-CT-CBCT-SEG: a directory of DICOM files for each series, at any depth.

Each patient has a planning CT, and CBCTs of later days that were resampled into its frame of reference. Their series
descriptions start with "Aligned". A series without a description is ignored.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pydicom

from opentps_stfrue.datasets.entry import DatasetEntry
from opentps_stfrue.dicom.dataset import translate_dicom_errors
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.sidecar import ScanSidecar

_PATIENT_ID_PREFIX = "Pancreas-CT-CB"
_SERIES_KEYWORDS = ("PatientID", "SeriesDescription", "FrameOfReferenceUID")


@dataclass(frozen=True)
class _CtSeries:
    directory: Path
    patient_id: str
    description: str
    frame_uid: str


def find_pancreatic_entries(directory: Path) -> list[DatasetEntry]:
    """List the scans in `directory`, or none if any CT series is not of this collection."""
    series_by_patient = defaultdict(list)
    for series in _iterate_ct_series(directory):
        if not series.patient_id.startswith(_PATIENT_ID_PREFIX):
            return []
        series_by_patient[series.patient_id].append(series)
    return [
        entry
        for patient in sorted(series_by_patient)
        for entry in _create_patient_entries(patient, series_by_patient[patient], directory)
    ]


def _create_patient_entries(patient: str, all_series: list[_CtSeries], directory: Path) -> list[DatasetEntry]:
    cbcts = [series for series in all_series if series.description.lower().startswith("aligned")]
    cts = [series for series in all_series if series.description and series not in cbcts]
    cts = [series for series in cts if cbcts and series.frame_uid == cbcts[0].frame_uid] or cts
    if len(cts) != 1 or not cbcts:
        raise InputError(
            f"{directory}: {patient} has {len(cts)} series that could be the planning CT, and {len(cbcts)} aligned "
            "CBCTs. Keep one planning CT and at least one CBCT, or move the patient out of the dataset."
        )
    return [
        DatasetEntry(
            patient=patient,
            scan=f"scan-{number}",
            has_planning=False,
            files={"cbct": cbct.directory, "ct": cts[0].directory},
            defaults=ScanSidecar(different_days=True),
        )
        for number, cbct in enumerate(cbcts, start=1)
    ]


def _iterate_ct_series(directory: Path) -> Iterator[_CtSeries]:
    for series_directory in sorted({path.parent for path in directory.rglob("[!.]*.dcm", case_sensitive=False)}):
        first_file = min(series_directory.glob("[!.]*.dcm", case_sensitive=False))
        with translate_dicom_errors(first_file, "DICOM"):
            header = pydicom.dcmread(first_file, force=True, specific_tags=["Modality", *_SERIES_KEYWORDS])
            values = [str(header.get(keyword) or "").strip() for keyword in _SERIES_KEYWORDS]
        if header.get("Modality") == "CT":
            yield _CtSeries(series_directory, *values)
