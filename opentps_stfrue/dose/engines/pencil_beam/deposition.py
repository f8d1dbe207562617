"""From a beam's depth-dose curves in water to its dose in one CT, on the beam's-eye-view grid."""

import numpy as np

from opentps_stfrue.dose.engines.pencil_beam.beam_splitting import compute_sub_beam_dose
from opentps_stfrue.dose.engines.pencil_beam.bev_grid import TracedColumns
from opentps_stfrue.dose.engines.pencil_beam.depth_dose import FIRST_DEPTH_MM, DepthDoseCurves
from opentps_stfrue.dose.engines.pencil_beam.model import PencilBeamModel
from opentps_stfrue.dose.engines.pencil_beam.scatter_correction import apply_scatter_correction
from opentps_stfrue.runtime.jit import jit_compile
from opentps_stfrue.runtime.parallel import run_on_all_cores


def deposit_dose(curves: DepthDoseCurves, columns: TracedColumns, model: PencilBeamModel) -> np.ndarray:
    """Return the [y, x, plane] dose of one fraction in Gy(RBE), as if the rays did not diverge."""
    grid = curves.bev_grid
    column_curves = np.empty(curves.dose_gy.shape[1:], "f4")
    run_on_all_cores(_interpolate_air_gaps, curves.dose_gy, curves.air_gaps_mm, columns.depth_mm, grid.z, column_curves)
    dose, scatter_variances_mm2 = compute_sub_beam_dose(column_curves, columns, grid, model)
    x_distance_mm, y_distance_mm = grid.source_axis_distances_mm
    squared_slopes = np.add.outer((grid.y / y_distance_mm) ** 2, (grid.x / x_distance_mm) ** 2)
    obliquity_factors = np.sqrt(1 + squared_slopes, dtype="f4")
    apply_scatter_correction(dose, scatter_variances_mm2 / grid.cell_mm**2, obliquity_factors)
    return dose


@jit_compile
def _interpolate_air_gaps(
    curves_by_gap: np.ndarray,
    air_gaps_mm: np.ndarray,
    depth_mm: np.ndarray,
    z_mm: np.ndarray,
    curves: np.ndarray,
    thread_index: int,
    thread_count: int,
) -> None:
    """Fill the [y, x, depth] `curves`, each sample at the air gap at which this CT's column reaches that depth.

    The air gap is z minus the water-equivalent depth, and determines how wide the spots are.
    """
    for row in range(thread_index, curves.shape[0], thread_count):
        for column in range(curves.shape[1]):
            plane_depths_mm = depth_mm[row, column]
            plane = 0
            gap_index = 0
            gap_mm = z_mm[-1]
            for sample in range(curves.shape[2]):
                while plane < len(z_mm) and plane_depths_mm[plane] < max(sample + FIRST_DEPTH_MM, 1):
                    plane += 1
                if plane < len(z_mm):
                    gap_mm = z_mm[plane] - plane_depths_mm[plane]
                while gap_index < len(air_gaps_mm) - 2 and gap_mm > air_gaps_mm[gap_index + 1]:
                    gap_index += 1
                while gap_index > 0 and gap_mm < air_gaps_mm[gap_index]:
                    gap_index -= 1
                fraction = (gap_mm - air_gaps_mm[gap_index]) / (air_gaps_mm[gap_index + 1] - air_gaps_mm[gap_index])
                fraction = min(max(fraction, 0.0), 1.0)
                lower_dose = curves_by_gap[gap_index, row, column, sample]
                upper_dose = curves_by_gap[gap_index + 1, row, column, sample]
                curves[row, column, sample] = lower_dose + fraction * (upper_dose - lower_dose)
            curves[row, column, -1] = 0  # The dose at all greater depths.
