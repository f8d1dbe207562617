"""Remove the duplicate slices of a CT series whose zones overlap.

A zone is a run of evenly spaced slices with one thickness and AcquisitionNumber. Zones overlap where a protocol
restarts, often with another thickness. The offset of a slice is its position along the slice normal, in mm.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

_TOLERANCE_MM = 0.1
_MIN_ZONE_PLANE_COUNT = 3
_DUPLICATE_DISTANCE_RATIO = 0.55
"""A slice duplicates a zone if it is within this multiple of the zone's spacing from one of the zone's slices."""


def select_slices(
    offsets_mm: np.ndarray, thicknesses_mm: np.ndarray, acquisition_numbers: Sequence[Hashable]
) -> np.ndarray:
    """Return a mask of the slices to keep. Where zones overlap, the one with the finer spacing is kept.

    Two acquisitions of one thickness that overlap for most of their length can be different phases or positions, and
    both are kept for the caller to validate.
    """
    thicknesses_mm = np.nan_to_num(thicknesses_mm).round(2)
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, key in enumerate(zip(thicknesses_mm.tolist(), acquisition_numbers, strict=True)):
        groups[key].append(index)
    zones = [zone for indices in groups.values() for zone in _split_shifted_zones(np.array(indices), offsets_mm)]
    zones = [zone for zone in zones if len(_find_distinct_offsets(offsets_mm[zone])) >= _MIN_ZONE_PLANE_COUNT]
    zones.sort(key=lambda zone: (round(_compute_spacing_mm(offsets_mm[zone]), 1), -len(zone)))
    is_selected = np.ones(len(offsets_mm), bool)
    for rank, preferred_zone in enumerate(zones):
        selected_offsets_mm = offsets_mm[preferred_zone[is_selected[preferred_zone]]]
        limit_mm = _DUPLICATE_DISTANCE_RATIO * _compute_spacing_mm(offsets_mm[preferred_zone])
        for zone in zones[rank + 1 :]:
            is_covered = (np.abs(offsets_mm[zone, None] - selected_offsets_mm) < limit_mm).any(axis=1)
            if is_covered.mean() <= 0.5 or thicknesses_mm[zone[0]] != thicknesses_mm[preferred_zone[0]]:
                is_selected[zone[is_covered]] = False
    return is_selected


def _find_distinct_offsets(offsets_mm: np.ndarray) -> np.ndarray:
    sorted_offsets_mm = np.sort(offsets_mm)
    return sorted_offsets_mm[np.diff(sorted_offsets_mm, prepend=-np.inf) > _TOLERANCE_MM]


def _compute_spacing_mm(offsets_mm: np.ndarray) -> float:
    return float(np.quantile(np.diff(_find_distinct_offsets(offsets_mm)), 0.5, method="higher"))


def _split_shifted_zones(indices: np.ndarray, offsets_mm: np.ndarray) -> list[np.ndarray]:
    """Split slices with equal tags that lie on two lattices of one spacing, shifted against each other."""
    offsets_mm = offsets_mm[indices]
    if len(_find_distinct_offsets(offsets_mm)) < 2 * _MIN_ZONE_PLANE_COUNT:
        return [indices]
    spacing_mm = _compute_spacing_mm(offsets_mm)
    residuals_mm = (offsets_mm - offsets_mm.min() + spacing_mm / 2) % spacing_mm - spacing_mm / 2
    is_first_zone = np.abs(residuals_mm) <= _TOLERANCE_MM
    # Two lattices that are half a spacing apart form one zone of half the spacing.
    is_finer_zone = np.abs(residuals_mm) >= spacing_mm / 2 - _TOLERANCE_MM
    for is_member in (is_first_zone, ~is_first_zone):
        gaps_mm = np.diff(_find_distinct_offsets(offsets_mm[is_member]))
        if not len(gaps_mm) or np.abs(gaps_mm - spacing_mm).max() > _TOLERANCE_MM or is_finer_zone.any():
            return [indices]
    return [indices[is_first_zone], indices[~is_first_zone]]
