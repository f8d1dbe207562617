"""Detection of CBCT artefacts that the network can mistake for anatomy: streaks, and a bright rim at the FOV's edge.

FOV is the CBCT's field of view. Each artefact becomes a doubtful region: voxels whose error the calibrated bounds do
not cover, with the other values that they could have. Arrays are [z, y, x], and are cropped to the network input's box
unless stated otherwise.
"""

import numpy as np

from opentps_stfrue.imaging.arrays import AIR_HU, find_bounding_box
from opentps_stfrue.imaging.cells import CellGrid, filter_maximum
from opentps_stfrue.imaging.doubtful_region import DoubtfulRegion
from opentps_stfrue.imaging.morphology import describe_slices, dilate, erode, get_in_plane_spacing
from opentps_stfrue.synthesis.network_input import NetworkInput
from opentps_stfrue.synthesis.voxel_update import VoxelUpdate

_CELL_MM = 3.3
_REGISTRATION_ERROR_MM = 2.0
_NOISE_HU = 30.0
_MAX_EXCESS_HU = 300.0
_NEIGHBOURHOOD_MM = 15.0
_MIN_STREAK_HU = 28.0
_MIN_METAL_STREAK_HU = 22.0
_CERTAIN_STREAK_HU = 60.0
"""A slice with this score has streaks. A lower score must also exceed the scan's median clearly."""

_END_SLICES_MM = 8.0
_METAL_HU = 2500.0
_MIN_AFFECTED_HU = 12.0
_REFERENCE_ERROR_HU = 30.0
_RIM_MM = 8.0
_MIN_RIM_BRIGHTNESS_RATIO = 1.25
_FALSE_BONE_HU = 150.0
_MIN_FALSE_BONE_CC = 0.2


def find_streaks(
    network_input: NetworkInput, sct_hu: np.ndarray, planning_hu: np.ndarray, daily_body: np.ndarray
) -> VoxelUpdate | None:
    """Find soft tissue where the CBCT is both brighter and darker than the deformed planning CT, side by side.

    True changes do not look like that: new gas is only darker, a filled cavity was not soft tissue, and the deformation
    follows a change of shape. The update keeps the values of `sct_hu`, and raises their expected error.
    """
    reference_hu = planning_hu if network_input.guide_hu is None else network_input.guide_hu
    fov = network_input.fov[network_input.box]
    planning_body = network_input.body[network_input.box]
    block_shape = CellGrid.from_volume(fov.shape, get_in_plane_spacing(network_input.spacing_mm), _CELL_MM).block_shape
    grid = CellGrid(fov.shape, block_shape, network_input.spacing_mm * block_shape)  # Each cell is one slice thick.
    cbct_cells = grid.average(network_input.cbct_hu)
    reference_cells = grid.average(reference_hu)
    in_plane_spacing_mm = get_in_plane_spacing(grid.spacing_mm)
    soft_tissue = (np.abs(reference_cells) < 200) & erode(grid.sample(fov), _RIM_MM, in_plane_spacing_mm)
    soft_tissue &= erode(grid.sample(planning_body), 5.0, grid.spacing_mm)
    if not soft_tissue.any():
        return None
    soft_tissue_fraction = grid.blur(soft_tissue, _NEIGHBOURHOOD_MM, in_plane=True).clip(0.4)
    shift_cells = min(1.0, _REGISTRATION_ERROR_MM / float(grid.spacing_mm[1]))

    def average_excess_hu(sign: int) -> np.ndarray:
        """Average locally the difference of this `sign` that misregistration and noise do not explain."""
        signed_reference = sign * reference_cells
        limit_hu = signed_reference + shift_cells * (filter_maximum(signed_reference) - signed_reference) + _NOISE_HU
        excess_hu = (sign * cbct_cells - limit_hu).clip(0, _MAX_EXCESS_HU) * soft_tissue
        return grid.blur(excess_hu, _NEIGHBOURHOOD_MM, in_plane=True) / soft_tissue_fraction

    brighter_hu = average_excess_hu(1)
    darker_hu = average_excess_hu(-1)
    scores_hu = np.minimum(brighter_hu, darker_hu).max(axis=(1, 2))
    has_metal = dilate(((network_input.cbct_hu > _METAL_HU) & fov).any(axis=(1, 2)), 1, np.ones(1))
    is_streaked = _select_streaked_slices(scores_hu, soft_tissue.any(axis=(1, 2)), has_metal, grid.spacing_mm)
    if not is_streaked.any():
        return None
    amplitude_hu = (brighter_hu + darker_hu) * is_streaked[:, None, None]
    affected_cells = dilate(amplitude_hu > _MIN_AFFECTED_HU, 10.0, in_plane_spacing_mm)
    mask = grid.expand(affected_cells) & fov & (daily_body | planning_body)
    if not mask.any():
        return None
    # The deformation follows the daily shape but can copy a streak, so the undeformed planning CT is a candidate too.
    region = _create_doubtful_region("streaks", mask, [planning_hu[mask], reference_hu[mask]], network_input)
    return VoxelUpdate(np.nonzero(mask), sct_hu[mask], grid.expand(amplitude_hu)[mask], doubtful_region=region)


def _select_streaked_slices(
    scores_hu: np.ndarray, has_tissue: np.ndarray, has_metal: np.ndarray, spacing_mm: np.ndarray
) -> np.ndarray:
    """Flag the slices whose score exceeds its limit, and adjacent ones whose score is halfway to it from the median."""
    median_hu = float(np.median(scores_hu[has_tissue]))
    # In the end slices the deformation is poorly constrained, and causes differences by itself.
    is_inner = erode(np.pad(has_tissue, 1), _END_SLICES_MM, spacing_mm[:1])[1:-1]
    limits_hu = np.where(is_inner, _MIN_STREAK_HU + 2 * median_hu, _CERTAIN_STREAK_HU)
    limits_hu = np.where(has_metal, _MIN_METAL_STREAK_HU + median_hu, limits_hu)
    limits_hu = limits_hu.clip(max=_CERTAIN_STREAK_HU)
    is_streaked = scores_hu > limits_hu
    for _ in range(3):
        is_streaked |= dilate(is_streaked, 1, np.ones(1)) & (scores_hu > (limits_hu + median_hu) / 2 - 5)
    return is_streaked


def find_false_bone(
    network_input: NetworkInput, sct_hu: np.ndarray, planning_hu: np.ndarray, daily_body: np.ndarray
) -> VoxelUpdate | None:
    """Find predicted bone on the bright rim where the FOV truncates the patient, with none nearby in the planning CT.

    The update replaces it with `planning_hu`, and keeps the bone as the denser alternative.
    """
    rim = _find_truncation_rim(network_input)
    if rim is None:
        return None
    fov = network_input.fov[network_input.box]
    spacing_mm = network_input.spacing_mm
    raw_hu = network_input.raw_hu
    cbct_hu = network_input.cbct_hu
    mask = rim & fov & daily_body & (sct_hu > _FALSE_BONE_HU + np.maximum(planning_hu, 0))
    subsample = np.s_[:, ::4, ::4]
    tissue = (fov & daily_body & (cbct_hu > -300))[subsample]
    if not (mask.any() and tissue.any()):
        return None
    # On a bright rim, the uncorrected CBCT exceeds the corrected one by more than it does in most tissue.
    median_ratio = np.median((raw_hu[subsample][tissue] - AIR_HU) / (cbct_hu[subsample][tissue] - AIR_HU))
    mask[mask] = raw_hu[mask] - AIR_HU > _MIN_RIM_BRIGHTNESS_RATIO * median_ratio * (cbct_hu[mask] - AIR_HU)
    if mask.any():
        box = find_bounding_box(mask, 6 / spacing_mm)
        mask[box] &= ~dilate(planning_hu[box] > _FALSE_BONE_HU, 6.0, spacing_mm)
    if np.count_nonzero(mask) * spacing_mm.prod() / 1000 < _MIN_FALSE_BONE_CC:
        return None
    mask = dilate(mask, 2.0, get_in_plane_spacing(spacing_mm)) & fov & daily_body
    region = _create_doubtful_region(
        "a bright rim at the field's edge", mask, [planning_hu[mask], sct_hu[mask]], network_input
    )
    return VoxelUpdate(np.nonzero(mask), planning_hu[mask], np.zeros(np.count_nonzero(mask)), doubtful_region=region)


def _find_truncation_rim(network_input: NetworkInput) -> np.ndarray | None:
    """Return the voxels within `_RIM_MM` of the planning body outside the FOV, or None if the FOV truncates nothing."""
    in_plane_spacing_mm = get_in_plane_spacing(network_input.spacing_mm)
    # The input's box can end at the FOV's edge, so the truncated body is found in a larger box.
    margins = np.ceil(_RIM_MM / in_plane_spacing_mm).astype(int)
    limits = [side.indices(length)[:2] for side, length in zip(network_input.box, network_input.fov.shape, strict=True)]
    outer_box = tuple(
        slice(max(start - margin, 0), stop + margin) for (start, stop), margin in zip(limits, margins, strict=True)
    )
    inner_box = tuple(
        slice(start - outer.start, stop - outer.start) for (start, stop), outer in zip(limits, outer_box, strict=True)
    )
    fov = network_input.fov[outer_box]
    truncated = network_input.body[outer_box] & ~fov & fov.any(axis=(1, 2), keepdims=True)
    if not truncated.any():
        return None
    return dilate(truncated, _RIM_MM, in_plane_spacing_mm)[inner_box]


def _create_doubtful_region(
    artefact_name: str, mask: np.ndarray, candidates_hu: list[np.ndarray], network_input: NetworkInput
) -> DoubtfulRegion:
    """Create the region of `mask` on the whole grid, with two alternatives that bracket all `candidates_hu`."""
    lighter_hu = (np.minimum.reduce(candidates_hu) - _REFERENCE_ERROR_HU).clip(AIR_HU)
    denser_hu = np.maximum.reduce(candidates_hu) + _REFERENCE_ERROR_HU
    uncropped_mask = np.zeros_like(network_input.fov)
    uncropped_mask[network_input.box] = mask
    cause = f"{artefact_name} in {describe_slices(uncropped_mask)}"
    return DoubtfulRegion(cause, uncropped_mask, (np.rint(lighter_hu), np.rint(denser_hu)))
