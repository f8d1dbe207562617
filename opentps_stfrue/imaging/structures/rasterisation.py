"""Structures as they were drawn, as contours or mask images, and their conversion to the grid of a CT."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.arrays import find_bounding_box
from opentps_stfrue.imaging.grid import (
    create_image_like,
    get_array_view,
    get_mask_array,
    get_shape_zyx,
    get_voxel_volume_cc,
    indices_to_points,
    points_to_indices,
    resample_image,
)
from opentps_stfrue.imaging.image_io import get_image_suffix, read_image
from opentps_stfrue.imaging.scan import MAX_VOXEL_COUNT, ReferencedSeries, Scan
from opentps_stfrue.imaging.structures.contour_geometry import ContourSolid, create_solids
from opentps_stfrue.imaging.structures.model import PartialVolumeMask, RoiObservation, Structure, StructureSet

_EMPTY_BOX = (slice(0, 0),) * 3
_MAX_DISTANCE_FROM_CT_MM = 5000
_SAMPLES_PER_CC = 125
_MIN_SAMPLE_COUNT = 50_000
_MAX_SAMPLE_COUNT = 500_000


@dataclass(frozen=True)
class RoiContours:
    """One region of interest (ROI), independent of any grid.

    Attributes:
        name: The name, which need not be unique.
        geometry: Closed planar polygons, each a [vertex, 3] array of patient (x, y, z) points, or else a mask image.
        observation: The other DICOM attributes.
        is_truncated: The mask is known to have lost a part at the edge of its image.
    """

    name: str
    geometry: Sequence[np.ndarray] | sitk.Image
    observation: RoiObservation = field(default_factory=RoiObservation)
    is_truncated: bool = False


@dataclass(frozen=True)
class ContourSet:
    """The ROIs of an RTSTRUCT, of a directory of masks or of an OpenTPS object.

    Attributes:
        source: The path or name that identifies the set in messages.
        rois: The ROIs. If this is an iterator, the set can be rasterised only once.
        uid: The SOP Instance UID, or "" if there is none.
        referenced_series: The scan on which the ROIs were drawn.
    """

    source: str
    rois: Iterable[RoiContours]
    uid: str = ""
    referenced_series: ReferencedSeries = field(default_factory=ReferencedSeries)

    def rasterise_structures(self, ct: Scan) -> StructureSet:
        """Convert all ROIs to structures on the grid of `ct`, and make their names unique.

        Raises:
            InputError: The ROIs do not belong to `ct`, or one is not a valid mask or set of contours.
        """
        for frame_uid in self.referenced_series.frame_uids:
            ct.require_frame(frame_uid, self.source)
        structures = []
        contoured_rois: dict[int, RoiContours] = {}
        for index, roi in enumerate(self.rois):
            if isinstance(roi.geometry, sitk.Image):
                structures.append(_rasterise_mask(roi, ct.image, self.source))
            else:  # Contours are rasterised together below, because they determine the slab thickness together.
                structures.append(Structure(roi.name, _EMPTY_BOX, np.zeros((0, 0, 0), bool), False, roi.observation))
                if len(roi.geometry):
                    contoured_rois[index] = roi
        contoured_structures = _rasterise_contours(list(contoured_rois.values()), ct, self.source)
        for index, structure in zip(contoured_rois, contoured_structures, strict=True):
            structures[index] = structure

        name_counts = Counter(structure.name for structure in structures)
        warnings = [
            f'{count} structures are named "{name}", and were numbered.'
            for name, count in name_counts.items()
            if count > 1
        ]
        warnings += self._get_reference_warnings(ct)
        frame_uid = max(self.referenced_series.frame_uids, default="")
        return StructureSet(self.source, _number_duplicate_names(structures), self.uid, frame_uid, tuple(warnings))

    def _get_reference_warnings(self, ct: Scan) -> list[str]:
        """Warn if the ROIs refer to another series than `ct`, or to slices that `ct` lacks."""
        reference = self.referenced_series
        if not (ct.instance_uids and reference.series_uids):
            return []
        if not reference.refers_to(ct.tags.get("SeriesInstanceUID", ""), ct.instance_uids):
            return ["The structures were drawn on another series than this CT."]
        missing_uids = reference.instance_uids - ct.instance_uids
        if missing_uids and reference.instance_uids & ct.instance_uids:
            return [f"The structures refer to {len(missing_uids)} slices that the CT lacks."]
        return []


def read_mask_directory(directory: Path) -> ContourSet:
    """Return one ROI for each image file in `directory`, named after the file.

    To save memory, each image is read only when it is rasterised, so the result can be rasterised only once.
    """
    mask_files = []
    for path in sorted(directory.iterdir()):
        suffix = get_image_suffix(path)
        if suffix and not path.name.startswith("._"):  # macOS stores metadata in such files.
            mask_files.append((path.name[: -len(suffix)], path))
    if not mask_files:
        raise InputError(
            f"{directory}: the directory holds no mask images. Specify a directory of masks, or an RTSTRUCT file."
        )
    return ContourSet(str(directory), (RoiContours(name, read_image(path).image) for name, path in mask_files))


def _number_duplicate_names(structures: list[Structure]) -> tuple[Structure, ...]:
    """Append "(1)", "(2)" and so on to every use of a repeated name, in the order of the ROI numbers."""
    name_counts = Counter(structure.name for structure in structures)
    last_numbers = Counter[str]()
    for index in sorted(range(len(structures)), key=lambda index: structures[index].observation.number):
        name = structures[index].name
        unique_name = name
        while name_counts[name] > 1 and unique_name in name_counts:
            last_numbers[name] += 1
            unique_name = f"{name} ({last_numbers[name]})"
        structures[index] = replace(structures[index], name=unique_name)
    return tuple(structures)


def _rasterise_contours(rois: Sequence[RoiContours], ct: Scan, source: str) -> Iterator[Structure]:
    """Yield a structure for each of `rois`. All polygons must be normal to the same axis of the CT's grid."""
    grid = ct.image
    ct_centre_mm = indices_to_points(grid, get_shape_zyx(grid) / 2)
    for roi in rois:
        if not (np.abs(np.concatenate(roi.geometry) - ct_centre_mm) < _MAX_DISTANCE_FROM_CT_MM).all():
            raise InputError(
                f'{source}: "{roi.name}" lies metres from the CT. Specify the structures that were drawn on that CT.'
            )
    roi_polygons = [[points_to_indices(grid, polygon).round(4) for polygon in roi.geometry] for roi in rois]
    extents = [np.ptp(polygon, axis=0) for polygons in roi_polygons for polygon in polygons]
    is_normal_axis = np.max([np.zeros(3), *extents], axis=0) <= 0.5
    if not is_normal_axis.any():
        raise InputError(f"{source}: the contours do not lie in the CT's slices. Export the structures as masks.")
    axis_order = np.roll(range(3), -np.argmax(is_normal_axis))  # The normal axis comes first.
    solids = create_solids(
        [[polygon[:, axis_order] for polygon in polygons] for polygons in roi_polygons],
        _get_slice_coordinates(ct, axis_order[0]),
    )
    for roi, polygons in zip(rois, roi_polygons, strict=True):
        # Removing each solid from the list frees its cached strips.
        yield _rasterise_solid(roi, solids.pop(0), np.concatenate(polygons), axis_order, grid, source)


def _get_slice_coordinates(ct: Scan, axis: int) -> np.ndarray:
    """Return the continuous indices along `axis` of the slices as they were scanned, before any resampling."""
    if ct.slice_positions_mm is not None:
        scanned_indices = points_to_indices(ct.image, ct.slice_positions_mm)[:, axis]
        if np.ptp(scanned_indices) > 1:
            return np.sort(scanned_indices)
    return np.arange(get_shape_zyx(ct.image)[axis], dtype=float)


def _rasterise_solid(
    roi: RoiContours, solid: ContourSolid, vertices: np.ndarray, axis_order: np.ndarray, grid: sitk.Image, source: str
) -> Structure:
    """Convert `solid`, whose axes are the grid's in `axis_order`. `vertices` are the [z, y, x] indices of `roi`."""
    shape = get_shape_zyx(grid)
    inverse_order = np.argsort(axis_order)
    tolerances = np.array([0.51, 1, 1])[inverse_order]
    extends_beyond_image = bool(_is_outside_grid(vertices, shape, tolerances).any())

    start = solid.corner.clip(0, shape[axis_order])
    stop = (solid.corner + solid.shape).clip(0, shape[axis_order])
    mask = solid.rasterise_centres(start, (stop - start).tolist()).transpose(inverse_order)
    corner = start[inverse_order]
    if not mask.any() and not extends_beyond_image:  # A structure that is smaller than a voxel gets one voxel.
        corner = np.rint(vertices[len(vertices) // 2]).clip(0, shape - 1).astype(int)
        mask = np.ones((1, 1, 1), bool)
    box = tuple(slice(int(first), int(first + size)) for first, size in zip(corner, mask.shape, strict=True))
    structure = Structure(roi.name, box, mask, extends_beyond_image, roi.observation)

    if solid.volume > 0:
        volume_cc = solid.volume * get_voxel_volume_cc(grid)
        sample_count = int(np.clip(volume_cc * _SAMPLES_PER_CC, _MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT))
        voxels_per_sample = solid.volume / sample_count
        sample_indices = solid.sample_points(sample_count)[:, inverse_order]
        is_retained = ~_is_outside_grid(sample_indices, shape, 0.5) | (not extends_beyond_image)
        sample_indices = sample_indices[is_retained].clip(0, shape - 1).astype("f4")
        structure = replace(
            structure,
            sample_indices=sample_indices,
            voxels_per_sample=voxels_per_sample,
            outside_voxel_count=voxels_per_sample * (sample_count - len(sample_indices)),
        )
    if roi.observation.may_change_density:
        if solid.shape.prod(dtype=float) > MAX_VOXEL_COUNT:
            raise InputError(f'{source}: "{roi.name}" spans over {MAX_VOXEL_COUNT:,} voxels. Crop the structure.')
        volume_fractions = solid.compute_volume_fractions().transpose(inverse_order)
        structure = replace(structure, partial_volume=PartialVolumeMask(solid.corner[inverse_order], volume_fractions))
    return structure


def _rasterise_mask(roi: RoiContours, grid: sitk.Image, source: str) -> Structure:
    """Resample the mask image of `roi` to `grid` by nearest neighbour."""
    image: sitk.Image = roi.geometry
    source_mask = get_array_view(image) > 0
    if source_mask.any() and np.ptp(get_array_view(image)[source_mask]) > 0:
        raise InputError(
            f'{source}: "{roi.name}" has several values above 0, so the image is not a mask. '
            "Save one mask of zeros and ones per file."
        )
    full_mask = get_mask_array(resample_image(create_image_like(source_mask, image), grid))
    outside_count = 0
    if not image.IsSameImageGeometryAs(grid):
        indices = points_to_indices(grid, indices_to_points(image, np.argwhere(source_mask)))
        outside_count = int(_is_outside_grid(indices, get_shape_zyx(grid), 0.51).sum())
    box = find_bounding_box(full_mask) if full_mask.any() else _EMPTY_BOX
    mask = full_mask[box].copy()
    partial_volume = None
    if roi.observation.may_change_density:
        partial_volume = PartialVolumeMask(np.array([axis_range.start for axis_range in box]), mask.astype("f4"))
    return Structure(
        roi.name,
        box,
        mask,
        extends_beyond_image=outside_count > 0 or roi.is_truncated,
        observation=roi.observation,
        outside_voxel_count=outside_count * get_voxel_volume_cc(image) / get_voxel_volume_cc(grid),
        partial_volume=partial_volume,
    )


def _is_outside_grid(indices: np.ndarray, shape: np.ndarray, tolerance: np.ndarray | float) -> np.ndarray:
    """Return whether each of `indices` lies more than `tolerance` voxels beyond the outermost voxel centres."""
    return ((indices + tolerance < 0) | (indices - tolerance > shape - 1)).any(axis=1)
