"""Simulating a CBCT: a CT is projected, measured by an imperfect scanner, and reconstructed.

Attenuation is relative to water: 0 in air and 1 in water. Arrays are [z, y, x].
"""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from opentps_stfrue.imaging.arrays import AIR_HU, compute_block_means, compute_block_shape, find_centre_yx
from opentps_stfrue.imaging.cells import interpolate_blocks
from opentps_stfrue.imaging.grid import create_image_like, get_array_view, get_spacing_zyx
from opentps_stfrue.imaging.morphology import fill_holes
from opentps_stfrue.simulation.detector import compute_redundancy_weights, simulate_measurement
from opentps_stfrue.simulation.projector import Projector
from opentps_stfrue.simulation.random_fields import generate_smooth_noise
from opentps_stfrue.simulation.scanner import CbctScanner

_MAX_PROJECTED_VOXEL_MM = 2.6

_MAX_SOFT_TISSUE_ATTENUATION = 1.1
"""Attenuation above this value is due to bone."""

_MIN_METAL_HU = 2900.0
"""A CT saturates near this value, so it understates the attenuation of metal."""


def simulate_cbct(
    ct: sitk.Image,
    scanner: CbctScanner,
    rng: np.random.Generator,
    off_centre_mm: float = 6.0,
    central_slice: float | None = None,
) -> sitk.Image:
    """Return a CBCT of `ct` on the same grid, in whole HU, with air outside the scanner's field of view.

    Reconstruction is linear, so only the difference from an ideal scan is reconstructed, and then added to the CT. The
    resolution is therefore the scanner's, although coarser voxels are projected.

    Args:
        ct: The patient.
        scanner: The geometry and the size of each error.
        rng: The source of the noise and of the shapes of the errors.
        off_centre_mm: The standard deviation of the offset between the axis of rotation and the patient's centre.
        central_slice: The slice index of the source's orbit, which can lie outside `ct`. The default is the middle.
    """
    spacing_mm = get_spacing_zyx(ct)
    attenuation = (1 - get_array_view(ct) / AIR_HU).clip(0)
    shape = attenuation.shape
    axis_yx_mm = np.array(find_centre_yx(attenuation > 0.5)) * spacing_mm[1:] + rng.normal(0, off_centre_mm, 2)
    centre_mm = np.array(
        [((shape[0] - 1) / 2 if central_slice is None else central_slice) * spacing_mm[0], *axis_yx_mm]
    )

    block_shape = compute_block_shape(shape, spacing_mm, _MAX_PROJECTED_VOXEL_MM)
    metal_excess = scanner.metal_excess * attenuation * (get_array_view(ct) > _MIN_METAL_HU)
    error = _reconstruct_error(
        compute_block_means(attenuation, block_shape),
        compute_block_means(metal_excess, block_shape),
        spacing_mm * block_shape,
        centre_mm - (block_shape - 1) * spacing_mm / 2,
        scanner,
        rng,
    )
    if (block_shape > 1).any():
        error = interpolate_blocks(error, block_shape, shape)
        # The interpolated error has no noise at the scale of single voxels.
        attenuation = attenuation + rng.standard_normal(shape, "f4") * scanner.noise_hu / 1000

    blur_sigma = np.hypot(scanner.blur_mm / spacing_mm, scanner.resampling_blur_voxels)
    attenuation = ndimage.gaussian_filter(attenuation + error, blur_sigma, mode="nearest")
    if scanner.denoising_hu:
        attenuation = remove_faint_detail(attenuation, 1.5 / spacing_mm.clip(max=2), scanner.denoising_hu / 1000)
    shading = generate_smooth_noise(shape, 90 / spacing_mm, rng)
    shading = shading + 0.25 * generate_smooth_noise(shape, 30 / spacing_mm, rng)
    attenuation = attenuation * scanner.gain * np.exp(scanner.shading_sigma * shading) + scanner.offset_hu / 1000
    attenuation *= scanner.compute_fov_mask(*_get_voxel_positions_mm(shape, spacing_mm, centre_mm))
    return create_image_like(np.rint(AIR_HU * (1 - attenuation.clip(0))).clip(max=scanner.max_hu), ct)


def remove_faint_detail(values: np.ndarray, sigma_voxels: float | np.ndarray, threshold: float) -> np.ndarray:
    """Remove the detail that is finer than `sigma_voxels` and fainter than about `threshold`, and keep edges."""
    detail = values - ndimage.gaussian_filter(values, sigma_voxels)
    return values - detail * np.exp(-((detail / threshold) ** 2))


def _get_voxel_positions_mm(
    shape: tuple[int, ...], spacing_mm: np.ndarray, centre_mm: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the z of each slice, the y of each row and the x of each column, measured from `centre_mm`."""
    return tuple(np.arange(length) * spacing_mm[axis] - centre_mm[axis] for axis, length in enumerate(shape))


def _reconstruct_error(
    attenuation: np.ndarray,
    metal_excess: np.ndarray,
    spacing_mm: np.ndarray,
    centre_mm: np.ndarray,
    scanner: CbctScanner,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the reconstruction of the measured sinogram, minus that of an ideal scan with untilted rays."""
    positions_mm = _get_voxel_positions_mm(attenuation.shape, spacing_mm, centre_mm)
    half_turn_count = 2 if scanner.is_half_fan else 1
    angles = rng.uniform(0, 2 * np.pi) + np.arange(half_turn_count * scanner.view_count) * np.pi / scanner.view_count
    projector = Projector(positions_mm, angles, scanner.source_distance_mm)

    gas = fill_holes(attenuation > 0.5) & (attenuation < 0.5)
    gas_proximity = (6 * ndimage.uniform_filter(gas.astype("f4"), np.ceil(14 / spacing_mm).astype(int))).clip(0, 1)
    mean_attenuation = attenuation + _simulate_breathing_blur(attenuation, gas, spacing_mm, scanner.breathing_mm)
    motion_change = _simulate_motion_change(attenuation, gas_proximity, spacing_mm, scanner.motion_mm, rng)
    motion_scale_views = rng.choice([3, 8, 40])  # Breathing, or one slow drift.
    motion_phase = generate_smooth_noise((len(angles),), np.array([motion_scale_views]), rng).clip(-1.5, 1.5)
    water_mm = projector.project(mean_attenuation + metal_excess)
    water_mm += motion_phase[:, None, None] * projector.project(motion_change)
    bone_mm = projector.project((attenuation - _MAX_SOFT_TISSUE_ATTENUATION).clip(0) + metal_excess)
    measured_mm = simulate_measurement(
        water_mm, bone_mm, projector.bin_positions_mm, float(spacing_mm[0]), scanner, rng
    )

    bin_weights = compute_redundancy_weights(projector.bin_positions_mm, scanner)[:, None]
    view_weights = _sample_view_weights(scanner, rng)
    ideal_projector = Projector(positions_mm, angles)
    ideal = ideal_projector.reconstruct(ideal_projector.project(attenuation) * bin_weights)
    return (
        projector.reconstruct(measured_mm * bin_weights * np.resize(view_weights, len(angles))[:, None, None]) - ideal
    )


def _sample_view_weights(scanner: CbctScanner, rng: np.random.Generator) -> np.ndarray:
    """Leave out short runs of the views of a half turn, as in a gated scan. The view before a run takes its weight."""
    phases = generate_smooth_noise((scanner.view_count,), np.array([1.2]), rng)
    is_kept = phases >= np.quantile(phases, scanner.missing_view_fraction)
    is_kept[0] = True
    kept_indices = np.maximum.accumulate(np.arange(scanner.view_count) * is_kept)
    return np.bincount(kept_indices, minlength=scanner.view_count).astype("f4")


def _simulate_breathing_blur(
    attenuation: np.ndarray, gas: np.ndarray, spacing_mm: np.ndarray, breathing_mm: float
) -> np.ndarray:
    """Return the change of `attenuation` from blurring the lungs and their surroundings, except bone, along z."""
    lung_fraction = ndimage.uniform_filter(gas.astype("f4"), np.ceil(50 / spacing_mm).astype(int))
    soft_tissue = attenuation.clip(max=_MAX_SOFT_TISSUE_ATTENUATION)
    blurred = ndimage.gaussian_filter(soft_tissue, (breathing_mm / spacing_mm[0], 0, 0), mode="nearest")
    return (blurred - soft_tissue) * (3 * lung_fraction - 0.5).clip(0, 1)


def _simulate_motion_change(
    attenuation: np.ndarray,
    gas_proximity: np.ndarray,
    spacing_mm: np.ndarray,
    motion_mm: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the first-order change of `attenuation` under a random motion, which is largest near gas and lung."""
    soft_tissue = attenuation.clip(max=_MAX_SOFT_TISSUE_ATTENUATION)
    change = np.zeros_like(attenuation)
    for axis, voxel_mm in enumerate(spacing_mm.tolist()):
        gradient = ndimage.correlate1d(soft_tissue, [-0.5, 0, 0.5], axis, mode="nearest") / voxel_mm
        change += gradient * generate_smooth_noise(attenuation.shape, 40 / spacing_mm, rng)
    return (change * motion_mm * (0.1 + 0.9 * gas_proximity)).clip(-0.7, 0.7)
