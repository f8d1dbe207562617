"""Read the UIDs by which one DICOM object references others."""

from pydicom import Dataset

from opentps_stfrue.dicom.dataset import get_text
from opentps_stfrue.imaging.scan import ReferencedSeries


def read_referenced_uids(dataset: Dataset, sequence_keyword: str) -> set[str]:
    """Return the Referenced SOP Instance UIDs of the items of a sequence, which may be absent."""
    return {get_text(item, "ReferencedSOPInstanceUID") for item in dataset.get(sequence_keyword) or ()} - {""}


def read_referenced_series(structure_set: Dataset) -> ReferencedSeries:
    """Return the UIDs of the images on which an RT Structure Set was contoured (DICOM PS3.3, C.8.8.5)."""
    frames_of_reference = structure_set.get("ReferencedFrameOfReferenceSequence", [])
    rois = structure_set.get("StructureSetROISequence", [])
    studies = (study for frame in frames_of_reference for study in frame.get("RTReferencedStudySequence", []))
    series_items = [series for study in studies for series in study.get("RTReferencedSeriesSequence", [])]
    return ReferencedSeries(
        frozenset(get_text(roi, "ReferencedFrameOfReferenceUID") for roi in rois) - {""},
        frozenset(get_text(series, "SeriesInstanceUID") for series in series_items) - {""},
        frozenset(uid for series in series_items for uid in read_referenced_uids(series, "ContourImageSequence")),
    )
