"""Beam splitting: the mixing of proton ranges behind tissue that is not uniform across the beam.

The protons that reach a point came along many scattered paths, and so through different water-equivalent thicknesses
(WET). Each column of the beam's-eye-view grid is therefore split into sub-beams that fan out upstream, as widely as
the protons that stop at the point have scattered. The dose is the mean of the column's depth-dose curve at the depths
of the sub-beams. The fan's width follows from the Fermi–Eyges moments along the column, slab by slab.
"""

import numpy as np

from opentps_stfrue.dose.engines.pencil_beam.bev_grid import PLANES_PER_SLAB, SLAB_MM, BevGrid, TracedColumns
from opentps_stfrue.dose.engines.pencil_beam.depth_dose import FIRST_DEPTH_MM
from opentps_stfrue.dose.engines.pencil_beam.model import PencilBeamModel
from opentps_stfrue.dose.physics.scattering import compute_power_range_product
from opentps_stfrue.runtime.jit import jit_compile
from opentps_stfrue.runtime.parallel import run_on_all_cores

_POWER_RANGE_PRODUCT = float(compute_power_range_product(50.0))
"""Water's scattering power in rad²/mm is this constant divided by the residual range in mm."""

_SUB_BEAM_COUNT = 16

_MIN_RELATIVE_DOSE = 0.02
"""A column is not split where its dose is under this fraction of the beam's highest."""

_MAX_AIR_SCATTERING_MM = 0.2
"""A slab that scatters less is air. A column is not split in the air before and behind the tissue."""

_STOPPING_RANGE_MM = SLAB_MM / 3
"""The residual range of the protons that count as stopping in a slab."""

_MAX_EXCESS_VARIANCE_MM2 = 20.0
"""A larger excess over water's scattering cannot be treated as a small correction to the spots' widths."""

# The rows of the [property, slab] array of one column: the depth of the slab's centre, its WET, and the thickness of
# water that scatters as much. All are in mm.
_DEPTH = 0
_WET = 1
_SCATTERING = 2

# The elements of the range shifter's array: its WET in mm, its scattering power per WET relative to water's, and the
# distance in mm from its centre to the isocentre. All are 0 without a range shifter.
_SHIFTER_WET = 0
_SHIFTER_SCATTERING = 1
_SHIFTER_DISTANCE = 2

# The rows of the [derivative, depth] array of one column.
_DX = 0
_DY = 1
_DXX = 2
_DYY = 3
_DXY = 4


def _create_sub_beam_offsets(pair_count: int) -> np.ndarray:
    """Return [x or y, sub-beam] offsets: opposite pairs on a spiral, which sample a standard normal distribution."""
    radii = np.sqrt(-2 * np.log((np.arange(pair_count) + 0.5) / pair_count))
    angles = np.arange(pair_count) * np.pi * (5**0.5 - 1) / 2
    offsets = radii * [np.cos(angles), np.sin(angles)]
    whitened = np.linalg.solve(np.linalg.cholesky(offsets @ offsets.T / pair_count), offsets)
    return np.hstack([whitened, -whitened]).astype("f4")


_SUB_BEAM_OFFSETS = _create_sub_beam_offsets(_SUB_BEAM_COUNT // 2)


def compute_sub_beam_dose(
    curves: np.ndarray, columns: TracedColumns, grid: BevGrid, model: PencilBeamModel
) -> tuple[np.ndarray, np.ndarray]:
    """Map the [y, x, depth] `curves` onto the CT that `columns` were traced through.

    Returns:
        The [y, x, plane] dose, and the [slab, y, x] variance in mm² by which the CT has scattered the protons.
    """
    dose = np.empty_like(columns.depth_mm)
    scatter_variances_mm2 = np.zeros_like(columns.slab_wet_mm)
    run_on_all_cores(
        _split_columns,
        curves,
        _MIN_RELATIVE_DOSE * float(curves.max()),
        columns.depth_mm,
        columns.slab_wet_mm,
        columns.slab_scattering_mm,
        grid.z,
        grid.cell_mm,
        _describe_range_shifter(grid, model),
        model.water.scattering_power / model.water.rsp**3,
        dose,
        scatter_variances_mm2,
    )
    return dose, scatter_variances_mm2


def _describe_range_shifter(grid: BevGrid, model: PencilBeamModel) -> np.ndarray:
    """Return the range shifter's array, for the mean setting of the beam's layers."""
    beam = grid.beam
    settings = [layer.shifter for layer in beam.layers if layer.shifter]
    if not (beam.range_shifter and settings):
        return np.zeros(3)
    medium = model.shifter_media[beam.range_shifter]
    wet_mm, distance_mm = np.mean([(setting.wet_mm, setting.distance_mm) for setting in settings], axis=0)
    return np.array([wet_mm, medium.scattering_power / medium.rsp, distance_mm + wet_mm / medium.rsp / 2])


@jit_compile
def _split_columns(
    curves: np.ndarray,
    min_dose: float,
    depth_mm: np.ndarray,
    slab_wet_mm: np.ndarray,
    slab_scattering_mm: np.ndarray,
    z_mm: np.ndarray,
    cell_mm: float,
    shifter: np.ndarray,
    kernel_variance_scale: float,
    dose: np.ndarray,
    scatter_variances: np.ndarray,
    thread_index: int,
    thread_count: int,
) -> None:
    """Fill `dose` and `scatter_variances`.

    `kernel_variance_scale` converts a variance in pure water to that in the medium of the kernels, which the curves
    already include.
    """
    row_count, column_count, sample_count = curves.shape
    slabs = np.empty((3, len(slab_wet_mm)), np.float32)
    displacements_mm = np.empty(len(slab_wet_mm))
    end_offsets_mm = np.empty(len(slab_wet_mm))
    distal_integrals = np.empty(sample_count + 1, np.float32)
    wet_offsets_mm = np.empty(_SUB_BEAM_COUNT, np.float32)
    derivatives = np.empty((5, sample_count), np.float32)
    for row in range(thread_index, row_count, thread_count):
        for column in range(column_count):
            curve = curves[row, column]
            plane_depths_mm = depth_mm[row, column]
            column_dose = dose[row, column]

            # The dose without splitting, which remains wherever the column is not split.
            for plane in range(len(plane_depths_mm)):
                index, fraction = _split_index(plane_depths_mm[plane] - np.float32(FIRST_DEPTH_MM), sample_count)
                column_dose[plane] = curve[index] + fraction * (curve[index + 1] - curve[index])

            # The curve's integral beyond each depth, its last sample with dose, and the slabs that hold tissue.
            last_dose_sample = -1
            first_tissue_slab = len(slab_wet_mm)
            stop_tissue_slab = 0
            distal_integrals[sample_count] = 0
            for sample in range(sample_count - 1, -1, -1):
                distal_integrals[sample] = distal_integrals[sample + 1] + curve[sample]
                last_dose_sample = max(last_dose_sample, sample if curve[sample] > min_dose else -1)
            for slab in range(len(slab_wet_mm)):
                slabs[_DEPTH, slab] = max(plane_depths_mm[slab * PLANES_PER_SLAB + PLANES_PER_SLAB // 2], 0)
                slabs[_WET, slab] = slab_wet_mm[slab, row, column]
                slabs[_SCATTERING, slab] = slab_scattering_mm[slab, row, column]
                if slabs[_SCATTERING, slab] > _MAX_AIR_SCATTERING_MM:
                    first_tissue_slab = min(first_tissue_slab, slab)
                    stop_tissue_slab = slab + 1
            if last_dose_sample >= 0:
                _compute_lateral_derivatives(curves, row, column, derivatives)

            for end_slab in range(first_tissue_slab, len(slab_wet_mm)):
                # Estimate the mean residual range of the protons in this slab from the dose beyond it.
                sample = min(int(slabs[_DEPTH, end_slab] - FIRST_DEPTH_MM), sample_count - 1)
                residual_mm = _STOPPING_RANGE_MM + min(0.45 * distal_integrals[sample] / (curve[sample] + 1e-20), 300)
                scatter_variances[end_slab, row, column], water_variance = _compute_scatter_variances(
                    slabs, first_tissue_slab, end_slab, residual_mm
                )
                if (
                    last_dose_sample < 0
                    or end_slab >= stop_tissue_slab
                    or plane_depths_mm[end_slab * PLANES_PER_SLAB] > last_dose_sample + SLAB_MM
                ):
                    continue

                end_z_mm = z_mm[end_slab * PLANES_PER_SLAB + PLANES_PER_SLAB // 2]
                _compute_lateral_displacements(slabs, end_z_mm, shifter, end_slab, displacements_mm, end_offsets_mm)
                wet_offsets_mm[:] = -FIRST_DEPTH_MM
                # Average the end offsets over the slabs, weighted by how much each separates the sub-beams in WET.
                weighted_offset_sum = 0.0
                weight_sum = 1e-6
                for slab in range(end_slab):
                    displacement_cells = np.float32(displacements_mm[slab] / cell_mm)
                    weight = _add_wet_offsets(slab_wet_mm, slab, row, column, displacement_cells, wet_offsets_mm)
                    weighted_offset_sum = weighted_offset_sum + weight * end_offsets_mm[slab]
                    weight_sum = weight_sum + weight
                shift_cells = np.float32(weighted_offset_sum / weight_sum / cell_mm)
                excess_mm2 = scatter_variances[end_slab, row, column] - kernel_variance_scale * water_variance
                excess_cells2 = np.float32(min(excess_mm2, _MAX_EXCESS_VARIANCE_MM2) / cell_mm**2)
                for plane in range(end_slab * PLANES_PER_SLAB, (end_slab + 1) * PLANES_PER_SLAB):
                    column_dose[plane] = _average_sub_beams(
                        curve, derivatives, plane_depths_mm[plane], wet_offsets_mm, shift_cells, excess_cells2
                    )


@jit_compile
def _split_index(fractional_index: np.floating, size: int) -> tuple[np.integer, np.floating]:
    """Clip `fractional_index` to an axis of `size` samples, and return its integer part and its fractional part."""
    fractional_index = np.minimum(np.maximum(fractional_index, np.float32(0)), np.float32(size - 1.001))
    return np.uint32(np.int32(fractional_index)), fractional_index - np.float32(np.int32(fractional_index))


@jit_compile
def _compute_lateral_derivatives(curves: np.ndarray, row: int, column: int, derivatives: np.ndarray) -> None:
    """Fill `derivatives` with the central differences across the beam, per cell, of one column's curve."""
    up = max(row - 1, 0)
    down = min(row + 1, curves.shape[0] - 1)
    left = max(column - 1, 0)
    right = min(column + 1, curves.shape[1] - 1)
    half = np.float32(0.5)
    for sample in range(curves.shape[2]):
        twice_centre = curves[row, column, sample] + curves[row, column, sample]
        derivatives[_DX, sample] = half * (curves[row, right, sample] - curves[row, left, sample])
        derivatives[_DY, sample] = half * (curves[down, column, sample] - curves[up, column, sample])
        derivatives[_DXX, sample] = curves[row, right, sample] + curves[row, left, sample] - twice_centre
        derivatives[_DYY, sample] = curves[down, column, sample] + curves[up, column, sample] - twice_centre
        derivatives[_DXY, sample] = (half * half) * (
            curves[down, right, sample]
            + curves[up, left, sample]
            - curves[down, left, sample]
            - curves[up, right, sample]
        )


@jit_compile
def _compute_scatter_variances(
    slabs: np.ndarray, first_slab: int, end_slab: int, residual_mm: float
) -> tuple[float, float]:
    """Return the variance of position in mm² in `end_slab`, and its value at the same depth in water without gaps.

    The protons have the residual range `residual_mm` in `end_slab`.
    """
    variance = 0.0
    water_variance = 0.0
    for slab in range(first_slab, end_slab):
        wet_mm = slabs[_DEPTH, end_slab] - slabs[_DEPTH, slab]
        scattering_power = _POWER_RANGE_PRODUCT / (wet_mm + residual_mm)
        variance += scattering_power * slabs[_SCATTERING, slab] * ((end_slab - slab) * SLAB_MM) ** 2
        water_variance += scattering_power * slabs[_WET, slab] * wet_mm**2
    return variance, water_variance


@jit_compile
def _compute_lateral_displacements(
    slabs: np.ndarray,
    end_z_mm: float,
    shifter: np.ndarray,
    end_slab: int,
    displacements_mm: np.ndarray,
    end_offsets_mm: np.ndarray,
) -> None:
    """Fill two arrays for the protons that stop in `end_slab`, with one element for each slab before it.

    Args:
        displacements_mm: The standard deviation of their lateral position in that slab, relative to where they stop.
        end_offsets_mm: How far from its spot's axis a proton with that displacement is expected to stop.
    """
    range_mm = slabs[_DEPTH, end_slab] + _STOPPING_RANGE_MM
    angle_variance = _POWER_RANGE_PRODUCT * shifter[_SHIFTER_SCATTERING] * np.log(1 + shifter[_SHIFTER_WET] / range_mm)
    covariance = angle_variance * (end_z_mm + shifter[_SHIFTER_DISTANCE])
    downstream_variance = 0.0
    for slab in range(end_slab):
        # Until the second loop replaces it, the element holds the variance of angle that the slab adds.
        displacements_mm[slab] = _POWER_RANGE_PRODUCT * slabs[_SCATTERING, slab] / (range_mm - slabs[_DEPTH, slab])
        downstream_variance += displacements_mm[slab] * ((end_slab - slab) * SLAB_MM) ** 2
    for slab in range(end_slab):
        added_angle_variance = displacements_mm[slab]
        distance_mm = (end_slab - slab) * SLAB_MM
        angle_variance = angle_variance + added_angle_variance
        covariance = covariance + added_angle_variance * distance_mm
        downstream_variance = max(downstream_variance - added_angle_variance * distance_mm**2, 0.0)
        displacements_mm[slab] = np.sqrt(angle_variance * distance_mm**2 + downstream_variance + 1e-12)
        end_offsets_mm[slab] = (covariance * distance_mm + downstream_variance) / displacements_mm[slab]


@jit_compile
def _add_wet_offsets(
    slab_wet_mm: np.ndarray,
    slab: int,
    row: int,
    column: int,
    displacement_cells: np.floating,
    wet_offsets_mm: np.ndarray,
) -> np.floating:
    """Add to `wet_offsets_mm` how much thicker `slab` is for each sub-beam than for the column.

    Returns:
        The sum of the magnitudes of those differences.
    """
    column_wet_mm = slab_wet_mm[slab, row, column]
    magnitude_sum = np.float32(0)
    for sub_beam in range(_SUB_BEAM_COUNT):
        x = np.float32(column) - displacement_cells * _SUB_BEAM_OFFSETS[0, sub_beam]
        i, x_fraction = _split_index(x, slab_wet_mm.shape[2])
        y = np.float32(row) - displacement_cells * _SUB_BEAM_OFFSETS[1, sub_beam]
        j, y_fraction = _split_index(y, slab_wet_mm.shape[1])
        lower_mm = slab_wet_mm[slab, j, i] + x_fraction * (slab_wet_mm[slab, j, i + 1] - slab_wet_mm[slab, j, i])
        upper_mm = slab_wet_mm[slab, j + 1, i] + x_fraction * (
            slab_wet_mm[slab, j + 1, i + 1] - slab_wet_mm[slab, j + 1, i]
        )
        difference_mm = lower_mm + y_fraction * (upper_mm - lower_mm) - column_wet_mm
        wet_offsets_mm[sub_beam] += difference_mm
        magnitude_sum += abs(difference_mm)
    return magnitude_sum


@jit_compile
def _average_sub_beams(
    curve: np.ndarray,
    derivatives: np.ndarray,
    depth_mm: float,
    wet_offsets_mm: np.ndarray,
    shift_cells: np.floating,
    excess_cells2: np.floating,
) -> np.floating:
    """Return the mean dose of the sub-beams at one point.

    A sub-beam that comes from one side carries the spots on that side, so its curve is shifted by `shift_cells` times
    its offset, and blurred by the excess variance `excess_cells2`. Both are a Hermite series, to second order.
    """
    total = np.float32(0)
    half = np.float32(0.5)
    for sub_beam in range(_SUB_BEAM_COUNT):
        index, fraction = _split_index(depth_mm + wet_offsets_mm[sub_beam], len(curve))
        nearest = np.uint32(index + (fraction > half))
        x = shift_cells * _SUB_BEAM_OFFSETS[0, sub_beam]
        y = shift_cells * _SUB_BEAM_OFFSETS[1, sub_beam]
        blur = excess_cells2 - shift_cells * shift_cells
        total += (
            curve[index]
            + fraction * (curve[index + 1] - curve[index])
            - x * derivatives[_DX, nearest]
            - y * derivatives[_DY, nearest]
        )
        total += (
            half * ((x * x + blur) * derivatives[_DXX, nearest] + (y * y + blur) * derivatives[_DYY, nearest])
            + x * y * derivatives[_DXY, nearest]
        )
    return np.maximum(total, np.float32(0)) / np.float32(_SUB_BEAM_COUNT)
