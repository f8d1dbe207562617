"""The global gamma test (Low et al., Med Phys 25:656), evaluated as pass or fail for each voxel.

A reference voxel passes if some point of the evaluated dose has (distance / distance criterion)² + (dose difference /
dose criterion)² ≤ 1. The test is global: the dose criterion is a percentage of the highest reference dose.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from opentps_stfrue.runtime.jit import jit_compile
from opentps_stfrue.runtime.parallel import run_on_all_cores

DOSE_THRESHOLD_FRACTION = 0.10
"""Voxels below this fraction of the highest reference dose are not tested."""

_SEARCH_STEP_COUNT = 10
"""The number of search steps along an axis within the distance criterion."""


@dataclass(frozen=True)
class GammaResult:
    """The two criteria of a gamma test, and the percentage of the tested voxels that pass."""

    dose_percent: float
    distance_mm: float
    pass_percent: float


def compute_gamma(
    reference_gy: np.ndarray,
    evaluated_gy: np.ndarray,
    spacing_mm: np.ndarray,
    region: np.ndarray,
    dose_percent: float,
    distance_mm: float,
) -> GammaResult:
    """Compute the pass rate of the voxels in the mask `region` that have at least 10% of its highest reference dose.

    All arrays are [z, y, x] on one grid, whose voxel size is `spacing_mm`.
    """
    max_reference_gy = float(reference_gy[region].max())
    is_tested = region & (reference_gy >= DOSE_THRESHOLD_FRACTION * max_reference_gy)
    unit_offsets, unit_tolerances = _get_search_pattern()
    pass_counts = run_on_all_cores(
        _count_passing_voxels,
        np.array(reference_gy, "f4", order="C"),
        np.array(evaluated_gy, "f4", order="C"),
        np.ascontiguousarray(is_tested),
        unit_offsets * distance_mm / spacing_mm,
        unit_tolerances * max_reference_gy * dose_percent / 100,
        np.ceil(distance_mm / spacing_mm).astype(int),
    )
    return GammaResult(dose_percent, distance_mm, 100 * sum(pass_counts) / int(np.count_nonzero(is_tested)))


@cache
def _get_search_pattern() -> tuple[np.ndarray, np.ndarray]:
    """Return the grid points of the unit ball, nearest first, and the fraction of the dose criterion left at each."""
    steps = slice(-_SEARCH_STEP_COUNT, _SEARCH_STEP_COUNT + 1)
    offsets = np.mgrid[steps, steps, steps].reshape(3, -1).T / _SEARCH_STEP_COUNT
    squared_distances = (offsets**2).sum(axis=1)
    order = np.argsort(squared_distances)[: (squared_distances <= 1).sum()]
    return np.ascontiguousarray(offsets[order]), np.sqrt(1 - squared_distances[order])


@jit_compile
def _count_passing_voxels(
    reference_gy: np.ndarray,
    evaluated_gy: np.ndarray,
    is_tested: np.ndarray,
    offsets: np.ndarray,
    tolerances_gy: np.ndarray,
    radius_voxels: np.ndarray,
    thread_index: int,
    thread_count: int,
) -> int:
    """Count the passing voxels in this thread's slices. `offsets` are in voxels, and the first is zero."""
    pass_count = 0
    for k in range(thread_index, is_tested.shape[0], thread_count):
        for j in range(is_tested.shape[1]):
            for i in range(is_tested.shape[2]):
                if not is_tested[k, j, i]:
                    continue
                expected_gy = reference_gy[k, j, i]
                if abs(evaluated_gy[k, j, i] - expected_gy) <= tolerances_gy[0]:
                    pass_count += 1
                elif _is_in_local_range(evaluated_gy, expected_gy, tolerances_gy[0], k, j, i, radius_voxels):
                    pass_count += _has_matching_point(evaluated_gy, expected_gy, k, j, i, offsets, tolerances_gy)
    return pass_count


@jit_compile
def _is_in_local_range(
    dose_gy: np.ndarray, expected_gy: float, tolerance_gy: float, k: int, j: int, i: int, radius_voxels: np.ndarray
) -> bool:
    """Return whether `expected_gy` is within `tolerance_gy` of the range of the doses around voxel [k, j, i].

    An interpolated dose cannot leave that range, so most failing voxels need no search.
    """
    min_gy = max_gy = dose_gy[k, j, i]
    for z in range(max(k - radius_voxels[0], 0), min(k + radius_voxels[0] + 1, dose_gy.shape[0])):
        for y in range(max(j - radius_voxels[1], 0), min(j + radius_voxels[1] + 1, dose_gy.shape[1])):
            for x in range(max(i - radius_voxels[2], 0), min(i + radius_voxels[2] + 1, dose_gy.shape[2])):
                min_gy = min(min_gy, dose_gy[z, y, x])
                max_gy = max(max_gy, dose_gy[z, y, x])
    return min_gy - tolerance_gy <= expected_gy <= max_gy + tolerance_gy


@jit_compile
def _has_matching_point(
    dose_gy: np.ndarray, expected_gy: float, k0: int, j0: int, i0: int, offsets: np.ndarray, tolerances_gy: np.ndarray
) -> bool:
    """Return whether the trilinear dose at any offset from voxel [k0, j0, i0] is within its tolerance."""
    slice_count, row_count, column_count = dose_gy.shape
    for offset_index in range(len(offsets)):
        z = k0 + offsets[offset_index, 0]
        y = j0 + offsets[offset_index, 1]
        x = i0 + offsets[offset_index, 2]
        if not (0 <= z <= slice_count - 1 and 0 <= y <= row_count - 1 and 0 <= x <= column_count - 1):
            continue
        k = min(int(z), slice_count - 2)
        j = min(int(y), row_count - 2)
        i = min(int(x), column_count - 2)
        value_gy = 0.0
        for dk in range(2):
            for dj in range(2):
                left_gy = dose_gy[k + dk, j + dj, i]
                right_gy = dose_gy[k + dk, j + dj, i + 1]
                value_gy += (1 - abs(z - k - dk)) * (1 - abs(y - j - dj)) * (left_gy + (right_gy - left_gy) * (x - i))
        if abs(value_gy - expected_gy) <= tolerances_gy[offset_index]:
            return True
    return False
