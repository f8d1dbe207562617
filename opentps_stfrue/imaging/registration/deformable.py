"""Deformable registration of a CT to a shading-corrected CBCT, and resampling through a displacement field.

A displacement field is a vector image in mm. It points from each point of the warped image to the point of the source
image that supplies its value.
"""

from collections.abc import Sequence

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.imaging.arrays import AIR_HU, Box, find_bounding_box
from opentps_stfrue.imaging.extrapolation import extrapolate_smoothly
from opentps_stfrue.imaging.grid import (
    clip_image,
    create_image_like,
    crop_image,
    downsample_image,
    get_array_view,
    get_spacing_zyx,
    resample_image,
)
from opentps_stfrue.imaging.morphology import dilate, erode, fill_holes, get_in_plane_spacing
from opentps_stfrue.runtime.parallel import map_in_threads

_INITIAL_LEVELS = ((12.0, 30), (6.0, 6))
"""The voxel size in mm and the number of iterations of each resolution level."""

_REFINEMENT_LEVELS = ((6.0, 10), (3.0, 5))

_EXTRAPOLATION_SCALE_MM = 28.0
_CONTINUATION_MM = 80.0
"""An extrapolated field has faded within this distance of the field of view."""

_RIM_MM = 8.0
_SKIN_MARGIN_MM = 3.0
"""The field is measured inside the body and this far outside it. Air has no detail to register."""

_WINDOW_HU = (-400.0, 600.0)
"""Gas differs between days and metal causes streaks, so neither may have more contrast than skin and bone."""

_MIN_DIFFERENCE_HU = 30
"""Smaller differences are noise and shading."""

_FIELD_SIGMA_MM = 3.0


def deform_ct_to_cbct(ct: sitk.Image, cbct_hu: np.ndarray, fov: np.ndarray, box: Box) -> np.ndarray:
    """Deform `ct` to the anatomy of a CBCT, and continue the deformation outside its field of view until it fades.

    Args:
        ct: The CT.
        cbct_hu: The shading-corrected CBCT in `box`, with the values of `ct` outside `fov`.
        fov: The mask of the CBCT's field of view, on the grid of `ct`.
        box: The part of that grid in which the two scans are compared.

    Returns:
        The voxels of the deformed CT.
    """
    cbct = create_image_like(cbct_hu, crop_image(ct, box))
    compared = np.zeros_like(fov)
    compared[box] = fov[box]
    outer_box = find_bounding_box(compared, _CONTINUATION_MM / get_spacing_zyx(ct))
    outer_ct = crop_image(ct, outer_box)
    finest_spacing_mm, _ = _REFINEMENT_LEVELS[-1]
    grid = downsample_image(outer_ct, finest_spacing_mm)
    spacing_mm = get_spacing_zyx(grid)
    in_fov = get_array_view(downsample_image(create_image_like(compared[outer_box], outer_ct), finest_spacing_mm)) > 0.5
    is_known = in_fov & dilate(fill_holes(get_array_view(grid) > _WINDOW_HU[0]), _SKIN_MARGIN_MM, spacing_mm)

    # The undeformed CT outside `fov` holds the first field back, so its rim is extrapolated too.
    is_inner = is_known & erode(in_fov, _RIM_MM, get_in_plane_spacing(spacing_mm))
    field_mm = _extrapolate_field(register_demons(ct, cbct, _INITIAL_LEVELS), is_inner, is_inner, grid)
    continued_hu = get_array_view(resample_image(ct, cbct, None, create_displacement_transform(field_mm)))
    cbct = create_image_like(np.where(fov[box], cbct_hu, continued_hu), cbct)
    field_mm = _extrapolate_field(register_demons(ct, cbct, _REFINEMENT_LEVELS, field_mm), is_known, in_fov, grid)
    deformed_hu = get_array_view(ct).copy()
    deformed_hu[outer_box] = np.rint(get_array_view(warp_ct(outer_ct, field_mm)))
    return deformed_hu


def _extrapolate_field(field_mm: sitk.Image, is_known: np.ndarray, is_kept: np.ndarray, grid: sitk.Image) -> sitk.Image:
    """Resample `field_mm` to `grid`, and extrapolate it from the mask `is_known` to all that is outside `is_kept`."""
    components_mm = np.moveaxis(get_array_view(resample_image(field_mm, grid, None)), -1, 0)
    level_count = round(np.log2(_EXTRAPOLATION_SCALE_MM / get_spacing_zyx(grid).mean()))
    extrapolated_mm = map_in_threads(
        lambda values: np.where(is_kept, values, extrapolate_smoothly(values, is_known, level_count)), components_mm
    )
    field_mm = sitk.GetImageFromArray(np.stack(extrapolated_mm, -1), isVector=True)
    field_mm.CopyInformation(grid)
    return field_mm


def register_demons(
    ct: sitk.Image, cbct: sitk.Image, levels: Sequence[tuple[float, int]], field_mm: sitk.Image | None = None
) -> sitk.Image:
    """Return the displacement field from `cbct` to `ct`, by symmetric-forces demons that start from `field_mm`.

    `levels` holds the voxel size in mm and the number of iterations, from coarse to fine. The field is on the grid of
    `cbct`, downsampled to the last level.
    """
    fixed = clip_image(cbct, *_WINDOW_HU)
    moving = clip_image(resample_image(ct, cbct), *_WINDOW_HU)
    solver = sitk.FastSymmetricForcesDemonsRegistrationFilter()
    solver.SetMaximumRMSError(0)
    solver.SetIntensityDifferenceThreshold(_MIN_DIFFERENCE_HU)
    for spacing_mm, iteration_count in levels:
        coarse_fixed = downsample_image(fixed, spacing_mm)
        coarse_moving = downsample_image(moving, spacing_mm)
        solver.SetNumberOfIterations(iteration_count)
        solver.SetStandardDeviations([max(_FIELD_SIGMA_MM / voxel_mm, 0.8) for voxel_mm in coarse_fixed.GetSpacing()])
        if field_mm is None:
            field_mm = solver.Execute(coarse_fixed, coarse_moving)
        else:
            field_mm = solver.Execute(coarse_fixed, coarse_moving, resample_image(field_mm, coarse_fixed, None))
    return field_mm


def create_displacement_transform(field_mm: sitk.Image) -> sitk.DisplacementFieldTransform:
    """Return the transform of a copy of `field_mm`, because SimpleITK empties the image that it receives."""
    return sitk.DisplacementFieldTransform(sitk.Image(field_mm))


def warp_ct(ct: sitk.Image, field_mm: sitk.Image, grid: sitk.Image | None = None) -> sitk.Image:
    """Resample `ct` through the displacement field `field_mm`, to `grid` or by default to its own grid."""
    return transform_ct(ct, create_displacement_transform(field_mm), grid)


def transform_ct(ct: sitk.Image, transform: sitk.Transform, grid: sitk.Image | None = None) -> sitk.Image:
    """Resample `ct` through `transform`, to `grid` or by default to its own grid, repeating the voxels at its edge.

    Pixels larger than 1.5 mm are interpolated with B-splines, because linear interpolation would blur bone.
    """
    interpolator = sitk.sitkBSpline if ct.GetSpacing()[0] > 1.5 else sitk.sitkLinear
    grid = ct if grid is None else grid
    return clip_image(sitk.Resample(ct, grid, transform, interpolator, useNearestNeighborExtrapolator=True), AIR_HU)


def warp_mask(mask: sitk.Image, field_mm: sitk.Image) -> sitk.Image:
    """Resample `mask` linearly through the displacement field `field_mm`, and threshold it at 0.5."""
    return resample_image(sitk.Cast(mask, sitk.sitkFloat32), mask, 0, create_displacement_transform(field_mm)) > 0.5
