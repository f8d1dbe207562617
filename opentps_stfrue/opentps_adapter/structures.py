"""Convert OpenTPS's contours and masks to a `ContourSet`."""

from collections.abc import Sequence

import numpy as np
from opentps.core.data import ROIContour, RTStruct
from opentps.core.data.images import ROIMask

from opentps_stfrue.dicom.dataset import translate_dicom_errors
from opentps_stfrue.dicom.readers.rt_structure_set import parse_roi_observations
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.scan import ReferencedSeries
from opentps_stfrue.imaging.structures.model import RoiObservation
from opentps_stfrue.imaging.structures.rasterisation import ContourSet, RoiContours
from opentps_stfrue.opentps_adapter.images import to_sitk_image
from opentps_stfrue.opentps_adapter.stored_attributes import deserialise_roi_observation, serialise_roi_observation

_MIN_POLYGON_COORDINATE_COUNT = 9
"""The x, y and z of three points."""


def attach_roi_observation(roi: ROIContour | ROIMask, observation: RoiObservation, is_truncated: bool = False) -> None:
    """Store a structure's type and density override on `roi`, which has no field for them.

    `is_truncated` records that a mask lacks a part of its structure, which extends beyond the image.
    """
    roi.dicomObservation = serialise_roi_observation(observation)
    roi.leavesImage = is_truncated


def to_contour_set(structures: RTStruct | Sequence[ROIContour | ROIMask]) -> ContourSet:
    """Convert `structures`. Contours stay polygons, because OpenTPS's own masks of them are shifted and too large."""
    source = f'structures "{structures.name}"' if isinstance(structures, RTStruct) else "structures"
    rois = structures.contours if isinstance(structures, RTStruct) else structures
    if not isinstance(rois, Sequence) or not all(isinstance(roi, ROIContour | ROIMask) for roi in rois):
        raise InputError(f"{source}: the objects are not structures. Pass an RTStruct, a list of ROIMask, or a path.")
    contours = [roi for roi in rois if isinstance(roi, ROIContour)]
    _require_distinct_polygons(contours, source)
    if not any(hasattr(roi, "dicomObservation") for roi in rois):
        _require_no_override(structures, source)
    converted_rois = []
    for roi in rois:
        observation = deserialise_roi_observation(getattr(roi, "dicomObservation", {}))
        if isinstance(roi, ROIMask):
            is_truncated = getattr(roi, "leavesImage", False)
            converted_rois.append(RoiContours(roi.name, to_sitk_image(roi), observation, is_truncated))
        elif polygons := _get_polygons(roi):
            converted_rois.append(RoiContours(roi.name, polygons, observation))
    frame_uids = frozenset(str(contour.referencedFrameOfReferenceUID or "") for contour in contours)
    instance_uid = str(getattr(structures, "sopInstanceUID", ""))
    return ContourSet(source, converted_rois, instance_uid, ReferencedSeries(frame_uids))


def _get_polygons(contour: ROIContour) -> list[np.ndarray]:
    meshes = (mesh for mesh in contour.polygonMesh if len(mesh) >= _MIN_POLYGON_COORDINATE_COUNT)
    return [np.array(mesh, float).reshape(-1, 3) for mesh in meshes]


def _require_no_override(structures: object, source: str) -> None:
    """Refuse a density override that OpenTPS's reader kept without the ROI numbers that assign it to a structure."""
    with translate_dicom_errors(source, "a structure set"):
        observations = parse_roi_observations(getattr(structures, "rtROIObservationsSequence", []))
    if any(observation.properties for observation in observations.values()):
        raise InputError(
            f"{source}: the structure set has a density override, and OpenTPS's reader has not kept whose it is. "
            "Pass the structure set's file."
        )


def _require_distinct_polygons(contours: Sequence[ROIContour], source: str) -> None:
    """Refuse structures that share polygons. OpenTPS's reader gives the file's last ones to an empty structure."""
    contour_by_polygon_id: dict[int, ROIContour] = {}
    for contour in contours:
        if not contour.polygonMesh:
            continue
        first_contour = contour_by_polygon_id.setdefault(id(contour.polygonMesh[0]), contour)
        if first_contour is not contour:
            raise InputError(
                f'{source}: OpenTPS\'s reader gave "{first_contour.name}" and "{contour.name}" the same contours, '
                "as it does when one is empty. Export the structures without empty ones, or pass their file to the "
                "stfrue command."
            )
