"""The expected error of the synthetic CT outside the CBCT's field of view (FOV), where it is the planning CT.

There the error comes from motion that the CBCT does not show, such as that of a shoulder. A voxel can therefore have
any value that occurs near it, and the possible motion grows with the distance from the FOV. Arrays are [z, y, x].
"""

import numpy as np
from scipy import ndimage

from opentps_stfrue.imaging.arrays import AIR_HU, find_bounding_box
from opentps_stfrue.imaging.cells import CellGrid, filter_maximum
from opentps_stfrue.imaging.morphology import dilate

BEYOND_SCAN_MM = 255
"""The distance that marks a slice of which the CBCT shows nothing. No calibration covers such slices."""

_CELL_MM = 4.5
_MAX_MOTION_MM = 15.0

_MOTION_PER_MM = 0.2
"""The possible motion is one cell at the edge of the FOV, and grows by this fraction of the distance from it."""

_DENSITY_ERROR_HU = 20


def add_outside_fov_radii(
    hu: np.ndarray, body: np.ndarray, fov: np.ndarray, spacing_mm: np.ndarray, radii_hu: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    """Write the lower and upper heuristic radii outside `fov` into `radii_hu`, in and around `body`.

    Returns:
        The distance from `fov` in whole mm of each voxel that got radii, as uint8. It is 0 for any other voxel.
    """
    distances_mm = np.zeros(hu.shape, "u1")
    unseen_body = body & ~fov
    if not unseen_body.any():
        return distances_mm
    box = find_bounding_box(body, _MAX_MOTION_MM / spacing_mm)
    grid = CellGrid.from_volume(hu[box].shape, spacing_mm, _CELL_MM)
    body_hu = np.where(body[box], hu[box], AIR_HU).astype("i2")
    cell_distances_mm = ndimage.distance_transform_edt(~grid.sample(fov[box]), grid.spacing_mm)
    min_hu = max_hu = grid.average(body_hu)
    near_body = grid.average(unseen_body[box]) > 0
    cell_mm = float(grid.spacing_mm[1])
    for step in range(max(round(_MAX_MOTION_MM / cell_mm), 1)):
        can_move = _MOTION_PER_MM * cell_distances_mm >= step * cell_mm
        min_hu = np.where(can_move, -filter_maximum(-min_hu), min_hu)
        max_hu = np.where(can_move, filter_maximum(max_hu), max_hu)
        near_body |= can_move & dilate(near_body, 1, np.ones(3))

    has_radii = grid.expand(near_body) & ~fov[box]
    lower_radius_hu, upper_radius_hu = (radius_hu[box] for radius_hu in radii_hu)
    lower_hu = (body_hu - grid.expand(min_hu.astype("i2"))).clip(0) + _DENSITY_ERROR_HU
    np.copyto(lower_radius_hu, lower_hu * body[box], where=has_radii)
    upper_hu = (grid.expand(max_hu.astype("i2")) - hu[box].astype("i2")).clip(0) + _DENSITY_ERROR_HU
    np.copyto(upper_radius_hu, upper_hu, where=has_radii)
    distances_mm[box] = grid.expand(cell_distances_mm.clip(1, BEYOND_SCAN_MM - 1).astype("u1")) * has_radii
    is_beyond_scan = ~(body & fov).any(axis=(1, 2))
    distances_mm[is_beyond_scan] = (distances_mm[is_beyond_scan] > 0) * np.uint8(BEYOND_SCAN_MM)
    return distances_mm
