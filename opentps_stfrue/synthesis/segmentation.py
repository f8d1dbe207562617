"""Body and bone masks of a CT, by thresholds and morphology (the paper's section 2.1).

Arrays are [z, y, x] with axial slices. A row is one y index across all slices, so a flat couch occupies whole rows.

"The paper" is STF-RUE, the publication that this package implements (see docs/paper.md).
"""

import numpy as np
from scipy import ndimage

from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.arrays import find_bounding_box
from opentps_stfrue.imaging.morphology import (
    IN_PLANE_CONNECTIVITY,
    dilate,
    erode,
    fill_holes,
    get_in_plane_spacing,
    label_holes,
)

SKIN_HU = -500.0
HIGH_BONE_HU = 260.0
MEDIUM_BONE_HU = 120.0
LOW_BONE_HU = 60.0

_MIN_TISSUE_HU = -300.0
_OPENING_RADIUS_MM = 4.0
"""An object that is thinner than twice this, such as a couch shell, a mask or a cable, is not a body part."""

_MAX_COUCH_THICKNESS_MM = 60.0
_MIN_COUCH_UNIFORMITY = 0.7
"""This fraction of a couch is the same in most slices. A neck, with the chin and chest in front of it, is not."""

_MAX_MARROW_AREA_MM2 = 2500.0
_MIN_SPINAL_CANAL_AREA_MM2 = 120.0


def segment_body(hu: np.ndarray, spacing_mm: np.ndarray, planning_body: np.ndarray | None = None) -> np.ndarray:
    """Return the mask of every body part and what it encloses, without the couch.

    Body parts are found on pixels of about 2 mm, and the skin at full resolution.

    Args:
        hu: The CT.
        spacing_mm: The voxel size.
        planning_body: The same patient's earlier body mask on this grid. No couch can begin deep inside it, although a
            chest wall in front of a truncated lung can look like one.
    """
    body = hu > SKIN_HU
    stride_y, stride_x = np.maximum(2.2 // spacing_mm[1:], 1).astype(int)
    coarse_spacing_mm = get_in_plane_spacing(spacing_mm * (1, stride_y, stride_x))
    radius_mm = max(_OPENING_RADIUS_MM, *coarse_spacing_mm[1:])
    padding = ((0, 0), (0, int(stride_y > 1)), (0, int(stride_x > 1)))
    coarse_hu = np.pad(hu[:, stride_y // 2 :: stride_y, stride_x // 2 :: stride_x], padding, "edge")
    thick_objects = dilate(
        erode(coarse_hu > _MIN_TISSUE_HU, radius_mm, coarse_spacing_mm), radius_mm, coarse_spacing_mm
    )

    interior_rows = np.zeros(thick_objects.shape[1], bool)
    if planning_body is not None:
        planning_rows = planning_body.any(axis=(0, 2))[stride_y // 2 :: stride_y]
        interior_rows[: len(planning_rows)] = erode(planning_rows, 15.0, coarse_spacing_mm[1:2])
    couch_rows = _find_couch_rows(thick_objects, coarse_spacing_mm, _MAX_COUCH_THICKNESS_MM, interior_rows)
    thick_objects[:, couch_rows] = False
    parts = _select_body_parts(thick_objects, coarse_hu, coarse_spacing_mm)
    # The opening removed any thin couch shell, which must be excluded too if it touches the skin.
    nearby_rows = dilate(parts.any(axis=(0, 2), keepdims=True), 2 * radius_mm, coarse_spacing_mm)
    couch_rows |= _find_couch_rows((coarse_hu > SKIN_HU) & nearby_rows, coarse_spacing_mm, 3 * radius_mm, interior_rows)

    # A closing restores the thin walls of the sinuses and the chest, and one more voxel restores the exact skin.
    envelope = erode(dilate(parts, 2 * radius_mm, coarse_spacing_mm), 2 * radius_mm, coarse_spacing_mm)
    envelope = dilate(envelope, max(2.0, *coarse_spacing_mm[1:]), coarse_spacing_mm)
    envelope[:, couch_rows] = False
    body &= envelope.repeat(stride_y, axis=1).repeat(stride_x, axis=2)[:, : hu.shape[1], : hu.shape[2]]
    if body.any():
        box = find_bounding_box(body)
        body[box] = fill_holes(body[box])
    return body


def require_body(body: np.ndarray, source: object) -> None:
    """Raise an `InputError` that names `source` if the mask `body` is empty."""
    if not body.any():
        raise InputError(
            f"{source}: the image shows no body, because it has no large region above {_MIN_TISSUE_HU:.0f} HU. "
            "Use a CT whose values are in HU."
        )


def _find_couch_rows(
    solid: np.ndarray, spacing_mm: np.ndarray, max_thickness_mm: float, interior_rows: np.ndarray
) -> np.ndarray:
    """Flag the rows of a flat couch that touches the patient.

    The couch begins at a row where the outline of `solid` widens abruptly on both sides, unless that is one of the
    `interior_rows`.
    """
    mostly_solid = solid.mean(axis=0) > 0.7
    couch_rows = np.zeros(len(mostly_solid), bool)
    solid_rows = np.flatnonzero(mostly_solid.any(axis=1))
    left_margins_mm = mostly_solid[solid_rows].argmax(axis=1) * spacing_mm[2]
    right_margins_mm = mostly_solid[solid_rows, ::-1].argmax(axis=1) * spacing_mm[2]
    for direction in (1, -1):  # The couch is behind a supine patient, and in front of a prone one.
        rows = solid_rows[::direction]
        left_mm = left_margins_mm[::direction]
        right_mm = right_margins_mm[::direction]
        remaining_mm = np.abs(rows - rows[-1:]) * spacing_mm[1]
        widens = (left_mm[:-1] - left_mm[1:] > 15) & (right_mm[:-1] - right_mm[1:] > 15)
        for index in np.flatnonzero(widens) + 1:
            candidate = solid[:, rows[index] :: direction]
            uniform_count = (candidate & mostly_solid[rows[index] :: direction]).sum()
            is_uniform = uniform_count > _MIN_COUCH_UNIFORMITY * candidate.sum()
            is_thin = remaining_mm[index] < min(max_thickness_mm, remaining_mm[0] / 2)
            if is_thin and not interior_rows[rows[index]] and is_uniform:
                couch_rows[rows[index] :: direction] = True
    return couch_rows


def _select_body_parts(objects: np.ndarray, hu: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Return the largest component of `objects`, and each that could be a limb: thick, not flat, and soft tissue."""
    labels, _ = ndimage.label(objects)
    components = [(box, labels[box] == label) for label, box in enumerate(ndimage.find_objects(labels), start=1)]
    max_voxel_count = max((component.sum() for _, component in components), default=0)
    parts = np.zeros_like(objects)
    for box, component in components:
        area_mm2 = np.median(component.sum(axis=(1, 2))) * spacing_mm[1] * spacing_mm[2]
        width_mm = np.median(component.any(axis=1).sum(axis=1)) * spacing_mm[2]
        is_flat = area_mm2 < width_mm**2 / 6
        if component.sum() == max_voxel_count or (
            area_mm2 > 400 and not is_flat and -200 < np.median(hu[box][component]) < 150
        ):
            parts[box] |= component
    return parts


def segment_bone(hu: np.ndarray, spacing_mm: np.ndarray, body: np.ndarray) -> np.ndarray:
    """Return the mask of whole bones inside `body`: cortex, grown through medium and low intensities, plus marrow."""
    bone = np.zeros_like(body)
    cortex = (hu >= HIGH_BONE_HU) & body
    if not cortex.any():
        return bone
    box = find_bounding_box(cortex, 22 / spacing_mm)
    hu = hu[box]
    cortex = cortex[box]
    body = body[box]
    in_plane_spacing_mm = get_in_plane_spacing(spacing_mm)
    grown = _remove_components_without_cortex((hu >= MEDIUM_BONE_HU) & dilate(cortex, 8.0, spacing_mm), hu)
    grown |= (hu >= LOW_BONE_HU) & erode(dilate(grown, 10.0, spacing_mm), 10.0, spacing_mm)
    grown = erode(dilate(grown, 3.0, in_plane_spacing_mm), 3.0, in_plane_spacing_mm)
    bone[box] = (grown | _find_marrow(grown, hu, spacing_mm)) & body
    return bone


def _remove_components_without_cortex(candidates: np.ndarray, hu: np.ndarray) -> np.ndarray:
    """Clear, in place, each slice's components with at most 3% cortex: kidneys and vessels with contrast agent."""
    labels, label_count = ndimage.label(candidates, IN_PLANE_CONNECTIVITY)
    voxel_labels = labels[candidates]
    cortex_counts = np.bincount(voxel_labels, hu[candidates] >= HIGH_BONE_HU, label_count + 1)
    has_cortex = cortex_counts > 0.03 * np.bincount(voxel_labels, minlength=label_count + 1)
    candidates[candidates] = has_cortex[voxel_labels]
    return candidates


def _find_marrow(bone: np.ndarray, hu: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Return the holes in `bone`, except for the brain and the spinal canal (both near 0 HU) and the sinuses."""
    labels, is_enclosed = label_holes(bone)
    holes = is_enclosed[labels]
    voxel_labels = labels[holes]
    voxel_counts = np.bincount(voxel_labels, minlength=len(is_enclosed))
    mean_hu = np.bincount(voxel_labels, hu[holes], len(is_enclosed)) / np.maximum(voxel_counts, 1)
    area_mm2 = voxel_counts * spacing_mm[1] * spacing_mm[2]
    is_neural = (mean_hu > -10) & (mean_hu < 60) & (area_mm2 > _MIN_SPINAL_CANAL_AREA_MM2)
    holes[holes] = ((area_mm2 < _MAX_MARROW_AREA_MM2) & (mean_hu > -200) & ~is_neural)[voxel_labels]
    return holes
