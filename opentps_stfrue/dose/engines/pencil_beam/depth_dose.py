"""The part of a beam's dose that does not depend on the CT: one depth-dose curve for each column of its BEV grid.

The columns of the beam's-eye-view (BEV) grid run along the beam's rays. A kernel is the dose of a thin beam of one
energy layer, as a sum of Gaussians.

Every Gaussian of every layer's kernel is divided between the two nearest of a fixed series of basis variances. The
curves are then one matrix product: each layer's fluence at each basis variance, times that variance's weight at each
depth. Narrow Gaussians are summed on a fine grid, and wide ones on a coarse grid.

A spot also widens in air, so a curve depends on the air gap: the distance z downstream from the isocentre, minus the
water-equivalent depth. The curves are therefore tabulated for several air gaps.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.dose.engines.pencil_beam.bev_grid import BevGrid
from opentps_stfrue.dose.engines.pencil_beam.model import LayerKernel, PencilBeamModel, TissueProperties
from opentps_stfrue.treatment.plan import Beam

FIRST_DEPTH_MM = -1.0
"""The curves start at this water-equivalent depth, and have steps of 1 mm."""

_FINE_CELL_MM = 2.0
_COARSE_CELL_MM = 6.0
_MAX_FINE_MARGIN_MM = 90
_MAX_COARSE_MARGIN_MM = 400
_MAX_FINE_SIGMA_MM = 25.0

# The ratios between adjacent basis variances.
_FINE_VARIANCE_RATIO = 1.25
_COARSE_VARIANCE_RATIO = 1.8

_MIN_SOURCE_DISTANCE_MM = 40
_AIR_GAP_RATIO = 1.3


@dataclass(frozen=True)
class DepthDoseCurves:
    """The dose of one fraction in water, for each column of `bev_grid`, as if the rays did not diverge."""

    bev_grid: BevGrid
    air_gaps_mm: np.ndarray
    dose_gy: np.ndarray
    """[air gap, y, x, depth]"""


@dataclass(frozen=True)
class _GaussianBasis:
    """A layer's kernel, expanded in Gaussians whose variances do not depend on the depth."""

    kernel: LayerKernel
    variances_mm2: np.ndarray
    weights: np.ndarray
    """[variance, air gap, depth]"""
    is_fine: np.ndarray
    """For each variance, whether it belongs on the fine grid."""

    def select_gaussians(self, is_fine: bool) -> np.ndarray:
        """Return the indices of the variances that belong on that grid and have any weight."""
        return np.flatnonzero((self.is_fine == is_fine) & self.weights.any(axis=(1, 2)))


def compute_depth_dose_curves(
    beam: Beam, model: PencilBeamModel, ct_grid: sitk.Image, tissues: Sequence[TissueProperties]
) -> list[DepthDoseCurves]:
    """Return the curves on the fine grid and on the coarse grid, whose doses add up. An empty grid is left out.

    Either all layers of `beam` have a range shifter, or none has. `tissues` only determine which air gaps are needed.
    """
    kernels = [kernel for layer in beam.layers for kernel in model.create_layer_kernels(beam, layer)]
    if not kernels:
        return []
    source_distances_mm = model.beam_model.source_axis_distances_mm
    max_depth_mm = max(min(kernel.depths_mm[-1], 1.07 * kernel.range_mm + 12) for kernel in kernels)
    probe_grid = BevGrid.around_spots(beam, source_distances_mm, ct_grid, _COARSE_CELL_MM, margin_mm=20)
    air_gaps_mm = _choose_air_gaps(probe_grid, model, tissues, max_depth_mm)
    depths_mm = np.arange(FIRST_DEPTH_MM, max_depth_mm + 2)
    bases = [_expand_kernel(kernel, air_gaps_mm, depths_mm, float(np.mean(source_distances_mm))) for kernel in kernels]
    curves = []
    for is_fine, cell_mm, max_margin_mm in (
        (True, _FINE_CELL_MM, _MAX_FINE_MARGIN_MM),
        (False, _COARSE_CELL_MM, _MAX_COARSE_MARGIN_MM),
    ):
        selections = [(basis, indices) for basis in bases if len(indices := basis.select_gaussians(is_fine))]
        if selections:
            max_variance_mm2 = max(basis.variances_mm2[indices[-1]] for basis, indices in selections)
            margin_mm = min(3.5 * np.sqrt(max_variance_mm2), max_margin_mm)
            bev_grid = BevGrid.around_spots(beam, source_distances_mm, ct_grid, cell_mm, margin_mm)
            curves.append(DepthDoseCurves(bev_grid, air_gaps_mm, _sum_gaussians(selections, bev_grid)))
    return curves


def _sum_gaussians(selections: Sequence[tuple[_GaussianBasis, np.ndarray]], bev_grid: BevGrid) -> np.ndarray:
    """Return the [air gap, y, x, depth] dose of the Gaussians that each basis has at the accompanying indices."""
    fluences = np.concatenate(
        [_compute_fluences(basis.kernel, basis.variances_mm2[indices], bev_grid) for basis, indices in selections]
    )
    weights = np.concatenate([basis.weights[indices] for basis, indices in selections])
    _, gap_count, depth_count = weights.shape
    dose_gy = np.empty((gap_count, len(bev_grid.y), len(bev_grid.x), depth_count), "f4")
    for gap_index, gap_dose_gy in enumerate(dose_gy):
        is_used = weights[:, gap_index].any(axis=1)
        np.matmul(fluences[is_used].T, weights[is_used, gap_index], out=gap_dose_gy.reshape(-1, depth_count))
    return dose_gy


def _choose_air_gaps(
    bev_grid: BevGrid, model: PencilBeamModel, tissues: Sequence[TissueProperties], max_depth_mm: float
) -> np.ndarray:
    """Return air gaps that span those in any of `tissues`.

    They are a geometric series in the distance from a point upstream of the range shifter, or else of the nozzle.
    """
    gaps_by_tissue = []
    for tissue in tissues:
        depth_mm = bev_grid.trace_columns(tissue).depth_mm
        is_tissue = (np.diff(depth_mm) > 0.1) & (depth_mm[..., 1:] < max_depth_mm)
        gaps_by_tissue.append((bev_grid.z - depth_mm)[..., 1:][is_tissue])
    gaps_mm = np.concatenate(gaps_by_tissue)
    if not gaps_mm.size:
        gaps_mm = np.zeros(1)
    shifter = bev_grid.beam.layers[0].shifter
    origin_mm = -(
        shifter.distance_mm + _MIN_SOURCE_DISTANCE_MM if shifter else model.beam_model.nozzle_distance_mm + 200
    )
    distances_mm = np.maximum(np.array([gaps_mm.min(), gaps_mm.max()]) - origin_mm, _MIN_SOURCE_DISTANCE_MM)
    min_exponent, max_exponent = np.floor(np.log(distances_mm / _MIN_SOURCE_DISTANCE_MM) / np.log(_AIR_GAP_RATIO))
    return origin_mm + _MIN_SOURCE_DISTANCE_MM * _AIR_GAP_RATIO ** np.arange(min_exponent, max_exponent + 2)


def _expand_kernel(
    kernel: LayerKernel, air_gaps_mm: np.ndarray, depths_mm: np.ndarray, source_distance_mm: float
) -> _GaussianBasis:
    """Divide each Gaussian of `kernel`, at each air gap and depth, between the two nearest basis variances."""
    reached_depths_mm = depths_mm[: np.searchsorted(depths_mm, kernel.depths_mm[-1])]
    z_mm = air_gaps_mm[:, None] + reached_depths_mm
    # [kernel Gaussian, air gap, depth], projected onto the isocentre plane.
    variances = kernel.compute_variances(reached_depths_mm.clip(0), z_mm)
    variances = variances / np.maximum(1 + z_mm / source_distance_mm, 0.1) ** 2
    basis_variances, is_fine = _choose_basis_variances(kernel, variances)

    fractional_index = np.interp(np.log(variances), np.log(basis_variances), np.arange(len(basis_variances)))
    lower_index = np.minimum(fractional_index.astype(int), len(basis_variances) - 2)
    kernel_weights = kernel.interpolate_weights(reached_depths_mm)[:, None]
    stride = len(air_gaps_mm) * len(depths_mm)
    gap_offsets = np.arange(len(air_gaps_mm))[:, None] * len(depths_mm)
    flat_indices = (lower_index * stride + gap_offsets + np.arange(len(reached_depths_mm))).ravel()
    size = len(basis_variances) * stride
    weights = np.bincount(flat_indices, (kernel_weights * (1 - fractional_index + lower_index)).ravel(), size)
    weights += np.bincount(flat_indices + stride, (kernel_weights * (fractional_index - lower_index)).ravel(), size)
    weights[weights < 1e-6 * weights.max()] = 0
    shape = (len(basis_variances), len(air_gaps_mm), -1)
    return _GaussianBasis(kernel, basis_variances, weights.reshape(shape).astype("f4"), is_fine)


def _choose_basis_variances(kernel: LayerKernel, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return increasing variances that span `variances`, and for each whether it belongs on the fine grid.

    The series passes through the spot's own variance, so that it is the same for every CT grid.
    """
    spot_variance = kernel.isocentre_variances_mm2.mean()
    max_core_variance = variances[0].max() if kernel.proton_fraction > 0.5 else 0
    max_fine_variance = np.clip(max_core_variance, _COARSE_CELL_MM**2, _MAX_FINE_SIGMA_MM**2)
    exponents = np.log(np.array([variances.min(), max_fine_variance]) / spot_variance) / np.log(_FINE_VARIANCE_RATIO)
    max_exponent = np.ceil(exponents[1])
    min_exponent = min(np.floor(exponents[0]), max_exponent)
    fine_variances = spot_variance * _FINE_VARIANCE_RATIO ** np.arange(min_exponent, max_exponent + 1)
    coarse_exponent = np.log(max(variances.max() / fine_variances[-1], 1)) / np.log(_COARSE_VARIANCE_RATIO)
    coarse_variances = fine_variances[-1] * _COARSE_VARIANCE_RATIO ** np.arange(1, coarse_exponent + 2)
    basis_variances = np.concatenate([fine_variances, coarse_variances])
    return basis_variances, basis_variances <= fine_variances[-1]


def _compute_fluences(kernel: LayerKernel, variances_mm2: np.ndarray, bev_grid: BevGrid) -> np.ndarray:
    """Return the layer's fluence in MU/mm² as [variance, flattened y and x], with each spot as a Gaussian.

    Each variance is reduced by the blur that the interpolation onto the CT's grid will add, less a voxel's own blur.
    """
    spot_variances = kernel.isocentre_variances_mm2
    interpolation_variance = bev_grid.cell_mm**2 / 3
    axis_variances = np.maximum(
        variances_mm2[:, None] + spot_variances - spot_variances.mean() - (interpolation_variance - 0.4),
        interpolation_variance,
    )
    spots_mm = kernel.layer.spots_mm
    x_profiles = _evaluate_gaussians(bev_grid.x, spots_mm[:, 0], axis_variances[:, 0])
    y_profiles = _evaluate_gaussians(bev_grid.y, spots_mm[:, 1], axis_variances[:, 1])
    fluences = (y_profiles * kernel.layer.mu.astype("f4")[:, None]).swapaxes(1, 2) @ x_profiles
    return fluences.reshape(len(variances_mm2), -1)


def _evaluate_gaussians(positions: np.ndarray, centres: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return normal densities as [variance, centre, position]. A floor keeps products from being slow subnormals."""
    variance = variances.astype("f4")[:, None, None]
    squared_distances = ((positions - centres[:, None]) ** 2).astype("f4")
    return np.exp(np.maximum(squared_distances * (-0.5 / variance), -20)) / np.sqrt(2 * np.pi * variance)
