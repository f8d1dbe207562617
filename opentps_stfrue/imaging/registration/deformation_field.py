"""The deformation between the planning CT and a daily CT, constrained to keep bone rigid and not to fold.

A deformation folds where it maps two points to one. Its Jacobian determinant is then not positive.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation

from opentps_stfrue.imaging.arrays import find_bounding_box
from opentps_stfrue.imaging.grid import (
    crop_image,
    downsample_image,
    get_array_view,
    get_mask_array,
    get_spacing_zyx,
    indices_to_points,
    points_to_indices,
    resample_image,
)
from opentps_stfrue.imaging.registration.deformable import create_displacement_transform, register_demons

_LEVELS = ((12.0, 30), (6.0, 30), (3.0, 20))
"""The voxel size in mm and the number of iterations of each resolution level."""

_BODY_MARGIN_MM = 15
_MAX_UNFOLDING_ITERATIONS = 10

_BONE_SEGMENT_MM = 40.0
"""A connected skeleton still bends, so it is rigid only in segments of this length along z."""

_BONE_INFLUENCE_SIGMA_MM = 5


@dataclass(frozen=True)
class DeformationField:
    """The displacement from each daily point to its position at planning.

    Attributes:
        grid: A downsampled part of the planning CT's grid. Its voxels are called cells.
        displacement_mm: [z, y, x, 3], with the components along the patient's x, y and z.
    """

    grid: sitk.Image
    displacement_mm: np.ndarray

    @classmethod
    def from_images(cls, planning_ct: sitk.Image, daily_ct: sitk.Image, bone: sitk.Image, fov: sitk.Image) -> Self:
        """Register the CTs around the tissue in `fov`. All images share a grid, and `bone` is a planning mask."""
        finest_spacing_mm, _ = _LEVELS[-1]
        margin_voxels = _BODY_MARGIN_MM / get_spacing_zyx(daily_ct)
        box = find_bounding_box(get_mask_array(fov) & (get_array_view(daily_ct) > -500), margin_voxels)
        cropped_daily_ct = crop_image(daily_ct, box)
        field_mm = register_demons(planning_ct, cropped_daily_ct, _LEVELS)
        grid = downsample_image(cropped_daily_ct, finest_spacing_mm)
        coarse_bone = downsample_image(bone, finest_spacing_mm)
        daily_bone_fractions = resample_image(coarse_bone, grid, 0, create_displacement_transform(field_mm))
        return cls(grid, sitk.GetArrayFromImage(field_mm)).regularise(get_array_view(daily_bone_fractions) > 0.5)

    def regularise(self, bone: np.ndarray) -> Self:
        """Return a field that is rigid in the cells of the mask `bone`, and smoothed elsewhere around any fold."""
        displacement_mm = _make_bone_rigid(
            self.displacement_mm, self.get_cell_centres_mm(), bone, get_spacing_zyx(self.grid)
        )
        for _ in range(_MAX_UNFOLDING_ITERATIONS):
            is_folded = replace(self, displacement_mm=displacement_mm).compute_jacobian_determinant() <= 0
            if not is_folded.any():
                break
            is_near_fold = ndimage.binary_dilation(is_folded, iterations=2) & ~bone
            displacement_mm[is_near_fold] = ndimage.gaussian_filter(displacement_mm, (1, 1, 1, 0))[is_near_fold]
        return replace(self, displacement_mm=displacement_mm)

    def compute_jacobian_determinant(self) -> np.ndarray:
        """Return, for each cell, the ratio of its tissue's planning volume to its daily volume."""
        planning_indices = points_to_indices(self.grid, self.get_cell_centres_mm() + self.displacement_mm).astype("f4")
        return np.linalg.det(np.stack(np.gradient(planning_indices, axis=(0, 1, 2)), axis=-1))

    def get_cell_centres_mm(self) -> np.ndarray:
        """Return the patient coordinates of the cells, as [z, y, x, 3]."""
        return indices_to_points(self.grid, np.moveaxis(np.indices(self.displacement_mm.shape[:3]), 0, -1))

    def to_image(self) -> sitk.Image:
        """Return the displacements as a vector image on `grid`."""
        image = sitk.GetImageFromArray(self.displacement_mm, isVector=True)
        image.CopyInformation(self.grid)
        return image


def _make_bone_rigid(
    displacement_mm: np.ndarray, positions_mm: np.ndarray, bone: np.ndarray, spacing_mm: np.ndarray
) -> np.ndarray:
    """Replace the displacement of each bone segment by the nearest rigid motion, and make adjacent tissue follow."""
    correction_mm = np.zeros_like(displacement_mm)
    slices_per_segment = max(round(_BONE_SEGMENT_MM / spacing_mm[0]), 1)
    for start in range(0, len(bone), slices_per_segment):
        slab = slice(start, start + slices_per_segment)
        labels, _ = ndimage.label(bone[slab])
        for segment in ndimage.value_indices(labels, ignore_value=0).values():
            # Both are relative to the segment's mean, whose translation needs no correction.
            offsets_mm = positions_mm[slab][segment] - positions_mm[slab][segment].mean(axis=0)
            shifts_mm = displacement_mm[slab][segment] - displacement_mm[slab][segment].mean(axis=0)
            rotated_mm = offsets_mm
            if np.linalg.matrix_rank(offsets_mm, 1e-3) > 1:  # Collinear points do not determine a rotation.
                rotated_mm = Rotation.align_vectors(offsets_mm + shifts_mm, offsets_mm)[0].apply(offsets_mm)
            correction_mm[slab][segment] = rotated_mm - offsets_mm - shifts_mm
    sigma = _BONE_INFLUENCE_SIGMA_MM / spacing_mm
    bone_weights = ndimage.gaussian_filter(1.0 * bone, sigma).clip(0.2)
    tissue_correction_mm = ndimage.gaussian_filter(correction_mm, (*sigma, 0)) / bone_weights[..., None]
    return displacement_mm + np.where(bone[..., None], correction_mm, tissue_correction_mm)
