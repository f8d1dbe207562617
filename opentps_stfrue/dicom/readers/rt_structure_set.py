"""Read an RT Structure Set (DICOM PS3.3, C.8.8.5 to C.8.8.8). DICOM calls a structure an ROI."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.uid import RTStructureSetStorage

from opentps_stfrue.dicom.dataset import get_text, open_dataset
from opentps_stfrue.dicom.references import read_referenced_series
from opentps_stfrue.imaging.structures.model import RoiObservation
from opentps_stfrue.imaging.structures.rasterisation import ContourSet, RoiContours


def read_structure_set(path: Path) -> ContourSet:
    """Read the closed contours of each ROI. An empty ROI is kept, and one of only points or lines is omitted."""
    with open_dataset(path, RTStructureSetStorage, "a structure set (RTSTRUCT), or a folder of masks") as dataset:
        observations = parse_roi_observations(dataset.get("RTROIObservationsSequence", []))
        contours_by_roi_number = defaultdict[int, list[Dataset]](list)
        for item in dataset.ROIContourSequence:
            contours_by_roi_number[item.ReferencedROINumber] += item.get("ContourSequence") or []
        rois = []
        for roi in dataset.StructureSetROISequence:
            roi_number = int(roi.ROINumber)
            contours = contours_by_roi_number[roi.ROINumber]
            polygons = [
                _parse_contour_points_mm(contour)
                for contour in contours
                if contour.ContourGeometricType.startswith("CLOSED") and contour.NumberOfContourPoints
            ]
            if polygons or not contours:
                name = get_text(roi, "ROIName") or f"ROI {roi_number}"
                rois.append(RoiContours(name, polygons, observations.get(roi_number, RoiObservation(roi_number))))
        return ContourSet(str(path), rois, get_text(dataset, "SOPInstanceUID"), read_referenced_series(dataset))


def parse_roi_observations(items: Iterable[Dataset]) -> dict[int, RoiObservation]:
    """Parse an RT ROI Observations Sequence by ROI number. Several items for one ROI are merged."""
    observations: dict[int, RoiObservation] = {}
    for item in items:
        roi_number = int(item.ReferencedROINumber)
        previous = observations.get(roi_number, RoiObservation())
        properties = dict(previous.properties)
        for property_item in item.get("ROIPhysicalPropertiesSequence") or ():
            value = float(np.array(property_item.get("ROIPhysicalPropertyValue"), float))  # NaN if it is empty.
            properties[get_text(property_item, "ROIPhysicalProperty").upper()] = value
        interpreted_type = get_text(item, "RTROIInterpretedType").upper() or previous.interpreted_type
        observations[roi_number] = RoiObservation(roi_number, interpreted_type, properties)
    return observations


def _parse_contour_points_mm(contour: Dataset) -> np.ndarray:
    """Parse ContourData as [point, xyz] from its bytes, since pydicom creates an object for each of 10⁶ numbers."""
    raw_value = contour.get_item("ContourData").value
    return np.array(raw_value.strip(b" \0").split(b"\\"), float).reshape(int(contour.NumberOfContourPoints), 3)
