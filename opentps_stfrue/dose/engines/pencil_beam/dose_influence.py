"""The dose influence matrix of the fast engine: the dose of each spot in each voxel, for an optimiser."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage, sparse

from opentps_stfrue.dose.engines.pencil_beam.bev_grid import BevGrid
from opentps_stfrue.dose.engines.pencil_beam.calculation import calculate_pencil_beam_doses
from opentps_stfrue.dose.engines.pencil_beam.model import DEPTH_STEP_MM, LayerKernel, PencilBeamModel
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.runtime.progress import ProgressCallback, ignore_progress
from opentps_stfrue.treatment.plan import Plan

_CUTOFF_SIGMAS = 3.0
_CELL_MM = 2.0
"""The depths are blurred across the beam by one cell, which approximates the beam splitting of the full engine."""


def calculate_influence_matrix(
    ct: sitk.Image,
    plan: Plan,
    model: PencilBeamModel,
    region: np.ndarray,
    report_progress: ProgressCallback = ignore_progress,
) -> sparse.csc_array:
    """Return Gy(RBE) per MU, as [voxel of the boolean mask `region`, spot].

    To keep the matrix sparse, a spot is only its central Gaussian. Each voxel's row is then scaled, so that the MU of
    `plan` give the full engine's dose.
    """
    tissue = model.convert_ct(get_array_view(ct))
    layer_matrices = []
    for beam_index, beam in enumerate(plan.beams):
        grid = BevGrid.around_spots(beam, model.beam_model.source_axis_distances_mm, ct, _CELL_MM, margin_mm=60)
        x_mm, y_mm, z_mm = (grid.from_voxel[0] + np.argwhere(region) @ grid.from_voxel[1:]).T
        magnifications = 1 + z_mm / np.reshape(grid.source_axis_distances_mm, (2, 1))
        projected_mm = np.array([x_mm, y_mm]) / magnifications
        row_and_column = (projected_mm[::-1] - [grid.y[:1], grid.x[:1]]) / grid.cell_mm
        plane = (z_mm - grid.z[0]) / DEPTH_STEP_MM
        blurred_depth_mm = ndimage.gaussian_filter(grid.trace_columns(tissue).depth_mm, (1, 1, 0))
        depth_mm = ndimage.map_coordinates(blurred_depth_mm, [*row_and_column, plane], order=1, mode="nearest")
        for layer in beam.layers:
            report_progress(beam_index / len(plan.beams))
            kernels = model.create_layer_kernels(beam, layer)
            if kernels:
                layer_matrices.append(_compute_core_doses(kernels[0], projected_mm, z_mm, depth_mm, magnifications))
            else:
                layer_matrices.append(sparse.csr_array((len(layer.mu), len(z_mm)), dtype="f4"))
    matrix = sparse.vstack(layer_matrices, "csr")
    core_dose_gy = plan.fraction_count * plan.mu @ matrix
    full_dose_gy = get_array_view(calculate_pencil_beam_doses([ct], plan, model)[0].mean)[region]
    voxel_scales = full_dose_gy / np.maximum(core_dose_gy, 1e-9)
    matrix.data *= voxel_scales.clip(0.5, 2).astype("f4")[matrix.indices]
    return matrix.T


def _compute_core_doses(
    kernel: LayerKernel, projected_mm: np.ndarray, z_mm: np.ndarray, depth_mm: np.ndarray, magnifications: np.ndarray
) -> sparse.csr_array:
    """Return the [spot, voxel] doses of one layer, with the core and the narrowest halo as one Gaussian.

    Args:
        projected_mm: [x or y, voxel]: where the ray through the voxel crosses the isocentre plane.
        z_mm: Each voxel's distance downstream from the isocentre.
        depth_mm: Each voxel's water-equivalent depth.
        magnifications: [x or y, voxel]: the scale of the voxel's plane relative to the isocentre plane.
    """
    voxel_indices = np.flatnonzero(depth_mm < kernel.range_mm * 1.05 + 5)
    depth_mm = depth_mm[voxel_indices]
    spot_variances = kernel.isocentre_variances_mm2[:, None]
    core_variances = kernel.compute_variances(depth_mm.clip(0), z_mm[voxel_indices])[0]
    variances = np.maximum(core_variances + spot_variances - spot_variances.mean(), 1)
    peak_doses = kernel.interpolate_weights(depth_mm)[:2].sum(axis=0) / (2 * np.pi * np.sqrt(variances.prod(axis=0)))
    inverse_sigmas = (magnifications[:, voxel_indices] / np.sqrt(variances)).astype("f4")
    positions_mm = projected_mm[:, voxel_indices].astype("f4")
    spots_mm = kernel.layer.spots_mm.astype("f4")
    squared_distances = np.asarray(
        sum(((positions_mm[axis] - spots_mm[:, axis, None]) * inverse_sigmas[axis]) ** 2 for axis in (0, 1))
    )
    is_within_cutoff = squared_distances < _CUTOFF_SIGMAS**2
    spot, voxel = np.nonzero(is_within_cutoff)
    doses = (peak_doses[voxel] * np.exp(-squared_distances[is_within_cutoff] / 2)).astype("f4")
    coordinates = (spot.astype("i4"), voxel_indices[voxel].astype("i4"))
    return sparse.csr_array((doses, coordinates), shape=(len(spots_mm), len(z_mm)))
