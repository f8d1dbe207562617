"""Moving structures rigidly with the patient, each by the motion that fits its own surroundings.

A motion is a 4 × 4 matrix from planning points to daily points. The daily images are already aligned by the treatment
match (the registration by which the patient was positioned), so the identity means that the match put a structure
exactly where it was planned.
"""

from dataclasses import dataclass, replace
from functools import cached_property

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
)
from opentps_stfrue.imaging.registration.deformable import register_demons
from opentps_stfrue.imaging.registration.local_rigid import LocalRegistration, RigidFit
from opentps_stfrue.imaging.registration.transforms import transform_points
from opentps_stfrue.imaging.structures.model import PartialVolumeMask, PropagationMethod, Structure

_MIN_MOTION_MM = 0.5
"""A smaller motion is within the error of the registration, and is not applied to the estimate."""

# A second fit is preferred if its loss is below the first ratio of the first fit's. Below the second ratio, the first
# fit is not even kept as a candidate.
_BETTER_LOSS_RATIO = 0.9
_DECISIVE_LOSS_RATIO = 0.7

_DEMONS_LEVELS = ((12.0, 20), (6.0, 20))
"""The voxel size in mm and the number of iterations of each resolution level."""

_BODY_MARGIN_MM = 15

_DEFORMATION_GAIN = 2.0
"""A smoothed deformation recovers only about half of how uniform tissue departs from a rigid motion."""

# Each 2 mm of deformation adds one standard error of the rigid fit to the candidate positions, up to two.
_DEFORMATION_PER_STANDARD_ERROR_MM = 2.0
_MAX_STANDARD_ERRORS = 2.0


@dataclass(frozen=True)
class DailyAnatomy:
    """The images that determine where the structures lie on a treatment day, on the planning CT's grid.

    Attributes:
        planning: The planning CT.
        planning_body: The body mask of the planning CT.
        reference: The planning CT, moved by `reference_motion`.
        reference_motion: The set-up error with which the synthetic CT was made.
        sct: The synthetic CT.
        body: The body mask of the synthetic CT.
        fov: The mask of the CBCT's field of view.
        cbct: The CBCT on its own grid, with the 4 × 4 matrix from planning points to its points.
    """

    planning: sitk.Image
    planning_body: sitk.Image
    reference: sitk.Image
    reference_motion: np.ndarray
    sct: sitk.Image
    body: sitk.Image
    fov: sitk.Image
    cbct: tuple[sitk.Image, np.ndarray] | None = None


class RigidPropagation:
    """Moves the structures of one treatment day."""

    def __init__(self, anatomy: DailyAnatomy) -> None:
        self._anatomy = anatomy
        self._registration = LocalRegistration(
            anatomy.planning, anatomy.planning_body, anatomy.sct, anatomy.body & anatomy.fov
        )
        interior_cells = self._registration.get_interior_cells()
        self._patient_motion = self._registration.fit(interior_cells, anatomy.reference_motion).matrix

    def propagate_structure(self, structure: Structure) -> Structure:
        """Return `structure` at its daily position, with the other positions that the images support as candidates."""
        grid = self._anatomy.planning
        subsample = structure.subsample()
        points_mm = indices_to_points(grid, subsample.get_indices())
        best_fit, *other_fits = self._fit_plausible_motions(points_mm)
        rigid_mm = transform_points(best_fit.matrix, points_mm)
        deformed_mm = rigid_mm + _DEFORMATION_GAIN * (self._deform_points(points_mm) - rigid_mm)
        candidates_mm = [transform_points(fit.matrix, points_mm) for fit in other_fits]
        # Tissue that visibly deforms has also moved in the direction that the images do not determine.
        rms_deformation_mm = np.sqrt(np.square(deformed_mm - rigid_mm).sum(axis=1).mean())
        standard_error_count = min(rms_deformation_mm / _DEFORMATION_PER_STANDARD_ERROR_MM, _MAX_STANDARD_ERRORS)
        offset_mm = best_fit.error_mm * standard_error_count
        candidates_mm += [deformed_mm - offset_mm, deformed_mm + offset_mm]
        candidates = tuple(
            subsample.copy_with_indices(points_to_indices(grid, moved_mm), grid) for moved_mm in candidates_mm
        )
        motion = _ignore_small_motion(best_fit.matrix, points_mm)
        return replace(move_structure(structure, motion, grid), candidates=candidates)

    def propagate_density_override(self, structure: Structure) -> Structure:
        """Return the structure of a density override at its daily position, including its partial volume mask."""
        if structure.partial_volume is None or not structure.voxel_count:
            return structure
        grid = self._anatomy.planning
        points_mm = indices_to_points(grid, structure.subsample().get_indices())
        motion = _ignore_small_motion(self._fit_plausible_motions(points_mm)[0].matrix, points_mm)
        if _is_identity(motion):
            return structure
        partial_volume = _move_partial_volume(structure.partial_volume, motion, grid)
        return replace(move_structure(structure, motion, grid), partial_volume=partial_volume)

    def _fit_plausible_motions(self, points_mm: np.ndarray) -> list[RigidFit]:
        """Return the plausible motions of the tissue around `points_mm`, the best first.

        One fit starts from the whole patient's motion. Another starts from the treatment match, because a
        soft-tissue match can be right for the target while the skeleton lies elsewhere.
        """
        cells = self._registration.find_surrounding_cells(points_mm)
        patient_fit = self._registration.fit(cells, self._patient_motion)
        if _is_identity(self._anatomy.reference_motion) or np.isinf(patient_fit.loss):
            return [patient_fit]
        match_fit = self._registration.fit(cells, np.eye(4))
        if match_fit.loss >= _BETTER_LOSS_RATIO * patient_fit.loss:
            return [patient_fit]
        if match_fit.loss >= _DECISIVE_LOSS_RATIO * patient_fit.loss:
            return [match_fit, patient_fit]
        return [match_fit]

    def _deform_points(self, points_mm: np.ndarray) -> np.ndarray:
        """Map planning points by a deformable registration: tissue that bends or shrinks has no rigid motion."""
        moved_mm = transform_points(self._anatomy.reference_motion, points_mm)
        indices = points_to_indices(self._field_mm, moved_mm).T
        components = np.moveaxis(get_array_view(self._field_mm), -1, 0)
        return moved_mm + np.column_stack(
            [ndimage.map_coordinates(values, indices, order=1, mode="nearest") for values in components]
        )

    @cached_property
    def _field_mm(self) -> sitk.Image:
        """The displacement field from the reference CT to the synthetic CT."""
        anatomy = self._anatomy
        margin_voxels = _BODY_MARGIN_MM / get_spacing_zyx(anatomy.sct)
        box = find_bounding_box(get_mask_array(anatomy.fov) & get_mask_array(anatomy.body), margin_voxels)
        return register_demons(anatomy.sct, crop_image(anatomy.reference, box), _DEMONS_LEVELS)


def move_structure(structure: Structure, matrix: np.ndarray, grid: sitk.Image) -> Structure:
    """Apply the motion `matrix` to a nonempty structure. The part that leaves `grid` counts as outside the image."""
    if _is_identity(matrix):
        return replace(structure, propagation_method=PropagationMethod.RIGID)
    points_mm = indices_to_points(grid, structure.get_indices())
    moved_mm = transform_points(matrix, points_mm)

    mask_corner = np.array([axis_range.start for axis_range in structure.box])
    moved_volume = _move_partial_volume(PartialVolumeMask(mask_corner, structure.mask), matrix, grid)
    corner = moved_volume.corner
    fractions = moved_volume.volume_fractions
    start = corner.clip(0, get_shape_zyx(grid))
    stop = (corner + fractions.shape).clip(0, get_shape_zyx(grid))
    threshold = min(0.5, fractions.max())  # A structure of one voxel must not vanish.
    return replace(
        structure.copy_with_indices(points_to_indices(grid, moved_mm), grid),
        box=tuple(map(slice, start.tolist(), stop.tolist())),
        mask=(fractions >= threshold)[tuple(map(slice, start - corner, stop - corner))],
        propagation_method=PropagationMethod.RIGID,
        shift_mm=tuple((moved_mm - points_mm).mean(axis=0).tolist()),
    )


def _is_identity(matrix: np.ndarray) -> bool:
    return np.array_equal(matrix, np.eye(4))


def _ignore_small_motion(matrix: np.ndarray, points_mm: np.ndarray) -> np.ndarray:
    """Return `matrix`, or the identity if it moves all of `points_mm` by less than the registration's error."""
    distances_mm = np.linalg.norm(transform_points(matrix, points_mm) - points_mm, axis=1)
    return np.eye(4) if distances_mm.max() < _MIN_MOTION_MM else matrix


def _move_partial_volume(partial_volume: PartialVolumeMask, matrix: np.ndarray, grid: sitk.Image) -> PartialVolumeMask:
    """Apply the motion `matrix` to a partial volume mask on `grid`, with linear interpolation."""

    def move_indices(indices: np.ndarray, motion: np.ndarray) -> np.ndarray:
        return points_to_indices(grid, transform_points(motion, indices_to_points(grid, indices)))

    corner = partial_volume.corner
    fractions = partial_volume.volume_fractions
    box_corners = corner + np.indices((2, 2, 2)).reshape(3, -1).T * (np.array(fractions.shape) - 1)
    moved_corners = move_indices(box_corners, matrix)
    new_corner = np.floor(moved_corners.min(axis=0)).astype(int)
    new_shape = np.ceil(moved_corners.max(axis=0)).astype(int) + 1 - new_corner
    # The positions in `fractions` of the new box's first voxel, and of its neighbour along each axis.
    basis = move_indices(new_corner + np.vstack([np.zeros(3), np.eye(3)]), np.linalg.inv(matrix)) - corner
    moved_fractions = ndimage.affine_transform(
        fractions.astype("f4"), (basis[1:] - basis[0]).T, basis[0], tuple(new_shape), order=1, mode="grid-constant"
    )
    return PartialVolumeMask(new_corner, moved_fractions)
