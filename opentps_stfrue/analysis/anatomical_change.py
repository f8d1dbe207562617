"""Where the daily anatomy differs from the planning CT: at the skin, in gas pockets, and in density."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from opentps_stfrue.imaging.arrays import (
    Box,
    compute_block_means,
    compute_block_shape,
    find_bounding_box,
    find_centre_yx,
)
from opentps_stfrue.imaging.morphology import compute_signed_distance_mm, erode, get_in_plane_spacing

MIN_DENSITY_CHANGE_HU = 40.0
"""A smaller change of density is not counted."""

_MAX_DENSITY_CHANGE_HU = 300
"""A larger change is an edge that has moved, or the rim of a gas pocket."""

_MAX_GAS_OR_LUNG_HU = -500
_MIN_SOFT_TISSUE_HU = -200
_DENSITY_SMOOTHING_MM = 5
_SKIN_THICKNESS_MM = 4.0
_MAX_CELL_MM = 2.9
_SECTOR_COUNT = 36


@dataclass(frozen=True)
class AnatomicalChanges:
    """The changes within the CBCT's field of view. Arrays are [z, y, x] in cells, which are blocks of CT voxels.

    Attributes:
        box: The voxels of the CT that the cells cover.
        spacing_mm: The size of a cell.
        daily_body: The mask of the daily body within the field of view.
        skin_displacement_mm: How far the skin has moved outwards, as [z, sector]. A sector is an angular interval of an
            axial slice. The sectors are ordered from posterior through the patient's right, anterior and left. The
            value is NaN where the CBCT shows no skin.
        gas_change: 1 where tissue has become gas or lung, −1 for the reverse, and 0 elsewhere.
        density_change_hu: The smoothed change of the other tissue where it exceeds `MIN_DENSITY_CHANGE_HU`, or 0.
    """

    box: Box
    spacing_mm: np.ndarray
    daily_body: np.ndarray
    skin_displacement_mm: np.ndarray
    gas_change: np.ndarray
    density_change_hu: np.ndarray


def find_anatomical_changes(
    sct_hu: np.ndarray,
    planning_hu: np.ndarray,
    daily_body: np.ndarray,
    planning_body: np.ndarray,
    fov: np.ndarray,
    spacing_mm: np.ndarray,
) -> AnatomicalChanges:
    """Compare the synthetic CT with the planning CT, within the field of view `fov`.

    All arrays are [z, y, x] on one grid, whose voxel size is `spacing_mm`.
    """
    box = find_bounding_box((daily_body | planning_body) & fov, 10 / spacing_mm * (0, 1, 1))
    block_shape = compute_block_shape(fov[box].shape, spacing_mm, _MAX_CELL_MM)
    cell_mm = spacing_mm * block_shape
    daily_cell_hu, planning_cell_hu = (compute_block_means(hu[box], block_shape) for hu in (sct_hu, planning_hu))
    in_daily_body, in_planning_body, in_fov = (
        compute_block_means(mask[box], block_shape) > 0.5 for mask in (daily_body, planning_body, fov)
    )
    is_interior = erode(in_daily_body & in_planning_body, max(_SKIN_THICKNESS_MM, cell_mm[1]), cell_mm) & in_fov
    is_new_gas = (daily_cell_hu < _MAX_GAS_OR_LUNG_HU) & (planning_cell_hu > _MIN_SOFT_TISSUE_HU)
    is_filled_gas = (planning_cell_hu < _MAX_GAS_OR_LUNG_HU) & (daily_cell_hu > _MIN_SOFT_TISSUE_HU)
    gas_change = is_interior * (is_new_gas.astype("i1") - is_filled_gas)
    smoothed_change_hu = _smooth_density_change(daily_cell_hu - planning_cell_hu, is_interior, cell_mm)
    density_change_hu = smoothed_change_hu * (is_interior & (gas_change == 0))
    density_change_hu *= np.abs(density_change_hu) > MIN_DENSITY_CHANGE_HU
    skin_displacement_mm = _measure_skin_displacement(in_daily_body, in_planning_body, in_fov, cell_mm)
    return AnatomicalChanges(box, cell_mm, in_daily_body & in_fov, skin_displacement_mm, gas_change, density_change_hu)


def _smooth_density_change(change_hu: np.ndarray, is_interior: np.ndarray, cell_mm: np.ndarray) -> np.ndarray:
    """Return the Gaussian-weighted mean of `change_hu` over the interior cells that are not at a moved edge."""
    is_included = is_interior & (np.abs(change_hu) < _MAX_DENSITY_CHANGE_HU)
    sigma_cells = _DENSITY_SMOOTHING_MM / cell_mm
    weight = ndimage.gaussian_filter(is_included.astype("f4"), sigma_cells)
    return ndimage.gaussian_filter(change_hu * is_included, sigma_cells) / weight.clip(0.5)


def _measure_skin_displacement(
    daily_body: np.ndarray, planning_body: np.ndarray, fov: np.ndarray, cell_mm: np.ndarray
) -> np.ndarray:
    """Return `AnatomicalChanges.skin_displacement_mm` for three masks in cells."""
    unit_spacing = get_in_plane_spacing(np.ones(3))
    is_skin = daily_body & ~erode(daily_body, 1, unit_spacing) & erode(fov, 1, unit_spacing)
    # No cell is at depth 0: a skin cell is one cell deep, and its outer neighbour is one cell outside.
    daily_depth_mm = ndimage.distance_transform_edt(daily_body, cell_mm)[is_skin]
    planning_depth_mm = compute_signed_distance_mm(planning_body, cell_mm)[is_skin]
    displacement_mm = np.where(planning_depth_mm > 0, daily_depth_mm - planning_depth_mm, -planning_depth_mm)

    z, y, x = np.nonzero(is_skin)
    centre_y, centre_x = find_centre_yx(daily_body | planning_body)
    revolutions = np.arctan2((centre_x - x) * cell_mm[2], (y - centre_y) * cell_mm[1]) / (2 * np.pi)
    bin_indices = z * _SECTOR_COUNT + np.floor(revolutions * _SECTOR_COUNT).astype(int) % _SECTOR_COUNT
    bin_count = len(daily_body) * _SECTOR_COUNT
    sums_mm = np.bincount(bin_indices, displacement_mm, bin_count)
    cell_counts = np.bincount(bin_indices, None, bin_count)
    return (sums_mm / np.where(cell_counts, cell_counts, np.nan)).reshape(-1, _SECTOR_COUNT)
