"""The rigid motion of one region between the planning CT and the synthetic CT, which share a grid.

Both CTs are downsampled to cells of about 3 mm. A motion is a 4 × 4 matrix from planning points to daily points. The
fit has six parameters: a rotation vector in radians about the region's centre, and a shift in mm.
"""

from dataclasses import dataclass, field

import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation

from opentps_stfrue.imaging.arrays import AIR_HU
from opentps_stfrue.imaging.grid import (
    clip_image,
    downsample_image,
    get_array_view,
    get_spacing_zyx,
    indices_to_points,
    points_to_indices,
)
from opentps_stfrue.imaging.morphology import dilate, erode
from opentps_stfrue.imaging.registration.transforms import create_motion_matrix, transform_points

_CELL_MM = 3.0
_MAX_HU = 1500
_SATURATION_HU = 300.0

_MIN_SIGMA_CELLS = 0.8
"""With less smoothing, interpolation between coarse voxels biases the fit by up to a fifth of a voxel."""

_LEVELS = ((5.0, 60.0), (2.0, 30.0))
"""The Gaussian smoothing in mm and the scale of the Cauchy loss in HU, from coarse to fine."""

_SURROUNDINGS_MM = 12.0

_SKIN_DEPTH_MM = 6.0
"""Weight change moves the skin and not the structure, so the skin is excluded from the fit."""

_MIN_POINT_COUNT = 60
_MAX_POINT_COUNT = 4000
_MAX_ITERATIONS = 25
_CONVERGED_STEP_MM = 0.03

_LEVER_ARM_MM = 50
"""How far a rotation of one radian moves a typical point."""

# The noise model: each 500 mm³ of the region gives one independent residual, with a standard deviation of 30 HU.
_NOISE_HU = 30.0
_CORRELATION_VOLUME_MM3 = 500.0

_PRIOR_PRECISION = np.diag([np.radians(2.0) ** -2] * 3 + [3.0**-2] * 3)
"""A Gaussian prior of 2° and 3 mm. A parameter that the images do not determine stays at its initial value."""


@dataclass(frozen=True)
class RigidFit:
    """The motion of a region.

    Attributes:
        matrix: 4 × 4, from planning points to daily points.
        loss: The mean loss, which is infinite without image data.
        error_mm: One standard error of the shift, as a vector along the direction that the images determine least.
    """

    matrix: np.ndarray
    loss: float
    error_mm: np.ndarray = field(default_factory=lambda: np.zeros(3))


class LocalRegistration:
    """Fits rigid motions to regions by regularised, robust least squares on the HU of both CTs."""

    def __init__(
        self, planning: sitk.Image, planning_body: sitk.Image, daily: sitk.Image, daily_region: sitk.Image
    ) -> None:
        """Prepare both CTs. `daily_region` is the part of the daily body that the CBCT shows."""
        coarse_planning = downsample_image(clip_image(planning, AIR_HU, _MAX_HU), _CELL_MM)
        coarse_daily = downsample_image(clip_image(daily, AIR_HU, _MAX_HU), _CELL_MM)
        self._grid = coarse_planning
        self._spacing_mm = get_spacing_zyx(self._grid)
        coarse_body = get_array_view(downsample_image(planning_body, _CELL_MM)) > 0.5
        self._interior = erode(coarse_body, _SKIN_DEPTH_MM, self._spacing_mm)
        self._visible = get_array_view(downsample_image(daily_region, _CELL_MM)) > 0.99
        self._smoothed_pairs = [
            (self._smooth_image(coarse_planning, sigma_mm), self._smooth_image(coarse_daily, sigma_mm))
            for sigma_mm, _ in _LEVELS
        ]

    def get_interior_cells(self) -> np.ndarray:
        """Return the [z, y, x] indices of the cells of the whole body, without its skin."""
        return np.argwhere(self._interior)

    def find_surrounding_cells(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the [z, y, x] indices of the interior cells within 12 mm of the patient points `points_mm`."""
        max_index = np.array(self._interior.shape) - 1
        indices = np.rint(points_to_indices(self._grid, points_mm)).astype(int).clip(0, max_index)
        margin = np.ceil(_SURROUNDINGS_MM / self._spacing_mm).astype(int)
        start = np.maximum(indices.min(axis=0) - margin, 0)
        stop = indices.max(axis=0) + margin + 1
        interior = self._interior[tuple(map(slice, start, stop))]
        region = np.zeros_like(interior)
        region[tuple((indices - start).T)] = True
        return np.argwhere(dilate(region, _SURROUNDINGS_MM, self._spacing_mm) & interior) + start

    def fit(self, cells: np.ndarray, initial: np.ndarray) -> RigidFit:
        """Fit the motion of the planning `cells` by Gauss–Newton steps, starting from the 4 × 4 matrix `initial`."""
        cells = cells[self._is_visible(transform_points(initial, indices_to_points(self._grid, cells)))]
        if len(cells) < _MIN_POINT_COUNT:
            return RigidFit(initial, np.inf)
        independent_count = len(cells) * self._spacing_mm.prod() / _CORRELATION_VOLUME_MM3
        cells = cells[np.sort(np.random.default_rng(0).permutation(len(cells))[:_MAX_POINT_COUNT])]
        points_mm = indices_to_points(self._grid, cells)
        centre_mm = points_mm.mean(axis=0)
        parameters = np.zeros(6)
        for (planning_hu, daily_hu), (_, scale_hu) in zip(self._smoothed_pairs, _LEVELS, strict=True):
            gradient = self._compute_gradient(planning_hu, cells)
            jacobian = np.column_stack([np.cross(points_mm - centre_mm, gradient), gradient])
            for _ in range(_MAX_ITERATIONS):
                moved_mm = transform_points(initial @ _parameters_to_matrix(parameters, centre_mm), points_mm)
                is_visible = self._is_visible(moved_mm)
                if is_visible.sum() < _MIN_POINT_COUNT / 2:
                    return RigidFit(initial, np.inf)
                moved_indices = points_to_indices(self._grid, moved_mm).T
                sampled_hu = ndimage.map_coordinates(daily_hu, moved_indices, order=1, mode="nearest")
                residual_hu = _saturate_hu(planning_hu[tuple(cells.T)]) - _saturate_hu(sampled_hu)
                residual_hu -= np.median(residual_hu[is_visible])
                cauchy_weights = is_visible / (1 + (residual_hu / scale_hu) ** 2)
                weights = cauchy_weights * independent_count / (len(cells) * _NOISE_HU**2)
                precision = (jacobian.T * weights) @ jacobian + _PRIOR_PRECISION
                step = np.linalg.solve(precision, jacobian.T @ (weights * residual_hu) - _PRIOR_PRECISION @ parameters)
                parameters += step
                if np.linalg.norm(step[3:]) + _LEVER_ARM_MM * np.linalg.norm(step[:3]) < _CONVERGED_STEP_MM:
                    break
        loss = float(np.log1p((residual_hu[is_visible] / scale_hu) ** 2).mean())
        shift_variances, principal_axes = np.linalg.eigh(np.linalg.inv(precision)[3:, 3:])
        error_mm = np.sqrt(shift_variances[-1]) * principal_axes[:, -1]
        return RigidFit(initial @ _parameters_to_matrix(parameters, centre_mm), loss, error_mm)

    def _smooth_image(self, image: sitk.Image, sigma_mm: float) -> np.ndarray:
        sigma_cells = np.maximum(sigma_mm / self._spacing_mm, _MIN_SIGMA_CELLS)
        return ndimage.gaussian_filter(get_array_view(image), sigma_cells, truncate=3)

    def _is_visible(self, points_mm: np.ndarray) -> np.ndarray:
        """Return, for each daily point, whether the CBCT shows the body there."""
        return ndimage.map_coordinates(self._visible, points_to_indices(self._grid, points_mm).T, order=0)

    def _compute_gradient(self, hu: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Return the central differences at `cells`, in saturated HU per mm along the patient's x, y and z."""
        max_index = np.array(hu.shape) - 1
        differences = []
        for offset in np.eye(3, dtype=int):
            following_hu = hu[tuple(np.minimum(cells + offset, max_index).T)]
            preceding_hu = hu[tuple(np.maximum(cells - offset, 0).T)]
            differences.append(_saturate_hu(following_hu) - _saturate_hu(preceding_hu))
        index_per_mm = points_to_indices(self._grid, self._grid.GetOrigin() + np.eye(3))
        return np.column_stack(differences) / 2 @ index_per_mm.T


def _saturate_hu(hu: np.ndarray) -> np.ndarray:
    """Saturate the HU softly, so that the edges of fat, gas and bone have comparable contrast."""
    return _SATURATION_HU * np.tanh(hu / _SATURATION_HU)


def _parameters_to_matrix(parameters: np.ndarray, centre_mm: np.ndarray) -> np.ndarray:
    return create_motion_matrix(Rotation.from_rotvec(parameters[:3]).as_matrix(), parameters[3:], centre_mm)
