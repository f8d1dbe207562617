"""Shading correction of a CBCT with its planning CT.

Shading is the slowly varying intensity error that scatter and beam hardening cause. Where both scans show the same soft
tissue, the ratio of their attenuations (HU + 1000) measures it. The ratio is fitted on cells of about 4.5 mm.
"""

from itertools import pairwise

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from opentps_stfrue.imaging.arrays import AIR_HU
from opentps_stfrue.imaging.grid import (
    create_image_like,
    downsample_image,
    get_array_view,
    get_mask_array,
    get_spacing_zyx,
    resample_image,
)
from opentps_stfrue.imaging.morphology import dilate, erode, get_in_plane_spacing
from opentps_stfrue.runtime.parallel import map_in_threads
from opentps_stfrue.synthesis.quality_control.self_check import SOFT_TISSUE_CELL_MM, average_soft_tissue_cells

_ITERATIONS = ((40, 0.8), (25, 0.6), (15, 0.5), (15, 0.4), (10, 0.3), (10, 0.25), (10, 0.2), (8, 0.15), (8, 0.12))
"""The Gaussian's sigma in mm, and the residual log ratio above which a cell is an outlier. Both fall with the error."""

_RING_COUNT = 4
"""Near the edge of the field of view, shading changes quickly across the edge and slowly along it. So this many rings
of cells are also fitted separately."""

_RING_ITERATIONS = (2, 3, 5)
"""The indices of the iterations after which the rings are fitted."""


def correct_shading(cbct: sitk.Image, planning_ct: sitk.Image, body: sitk.Image, fov: sitk.Image) -> sitk.Image:
    """Multiply the attenuation of `cbct` by a smooth gain that is fitted in soft tissue. All images share one grid.

    Lung and gas are excluded from the fit, because an effusion is also a slowly varying change, but a real one.

    Args:
        cbct: The uncorrected CBCT.
        planning_ct: The planning CT.
        body: The body mask of `planning_ct`.
        fov: The mask of the CBCT's field of view.
    """
    cbct_hu = get_array_view(cbct)
    spacing_mm = get_spacing_zyx(cbct)
    # Air in the CBCT and its neighbours are excluded too: the skin or a gas pocket may have moved.
    patient = get_mask_array(body) & get_mask_array(fov)
    air = cbct_hu - AIR_HU < 0.35 * np.percentile(cbct_hu[patient] - AIR_HU, 75)
    fit_mask = patient & ~dilate(air, 3.0, spacing_mm)
    measured_hu, reference_hu, soft_tissue = average_soft_tissue_cells(
        cbct_hu, get_array_view(planning_ct), fit_mask, spacing_mm
    )
    fov_cells = downsample_image(fov, SOFT_TISSUE_CELL_MM)
    log_ratio = np.log((reference_hu - AIR_HU).clip(1) / (measured_hu - AIR_HU).clip(1))
    log_gain = _fit_log_gain(log_ratio, soft_tissue, get_array_view(fov_cells) > 0.5, get_spacing_zyx(fov_cells))
    gain = get_array_view(resample_image(create_image_like(np.exp(log_gain), fov_cells), cbct, fill_value=None))
    return create_image_like((cbct_hu - AIR_HU) * gain + AIR_HU, cbct)


def _fit_log_gain(
    log_ratio: np.ndarray, soft_tissue: np.ndarray, fov: np.ndarray, spacing_mm: np.ndarray
) -> np.ndarray:
    """Fit a smooth field to `log_ratio` in `soft_tissue`, by iteratively reweighted smoothing. Arrays are cells."""
    log_gain = np.full(log_ratio.shape, np.median(log_ratio[soft_tissue]), "f4")
    rings = _find_edge_rings(fov, spacing_mm)

    def smooth_residual(mask: np.ndarray, sigma_mm: float, outlier_limit: float, damping: float) -> np.ndarray:
        residual = log_ratio - log_gain
        weight = (mask * (1 - (residual / outlier_limit) ** 2).clip(0) ** 2).astype("f4")  # Tukey's biweight
        weighted_sum, weight_sum = map_in_threads(
            lambda values: ndimage.gaussian_filter(values, sigma_mm / spacing_mm, truncate=3),
            (weight * residual, weight),
        )
        return weighted_sum / (weight_sum + damping)

    for index, (sigma_mm, outlier_limit) in enumerate(_ITERATIONS):
        log_gain += smooth_residual(soft_tissue, sigma_mm, outlier_limit, 0.02)
        if index in _RING_ITERATIONS:
            for ring in rings:
                log_gain += ring * smooth_residual(soft_tissue & ring, 15, 1.5 * outlier_limit, 0.005)
    return log_gain


def _find_edge_rings(fov: np.ndarray, spacing_mm: np.ndarray) -> list[np.ndarray]:
    """Return the masks of the outer rings of `fov`, each one cell wide. The first includes the cells outside `fov`."""
    in_plane_spacing_mm = get_in_plane_spacing(spacing_mm)
    nested_masks = [
        np.ones_like(fov),
        *(erode(fov, depth * spacing_mm[1], in_plane_spacing_mm) for depth in range(1, _RING_COUNT + 1)),
    ]
    return [outer & ~inner for outer, inner in pairwise(nested_masks)]
