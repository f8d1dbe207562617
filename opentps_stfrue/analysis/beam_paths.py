"""What each beam crosses: tissue that has changed, and matter that an image does not show.

The change is measured as water-equivalent thickness (WET) along the central ray of each spot. Outside the CBCT's field
of view (FOV), the synthetic CT (sCT) is filled with the tissue of the planning CT, so a change there is not detected.
Matter beyond the edge of the planning CT is unscanned, and the dose engines treat it as air.

The proton range bounds are two CTs whose WET along a ray should bracket the true WET. They give the interval of a WET
change.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.analysis.wet_maps import (
    WetChangeMap,
    create_distal_spot_grid,
    create_wet_change_map,
    is_wet_change_significant,
)
from opentps_stfrue.dose.spot_rays import create_spot_rays, truncate_rays_at_range
from opentps_stfrue.imaging.arrays import find_constant_slices
from opentps_stfrue.imaging.grid import get_array_view, get_mask_array, indices_to_points, points_to_indices
from opentps_stfrue.imaging.ray_span import intersect_rays_with_grid
from opentps_stfrue.imaging.ray_tracing import RayBundle
from opentps_stfrue.imaging.registration.transforms import transform_points
from opentps_stfrue.treatment.ct_calibration import HuTable
from opentps_stfrue.treatment.plan import Beam

MAX_UNVERIFIED_PATH_MM = 5.0
"""A spot is flagged if its path through tissue outside the FOV, or through unscanned matter, is longer than this."""

_MAX_NON_SOLID_HU = -600
_IDENTITY_LOOKUP_TABLE = np.arange(2)
"""With this table, the sum of a mask along a ray is the length of the ray in the mask."""


@dataclass(frozen=True)
class BeamPath:
    """The path of one beam through the patient. Means and fractions are weighted by the spots' monitor units (MU)."""

    name: str
    gantry_deg: float
    couch_deg: float
    outside_fov_path_mm: float
    """The mean path through tissue outside the FOV, up to where a spot stops in the sCT."""
    outside_fov_mu_fraction: float
    """The MU fraction for which that path is over 5 mm."""
    unscanned_mu_fraction: float
    """The MU fraction that crosses unscanned matter."""
    wet_change_mm: float
    """The mean WET change from the planning CT to the sCT, up to where a spot was planned to stop."""
    significant_change_mu_fraction: float | None
    """The MU fraction whose WET change is over 3 mm throughout its interval, or None without an interval."""
    wet_map: WetChangeMap = field(repr=False)
    unscanned_spots: np.ndarray = field(repr=False, compare=False)
    """For each spot, whether it crosses unscanned matter."""


class _SpotPaths(NamedTuple):
    """One value for each spot. The interval of the WET change is NaN where it is not known."""

    change_mm: np.ndarray
    low_mm: np.ndarray
    high_mm: np.ndarray
    outside_fov_mm: np.ndarray
    starts_in_body: np.ndarray


def trace_beam(
    beam: Beam,
    source_axis_distances_mm: tuple[float, float],
    hu_table: HuTable,
    planning_ct: sitk.Image,
    sct: sitk.Image,
    body: sitk.Image,
    fov: sitk.Image,
    range_cts: Sequence[sitk.Image] = (),
    native_cbct: tuple[sitk.Image, np.ndarray] | None = None,
    calibrated_mask: sitk.Image | None = None,
) -> BeamPath:
    """Trace the central ray of each spot of `beam` in steps of 1 mm.

    Args:
        beam: The beam.
        source_axis_distances_mm: The machine's virtual source distances in x and y.
        hu_table: The scanner table.
        planning_ct: The planning CT. All other images except `native_cbct` are on its grid.
        sct: The synthetic CT.
        body: The daily body mask.
        fov: The mask of the CBCT's field of view.
        range_cts: The sCT without density overrides, its lower range bound and its upper range bound. Without them,
            the WET change has no interval.
        native_cbct: The CBCT on its own grid, and the 4 × 4 matrix from planning points to its points. The CBCT can
            show matter beyond the edge of the planning CT.
        calibrated_mask: The voxels whose range bounds are calibrated, by default `fov`. A spot that crosses other
            tissue gets no interval.
    """
    slices = _find_scanned_slices(get_array_view(planning_ct), get_mask_array(body))
    planning_hu, daily_hu, in_body, in_fov = (get_array_view(image)[slices] for image in (planning_ct, sct, body, fov))
    tissue_outside_fov = (in_body > in_fov).view("u1")
    uncalibrated_tissue = (in_body > get_array_view(fov if calibrated_mask is None else calibrated_mask)[slices]).view(
        "u1"
    )

    def measure_wet_mm(rays: RayBundle, hu: np.ndarray) -> np.ndarray:
        return rays.compute_sums(hu, hu_table.rsp, hu_table.hu[0])

    def trace_spots(traced_beam: Beam) -> _SpotPaths:
        rays = create_spot_rays(traced_beam, source_axis_distances_mm, planning_ct, slices)
        planned_rays = truncate_rays_at_range(rays, traced_beam, planning_hu, hu_table)
        daily_rays = truncate_rays_at_range(rays, traced_beam, daily_hu, hu_table)
        outside_fov_mm = daily_rays.compute_sums(tissue_outside_fov, _IDENTITY_LOOKUP_TABLE)
        change_mm = measure_wet_mm(planned_rays, daily_hu) - measure_wet_mm(planned_rays, planning_hu)
        if range_cts:
            estimate_mm, *bounds_mm = (measure_wet_mm(planned_rays, get_array_view(ct)[slices]) for ct in range_cts)
            bound_offsets_mm = np.subtract(bounds_mm, estimate_mm)
        else:
            bound_offsets_mm = np.full((2, 1), np.nan)
        uncalibrated_mm = daily_rays.compute_sums(uncalibrated_tissue, _IDENTITY_LOOKUP_TABLE)
        low_mm, high_mm = np.where(uncalibrated_mm > MAX_UNVERIFIED_PATH_MM, np.nan, change_mm + bound_offsets_mm)
        starts_in_body = rays.truncate(1).compute_sums(in_body, _IDENTITY_LOOKUP_TABLE) > 0
        return _SpotPaths(change_mm, low_mm, high_mm, outside_fov_mm, starts_in_body)

    spots = trace_spots(beam)
    is_unscanned = spots.starts_in_body
    if native_cbct is not None:
        upstream_mm = _measure_upstream_matter(beam, source_axis_distances_mm, planning_ct, *native_cbct)
        is_unscanned = is_unscanned | (upstream_mm > MAX_UNVERIFIED_PATH_MM)
    grid_beam, origin_mm, pixel_indices = create_distal_spot_grid(beam)
    pixels = trace_spots(grid_beam)

    def average_over_spots(values: np.ndarray) -> float:
        return float(np.average(values, weights=beam.mu))

    is_changed = is_wet_change_significant(spots.low_mm, spots.high_mm)
    return BeamPath(
        name=beam.name,
        gantry_deg=beam.gantry_deg,
        couch_deg=beam.couch_deg,
        outside_fov_path_mm=average_over_spots(spots.outside_fov_mm),
        outside_fov_mu_fraction=average_over_spots(spots.outside_fov_mm > MAX_UNVERIFIED_PATH_MM),
        unscanned_mu_fraction=average_over_spots(is_unscanned),
        wet_change_mm=average_over_spots(spots.change_mm),
        significant_change_mu_fraction=average_over_spots(is_changed) if range_cts else None,
        wet_map=create_wet_change_map(origin_mm, pixel_indices, pixels.change_mm, pixels.low_mm, pixels.high_mm),
        unscanned_spots=is_unscanned,
    )


def _measure_upstream_matter(
    beam: Beam,
    source_axis_distances_mm: tuple[float, float],
    planning_ct: sitk.Image,
    cbct: sitk.Image,
    planning_to_cbct: np.ndarray,
) -> np.ndarray:
    """Return each spot's path in mm through solid matter that `cbct` shows before the spot enters `planning_ct`."""

    def to_cbct_indices(planning_indices: np.ndarray) -> np.ndarray:
        points_mm = indices_to_points(planning_ct, planning_indices)
        return points_to_indices(cbct, transform_points(planning_to_cbct, points_mm))

    # Reverse each ray, starting one step before it enters the planning CT.
    rays = create_spot_rays(beam, source_axis_distances_mm, planning_ct)
    starts = to_cbct_indices(rays.first_positions - rays.steps)
    steps = to_cbct_indices(rays.first_positions - 2 * rays.steps) - starts
    entry_mm, exit_mm = intersect_rays_with_grid(starts, steps, get_array_view(cbct).shape)
    step_counts = np.where((entry_mm <= 0) & (rays.step_counts > 0), exit_mm.clip(0), 0).astype(int)
    upstream_rays = RayBundle(np.ascontiguousarray(starts), np.ascontiguousarray(steps), step_counts)
    # HU beyond the ends of the table are clipped to it, so every solid voxel counts as 1.
    return upstream_rays.compute_sums(get_array_view(cbct), _IDENTITY_LOOKUP_TABLE, _MAX_NON_SOLID_HU)


def _find_scanned_slices(hu: np.ndarray, body: np.ndarray) -> slice:
    """Return the slices of a CT without the constant end slices that truncate `body`.

    Constant slices beyond the top of a head are real air, and stay. Such a body narrows before it ends.
    """
    data_slices = np.flatnonzero(~find_constant_slices(hu))
    if len(data_slices) < 5:
        return slice(0, len(hu))

    def is_body_truncated(end_slice: int, inner_slice: int) -> bool:
        return body[end_slice].sum() > 0.8 * body[inner_slice].sum()

    start = data_slices[0] if is_body_truncated(data_slices[0], data_slices[4]) else 0
    stop = data_slices[-1] + 1 if is_body_truncated(data_slices[-1], data_slices[-5]) else len(hu)
    return slice(start, stop)
