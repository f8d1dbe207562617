"""Transferring structures from the planning CT to the daily anatomy, by deformation or from contours on the CBCT."""

from dataclasses import replace

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from opentps_stfrue.imaging.arrays import find_bounding_box
from opentps_stfrue.imaging.grid import (
    crop_image,
    get_array_view,
    get_mask_array,
    get_shape_zyx,
    get_spacing_zyx,
    indices_to_points,
    points_to_indices,
    resample_image,
)
from opentps_stfrue.imaging.registration.deformable import warp_mask
from opentps_stfrue.imaging.registration.deformation_field import DeformationField
from opentps_stfrue.imaging.structures.model import PropagationMethod, Structure

_INVERSION_ITERATIONS = 12


def deform_structure(
    deformation: DeformationField, structure: Structure, grid: sitk.Image, jacobian_determinant: np.ndarray
) -> Structure | None:
    """Return `structure` in the daily anatomy, or None if `deformation` folds within it or makes it empty.

    Args:
        deformation: The field from daily points to planning points.
        structure: A nonempty structure of the planning CT.
        grid: The grid of `structure`.
        jacobian_determinant: The result of `deformation.compute_jacobian_determinant`, which all structures share.
    """
    planning_mask = structure.to_image(grid)
    margin_voxels = 1 + np.abs(deformation.displacement_mm).max() / get_spacing_zyx(grid)
    box = find_bounding_box(get_mask_array(planning_mask), margin_voxels)
    daily_mask = warp_mask(crop_image(planning_mask, box), deformation.to_image())
    if not get_mask_array(daily_mask).any():
        return None
    if (jacobian_determinant[get_mask_array(resample_image(daily_mask, deformation.grid))] <= 0).any():
        return None
    sample_indices = structure.sample_indices
    if sample_indices is not None:
        sample_indices = _deform_samples(deformation, sample_indices, grid, jacobian_determinant)
    return replace(
        structure,
        box=box,
        mask=get_mask_array(daily_mask),
        sample_indices=sample_indices,
        propagation_method=PropagationMethod.DEFORMED,
    )


def _deform_samples(
    deformation: DeformationField, sample_indices: np.ndarray, grid: sitk.Image, jacobian_determinant: np.ndarray
) -> np.ndarray:
    """Return the daily indices of planning samples.

    Each sample must still represent the same volume, so some are dropped where tissue shrank, and some are repeated
    where it grew.
    """

    def interpolate_cells(values: np.ndarray, points_mm: np.ndarray, fill_value: float) -> np.ndarray:
        indices = points_to_indices(deformation.grid, points_mm).T
        return ndimage.map_coordinates(values, indices, order=1, cval=fill_value)

    # Invert the field by fixed-point iteration. Halved steps converge even where tissue is compressed to a third.
    planning_mm = indices_to_points(grid, sample_indices)
    daily_mm = planning_mm
    for _ in range(_INVERSION_ITERATIONS):
        components_mm = [interpolate_cells(deformation.displacement_mm[..., axis], daily_mm, 0) for axis in range(3)]
        daily_mm = (daily_mm + planning_mm - np.column_stack(components_mm)) / 2
    cumulative_volumes = np.cumsum(1 / interpolate_cells(jacobian_determinant, daily_mm, 1).clip(0.2, 5))
    resampled_mm = daily_mm[np.searchsorted(cumulative_volumes, np.arange(0.5, cumulative_volumes[-1]))]
    return points_to_indices(grid, resampled_mm).clip(0, get_shape_zyx(grid) - 1)


def replace_with_cbct_mask(
    planning_structure: Structure, cbct_mask: sitk.Image, planning_to_cbct: sitk.Transform, fov: sitk.Image
) -> Structure:
    """Return the structure with the shape of `cbct_mask`, continued by its planning shape outside the mask `fov`.

    `cbct_mask` is on the CBCT's grid. `planning_structure`, `fov` and the result are on the planning CT's grid.
    """
    volume_fractions = resample_image(sitk.Cast(cbct_mask, sitk.sitkFloat32), fov, 0, planning_to_cbct)
    outside_fov_part = get_mask_array(planning_structure.to_image(fov)) & ~get_mask_array(fov)
    mask = (get_array_view(volume_fractions) > 0.5) | outside_fov_part
    box = find_bounding_box(mask) if mask.any() else planning_structure.box
    return replace(
        planning_structure,
        box=box,
        mask=mask[box],
        sample_indices=None,
        voxels_per_sample=1.0,
        propagation_method=PropagationMethod.DRAWN_ON_CBCT,
    )
