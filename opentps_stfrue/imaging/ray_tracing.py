"""Sums along straight rays through a voxel grid, such as the water-equivalent thickness along a beam.

A ray is sampled in equal steps from where it enters the grid. Each sample takes the nearest voxel's value, and converts
it with a lookup table, for example from HU to stopping power.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from opentps_stfrue.imaging.ray_span import intersect_rays_with_grid
from opentps_stfrue.runtime.jit import jit_compile
from opentps_stfrue.runtime.parallel import run_on_all_cores

_UNLIMITED_SUM = 1e30
"""Finite, because the compiled code uses fast math, which assumes that no value is infinite."""


@dataclass(frozen=True)
class RayBundle:
    """The sample positions of a set of rays, in continuous [z, y, x] indices.

    Attributes:
        first_positions: [ray, 3], the position of the first sample.
        steps: [ray, 3], the offset from one sample to the next.
        step_counts: [ray], the number of samples.
    """

    first_positions: np.ndarray
    steps: np.ndarray
    step_counts: np.ndarray

    @classmethod
    def from_lines(cls, shape: tuple[int, ...], starts: np.ndarray, steps: np.ndarray) -> Self:
        """Sample the part of each infinite line `start + t * step` that lies in a grid of `shape`."""
        entry_t, exit_t = intersect_rays_with_grid(starts, steps, shape)
        step_counts = np.ceil((exit_t - entry_t - 0.5).clip(0)).astype(int)
        first_positions = starts + (entry_t[:, None] + 0.5) * steps
        return cls(np.ascontiguousarray(first_positions), np.ascontiguousarray(steps), step_counts)

    def truncate(self, max_step_counts: np.ndarray | int) -> Self:
        """Return the rays with only their first `max_step_counts` samples."""
        return replace(self, step_counts=np.minimum(self.step_counts, max_step_counts))

    def compute_sums(self, volume: np.ndarray, lookup_table: np.ndarray, table_start: float = 0) -> np.ndarray:
        """Sum each ray's samples. `lookup_table` has an entry for each whole voxel value from `table_start` upward."""
        sums, _ = self._trace(volume, lookup_table, table_start, np.full(len(self.step_counts), _UNLIMITED_SUM))
        return sums

    def truncate_at_sums(
        self, limits: np.ndarray, volume: np.ndarray, lookup_table: np.ndarray, table_start: float
    ) -> Self:
        """Return the rays up to the last sample at which their sums, as in `compute_sums`, are within `limits`."""
        _, step_counts = self._trace(volume, lookup_table, table_start, limits)
        return self.truncate(step_counts)

    def _trace(
        self, volume: np.ndarray, lookup_table: np.ndarray, table_start: float, limits: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        sums = np.zeros(len(self.step_counts))
        step_counts = self.step_counts.copy()
        run_on_all_cores(
            _trace_rays,
            volume,
            lookup_table.astype(float),
            float(table_start),
            self.first_positions,
            self.steps,
            limits,
            step_counts,
            sums,
        )
        return sums, step_counts


@jit_compile
def _trace_rays(
    volume: np.ndarray,
    lookup_table: np.ndarray,
    table_start: float,
    first_positions: np.ndarray,
    steps: np.ndarray,
    limits: np.ndarray,
    step_counts: np.ndarray,
    sums: np.ndarray,
    thread_index: int,
    thread_count: int,
) -> None:
    """Write the `sums` of this thread's rays, and reduce the `step_counts` of those that reach their limit."""
    slice_count, row_count, column_count = volume.shape
    ray_count = len(step_counts)
    for ray in range(ray_count * thread_index // thread_count, ray_count * (thread_index + 1) // thread_count):
        total = 0.0
        for step in range(step_counts[ray]):
            z = min(max(int(first_positions[ray, 0] + step * steps[ray, 0] + 0.5), 0), slice_count - 1)
            y = min(max(int(first_positions[ray, 1] + step * steps[ray, 1] + 0.5), 0), row_count - 1)
            x = min(max(int(first_positions[ray, 2] + step * steps[ray, 2] + 0.5), 0), column_count - 1)
            value = lookup_table[min(max(int(volume[z, y, x] - table_start + 0.5), 0), len(lookup_table) - 1)]
            if total + value > limits[ray]:
                step_counts[ray] = step
                break
            total += value
        sums[ray] = total
