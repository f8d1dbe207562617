"""Removal of intravenous contrast agent from a planning CT. The patient has none on a treatment day."""

import numpy as np

from opentps_stfrue.imaging.arrays import find_bounding_box
from opentps_stfrue.imaging.cells import CellGrid
from opentps_stfrue.imaging.morphology import dilate, erode, fill_holes

_CELL_MM = 3.3
_ENHANCED_HU = (85.0, 350.0)
"""Without contrast agent, only bone, cartilage and the thyroid are in this range."""

_UNENHANCED_HU = 50
"""The typical value of blood and of the organs."""

_ENHANCED_FRACTIONS = (0.015, 0.45)
"""The enhanced part of the soft tissue in a CT with contrast agent. Less is the thyroid, and more a plastic phantom."""

_CORTEX_MARGIN_MM = 6.0
_MAX_BARE_MARROW_HU = 160.0
"""Denser marrow is healthy, so its cortex is visible."""


def remove_contrast_agent(hu: np.ndarray, body: np.ndarray, bone: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Return `hu` with its enhanced vessels and organs lowered to 50 HU, or `hu` itself if it shows no contrast agent.

    `body` and `bone` are masks of the CT. All arrays are [z, y, x].
    """
    if not body.any():
        return hu
    box = find_bounding_box(body)
    body_hu = hu[box]
    grid = CellGrid.from_volume(body_hu.shape, spacing_mm, _CELL_MM)
    cells_hu = grid.average(body_hu)
    low_hu, high_hu = _ENHANCED_HU
    tissue = erode(grid.sample(body[box]), 8.0, grid.spacing_mm) & (cells_hu > -200) & (cells_hu < high_hu)
    bone_cells = grid.average(bone[box]) > 0.2
    soft_tissue = tissue & ~dilate(bone_cells, _CELL_MM, grid.spacing_mm)
    enhanced = dilate(erode(soft_tissue & (cells_hu > low_hu), _CELL_MM, grid.spacing_mm), _CELL_MM, grid.spacing_mm)
    min_fraction, max_fraction = _ENHANCED_FRACTIONS
    if not min_fraction * soft_tissue.sum() < enhanced.sum() < max_fraction * soft_tissue.sum():
        return hu

    # With contrast agent established, small vessels count too. So does supposed bone that is dense but has no cortex.
    cortex = fill_holes(dilate(grid.average(body_hu > high_hu) > 0.1, _CORTEX_MARGIN_MM, grid.spacing_mm))
    false_bone = dilate(bone_cells & ~cortex & (cells_hu > _MAX_BARE_MARROW_HU), _CELL_MM, grid.spacing_mm) & ~cortex
    soft_tissue |= tissue & false_bone
    region = grid.expand(soft_tissue & dilate(soft_tissue & (cells_hu > low_hu), _CELL_MM, grid.spacing_mm))
    unenhanced_hu = hu.copy()
    np.minimum(body_hu, _UNENHANCED_HU, out=unenhanced_hu[box], where=region & (body_hu < high_hu))
    return unenhanced_hu
