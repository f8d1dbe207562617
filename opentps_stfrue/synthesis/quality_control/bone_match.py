"""Measures of whether two scans show the same patient. Arrays are [z, y, x] on one grid.

Posture, weight and organs change between two days, and a deformation can fit one person's outline to another's. But a
small block of bone is rigid, so it matches a shifted block of the other scan closely only in the same patient.
"""

import math
from itertools import product

import numpy as np
from scipy import ndimage, signal

from opentps_stfrue.imaging.cells import CellGrid
from opentps_stfrue.imaging.morphology import erode, fill_holes

_CELL_MM = 3.3
_BLOCK_MM = np.array([36.0, 50.0, 50.0])
_SEARCH_RADIUS_MM = 18.0
_MAX_BLOCK_COUNT = 16
_MIN_BLOCK_COUNT = 3
_MIN_BONE_CC = 3.0
_WINDOW_HU = (-150.0, 1000.0)
"""Values are clipped to this range, because gas changes between days and metal saturates."""


def measure_bone_match(
    cbct_hu: np.ndarray, planning_hu: np.ndarray, body: np.ndarray, fov: np.ndarray, spacing_mm: np.ndarray
) -> float:
    """Correlate blocks of the planning CT's bone with the CBCT, each at its best shift.

    Returns:
        The mean of the 25th and 50th percentiles of the correlations, or 1 if `fov` has too little bone to compare.
    """
    grid = CellGrid.from_volume(fov.shape, spacing_mm, _CELL_MM)
    cbct_cells, planning_cells = (grid.average(hu).clip(*_WINDOW_HU) for hu in (cbct_hu, planning_hu))
    fov_cells = grid.sample(fov)
    blocks = _select_bone_blocks((planning_cells > 200) & grid.sample(body) & fov_cells, fov_cells, grid)
    if not blocks:
        return 1.0
    search_radii = np.ceil(_SEARCH_RADIUS_MM / grid.spacing_mm).astype(int)
    cbct_detail, planning_detail = (_apply_band_pass(hu, grid) for hu in (cbct_cells, planning_cells))
    # Outside `fov`, `cbct_hu` can be a copy of the planning CT, which must not count as a match.
    padded_detail = np.pad(cbct_detail * fov_cells, np.column_stack([search_radii, search_radii]))
    correlations = []
    for block in blocks:
        window = tuple(
            slice(side.start, side.stop + 2 * radius) for side, radius in zip(block, search_radii, strict=True)
        )
        correlations.append(_correlate_block(planning_detail[block], padded_detail[window]))
    return float(np.percentile(correlations, [25, 50]).mean())


def correlate_inner_detail(
    cbct_hu: np.ndarray, guide_hu: np.ndarray, patient: np.ndarray, spacing_mm: np.ndarray
) -> float:
    """Correlate the high-pass detail of the CBCT and of the deformed planning CT `guide_hu`, deep inside `patient`.

    The result is 1 if the region is too small or either image has no detail.
    """
    grid = CellGrid.from_volume(patient.shape, spacing_mm, 4.5)
    cbct_cells, guide_cells = (grid.average(hu) for hu in (cbct_hu, guide_hu))
    interior = erode((grid.average(patient) > 0.99) & fill_holes(cbct_cells > -500), 8.0, grid.spacing_mm)
    if interior.sum() < 50:
        return 1.0
    interior_fraction = grid.blur(interior, 10.0).clip(0.01)
    cbct_detail, guide_detail = (
        (hu - grid.blur(hu * interior, 10.0) / interior_fraction)[interior]
        for hu in (cbct_cells.clip(*_WINDOW_HU), guide_cells.clip(*_WINDOW_HU))
    )
    has_detail = min(cbct_detail.std(), guide_detail.std()) > 1
    return float(np.corrcoef(cbct_detail, guide_detail)[0, 1]) if has_detail else 1.0


def _select_bone_blocks(bone: np.ndarray, fov: np.ndarray, grid: CellGrid) -> list[tuple[slice, ...]]:
    """Select up to `_MAX_BLOCK_COUNT` of the blocks of cells with the most `bone`, or none if too few have any."""
    block_shape = np.minimum(np.rint(_BLOCK_MM / grid.spacing_mm).astype(int).clip(1), bone.shape)
    starts = product(
        *(range(0, length - side + 1, max(side // 2, 1)) for length, side in zip(bone.shape, block_shape, strict=True))
    )
    blocks = [tuple(map(slice, start, start + block_shape)) for start in map(np.array, starts)]
    blocks = [block for block in blocks if bone[block].sum() * grid.cell_cc > _MIN_BONE_CC and fov[block].mean() > 0.9]
    if len(blocks) < _MIN_BLOCK_COUNT:
        return []
    blocks.sort(key=lambda block: -bone[block].sum())
    blocks = blocks[: max(len(blocks) // 2, _MAX_BLOCK_COUNT)]
    return blocks[:: math.ceil(len(blocks) / _MAX_BLOCK_COUNT)]


def _apply_band_pass(hu: np.ndarray, grid: CellGrid) -> np.ndarray:
    """Remove noise, shading and the coarse shape that all skeletons share."""
    return grid.blur(hu, 2.0) - grid.blur(hu, 4.5)


def _correlate_block(block: np.ndarray, window: np.ndarray) -> float:
    """Return the largest normalised correlation of `block` with a part of `window`, at sub-cell shifts."""
    block = block - block.mean()
    window = window.astype("f8")
    energy = signal.fftconvolve(window**2, np.ones(block.shape), "valid")
    scores = signal.correlate(window, block, "valid", "fft") / np.sqrt(energy.clip(0.05 * energy.max() + 1e-6))
    peak_index = np.array(np.unravel_index(scores.argmax(), scores.shape))
    offset = peak_index.astype(float)
    for axis, unit_step in enumerate(np.eye(3, dtype=int)):
        if 0 < peak_index[axis] < scores.shape[axis] - 1:  # Refine the peak to the vertex of a parabola.
            before, peak, after = (scores[tuple(peak_index + sign * unit_step)] for sign in (-1, 0, 1))
            offset[axis] += (after - before) / (2 * (2 * peak - before - after) + 1e-9)
    matched = ndimage.affine_transform(window, np.ones(3), offset, block.shape, order=3, mode="nearest")
    matched -= matched.mean()
    return float((matched * block).sum() / (np.linalg.norm(matched) * np.linalg.norm(block) + 1e-6))
