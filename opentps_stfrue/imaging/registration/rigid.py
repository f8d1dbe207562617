"""Rigid registration of a CBCT to its planning CT, by maximising their correlation.

The planning CT is the fixed image and the CBCT the moving image, so a transform maps planning points to CBCT points.
Both are downsampled to cells of about 3 mm and normalised: each cell's attenuation is divided by that of the
surrounding tissue, which removes the CBCT's shading.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation

from opentps_stfrue.imaging.arrays import AIR_HU, find_bounding_box
from opentps_stfrue.imaging.grid import (
    align_to_patient_axes,
    clip_image,
    create_image_like,
    downsample_image,
    get_array_view,
    get_spacing_zyx,
    indices_to_points,
    points_to_indices,
    resample_image,
)
from opentps_stfrue.imaging.morphology import dilate, erode
from opentps_stfrue.imaging.registration.transforms import (
    create_motion_matrix,
    create_rigid_transform,
    transform_points,
    transform_to_matrix,
)
from opentps_stfrue.runtime.parallel import map_in_threads, run_concurrently

_CELL_MM = 3.0
_SEARCH_CELL_MM = 6.0
_MAX_HU = 1500
_SHADING_SIGMA_MM = 15.0
_MASK_MARGIN_MM = 10.0
_SKIN_DEPTH_MM = 10.0

_NORMALISED_GAS = 0.8
"""The lower limit of a normalised image. Gas differs between days, so it gets little more contrast than fat."""

_LEVELS = ((5.0, 6000), (2.0, 25_000))
"""The Gaussian smoothing in mm and the number of compared points, from coarse to fine."""

_MIN_CORRELATION_GAIN = 0.02
"""Another peak replaces the one nearest to the treatment match only if its correlation is higher by this much."""

_LEVER_ARM_MM = 60.0
"""How far a rotation of one radian moves a typical point. It makes rotations and shifts comparable."""

_MAX_ITERATIONS = 60
_MAX_STEP_MM = 4
_CONVERGED_STEP_MM = 0.02


class NoOverlapError(ValueError):
    """The CBCT shows too little of the patient in the planning CT."""


@dataclass(frozen=True)
class _PreparedScan:
    """One scan on the grid of cells.

    Attributes:
        hu: The mean HU of each cell.
        mask: The cells that are used: the measured ones of a CBCT, or the body of a planning CT.
        normalised: The image without shading.
        smoothed: The normalised image at each level, by the level's smoothing in mm.
    """

    hu: sitk.Image
    mask: np.ndarray
    normalised: sitk.Image
    smoothed: dict[float, np.ndarray]

    @classmethod
    def from_image(cls, image: sitk.Image, create_mask: Callable[[sitk.Image], np.ndarray]) -> Self:
        """Prepare `image`. `create_mask` receives the grid of cells."""
        hu = downsample_image(clip_image(image, AIR_HU, _MAX_HU), _CELL_MM)
        mask = create_mask(hu)
        normalised = _remove_shading(hu, mask)
        smoothed = {
            sigma_mm: ndimage.gaussian_filter(get_array_view(normalised), sigma_mm / get_spacing_zyx(hu))
            for sigma_mm, _ in _LEVELS
        }
        return cls(hu, mask, normalised, smoothed)


@dataclass(frozen=True)
class _CorrelationPeak:
    """A local maximum of the correlation, which was computed over `cell_count` cells."""

    transform: sitk.Euler3DTransform
    correlation: float
    cell_count: int


class RigidRegistration:
    """Registers one CBCT to one planning CT. Each method raises `NoOverlapError` if the scans barely overlap."""

    def __init__(self, cbct: sitk.Image, signal: sitk.Image, planning: sitk.Image, body: sitk.Image) -> None:
        """Prepare both scans. `signal` is the mask of what `cbct` measured, and `body` a mask of the `planning` CT."""

        def create_measured_mask(grid: sitk.Image) -> np.ndarray:
            return erode(get_array_view(downsample_image(signal, _CELL_MM)) > 0.99, 6.0, get_spacing_zyx(grid))

        def create_body_mask(_: sitk.Image) -> np.ndarray:
            return get_array_view(downsample_image(body, _CELL_MM)) > 0.5

        self._moving, self._fixed = run_concurrently(
            lambda: _PreparedScan.from_image(cbct, create_measured_mask),
            lambda: _PreparedScan.from_image(planning, create_body_mask),
        )
        self._moving_mask = create_image_like(self._moving.mask, self._moving.hu)
        self._fixed_interior = erode(self._fixed.mask, _SKIN_DEPTH_MM, get_spacing_zyx(self._fixed.hu))

    def compute_overlap_centre_mm(self, transform: sitk.Transform) -> np.ndarray:
        """Return the centroid of the part of the planning body that the CBCT shows under `transform`."""
        overlap = self._fixed.mask & self._find_visible_cells(transform)
        return indices_to_points(self._fixed.hu, np.argwhere(overlap).mean(axis=0))

    def search_globally(self) -> sitk.Euler3DTransform:
        """Return the best match without an initial estimate.

        The body's outline and the inner anatomy each propose initial shifts, because either alone can be misleading.
        """
        shifts_mm = [
            *_propose_shifts(self._fixed.hu, self._moving.hu, self._moving_mask, AIR_HU),
            *_propose_shifts(self._fixed.normalised, self._moving.normalised, self._moving_mask, _NORMALISED_GAS),
        ]
        peaks = []
        for index, shift_mm in enumerate(shifts_mm):
            if all(np.linalg.norm(shift_mm - earlier_mm) > 2 * _SEARCH_CELL_MM for earlier_mm in shifts_mm[:index]):
                with suppress(NoOverlapError):
                    peaks.append(self._find_nearest_peak(sitk.Euler3DTransform((0, 0, 0), 0, 0, 0, shift_mm.tolist())))
        if not peaks:
            raise NoOverlapError
        return max(peaks, key=lambda peak: peak.correlation * np.sqrt(peak.cell_count)).transform

    def search_longitudinally(self, match: sitk.Transform) -> sitk.Euler3DTransform:
        """Return the best match near a treatment `match`, which may be on the wrong vertebra.

        The spine is periodic, so the nearest peak of correlation can be a false one. The other peaks within 40 mm along
        z are tried too, and one replaces the nearest only if it is clearly better.
        """
        nearest_peak = self._find_nearest_peak(match)
        peaks = [nearest_peak]
        for matrix in self._find_longitudinal_peaks(transform_to_matrix(nearest_peak.transform)):
            with suppress(NoOverlapError):
                peaks.append(self._find_nearest_peak(create_rigid_transform(matrix)))
        best_peak = max(peaks, key=lambda peak: peak.correlation)
        if best_peak.correlation > nearest_peak.correlation + _MIN_CORRELATION_GAIN:
            return best_peak.transform
        return nearest_peak.transform

    def refine(self, start: sitk.Transform, mask: sitk.Image | None = None) -> sitk.Euler3DTransform:
        """Return the match nearest to `start`: of all that both scans show, or of a planning `mask` with its margin."""
        if mask is None:
            return self._find_nearest_peak(start).transform
        mask_cells = get_array_view(downsample_image(mask, _CELL_MM)) > 0
        region = dilate(mask_cells, _MASK_MARGIN_MM, get_spacing_zyx(self._fixed.hu))
        return self._find_nearest_peak(start, region).transform

    def _find_longitudinal_peaks(self, matrix: np.ndarray) -> list[np.ndarray]:
        """Return `matrix` shifted along z to the two highest other peaks that reach 80% of its own correlation."""
        _, max_point_count = _LEVELS[0]
        finest_sigma_mm, _ = _LEVELS[-1]
        cells = np.argwhere(self._select_cells(create_rigid_transform(matrix), None))
        cells = cells[:: len(cells) // max_point_count + 1]
        points_mm = indices_to_points(self._fixed.hu, cells)
        offsets_mm = np.linspace(-40, 40, 33)
        matrices = [
            matrix @ transform_to_matrix(sitk.TranslationTransform(3, (0, 0, offset_mm))) for offset_mm in offsets_mm
        ]
        correlations = np.zeros(len(matrices))
        for index, shifted_matrix in enumerate(matrices):
            moving_indices = points_to_indices(self._moving_mask, transform_points(shifted_matrix, points_mm)).T
            is_visible = ndimage.map_coordinates(get_array_view(self._moving_mask), moving_indices, order=0) > 0
            fixed_values = self._fixed.smoothed[finest_sigma_mm][tuple(cells[is_visible].T)]
            moving_values = ndimage.map_coordinates(
                self._moving.smoothed[finest_sigma_mm], moving_indices[:, is_visible], order=1
            )
            if is_visible.mean() > 0.3 and min(fixed_values.std(), moving_values.std()) > 1e-4:
                correlations[index] = np.corrcoef(fixed_values, moving_values)[0, 1]
        is_peak = (correlations == ndimage.maximum_filter1d(correlations, 3)) & (np.abs(offsets_mm) > _SEARCH_CELL_MM)
        peak_indices = np.flatnonzero(is_peak & (correlations > 0.8 * correlations[len(matrices) // 2]))
        return [matrices[index] for index in peak_indices[np.argsort(-correlations[peak_indices])][:2]]

    def _find_nearest_peak(self, start: sitk.Transform, region: np.ndarray | None = None) -> _CorrelationPeak:
        """Maximise the correlation from `start`, on a random sample of cells at each level."""
        transform = create_rigid_transform(transform_to_matrix(start))
        for sigma_mm, point_count in _LEVELS:
            cells = np.argwhere(self._select_cells(transform, region))
            sampled_cells = cells[np.sort(np.random.default_rng(0).permutation(len(cells))[:point_count])]
            matrix, correlation = _maximise_correlation(
                points_mm=indices_to_points(self._fixed.hu, sampled_cells),
                fixed_values=self._fixed.smoothed[sigma_mm][tuple(sampled_cells.T)],
                moving=self._moving.smoothed[sigma_mm],
                moving_mask=self._moving_mask,
                matrix=transform_to_matrix(transform),
            )
            transform = create_rigid_transform(matrix)
        return _CorrelationPeak(transform, correlation, len(cells))

    def _select_cells(self, transform: sitk.Transform, region: np.ndarray | None) -> np.ndarray:
        """Return the mask of the visible fixed cells to match, within `region` if there is one.

        Otherwise the skin is excluded, because weight change moves it, unless the interior is small or uniform.
        """
        visible = self._find_visible_cells(transform)
        if region is not None:
            return visible & region
        interior = visible & self._fixed_interior
        return interior if interior.sum() > 1000 and get_array_view(self._fixed.hu)[interior].std() > 40 else visible

    def _find_visible_cells(self, transform: sitk.Transform) -> np.ndarray:
        """Return the mask of the fixed cells that `transform` maps to measured cells of the CBCT."""
        resampled_mask = sitk.Resample(self._moving_mask, self._fixed.hu, transform, sitk.sitkNearestNeighbor)
        visible = get_array_view(resampled_mask) > 0
        if (visible & self._fixed.mask).sum() < 200:
            raise NoOverlapError
        return visible


def compute_anatomy_correlation(scan: sitk.Image, ct: sitk.Image, body: sitk.Image, fov: sitk.Image) -> float:
    """Return the correlation of the normalised `scan` and `ct` in the interior of the masks `body` and `fov`.

    All four images share one grid. The result is 1 if `ct` is uniform there, and otherwise 0 if `scan` is.
    """
    coarse_scan = downsample_image(clip_image(scan, AIR_HU, _MAX_HU), _SEARCH_CELL_MM)
    coarse_ct = downsample_image(clip_image(ct, AIR_HU, _MAX_HU), _SEARCH_CELL_MM)
    visible = get_array_view(downsample_image(body & fov, _SEARCH_CELL_MM)) > 0.99
    interior = erode(visible, _SKIN_DEPTH_MM, get_spacing_zyx(coarse_ct))
    if interior.sum() < 50:
        interior = visible
    if not interior.any():
        raise NoOverlapError
    scan_values = get_array_view(_remove_shading(coarse_scan, visible))[interior]
    ct_values = get_array_view(_remove_shading(coarse_ct, visible))[interior]
    if ct_values.std() < 0.01:
        return 1.0
    return float(np.corrcoef(scan_values, ct_values)[0, 1]) if scan_values.std() > 1e-4 else 0.0


def _maximise_correlation(
    points_mm: np.ndarray, fixed_values: np.ndarray, moving: np.ndarray, moving_mask: sitk.Image, matrix: np.ndarray
) -> tuple[np.ndarray, float]:
    """Improve the 4 × 4 `matrix` by Gauss–Newton steps, and return it with the correlation that it achieves.

    The model is `fixed_values ≈ gain × moving + offset` at the transformed `points_mm`. `moving` is on the grid of
    `moving_mask`. ITK's gradient descent on the same metric diverges by tens of degrees for one head in three.
    """
    # The index offsets of a point itself, and of its central differences over ±1.5 mm along x, y and z.
    stencil = points_to_indices(moving_mask, np.r_[np.zeros((1, 3)), 1.5 * np.eye(3), -1.5 * np.eye(3)])
    stencil = stencil - stencil[0]
    sample_moving = partial(ndimage.map_coordinates, moving, order=1, mode="nearest")
    for _ in range(_MAX_ITERATIONS):
        moved_mm = transform_points(matrix, points_mm)
        indices = points_to_indices(moving_mask, moved_mm)
        is_visible = ndimage.map_coordinates(get_array_view(moving_mask), indices.T, order=0) > 0
        if is_visible.sum() < 100:
            raise NoOverlapError
        stencil_indices = (indices[is_visible] + stencil[:, None]).transpose(0, 2, 1)
        samples = np.array(map_in_threads(sample_moving, stencil_indices), float)
        moving_values = samples[0]
        gradient = (samples[1:4] - samples[4:]).T / 3
        centre_mm = moved_mm[is_visible].mean(axis=0)
        rotation_terms = np.cross(moved_mm[is_visible] - centre_mm, gradient) / _LEVER_ARM_MM
        design_matrix = np.column_stack([rotation_terms, gradient, moving_values])
        design_matrix -= design_matrix.mean(axis=0)  # This eliminates the offset.
        normal_matrix = design_matrix.T @ design_matrix
        # Damp the six motion parameters, because a cylindrical patient determines only some of them.
        normal_matrix[range(6), range(6)] += 2e-3 * np.trace(normal_matrix[:6, :6]) + 1e-9
        *step_times_gain, gain = np.linalg.lstsq(normal_matrix, design_matrix.T @ fixed_values[is_visible])[0]
        if gain <= 0:
            return matrix, 0.0
        step_mm = np.linalg.norm(step_times_gain) / gain
        arc_mm, shift_mm = np.reshape(step_times_gain, (2, 3)) / gain * min(1, _MAX_STEP_MM / max(step_mm, 1e-9))
        rotation = Rotation.from_rotvec(arc_mm / _LEVER_ARM_MM).as_matrix()
        matrix = create_motion_matrix(rotation, shift_mm, centre_mm) @ matrix
        if step_mm < _CONVERGED_STEP_MM:
            break
    return matrix, float(gain * moving_values.std() / max(fixed_values[is_visible].std(), 1e-9))


def _remove_shading(image: sitk.Image, mask: np.ndarray) -> sitk.Image:
    """Divide the attenuation by that of the nearby tissue in `mask`, since shading would bias a match by degrees."""
    attenuation = get_array_view(image) - AIR_HU
    sigma = _SHADING_SIGMA_MM / get_spacing_zyx(image)
    tissue_level = max(float(np.percentile(attenuation[mask], 90)), 1.0) if mask.any() else 1.0
    tissue = (mask & (attenuation > 0.4 * tissue_level)).astype("f4")
    normalised = attenuation / tissue_level
    if tissue.any():
        box = find_bounding_box(tissue, 2.5 * sigma + 1)
        local_sum = ndimage.gaussian_filter(attenuation[box] * tissue[box], sigma, truncate=2.5)
        local_weight = ndimage.gaussian_filter(tissue[box], sigma, truncate=2.5)
        normalised[box] = attenuation[box] * (local_weight + 1e-3) / (local_sum + 1e-3 * tissue_level)
    return create_image_like(normalised.clip(_NORMALISED_GAS, 1.5), image)


def _propose_shifts(
    fixed: sitk.Image, moving: sitk.Image, moving_mask: sitk.Image, background: float
) -> list[np.ndarray]:
    """Return the (x, y, z) shifts in mm at the two highest peaks of the masked normalised cross-correlation.

    `background` is the value of air in both images. Shifts with less than 40% of the largest overlap are excluded.
    """
    # The import takes half a second, which a scan with a known match does not need to spend.
    from scipy.signal import fftconvolve

    def correlate(fixed_array: np.ndarray, moving_array: np.ndarray) -> np.ndarray:
        return fftconvolve(fixed_array, moving_array[::-1, ::-1, ::-1].astype(float))

    fixed = _resample_to_search_grid(fixed, background)
    moving = _resample_to_search_grid(moving, background)
    mask = get_array_view(_resample_to_search_grid(moving_mask * 1.0, 0)) > 0.5
    fixed_values = (get_array_view(fixed) - background).astype(float) / abs(background)
    moving_values = (get_array_view(moving) - background).astype(float) / abs(background)
    ones = np.ones_like(fixed_values)

    # Each of these arrays has one element for each shift, with a sum over the overlap at that shift.
    counts = correlate(ones, mask).clip(1)
    fixed_sums = correlate(fixed_values, mask)
    moving_sums = correlate(ones, moving_values * mask)
    fixed_variation = (correlate(fixed_values**2, mask) - fixed_sums**2 / counts).clip(1e-6 * counts)
    moving_variation = (correlate(ones, moving_values**2 * mask) - moving_sums**2 / counts).clip(1e-6 * counts)
    covariation = correlate(fixed_values, moving_values * mask) - fixed_sums * moving_sums / counts
    correlations = covariation / np.sqrt(fixed_variation * moving_variation)
    correlations[counts < 0.4 * counts.max()] = -1

    peak_indices = np.argwhere(correlations == ndimage.maximum_filter(correlations, 5))
    best_peak_indices = peak_indices[np.argsort(-correlations[tuple(peak_indices.T)])[:2]]
    moving_origin_indices = best_peak_indices - (np.array(moving_values.shape) - 1)
    return list(moving.GetOrigin() - indices_to_points(fixed, moving_origin_indices))


def _resample_to_search_grid(image: sitk.Image, fill_value: float) -> sitk.Image:
    """Resample `image` to cubic cells along the patient's axes, so that two images differ only in their origins."""
    image = align_to_patient_axes(image, fill_value)
    size = np.ceil(np.array(image.GetSize()) * image.GetSpacing() / _SEARCH_CELL_MM).astype(int)
    grid = sitk.Image(size.tolist(), sitk.sitkUInt8)
    grid.SetOrigin(image.GetOrigin())
    grid.SetSpacing([_SEARCH_CELL_MM] * 3)
    return resample_image(image, grid, None)
