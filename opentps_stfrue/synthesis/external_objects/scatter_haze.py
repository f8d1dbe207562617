"""The CBCT's response outside the patient: its value for air, which scatter raises to a haze, and its value for water.

With both, a CBCT value outside the patient converts to a true attenuation. Arrays are [z, y, x] cells in attenuation,
which is HU + 1000.
"""

import numpy as np
from scipy import ndimage

from opentps_stfrue.imaging.cells import CellGrid, filter_maximum, interpolate_blocks
from opentps_stfrue.imaging.morphology import erode, get_in_plane_spacing
from opentps_stfrue.synthesis.external_objects.surroundings import Surroundings

_MAX_HAZE_HU = 500.0
_MAX_SAMPLE_COUNT = 20_000
_OUTLIER_HU = 45.0
"""A cell that is this far from the haze estimate has no weight in the next iteration."""

_COARSE_CELL_MM = 8.0
_SIGMAS_MM = (25.0, 20.0, 15.0)
_SURFACE_DEPTH_MM = 15.0
_MIN_LIMB_RADIUS_MM = 12.0
_MAX_LIMB_WIDTH_MM = 130.0
_LIMB_ATTENUATION = 1010.0


def estimate_haze(cells: Surroundings, excluded: np.ndarray | None = None) -> np.ndarray:
    """Fit a smooth haze to the cells in which the synthetic CT has air, except the `excluded` ones.

    A global regression is followed by smooth local corrections. Both are robust, so a new cushion is not fitted.
    """
    air = cells.outside & (filter_maximum(cells.outside_sct) < 30)
    if excluded is not None and (air & ~excluded).sum() > air.sum() / 5:
        air &= ~excluded
    if air.sum() < 100:
        return np.zeros_like(cells.cbct)
    measured = cells.normalise(cells.outside_cbct)
    haze = _regress_haze(cells, measured, air)
    coarse_grid = CellGrid.from_volume(haze.shape, get_in_plane_spacing(cells.grid.spacing_mm), _COARSE_CELL_MM)
    air_fraction = coarse_grid.average(air)
    residual = coarse_grid.average((measured - haze) * air) / air_fraction.clip(0.01)
    correction = np.zeros_like(residual)
    for z in np.flatnonzero(air.any(axis=(1, 2))):  # The level changes quickly between slices at the shoulders.
        correction[z] = np.percentile(residual[z][air_fraction[z] > 0], 25)
    for sigma_mm in _SIGMAS_MM:
        remainder = residual - correction
        weight = air_fraction * _compute_biweights(remainder.clip(0), _OUTLIER_HU)
        weighted_sum, weight_sum = (
            coarse_grid.blur(values, sigma_mm, in_plane=True) for values in (weight * remainder, weight)
        )
        correction += weighted_sum / (weight_sum + 0.1)
    return np.clip(haze + interpolate_blocks(correction, coarse_grid.block_shape, haze.shape), 0, _MAX_HAZE_HU)


def refine_haze(cells: Surroundings, haze: np.ndarray, water_level: np.ndarray, excluded: np.ndarray) -> np.ndarray:
    """Raise `haze` to what the network removed from the CBCT, which is exact where haze is steep or covers a device.

    The network also removes cushions and underestimates new objects, so these must be `excluded`.
    """
    weight = cells.has_network & ~excluded
    residual = cells.outside_cbct - haze * cells.outside_fraction
    response = (water_level - haze) / 1000
    # Whatever the network or the planning CT shows as matter is not haze.
    network_excess, sct_excess = (
        cells.grid.blur(weight * (residual - matter * response), 6.0)
        for matter in (cells.outside_network, cells.outside_sct)
    )
    weight_sum = cells.grid.blur(weight * cells.outside_fraction, 6.0)
    return np.minimum(haze + np.minimum(network_excess, sct_excess).clip(0) / (weight_sum + 0.02), _MAX_HAZE_HU)


def estimate_water_level(cells: Surroundings) -> np.ndarray:
    """Estimate the CBCT's value for water in each cell, from nearby superficial tissue and limbs outside the body."""
    grid = cells.grid
    body = cells.body_fraction > 0.99
    superficial = body & (np.abs(cells.sct - 1000) < 200) & ~erode(body, _SURFACE_DEPTH_MM, grid.spacing_mm)
    if not superficial.any():
        return np.full_like(cells.cbct, 1000)
    mean_response = float(cells.cbct[superficial].sum() / cells.sct[superficial].sum())
    measured = cells.cbct * superficial
    expected = cells.sct * superficial
    for limb, limb_level in _find_limbs(cells, mean_response):  # A limb has ten times the weight of the skin beside it.
        measured[limb] = 10 * limb_level
        expected[limb] = 10 * _LIMB_ATTENUATION
    measured, expected = (grid.blur(values, 25.0) for values in (measured, expected))
    return 1000 * (measured + 5 * mean_response) / (expected + 5)


def _find_limbs(cells: Surroundings, response: float) -> list[tuple[np.ndarray, float]]:
    """Return the core and the median CBCT value of each new object that has the shape and density of an arm.

    `response` is the CBCT's value per unit of true attenuation.
    """
    spacing_mm = cells.grid.spacing_mm
    new_solids = (cells.outside_cbct > 600 * response) & (cells.outside_sct < 300)
    cores = erode(new_solids, _MIN_LIMB_RADIUS_MM, get_in_plane_spacing(spacing_mm))
    if not cores.any():
        return []
    labels, _ = ndimage.label(cores)
    limbs = []
    for label, box in enumerate(ndimage.find_objects(labels), start=1):
        core = labels[box] == label
        height_mm, width_mm = (
            np.median(core.any(axis=projection_axis).sum(axis=1)) * cell_mm + 2 * _MIN_LIMB_RADIUS_MM
            for projection_axis, cell_mm in ((2, spacing_mm[1]), (1, spacing_mm[2]))
        )
        level = float(np.median(cells.cbct[box][core]))
        is_round = max(height_mm, width_mm) < min(2 * height_mm, 2 * width_mm, _MAX_LIMB_WIDTH_MM)
        if is_round and 750 < level / response < 1450:
            limbs.append((labels == label, level))
    return limbs


def _regress_haze(cells: Surroundings, measured: np.ndarray, air: np.ndarray) -> np.ndarray:
    """Fit a constant, the blur of the skin, and the glare of dense matter at two scales to `measured` in `air`."""
    indices = np.flatnonzero(air)
    indices = indices[:: len(indices) // _MAX_SAMPLE_COUNT + 1]
    dense = np.where(cells.cbct > 450, cells.cbct / 1000, 0)
    regressors = [cells.grid.blur(cells.body_fraction, 3.0)]
    regressors += [cells.grid.blur(dense, sigma_mm, in_plane=True) for sigma_mm in (12.0, 25.0)]
    design = np.column_stack([np.ones(len(indices)), *(regressor.ravel()[indices] for regressor in regressors)])
    samples = measured.ravel()[indices]
    coefficients = np.array([np.percentile(samples, 30), 0, 0, 0])
    ridge_penalty = np.diag([0, 0.02, 0.02, 0.02])
    for limit_hu in _OUTLIER_HU * np.array([2, 1.5, 1, 1, 1, 1]):  # Iteratively reweighted least squares.
        weighted_design = design.T * (_compute_biweights(samples - design @ coefficients, limit_hu) + 1e-6)
        coefficients = np.linalg.solve(weighted_design @ design + ridge_penalty, weighted_design @ samples)
    intercept, *slopes = coefficients.tolist()
    return intercept + sum(slope * regressor for slope, regressor in zip(slopes, regressors, strict=True))


def _compute_biweights(residual_hu: np.ndarray, limit_hu: float) -> np.ndarray:
    """Return Tukey's biweights, which fall from 1 at a residual of 0 to 0 at `limit_hu`."""
    return (1 - (residual_hu / float(limit_hu)) ** 2).clip(0) ** 2
