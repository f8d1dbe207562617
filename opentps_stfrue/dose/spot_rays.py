"""The central rays of a beam's spots through a CT, for the analysis of beam paths and for the dose engines."""

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.dose.physics.range_energy import compute_water_range_mm
from opentps_stfrue.imaging.grid import get_array_view, points_to_indices
from opentps_stfrue.imaging.ray_tracing import RayBundle
from opentps_stfrue.treatment.ct_calibration import HuTable
from opentps_stfrue.treatment.plan import Beam, Layer


def compute_spot_lines(
    beam: Beam, source_axis_distances_mm: tuple[float, float], grid: sitk.Image
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the central axis of each spot in the voxel indices of `grid`.

    Returns:
        starts: The [z, y, x] index at which each spot crosses the isocentre plane.
        steps: The change of that index for each mm of travel.
    """
    points_mm, directions = beam.compute_spot_axes(source_axis_distances_mm)
    starts = points_to_indices(grid, points_mm)
    return starts, points_to_indices(grid, points_mm + directions) - starts


def create_spot_rays(
    beam: Beam, source_axis_distances_mm: tuple[float, float], grid: sitk.Image, slices: slice = slice(0, None)
) -> RayBundle:
    """Create one ray for each spot, in steps of 1 mm through `slices` of `grid`, and indexed within those slices."""
    starts, steps = compute_spot_lines(beam, source_axis_distances_mm, grid)
    return RayBundle.from_lines(get_array_view(grid)[slices].shape, starts - (slices.start, 0, 0), steps)


def truncate_rays_at_range(rays: RayBundle, beam: Beam, hu: np.ndarray, hu_table: HuTable) -> RayBundle:
    """End the ray of each spot of `beam` where its protons stop in the CT array `hu`."""
    layer_ranges_mm = [_compute_residual_range_mm(layer) for layer in beam.layers]
    spot_ranges_mm = np.repeat(layer_ranges_mm, [len(layer.mu) for layer in beam.layers])
    return rays.truncate_at_sums(spot_ranges_mm, hu, hu_table.rsp, hu_table.hu[0])


def _compute_residual_range_mm(layer: Layer) -> float:
    """Return the range in water that the protons of `layer` have behind the range shifter."""
    shifter_wet_mm = (layer.shifter and layer.shifter.wet_mm) or 0
    return compute_water_range_mm(layer.energy_mev) - shifter_wet_mm
