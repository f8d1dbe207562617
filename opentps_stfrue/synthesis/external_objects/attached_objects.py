"""Matter that touches the skin, such as bolus or an arm, and is therefore segmented with the body.

The network predicts such matter from the planning CT's deformed skin, which is mostly fat, so its value is unreliable.
Arrays are [z, y, x] on one grid.
"""

import numpy as np
from scipy import ndimage

from opentps_stfrue.imaging.arrays import find_bounding_box
from opentps_stfrue.imaging.morphology import dilate, erode
from opentps_stfrue.synthesis.voxel_update import VoxelUpdate

_THIN_LAYER_MM = 4.0
"""A new layer of this thickness may be bolus, so its bounds are widened to include the CBCT's value."""

_THICK_LAYER_MM = 12.0
"""A new layer of this thickness is more than a change of weight, so the CBCT's value replaces the network's."""

_THIN_LAYER_ERROR_HU = 50.0
_THICK_LAYER_ERROR_HU = 120.0


def update_attached_matter(
    cbct_hu: np.ndarray,
    sct_hu: np.ndarray,
    daily_body: np.ndarray,
    planning_body: np.ndarray,
    fov: np.ndarray,
    spacing_mm: np.ndarray,
) -> VoxelUpdate:
    """Return values and errors for the layers of `daily_body` outside `planning_body`, from the corrected `cbct_hu`."""
    added = _find_layers(daily_body & fov, planning_body, _THIN_LAYER_MM, spacing_mm)
    thick = _find_layers(added, planning_body, _THICK_LAYER_MM, spacing_mm)
    removed = _find_layers(planning_body & fov, daily_body, _THICK_LAYER_MM, spacing_mm)
    change_cc = {
        name: int(np.count_nonzero(mask)) * float(spacing_mm.prod()) / 1000
        for name, mask in (("added", thick), ("removed", removed))
    }
    indices = np.nonzero(added)
    hu = measured_hu = sct_hu[indices]
    if hu.size:
        box = find_bounding_box(added, 2)
        smoothed_hu = ndimage.uniform_filter(cbct_hu[box].astype("f4"), (1, 3, 3))
        is_interior = erode(daily_body[box], 1, np.ones(3))[added[box]]  # At the surface the network is more accurate.
        measured_hu = np.where(is_interior, np.rint(smoothed_hu[added[box]]), hu)
        hu = np.where(thick[indices], measured_hu, hu)
    error_hu = np.where(thick[indices], _THICK_LAYER_ERROR_HU, np.abs(measured_hu - hu) + _THIN_LAYER_ERROR_HU)
    return VoxelUpdate(indices, hu, error_hu, change_cc)


def _find_layers(mask: np.ndarray, base: np.ndarray, thickness_mm: float, spacing_mm: np.ndarray) -> np.ndarray:
    """Return the parts of `mask` outside `base` that extend farther than `thickness_mm` from `base`."""
    layers = mask & ~base
    if layers.any():
        box = find_bounding_box(layers, thickness_mm / spacing_mm + 1)
        distant = layers[box] & ~dilate(base[box], thickness_mm, spacing_mm)
        layers[box] &= dilate(distant, thickness_mm, spacing_mm) if distant.any() else False
    return layers
