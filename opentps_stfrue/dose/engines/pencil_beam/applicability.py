"""Where pencil beams are inaccurate: behind lung or metal, and along an edge between different tissues.

The measures are taken along each spot's central ray, up to where the spot stops.
docs/validation/fast-engine.md has the measurements behind each limit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.dose.engines.base import ApplicabilityIssue
from opentps_stfrue.dose.spot_rays import create_spot_rays, truncate_rays_at_range
from opentps_stfrue.imaging.grid import get_array_view, points_to_indices
from opentps_stfrue.treatment.ct_calibration import METAL_G_CC, HuTable
from opentps_stfrue.treatment.machine import Machine
from opentps_stfrue.treatment.plan import Beam, Plan

MAX_LUNG_MM = 20.0
MAX_METAL_MU_FRACTION = 0.06
MAX_LATERAL_WET_CHANGE_MM = 30.0

_MAX_DENSE_METAL_MU_FRACTION = 0.02
_WARNING_LATERAL_WET_CHANGE_MM = 10.0
_MIN_LUNG_G_CC = 0.04
_MAX_LUNG_G_CC = 0.6
_LATERAL_OFFSET_MM = 5.0

_MIN_METAL_PATH_MM = 5.0
"""Thicker metal counts whatever density the scanner table gives it, and also beside a spot's axis."""

_MIN_CHEST_WALL_MM = 10.0
"""Matter as light as lung counts only behind this much solid matter, so that the foam of a couch does not."""


@dataclass(frozen=True)
class BeamHeterogeneity:
    """What a beam's spots cross before they stop. Lengths are root mean squares, and all values are weighted by MU."""

    beam_name: str
    lung_mm: float
    metal_mu_fraction: float
    """The fraction of the MU that crosses any metal, including what only its HU identify as metal."""
    dense_metal_mu_fraction: float
    """The part of `metal_mu_fraction` that crosses a density of over `METAL_G_CC`."""
    lateral_wet_change_mm: float
    """The change in water-equivalent thickness 5 mm to the side, much as in Pflugfelder et al., Med Phys 34:1506."""

    @property
    def exceeded_limit(self) -> str | None:
        """A clause that describes the first limit of the fast engine that the beam exceeds, if any."""
        if self.lung_mm > MAX_LUNG_MM:
            return f"beam {self.beam_name} crosses {self.lung_mm:.0f} mm of lung (the limit is {MAX_LUNG_MM:g})"
        for mu_fraction, limit in (
            (self.dense_metal_mu_fraction, _MAX_DENSE_METAL_MU_FRACTION),
            (self.metal_mu_fraction, MAX_METAL_MU_FRACTION),
        ):
            if mu_fraction > limit:
                return f"{mu_fraction:.0%} of beam {self.beam_name} crosses metal (the limit is {limit:.0%})"
        if self.lateral_wet_change_mm > MAX_LATERAL_WET_CHANGE_MM:
            return (
                f"beam {self.beam_name} runs along an edge, where its path changes by {self.lateral_wet_change_mm:.0f} "
                f"mm within {_LATERAL_OFFSET_MM:g} (the limit is {MAX_LATERAL_WET_CHANGE_MM:g})"
            )
        return None


def measure_heterogeneity(
    cts: Sequence[sitk.Image], plan: Plan, source_axis_distances_mm: tuple[float, float], table: HuTable
) -> list[BeamHeterogeneity]:
    """Return for each beam the highest value of each measure in any of `cts`."""
    heterogeneities = []
    for beam in plan.beams:
        measures = [_measure_beam(ct, beam, source_axis_distances_mm, table) for ct in cts]
        heterogeneities.append(BeamHeterogeneity(beam.name, *np.max(measures, axis=0).round(3).tolist()))
    return heterogeneities


def find_metal_issues(cts: Sequence[sitk.Image], plan: Plan, machine: Machine) -> list[ApplicabilityIssue]:
    """Return a warning for each beam that crosses metal. It holds for a Monte Carlo engine too."""
    return [
        ApplicabilityIssue(
            f"{beam.metal_mu_fraction:.0%} of beam {beam.beam_name} crosses metal. A CT saturates there, so the "
            "range behind it is right only if the scanner table or a density override describes that metal."
        )
        for beam in measure_heterogeneity(cts, plan, machine.source_axis_distances_mm, machine.get_hu_table())
        if beam.dense_metal_mu_fraction or beam.metal_mu_fraction > MAX_METAL_MU_FRACTION
    ]


def find_applicability_issues(beams: Sequence[BeamHeterogeneity]) -> list[ApplicabilityIssue]:
    """Return a warning for each beam along an edge, followed by the limit that each beam exceeds."""
    edge_warnings = [
        ApplicabilityIssue(
            f"Beam {beam.beam_name} runs along an edge, such as a shoulder's. "
            "Behind it the fast engine can be over 10% off."
        )
        for beam in beams
        if beam.lateral_wet_change_mm > _WARNING_LATERAL_WET_CHANGE_MM
    ]
    limits = [ApplicabilityIssue(beam.exceeded_limit, exceeds_limit=True) for beam in beams if beam.exceeded_limit]
    return edge_warnings + limits


def _measure_beam(
    ct: sitk.Image, beam: Beam, source_axis_distances_mm: tuple[float, float], table: HuTable
) -> np.ndarray:
    """Return the numeric fields of `BeamHeterogeneity` for one CT."""
    hu = get_array_view(ct)
    min_hu = table.hu[0]
    rays = truncate_rays_at_range(create_spot_rays(beam, source_axis_distances_mm, ct), beam, hu, table)
    lateral_axes = beam.compute_axes()[:2]
    offsets = points_to_indices(ct, ct.GetOrigin() + _LATERAL_OFFSET_MM * np.vstack([lateral_axes, -lateral_axes]))
    offset_bundles = [replace(rays, first_positions=rays.first_positions + offset) for offset in offsets]

    is_lung = (table.density > _MIN_LUNG_G_CC) & (table.density < _MAX_LUNG_G_CC)
    is_solid = table.density >= _MAX_LUNG_G_CC
    rays_to_wall = rays.truncate_at_sums(np.full(len(beam.mu), _MIN_CHEST_WALL_MM), hu, is_solid, min_hu)
    lung_mm = rays.compute_sums(hu, is_lung, min_hu) - rays_to_wall.compute_sums(hu, is_lung, min_hu)

    crosses_dense_metal = rays.compute_sums(hu, table.density > METAL_G_CC, min_hu) > 0
    metal_mm = np.max([bundle.compute_sums(hu, table.is_metal, min_hu) for bundle in (rays, *offset_bundles)], axis=0)
    crosses_metal = crosses_dense_metal | (metal_mm > _MIN_METAL_PATH_MM)

    offset_wet_mm = [bundle.compute_sums(hu, table.rsp, min_hu) for bundle in offset_bundles]
    squared_wet_change = np.mean((offset_wet_mm - rays.compute_sums(hu, table.rsp, min_hu)) ** 2, axis=0)

    means = np.average([lung_mm**2, crosses_metal, crosses_dense_metal, squared_wet_change], axis=1, weights=beam.mu)
    return means ** [0.5, 1, 1, 0.5]
