"""Determine the geometry of a CT series from its headers, without pixel data (DICOM PS3.3, C.7.6.2 and C.7.6.16).

A slice is a single-frame image, or one frame of an enhanced multi-frame image. A plane is a position along the slice
normal. It has several slices if one was exported more than once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
from pydicom import Dataset

from opentps_stfrue.dicom.dataset import (
    PATIENT_AND_STUDY_KEYWORDS,
    PIXEL_DATA_TAG,
    get_text,
    read_partial_dataset,
    translate_dicom_errors,
)
from opentps_stfrue.dicom.index import DicomObject, DicomObjectType, index_directory
from opentps_stfrue.dicom.readers.overlapping_slices import select_slices
from opentps_stfrue.dicom.readers.slice_spacing import require_no_gap
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.scan import require_volume_size

_SCAN_TAG_KEYWORDS = (
    *PATIENT_AND_STUDY_KEYWORDS,
    *("SeriesInstanceUID", "FrameOfReferenceUID", "PatientPosition"),
    *("ManufacturerModelName", "KVP", "ProtocolName", "BodyPartExamined"),
)
_FUNCTIONAL_GROUP_BY_KEYWORD = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "SliceThickness": "PixelMeasuresSequence",
    "RescaleSlope": "PixelValueTransformationSequence",
    "RescaleIntercept": "PixelValueTransformationSequence",
    "RescaleType": "PixelValueTransformationSequence",
}
"""The sequence in which an enhanced multi-frame image stores each attribute."""

_NON_HU_RESCALE_TYPES = ("Z_EFF", "ED", "EDW", "MGML", "HU_MOD", "PCT", "OD")
_PLANE_TOLERANCE_MM = 0.01
_MAX_SHEAR_MM = 0.5


@dataclass(frozen=True)
class SliceHeader:
    """The geometry and the rescaling of one slice."""

    path: Path
    frame_index: int
    instance_number: float
    """NaN where it is not stated. It serves only to distinguish uneven spacing from missing slices."""
    thickness_mm: float
    """NaN where it is not stated. It never defines the spacing."""
    position_mm: np.ndarray
    """ImagePositionPatient."""
    direction_cosines: np.ndarray
    """ImageOrientationPatient."""
    spacing_mm: np.ndarray
    """PixelSpacing: between rows, and between columns."""
    shape: tuple[int, int]
    """Rows and Columns."""
    rescale_slope: float
    rescale_intercept: float
    acquisition_number: str

    @property
    def axes(self) -> np.ndarray:
        """A 3 × 3 matrix whose columns are the directions along a row, along a column and along the slice normal."""
        row_direction = self.direction_cosines[:3]
        column_direction = self.direction_cosines[3:]
        return np.column_stack([row_direction, column_direction, np.cross(row_direction, column_direction)])


@dataclass(frozen=True)
class SliceStack:
    """The validated slices of a CT series."""

    source: str
    """The name of the series in messages."""
    planes: tuple[tuple[SliceHeader, ...], ...]
    """The slices of each plane, in order along the normal."""
    tags: dict[str, str]
    """The patient, study and scanner attributes, by keyword."""
    instance_uids: frozenset[str]
    overlapping_count: int = 0
    """The number of slices that were omitted because another zone of the series covers them."""

    @property
    def positions_mm(self) -> np.ndarray:
        """The ImagePositionPatient of each plane, as [plane, xyz]."""
        return np.array([plane[0].position_mm for plane in self.planes])


def find_series(path: Path) -> DicomObject:
    """Return the CT series that a file belongs to, or the only one in a directory.

    A series with files in the directory itself takes precedence over those in its subdirectories.
    """
    if path.is_file():
        index = index_directory(path, paths=[path])
        if index.get_objects(DicomObjectType.CT_SERIES) and index.objects[0].slice_count == 1:
            index = index_directory(path.parent)
        all_series = index.get_objects(DicomObjectType.CT_SERIES)
        candidates = [series for series in all_series if series is index.find_by_path(path)]
    else:
        index = index_directory(path)
        all_series = index.get_objects(DicomObjectType.CT_SERIES)
        volumes = [series for series in all_series if series.slice_count > 2] or all_series
        candidates = [series for series in volumes if any(file.parent == path for file in series.paths)] or volumes
    if not candidates:
        raise index.create_missing_error("DICOM CT slices", "Specify the directory that holds the slices.")
    if len(candidates) > 1:
        examples = "; ".join(f"{series.paths[0].relative_to(path)} ({series})" for series in candidates)
        raise InputError(
            f"{path}: the directory holds {len(candidates)} CT series. "
            f"Specify one file of the intended series: {examples}."
        )
    return candidates[0]


def read_slice_stack(series: DicomObject, source: str) -> SliceStack:
    """Read and sort the slice headers of `series`, and refuse slices that do not form one complete volume."""
    headers = [header for path in series.paths for header in _read_slice_headers(path, series, source)]
    headers = _remove_unmarked_localizers(headers)
    normal = headers[0].axes[:, 2]
    is_selected = select_slices(
        np.array([normal @ header.position_mm for header in headers]),
        np.array([header.thickness_mm for header in headers]),
        [header.acquisition_number for header in headers],
    )
    headers = list(compress(headers, is_selected))
    planes = _group_by_plane(headers, normal)
    require_volume_size((*headers[0].shape[::-1], len(planes)), source)
    positions_mm = np.array([header.position_mm for header in headers])
    shear_mm = np.ptp(positions_mm - np.outer(positions_mm @ normal, normal), axis=0).max()
    if shear_mm > _MAX_SHEAR_MM:
        raise InputError(
            f"{source}: the slices are sheared by {shear_mm:.1f} mm, as by a tilted gantry. "
            "Resample the scan without tilt."
        )
    offsets_mm, instance_numbers, thicknesses_mm = np.array(
        [(normal @ plane[0].position_mm, plane[0].instance_number, plane[0].thickness_mm) for plane in planes]
    ).T
    if not is_selected.all():  # The omitted slices leave gaps in the numbers.
        instance_numbers = np.full(len(instance_numbers), np.nan)
    require_no_gap(offsets_mm, source, instance_numbers, thicknesses_mm)
    tags = {keyword: series[keyword] for keyword in _SCAN_TAG_KEYWORDS}
    return SliceStack(source, tuple(map(tuple, planes)), tags, series.instance_uids, int((~is_selected).sum()))


def _group_by_plane(headers: Sequence[SliceHeader], normal: np.ndarray) -> list[list[SliceHeader]]:
    planes: list[list[SliceHeader]] = []
    for header in sorted(headers, key=lambda header: normal @ header.position_mm):
        if not planes or normal @ (header.position_mm - planes[-1][0].position_mm) > _PLANE_TOLERANCE_MM:
            planes.append([])
        planes[-1].append(header)
    return planes


def _read_slice_headers(path: Path, series: DicomObject, source: str) -> Iterator[SliceHeader]:
    """Yield a header for each frame of one file of `series`."""
    instance_count = len(series.instance_uids)
    with translate_dicom_errors(path, "a CT slice"):
        dataset, has_pixel_data = read_partial_dataset(path, PIXEL_DATA_TAG)
        if not has_pixel_data:
            raise InputError(f"{path}: the file is cut off before its pixels. Copy or export the file again.")
        shape = (int(dataset.Rows), int(dataset.Columns))
        frame_count = int(dataset.get("NumberOfFrames") or 1)
        require_volume_size(
            (*shape[::-1], max(frame_count * instance_count, 2)), source if instance_count > 1 else path
        )
        for keyword in ("FrameOfReferenceUID", "PatientID"):
            if get_text(dataset, keyword) != series[keyword]:
                raise InputError(f"{path}: {keyword} is not that of {series.paths[0]}. Export the series again.")
        per_frame_groups = dataset.get("PerFrameFunctionalGroupsSequence") or [Dataset()]
        if len(per_frame_groups) != frame_count or dataset.get("SamplesPerPixel", 1) != 1:
            raise InputError(
                f"{path}: the image is in colour, or does not state where each frame lies. Export the series again."
            )
        for frame_index, frame_group in enumerate(per_frame_groups):
            functional_groups = [frame_group, *dataset.get("SharedFunctionalGroupsSequence", [])]
            yield _parse_slice_header(path, frame_index, shape, dataset, functional_groups)


def _parse_slice_header(
    path: Path, frame_index: int, shape: tuple[int, int], dataset: Dataset, functional_groups: Sequence[Dataset]
) -> SliceHeader:
    """Parse one frame's attributes from the first of `functional_groups` that has each, or else from `dataset`."""

    def find_container(keyword: str) -> Dataset:
        items = (item for group in functional_groups for item in group.get(_FUNCTIONAL_GROUP_BY_KEYWORD[keyword], ()))
        return next((item for item in items if keyword in item), dataset)

    def read_numbers(keyword: str, count: int) -> np.ndarray:
        values = np.array(find_container(keyword).get(keyword), float).ravel()
        if len(values) != count or not (np.abs(values) < 1e6).all():
            raise InputError(f"{path}: {keyword} is missing or damaged. Export the series again.")
        return values

    direction_cosines = read_numbers("ImageOrientationPatient", 6)
    spacing_mm = read_numbers("PixelSpacing", 2)
    (slope,) = read_numbers("RescaleSlope", 1)
    (intercept,) = read_numbers("RescaleIntercept", 1)
    _validate_slice_values(path, direction_cosines, spacing_mm, slope)
    rescale_type = get_text(find_container("RescaleType"), "RescaleType").upper()
    if rescale_type in _NON_HU_RESCALE_TYPES:
        raise InputError(f"{path}: RescaleType is {rescale_type}, so the values are not HU. Export the CT in HU.")
    is_multi_frame = len(functional_groups) > 1
    return SliceHeader(
        path=path,
        frame_index=frame_index,
        instance_number=np.nan if is_multi_frame else _get_number_or_nan(dataset, "InstanceNumber"),
        thickness_mm=_get_number_or_nan(find_container("SliceThickness"), "SliceThickness"),
        position_mm=read_numbers("ImagePositionPatient", 3),
        direction_cosines=direction_cosines,
        spacing_mm=spacing_mm,
        shape=shape,
        rescale_slope=slope,
        rescale_intercept=intercept,
        acquisition_number=get_text(dataset, "AcquisitionNumber"),
    )


def _validate_slice_values(path: Path, direction_cosines: np.ndarray, spacing_mm: np.ndarray, slope: float) -> None:
    directions = direction_cosines.reshape(2, 3)
    if np.abs(directions @ directions.T - np.eye(2)).max() > 5e-3:
        problem = f"ImageOrientationPatient is {direction_cosines.tolist()}. Expected two perpendicular unit vectors"
    elif not 0.01 < min(spacing_mm) <= max(spacing_mm) < 50:
        problem = f"PixelSpacing is {spacing_mm.tolist()}. Expected values between 0.01 and 50 mm"
    elif slope == 0:
        problem = "RescaleSlope is 0. Expected a non-zero value"
    else:
        return
    raise InputError(f"{path}: {problem}. Export the series again.")


def _get_number_or_nan(dataset: Dataset, keyword: str) -> float:
    try:
        return float(dataset.get(keyword))
    except (TypeError, ValueError):
        return np.nan


def _remove_unmarked_localizers(headers: list[SliceHeader]) -> list[SliceHeader]:
    """Remove up to two scout images that cross the slices, and whose ImageType does not say LOCALIZER.

    Any other difference in orientation, pixel spacing or size raises an `InputError`.
    """
    grids = np.array([(*header.direction_cosines, *header.spacing_mm, *header.shape) for header in headers])
    median_grid = np.median(grids, axis=0)
    median_normal = np.cross(median_grid[:3], median_grid[3:6])
    is_outlier = np.abs(grids - median_grid).max(axis=1) > 1e-3
    for header in compress(headers, is_outlier):
        if is_outlier.sum() > 2 or abs(header.axes[:, 2] @ median_normal) > 0.5 or len(headers) < 5:
            raise InputError(
                f"{header.path}: the size, PixelSpacing or orientation differs from the other slices'. "
                "Export the series again."
            )
    return list(compress(headers, ~is_outlier))
