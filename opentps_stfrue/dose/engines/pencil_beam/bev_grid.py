"""The beam's-eye-view (BEV) grid: columns along the diverging rays of a beam, cut by planes across it.

A column is identified by x and y, where its ray crosses the isocentre plane. z runs downstream from that plane. All
three are in mm. A slab is a group of consecutive planes, over which scattering is treated as constant.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.dose.engines.pencil_beam.model import DEPTH_STEP_MM, TissueProperties
from opentps_stfrue.dose.physics.stopping_power import AIR_RSP
from opentps_stfrue.imaging.grid import get_corner_points_mm, get_spacing_zyx, points_to_indices
from opentps_stfrue.runtime.jit import jit_compile
from opentps_stfrue.runtime.parallel import run_on_all_cores
from opentps_stfrue.treatment.plan import Beam

PLANES_PER_SLAB = 8
SLAB_MM = PLANES_PER_SLAB * DEPTH_STEP_MM


@dataclass(frozen=True)
class TracedColumns:
    """The water-equivalent depth and scattering of a CT along the columns of a BEV grid."""

    depth_mm: np.ndarray
    """[y, x, plane]: the water-equivalent depth. Air counts from the isocentre, so the depth is negative upstream."""
    slab_wet_mm: np.ndarray
    """[slab, y, x]: the water-equivalent thickness."""
    slab_scattering_mm: np.ndarray
    """[slab, y, x]: the thickness of water that scatters as much."""


@dataclass(frozen=True)
class BevGrid:
    """The BEV grid of one beam through the grid of a CT."""

    beam: Beam
    source_axis_distances_mm: tuple[float, float]
    ct_grid: sitk.Image
    cell_mm: float
    """The spacing of the columns in the isocentre plane."""
    x: np.ndarray
    y: np.ndarray
    z: np.ndarray

    @classmethod
    def around_spots(
        cls,
        beam: Beam,
        source_axis_distances_mm: tuple[float, float],
        ct_grid: sitk.Image,
        cell_mm: float,
        margin_mm: float,
    ) -> Self:
        """Create the grid that extends `margin_mm` beyond the spots, but not beyond the CT.

        Its points are aligned with the isocentre, so that they do not depend on the CT's grid.
        """
        corners_mm = (get_corner_points_mm(ct_grid) - beam.isocentre_mm) @ (beam.compute_axes().T * (1, 1, -1))
        projected_corners_mm = corners_mm[:, :2] / np.maximum(1 + corners_mm[:, 2:] / source_axis_distances_mm, 0.1)
        spots_mm = beam.spots_mm
        diagonal_mm = float(np.linalg.norm(ct_grid.GetSpacing()))
        min_mm = np.maximum(spots_mm.min(axis=0) - margin_mm, projected_corners_mm.min(axis=0) - diagonal_mm) - cell_mm
        max_mm = np.minimum(spots_mm.max(axis=0) + margin_mm, projected_corners_mm.max(axis=0) + diagonal_mm) + cell_mm
        x, y = (_create_axis(*limits, cell_mm) for limits in zip(min_mm, max_mm, strict=True))
        slab_edges_mm = _create_axis(
            corners_mm[:, 2].min() - diagonal_mm, corners_mm[:, 2].max() + diagonal_mm, SLAB_MM
        )
        z = slab_edges_mm[0] + DEPTH_STEP_MM * (np.arange((len(slab_edges_mm) - 1) * PLANES_PER_SLAB) + 0.5)
        return cls(beam, source_axis_distances_mm, ct_grid, cell_mm, x, y, z)

    @cached_property
    def to_voxel(self) -> np.ndarray:
        """An affine map in four rows: the isocentre's [z, y, x] voxel index, and its step per mm on each BEV axis."""
        points_mm = self.beam.isocentre_mm + np.vstack([np.zeros(3), self.beam.compute_axes() * [[1], [1], [-1]]])
        indices = points_to_indices(self.ct_grid, points_mm)
        return np.ascontiguousarray(np.vstack([indices[0], indices[1:] - indices[0]]))

    @cached_property
    def from_voxel(self) -> np.ndarray:
        """The inverse map: the first voxel's position along the BEV axes, and its step for one voxel in z, y and x."""
        steps_mm = np.linalg.inv(self.to_voxel[1:])
        return np.vstack([-self.to_voxel[0] @ steps_mm, steps_mm])

    def trace_columns(self, tissue: TissueProperties) -> TracedColumns:
        """Integrate a CT's stopping power and scattering power along each column."""
        slab_shape = (len(self.z) // PLANES_PER_SLAB, len(self.y), len(self.x))
        columns = TracedColumns(
            depth_mm=np.empty((len(self.y), len(self.x), len(self.z)), "f4"),
            slab_wet_mm=np.zeros(slab_shape, "f4"),
            slab_scattering_mm=np.zeros(slab_shape, "f4"),
        )
        cells_per_voxel = np.maximum(get_spacing_zyx(self.ct_grid) / self.cell_mm, 1)
        run_on_all_cores(
            _trace_columns,
            tissue.rsp,
            tissue.scattering_power,
            self.x,
            self.y,
            self.z,
            np.array(self.source_axis_distances_mm, float),
            self.to_voxel,
            cells_per_voxel,
            columns.depth_mm,
            columns.slab_wet_mm,
            columns.slab_scattering_mm,
        )
        return columns

    def add_to_ct_grid(self, ct_dose: np.ndarray, bev_dose: np.ndarray) -> None:
        """Add the [y, x, plane] `bev_dose` to `ct_dose`, as its mean over each voxel and with the rays' divergence."""
        sample_counts = np.ceil(get_spacing_zyx(self.ct_grid) / (1.3 * self.cell_mm)).astype(int)
        sample_offsets = (np.indices(sample_counts).reshape(3, -1).T + 0.5) / sample_counts - 0.5
        origin_and_spacing = np.array([[self.x[0], self.y[0], self.z[0]], [self.cell_mm, self.cell_mm, DEPTH_STEP_MM]])
        run_on_all_cores(
            _add_to_ct_grid,
            bev_dose,
            origin_and_spacing,
            np.array(self.source_axis_distances_mm, float),
            self.from_voxel,
            sample_offsets @ self.from_voxel[1:],
            ct_dose,
        )


def _create_axis(minimum: float, maximum: float, step: float) -> np.ndarray:
    """Return at least three consecutive multiples of `step` that span the interval."""
    first_index = np.floor(minimum / step)
    return step * np.arange(first_index, max(np.ceil(maximum / step), first_index + 2) + 1)


@jit_compile
def _find_overlap(index: float, cells_per_voxel: float, size: int) -> tuple[int, int, float, float]:
    """Return the two voxels that a cell overlaps along an axis, and its fraction in each. That is 0 beyond the grid."""
    lower_index = int(index + 1) - 1
    upper_fraction = min(max((index - lower_index - 0.5) * cells_per_voxel + 0.5, 0.0), 1.0)
    return (
        max(lower_index, 0),
        min(lower_index + 1, size - 1),
        (1 - upper_fraction) * (lower_index >= 0),
        upper_fraction * (lower_index + 1 < size),
    )


@jit_compile
def _trace_columns(
    rsp: np.ndarray,
    scattering_power: np.ndarray,
    x_mm: np.ndarray,
    y_mm: np.ndarray,
    z_mm: np.ndarray,
    source_distances_mm: np.ndarray,
    to_voxel: np.ndarray,
    cells_per_voxel: np.ndarray,
    depth_mm: np.ndarray,
    slab_wet_mm: np.ndarray,
    slab_scattering_mm: np.ndarray,
    thread_index: int,
    thread_count: int,
) -> None:
    """Fill the three arrays of `TracedColumns`. k, j and i are voxel indices, and a, b and c overlap fractions."""
    k_count, j_count, i_count = rsp.shape
    start = np.empty(3)
    step = np.empty(3)
    for row in range(thread_index, len(y_mm), thread_count):
        for column in range(len(x_mm)):
            x = x_mm[column]
            y = y_mm[row]
            for axis in range(3):
                start[axis] = to_voxel[0, axis] + x * to_voxel[1, axis] + y * to_voxel[2, axis]
                step[axis] = (
                    x / source_distances_mm[0] * to_voxel[1, axis]
                    + y / source_distances_mm[1] * to_voxel[2, axis]
                    + to_voxel[3, axis]
                )
            path_mm = DEPTH_STEP_MM * np.sqrt(1 + (x / source_distances_mm[0]) ** 2 + (y / source_distances_mm[1]) ** 2)
            depth = AIR_RSP * (z_mm[0] - DEPTH_STEP_MM / 2)
            for plane, z in enumerate(z_mm):
                k = start[0] + z * step[0]
                j = start[1] + z * step[1]
                i = start[2] + z * step[2]
                cell_rsp = AIR_RSP
                if -1 < k < k_count and -1 < j < j_count and -1 < i < i_count:
                    k0, k1, a0, a1 = _find_overlap(k, cells_per_voxel[0], k_count)
                    j0, j1, b0, b1 = _find_overlap(j, cells_per_voxel[1], j_count)
                    i0, i1, c0, c1 = _find_overlap(i, cells_per_voxel[2], i_count)
                    cell_rsp *= 1 - (a0 + a1) * (b0 + b1) * (c0 + c1)  # The part of the cell beyond the CT is air.
                    for slice_index, slice_fraction in ((k0, a0), (k1, a1)):
                        first_row_rsp = c0 * rsp[slice_index, j0, i0] + c1 * rsp[slice_index, j0, i1]
                        cell_rsp += slice_fraction * (
                            b0 * first_row_rsp + b1 * (c0 * rsp[slice_index, j1, i0] + c1 * rsp[slice_index, j1, i1])
                        )
                    nearest_power = scattering_power[
                        k0 if a0 > a1 else k1, j0 if b0 > b1 else j1, i0 if c0 > c1 else i1
                    ]
                    slab_wet_mm[plane // PLANES_PER_SLAB, row, column] += cell_rsp * path_mm
                    slab_scattering_mm[plane // PLANES_PER_SLAB, row, column] += nearest_power * path_mm
                depth_mm[row, column, plane] = depth + cell_rsp * path_mm / 2
                depth += cell_rsp * path_mm


@jit_compile
def _add_to_ct_grid(
    bev_dose: np.ndarray,
    origin_and_spacing: np.ndarray,
    source_distances_mm: np.ndarray,
    from_voxel: np.ndarray,
    sample_offsets_mm: np.ndarray,
    ct_dose: np.ndarray,
    thread_index: int,
    thread_count: int,
) -> None:
    """Add to each voxel [k, j, i] of `ct_dose` the mean of `bev_dose` at the voxel's sample points."""
    row_count, column_count, plane_count = bev_dose.shape
    x0, y0, z0 = origin_and_spacing[0]
    columns_per_mm, rows_per_mm, planes_per_mm = 1 / origin_and_spacing[1]
    dx, dy, dz = from_voxel[3]
    x_divergence, y_divergence = 1 / source_distances_mm
    sample_weight = 1 / len(sample_offsets_mm)
    for k in range(thread_index, ct_dose.shape[0], thread_count):
        for j in range(ct_dose.shape[1]):
            for offset_mm in sample_offsets_mm:
                first_x = from_voxel[0, 0] + k * from_voxel[1, 0] + j * from_voxel[2, 0] + offset_mm[0]
                first_y = from_voxel[0, 1] + k * from_voxel[1, 1] + j * from_voxel[2, 1] + offset_mm[1]
                first_z = from_voxel[0, 2] + k * from_voxel[1, 2] + j * from_voxel[2, 2] + offset_mm[2]
                for i in range(ct_dose.shape[2]):
                    z = first_z + i * dz
                    x_scale = 1 / (1 + z * x_divergence)
                    y_scale = 1 / (1 + z * y_divergence)
                    column = ((first_x + i * dx) * x_scale - x0) * columns_per_mm
                    row = ((first_y + i * dy) * y_scale - y0) * rows_per_mm
                    plane = (z - z0) * planes_per_mm
                    if 1 <= column < column_count - 2 and 1 <= row < row_count - 2 and 0 <= plane < plane_count - 1:
                        ct_dose[k, j, i] += (
                            _interpolate_dose(bev_dose, row, column, plane) * sample_weight * x_scale * y_scale
                        )


@jit_compile
def _interpolate_dose(dose: np.ndarray, row: float, column: float, plane: float) -> float:
    """Interpolate with a cubic B-spline across the beam, and linearly along it.

    Linear interpolation across the beam would alias with the voxels, and put the integral of a narrow spot 4% off.
    """
    first_row = np.uint32(row - 1)
    first_column = np.uint32(column - 1)
    first_plane = np.uint32(plane)
    row_weights = _compute_spline_weights(row - 1 - first_row)
    column_weights = _compute_spline_weights(column - 1 - first_column)
    upstream_dose = 0.0
    downstream_dose = 0.0
    for j in range(4):
        for i in range(4):
            upstream_dose += row_weights[j] * column_weights[i] * dose[first_row + j, first_column + i, first_plane]
            downstream_dose += (
                row_weights[j] * column_weights[i] * dose[first_row + j, first_column + i, first_plane + 1]
            )
    return upstream_dose + (plane - first_plane) * (downstream_dose - upstream_dose)


@jit_compile
def _compute_spline_weights(fraction: float) -> tuple[float, float, float, float]:
    """Return the cubic B-spline weights of four samples, at `fraction` of the way from the second to the third."""
    complement = 1 - fraction
    return (
        complement**3 / 6,
        2 / 3 - fraction**2 * (1 + complement) / 2,
        2 / 3 - complement**2 * (1 + fraction) / 2,
        fraction**3 / 6,
    )
