"""Binary morphology with radii in millimetres, and other operations on boolean [z, y, x] arrays."""

import numpy as np
from scipy import ndimage

from opentps_stfrue.imaging.arrays import get_neighbour_slices

IN_PLANE_CONNECTIVITY = np.zeros((3, 3, 3), bool)
"""The structuring element that connects a voxel to its four neighbours in the same slice."""
IN_PLANE_CONNECTIVITY[1] = ndimage.generate_binary_structure(2, 1)


def get_in_plane_spacing(spacing_mm: np.ndarray) -> np.ndarray:
    """Return `spacing_mm` with an infinite slice distance, which restricts `dilate` and `erode` to each slice."""
    return np.array([np.inf, *spacing_mm[1:]])


def dilate(mask: np.ndarray, radius_mm: float, spacing_mm: np.ndarray) -> np.ndarray:
    """Dilate `mask` by an approximate ball of `radius_mm`.

    Steps of one voxel alternate between a cross and a box, which gives an octagonal section. Each step shifts the whole
    array, which is many times faster than a general structuring element.
    """
    radius_voxels = np.floor(radius_mm / spacing_mm + 0.5).astype(int)
    step_count = int(radius_voxels.max())
    dilated = mask.copy()
    for step in range(step_count):
        source = dilated.copy()
        # The steps of an axis with a smaller radius are spread evenly among all steps.
        is_axis_active = (step + 1) * radius_voxels // step_count > step * radius_voxels // step_count
        for axis in np.flatnonzero(is_axis_active).tolist():
            if step % 2:  # In a box step, each axis dilates the result of the previous one.
                source = dilated.copy()
            following, preceding = get_neighbour_slices(axis)
            dilated[following] |= source[preceding]
            dilated[preceding] |= source[following]
    return dilated


def erode(mask: np.ndarray, radius_mm: float, spacing_mm: np.ndarray) -> np.ndarray:
    """Erode `mask` by an approximate ball of `radius_mm`. The edge of the array is not an edge of the mask."""
    return ~dilate(~mask, radius_mm, spacing_mm)


def compute_signed_distance_mm(mask: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Return the distance to the nearest voxel across the edge of `mask`: positive inside, and negative outside."""
    return ndimage.distance_transform_edt(mask, spacing_mm) - ndimage.distance_transform_edt(~mask, spacing_mm)


def label_holes(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Label the background components of each slice. Return the labels, and for each whether `mask` encloses it."""
    labels, label_count = ndimage.label(~mask, IN_PLANE_CONNECTIVITY)
    is_enclosed = np.ones(label_count + 1, bool)
    is_enclosed[0] = False
    is_enclosed[labels[:, [0, -1]]] = False
    is_enclosed[labels[:, :, [0, -1]]] = False
    return labels, is_enclosed


def fill_holes(mask: np.ndarray) -> np.ndarray:
    """Fill the regions that `mask` encloses within each slice."""
    labels, is_enclosed = label_holes(mask)
    return mask | is_enclosed[labels]


def fill_polygon(vertices_yx: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the [y, x] mask of the pixels whose centres lie inside a polygon, by the even-odd rule."""
    rows, crossings_x = find_edge_crossings(vertices_yx, np.roll(vertices_yx, -1, axis=0), np.arange(shape[0]))
    toggles = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(toggles, (rows, np.ceil(crossings_x).clip(0, shape[1]).astype(int)), True)
    return np.logical_xor.accumulate(toggles, axis=1)[:, :-1]


def find_edge_crossings(start_yx: np.ndarray, end_yx: np.ndarray, lines_y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Intersect the edges from `start_yx` to `end_yx` with the horizontal lines at the ascending `lines_y`.

    Returns:
        For each intersection, the index of its line and its x coordinate.
    """
    first_lines = np.searchsorted(lines_y, np.minimum(start_yx[:, 0], end_yx[:, 0]))
    crossing_counts = np.searchsorted(lines_y, np.maximum(start_yx[:, 0], end_yx[:, 0])) - first_lines
    edge_indices = np.repeat(np.arange(len(start_yx)), crossing_counts)
    first_crossings = np.repeat(np.cumsum(crossing_counts) - crossing_counts, crossing_counts)
    line_indices = first_lines[edge_indices] + np.arange(len(edge_indices)) - first_crossings
    edge_vectors = (end_yx - start_yx)[edge_indices]
    offsets_y = lines_y[line_indices] - start_yx[edge_indices, 0]
    return line_indices, start_yx[edge_indices, 1] + offsets_y * edge_vectors[:, 1] / edge_vectors[:, 0]


def describe_slices(mask: np.ndarray) -> str:
    """Name the 0-based slices that hold a non-empty `mask`, such as "slices 3 to 7, 12"."""
    indices = np.flatnonzero(mask.any(axis=(1, 2)))
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    ranges = ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)
    return f"slices {ranges}" if len(indices) > 1 else f"slice {ranges}"


def select_components(
    candidates: np.ndarray,
    counted_mask: np.ndarray,
    spacing_mm: np.ndarray,
    min_volume_cc: float,
    min_length_mm: float,
) -> np.ndarray:
    """Return the connected components of `candidates` that are large enough.

    Only a component's part within `counted_mask` is measured. It must have `min_volume_cc`, and must either extend over
    `min_length_mm` along z or appear in as many slices as `counted_mask` does.
    """
    selected = np.zeros_like(candidates)
    if not candidates.any():
        return selected
    labels, label_count = ndimage.label(candidates)
    volumes_cc = np.bincount(labels[candidates & counted_mask], minlength=label_count + 1) * spacing_mm.prod() / 1000
    min_slice_count = min(min_length_mm / spacing_mm[0], counted_mask.any(axis=(1, 2)).sum())
    for label, box in enumerate(ndimage.find_objects(labels), start=1):
        if volumes_cc[label] >= min_volume_cc:
            component = labels[box] == label
            if (component & counted_mask[box]).any(axis=(1, 2)).sum() >= min_slice_count:
                selected[box] |= component
    return selected
