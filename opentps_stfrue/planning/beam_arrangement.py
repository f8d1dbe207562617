"""Choosing a target and three beams for a dataset's patient who has structures but no plan.

The plan is made to validate doses on synthetic CTs, so its target and beams avoid the tissue outside the CBCT's field
of view (FOV). All masks are on the grid of the planning CT.
"""

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.imaging.arrays import find_bounding_box
from opentps_stfrue.imaging.grid import (
    crop_image,
    get_mask_array,
    get_spacing_zyx,
    get_voxel_volume_cc,
    indices_to_points,
    points_to_indices,
)
from opentps_stfrue.imaging.morphology import dilate, erode
from opentps_stfrue.imaging.ray_tracing import RayBundle
from opentps_stfrue.imaging.structures.model import Structure, StructureSet
from opentps_stfrue.treatment.plan import Plan

RESEARCH_DOSE_GY = 70.0

_FOV_MARGIN_MM = 12.0
_SKIN_MARGIN_MM = 3.0
_MIN_TARGET_CC = 2.0
_GANTRY_OFFSETS_DEG = (-50, 0, 50)
_MAX_CENTRAL_GANTRY_DEG = 30

_BEAM_CLEARANCE_MM = 18.0
_RAY_STEP_MM = 2
_RAY_STEP_COUNT = 200


def choose_target(structure_set: StructureSet, body: sitk.Image, fov: sitk.Image) -> Structure | None:
    """Return a target structure, cropped to the inside of `body` and `fov`, or None if none keeps 2 cm³.

    The targets are tried in reverse alphabetical order, so that PTV70 comes before PTV56.
    """
    spacing_mm = get_spacing_zyx(body)
    inner_fov = erode(get_mask_array(fov), _FOV_MARGIN_MM, spacing_mm)
    allowed_mask = inner_fov & erode(get_mask_array(body), _SKIN_MARGIN_MM, spacing_mm)
    targets = [structure for structure in structure_set.structures if structure.is_target]
    for target in sorted(targets, key=lambda structure: structure.name, reverse=True):
        cropped_target = _crop_target(target, allowed_mask, body)
        if cropped_target:
            return cropped_target
    return None


def choose_gantry_angles(target: Structure, body: sitk.Image) -> list[float]:
    """Return three anterior angles, rotated towards the target's side by about 1° per mm of its lateral offset."""
    body_slab = crop_image(body, (target.box[0], slice(None), slice(None)))
    offset_mm = _find_centroid_x_mm(target.to_cropped_image(body)) - _find_centroid_x_mm(body_slab)
    central_deg = float(np.clip(round(offset_mm, -1), -_MAX_CENTRAL_GANTRY_DEG, _MAX_CENTRAL_GANTRY_DEG))
    return [central_deg + offset_deg for offset_deg in _GANTRY_OFFSETS_DEG]


def remove_shadowed_voxels(target: Structure, plan: Plan, body: sitk.Image, fov: sitk.Image) -> Structure | None:
    """Return the part of `target` that every beam reaches without passing near tissue outside `fov`.

    The result is None if that part is under 2 cm³.
    """
    tissue_outside_fov = get_mask_array(body) & ~get_mask_array(fov)
    obstacles = dilate(tissue_outside_fov, _BEAM_CLEARANCE_MM, get_spacing_zyx(body)).view("u1")
    is_reached = get_mask_array(target.to_image(body)).copy()
    identity_lookup_table = np.arange(2)
    for beam in plan.beams:
        starts = np.argwhere(is_reached).astype(float, order="C")
        upstream_step = points_to_indices(body, body.GetOrigin() + _RAY_STEP_MM * beam.compute_axes()[2])
        rays = RayBundle(starts, np.tile(upstream_step, (len(starts), 1)), np.full(len(starts), _RAY_STEP_COUNT))
        is_reached[is_reached] = rays.compute_sums(obstacles, identity_lookup_table) == 0
    return _crop_target(target, is_reached, body)


def _crop_target(target: Structure, allowed_mask: np.ndarray, grid: sitk.Image) -> Structure | None:
    mask = get_mask_array(target.to_image(grid)) & allowed_mask
    if mask.sum() * get_voxel_volume_cc(grid) < _MIN_TARGET_CC:
        return None
    box = find_bounding_box(mask)
    return Structure(target.name, box, mask[box])


def _find_centroid_x_mm(mask: sitk.Image) -> np.float64:
    return indices_to_points(mask, np.argwhere(get_mask_array(mask)).mean(axis=0))[0]
