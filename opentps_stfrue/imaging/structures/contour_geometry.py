"""The exact solid that the contours of a structure enclose, without rounding to whole voxels.

Coordinates are continuous (z, y, x) voxel indices, where z is the axis normal to the contours. The contours of one
plane are extruded along z to a slab, and a solid is a stack of slabs. For integration, each slab is divided into
strips: thin rectangles that run along x.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opentps_stfrue.imaging.morphology import fill_polygon, find_edge_crossings

_PLANE_TOLERANCE = 0.05
"""Contours that are at most this fraction of a slice apart lie in the same plane."""

_MAX_PLANE_STEP = 4.0
"""Planes that are more slices apart than this are never joined."""

_GAP_RATIO = 1.75
"""A distance of at least this many typical steps between two planes is a gap in the structure."""

_EXTRAPOLATED_SLICE_COUNT = 1e6

_LOW_DISCREPANCY_STEPS = 1.2207440846057595 ** -np.arange(1, 4)
"""Negative powers of the root of x⁴ = x + 1. Their multiples, modulo 1, fill the unit cube evenly."""


@dataclass(frozen=True)
class ContourSlab:
    """The (y, x) polygons of one plane, extruded from z = `low` to z = `high`. A point in two polygons is in a hole."""

    low: float
    high: float
    polygons: Sequence[np.ndarray]

    @cached_property
    def strips(self) -> np.ndarray:
        """Rows of (y0, y1, x0, x1) whose total area is exactly that of the polygons. Each spans at most ⅓ in y."""
        edge_starts = np.concatenate(self.polygons)
        edge_ends = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in self.polygons])
        vertices_y = edge_starts[:, 0]
        regular_y = (np.arange(np.floor(3 * vertices_y.min()), 3 * vertices_y.max()) + 0.5) / 3
        boundaries_y = np.union1d(vertices_y, regular_y)
        # No vertex lies between two boundaries, so the width at a band's centre is its mean width.
        bands, crossings_x = find_edge_crossings(edge_starts, edge_ends, (boundaries_y[:-1] + boundaries_y[1:]) / 2)
        order = np.lexsort((crossings_x, bands))
        bands = bands[order[::2]]
        return np.column_stack([boundaries_y[bands], boundaries_y[bands + 1], crossings_x[order].reshape(-1, 2)])

    @property
    def area(self) -> float:
        """The area of the cross-section, in pixels."""
        return float((self.strips[:, 1::2] - self.strips[:, ::2]).prod(axis=1).sum())


@dataclass(frozen=True)
class ContourSolid:
    """A stack of slabs in ascending order of z."""

    slabs: Sequence[ContourSlab]

    @cached_property
    def corner(self) -> np.ndarray:
        """The index of the first voxel of the bounding box, which may be outside the image."""
        return np.floor(self._bounds[0] + 0.5).astype(int)

    @cached_property
    def shape(self) -> np.ndarray:
        """The shape of the bounding box of all voxels that the solid touches."""
        return np.maximum(np.ceil(self._bounds[1] + 0.5).astype(int) - self.corner, 1)

    @cached_property
    def volume(self) -> float:
        """The volume in voxels."""
        _, sizes = self._cuboids
        return float(sizes.prod(axis=1).sum())

    def rasterise_centres(self, corner: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """Return the mask of the voxels whose centres are inside, in the box of `shape` that starts at `corner`."""
        mask = np.zeros(shape, bool)
        for slab in self.slabs:
            start, stop = (np.ceil(np.round([slab.low, slab.high], 3)).astype(int) - corner[0]).clip(0, shape[0])
            if start < stop:
                for polygon in slab.polygons:
                    mask[start:stop] ^= fill_polygon(polygon - corner[1:], tuple(shape[1:]))
        return mask

    def compute_volume_fractions(self) -> np.ndarray:
        """Return the fraction of each voxel that is inside, in the box of `shape` that starts at `corner`."""
        slice_count, row_count, column_count = self.shape
        volume_fractions = np.zeros(self.shape, "f4")
        for slab in self.slabs:
            y0, y1, x0, x1 = (slab.strips - np.repeat(self.corner[1:], 2) + 0.5).T
            rows = ((y0 + y1) / 2).astype(int).clip(0, row_count - 1)
            # The covered area of a pixel increases at the start of each strip, and decreases at its end.
            area_changes = np.zeros((row_count, column_count + 2))
            for x, height in ((x0, y1 - y0), (x1, y0 - y1)):
                np.add.at(area_changes, (rows, x.astype(int)), height * (1 - x % 1))
                np.add.at(area_changes, (rows, x.astype(int) + 1), height * (x % 1))
            areas = area_changes.cumsum(axis=1)[:, :column_count]
            thicknesses = np.diff((np.arange(slice_count + 1) + self.corner[0] - 0.5).clip(slab.low, slab.high))
            volume_fractions[thicknesses > 0] += thicknesses[thicknesses > 0, None, None] * areas
        return volume_fractions.clip(0, 1)

    def sample_points(self, count: int) -> np.ndarray:
        """Return `count` quasi-random points in the solid, each of which represents the same volume.

        Within a slab, the points are denser on the side towards which the structure widens.
        """
        corners, sizes = self._cuboids
        sample_numbers = np.arange(count) + 0.5
        cumulative_counts = np.concatenate([[0], sizes.prod(axis=1).cumsum()]) * count / self.volume
        cuboid_indices = np.searchsorted(cumulative_counts, sample_numbers) - 1
        unit_offsets = np.outer(sample_numbers, _LOW_DISCREPANCY_STEPS) % 1
        taper = np.repeat(self._compute_tapers(), [len(slab.strips) for slab in self.slabs])[cuboid_indices]
        # The inverse distribution function of the linear density 1 + taper × (z − ½).
        unit_offsets[:, 0] *= 2 / (1 - taper / 2 + np.sqrt((1 - taper / 2) ** 2 + 2 * taper * unit_offsets[:, 0]))
        return corners[cuboid_indices] + sizes[cuboid_indices] * unit_offsets

    @cached_property
    def _bounds(self) -> np.ndarray:
        """The minimum and the maximum coordinates, as two rows."""
        vertices = np.concatenate([polygon for slab in self.slabs for polygon in slab.polygons])
        return np.array([[self.slabs[0].low, *vertices.min(axis=0)], [self.slabs[-1].high, *vertices.max(axis=0)]])

    @cached_property
    def _cuboids(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower corners and the sizes of the extruded strips of all slabs."""
        strips = np.concatenate([slab.strips for slab in self.slabs])
        strip_counts = [len(slab.strips) for slab in self.slabs]
        z_ranges = np.repeat([(slab.low, slab.high) for slab in self.slabs], strip_counts, axis=0)
        lower_corners = np.column_stack([z_ranges[:, 0], strips[:, 0::2]])
        upper_corners = np.column_stack([z_ranges[:, 1], strips[:, 1::2]])
        return lower_corners, upper_corners - lower_corners

    def _compute_tapers(self) -> np.ndarray:
        """Estimate the relative increase of the area across each slab, from the areas of its neighbours.

        The slope is limited (monotonised central differences), so a sudden step in area causes no taper.
        """
        lows, highs, areas = np.array([(slab.low, slab.high, slab.area) for slab in self.slabs]).T
        slopes = np.zeros(len(areas))
        contiguous_runs = np.split(np.arange(len(areas)), np.flatnonzero(lows[1:] - highs[:-1] > _PLANE_TOLERANCE) + 1)
        for run in contiguous_runs:
            if len(run) > 2:
                one_sided_slopes = np.pad(2 * np.diff(areas[run]) / np.diff((lows + highs)[run]), 1, "reflect")
                backward = one_sided_slopes[:-1]
                forward = one_sided_slopes[1:]
                max_slopes = 2 * np.minimum(np.abs(backward), np.abs(forward)) * (backward * forward > 0)
                slopes[run] = ((backward + forward) / 2).clip(-max_slopes, max_slopes)
        return (slopes * (highs - lows) / np.maximum(areas, 1e-12)).clip(-2, 2)


def create_solids(structures: Sequence[Sequence[np.ndarray]], slices_z: np.ndarray) -> list[ContourSolid]:
    """Convert the polygons of each structure to a solid whose slabs meet halfway between neighbouring planes.

    A slab is one slice thick by default. It is thinner if its structure is contoured more finely, and thicker if all
    structures are contoured more sparsely. A distance of two such steps or more remains a gap.

    Args:
        structures: For each structure, its polygons as [vertex, 3] arrays.
        slices_z: The ascending z of the slices as they were scanned, which may be unevenly spaced.
    """
    # Distances between planes are measured in slice numbers, which are extrapolated far beyond both ends of the scan.
    padding = np.r_[-_EXTRAPOLATED_SLICE_COUNT, np.zeros(len(slices_z)), _EXTRAPOLATED_SLICE_COUNT]
    knot_numbers = np.arange(-1.0, len(slices_z) + 1) + padding
    outer_z = slices_z[[0, -1]] + (_EXTRAPOLATED_SLICE_COUNT + 1) * (slices_z[[0, -1]] - slices_z[[1, -2]])
    knot_z = np.r_[outer_z[0], slices_z, outer_z[1]]

    structure_planes = [
        _group_by_plane(polygons, np.interp([polygon[:, 0].mean() for polygon in polygons], knot_z, knot_numbers))
        for polygons in structures
    ]
    all_distances = np.concatenate([np.empty(0), *(np.diff(plane_numbers) for plane_numbers, _ in structure_planes)])
    common_step = _estimate_plane_step(all_distances)
    if not (1 < common_step <= _MAX_PLANE_STEP and len(all_distances) > 1):
        common_step = 1.0

    solids = []
    for plane_numbers, plane_polygons in structure_planes:
        distances = np.diff(plane_numbers)
        structure_step = _estimate_plane_step(distances)
        step = structure_step if structure_step < _GAP_RATIO else common_step
        is_contiguous = distances < max(_GAP_RATIO * step, 1 + _PLANE_TOLERANCE)
        half_thicknesses = np.r_[step, np.where(is_contiguous, distances, step), step] / 2
        lows = np.interp(plane_numbers - half_thicknesses[:-1], knot_numbers, knot_z)
        highs = np.interp(plane_numbers + half_thicknesses[1:], knot_numbers, knot_z)
        solids.append(ContourSolid(list(map(ContourSlab, lows.tolist(), highs.tolist(), plane_polygons))))
    return solids


def _estimate_plane_step(distances: np.ndarray) -> float:
    """Return the lower quartile of the distances between planes, which ignores gaps, or infinity without any."""
    return float(np.quantile(distances, 0.25, method="lower")) if len(distances) else np.inf


def _group_by_plane(
    polygons: Sequence[np.ndarray], slice_numbers: np.ndarray
) -> tuple[np.ndarray, list[list[np.ndarray]]]:
    """Return the ascending slice numbers of the planes, and the (y, x) polygons of each plane.

    A polygon that is stored twice counts once, because it would otherwise be a hole in itself.
    """
    order = np.argsort(slice_numbers)
    groups = np.split(order, np.flatnonzero(np.diff(slice_numbers[order]) > _PLANE_TOLERANCE) + 1)
    plane_polygons = []
    for group in groups:
        polygons_yx = (polygons[index][:, 1:] for index in group)
        plane_polygons.append(list({polygon.tobytes(): polygon for polygon in polygons_yx}.values()))
    return np.array([slice_numbers[group].mean() for group in groups]), plane_polygons
