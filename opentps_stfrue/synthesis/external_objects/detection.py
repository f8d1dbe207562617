"""Detection of the matter outside the patient that differs between the CBCT and the planning CT.

Scatter raises the CBCT's air to a smooth haze, which can be brighter than a foam cushion. So a difference counts as
matter only if it is dense, is a ridge (a thin sheet, such as an immobilisation mask), or has a sharp edge. Arrays are
[z, y, x] cells in attenuation, which is HU + 1000. The planning CT's surroundings are read from the synthetic CT (sCT),
which still has them.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from opentps_stfrue.imaging.morphology import dilate, erode, get_in_plane_spacing, select_components
from opentps_stfrue.synthesis.external_objects.scatter_haze import estimate_haze, estimate_water_level, refine_haze
from opentps_stfrue.synthesis.external_objects.surroundings import Surroundings

_RELATIVE_HAZE_ERROR = 0.5
_MIN_CONTRAST_HU = 45.0
_RIDGE_CONTRAST_HU = 170.0
_MAX_SHELL_THICKNESS_MM = 12.0
_SOLID_CONTRAST_HU = 500.0
_MIN_VOLUME_CC = 3.0
_MIN_LENGTH_MM = 10.0
_MIN_CUSHION_CC = 25.0
_MIN_CUSHION_LENGTH_MM = 25.0
_MIN_EDGE_STEP_HU = 50.0
_UNDECIDED_STEP_HU = 35.0
_UNDECIDED_CONTRAST_HU = 80.0
_UNDECIDED_VOLUME_CC = 100.0
_MAX_STREAK_HU = 55.0
"""Stronger streaks, as from too few projections, look like shells and cushions. Only a solid then proves new matter."""

_IN_PLANE_UNIT_SPACING = get_in_plane_spacing(np.ones(3))


@dataclass(frozen=True)
class MatterDifference:
    """The comparison of the scans, by cell. The true attenuation of matter is `(cbct - haze) * gain`.

    Attributes:
        added: The cells with matter that only the CBCT shows.
        removed: The cells with matter that only the planning CT shows.
        undecided: The cells that are brighter than the haze, but lack the sharp edge that would prove an object, or
            that may be streaks.
        has_matter: The cells in which the CBCT shows more than noise and haze.
        haze: The CBCT's value for air.
        gain: The factor that converts the CBCT's value above the haze to attenuation.
        measured_attenuation: The mean attenuation of matter outside the patient, according to the CBCT.
        noise_floor_hu: The smallest difference that is not noise.
    """

    added: np.ndarray
    removed: np.ndarray
    undecided: np.ndarray
    has_matter: np.ndarray
    haze: np.ndarray
    gain: np.ndarray
    measured_attenuation: np.ndarray
    noise_floor_hu: float


def find_matter_difference(cells: Surroundings, reliable: np.ndarray) -> MatterDifference:
    """Compare the CBCT with the sCT. A difference counts only if enough of it lies in `reliable` cells.

    A first comparison finds the new objects, so that the haze can be fitted again without them for the second.
    """
    grid = cells.grid
    outside = cells.outside
    device_peak = cells.device_peak
    haze = estimate_haze(cells)
    water_level = estimate_water_level(cells)

    def compare_scans(haze: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        gain = 1000 / (water_level - haze).clip(300)
        measured = (cells.outside_cbct - haze * cells.outside_fraction) * gain
        return gain, measured, cells.smooth(measured - cells.outside_sct)

    def select_objects(candidates: np.ndarray) -> np.ndarray:
        return select_components(candidates & outside, reliable, grid.spacing_mm, _MIN_VOLUME_CC, _MIN_LENGTH_MM)

    gain, measured, difference = compare_scans(haze)
    air = outside & (device_peak < 20)
    noise_floor_hu = max(_MIN_CONTRAST_HU, 6 * float(np.median(np.abs(difference[air][::7]))) if air.any() else 0.0)
    # A CBCT blurs a device and lowers its contrast, and the alignment can displace it by up to 2 mm.
    tolerance = np.maximum(
        noise_floor_hu + 0.25 * device_peak, np.minimum(0.55 * device_peak, 150 + 0.15 * device_peak)
    )
    brighter = outside & (difference > tolerance)
    dense = _find_dense_cells(cells, measured, haze, gain, noise_floor_hu)
    near_dense = dilate(dense, 1, np.ones(3))
    cushions, undecided = _find_cushions(cells, brighter, near_dense, difference, gain, reliable)

    if cushions.any():  # The first fit of the haze partly followed their edges.
        haze = estimate_haze(cells, dilate(cushions, 12.0, grid.spacing_mm))
    new_objects = dense & brighter & ((device_peak < 80) | (difference > _SOLID_CONTRAST_HU))
    excluded = dilate(new_objects, 1, np.ones(3)) | dilate(cushions | undecided, 10.0, grid.spacing_mm)
    haze = refine_haze(cells, haze, water_level, excluded)

    gain, measured, difference = compare_scans(haze)
    added = select_objects(near_dense & (difference > tolerance + _RELATIVE_HAZE_ERROR * haze * gain)) | cushions
    removed = select_objects(difference < -tolerance)
    if removed.any():  # The foam core of a couch is removed with its shells.
        darker = outside & (difference < -np.maximum(noise_floor_hu / 2, 0.3 * device_peak))
        removed = ndimage.binary_propagation(removed, mask=dilate(darker, 1, np.ones(3))) & darker
    smoothed = difference + cells.smooth(cells.outside_sct)
    has_matter = near_dense | dilate(cushions | undecided, 1, np.ones(3)) | (smoothed > 0.7 * noise_floor_hu)
    if added.any() and _measure_streaks_hu(cells, air, added, gain) > _MAX_STREAK_HU:
        is_solid = dilate(added & (measured > _SOLID_CONTRAST_HU), 1, np.ones(3))
        undecided = undecided | (added & ~is_solid)
        added = added & is_solid
    return MatterDifference(added, removed, undecided, has_matter, haze, gain, measured, noise_floor_hu)


def _measure_streaks_hu(cells: Surroundings, air: np.ndarray, added: np.ndarray, gain: np.ndarray) -> float:
    """Return the 97th percentile of the ridges in the `air` around the patient, apart from the `added` matter."""
    spacing_mm = cells.grid.spacing_mm
    body = cells.body_fraction > 0
    mask = air & dilate(body, 60.0, spacing_mm) & ~dilate(added | body, 8.0, spacing_mm)
    smoothed = ndimage.uniform_filter1d(cells.cbct, 3, axis=0)  # Unlike noise, streaks span several slices.
    ridges_hu = (smoothed - ndimage.grey_opening(smoothed, (1, 5, 5))) * gain
    return float(np.percentile(ridges_hu[mask], 97)) if mask.any() else 0.0


def _find_dense_cells(
    cells: Surroundings, measured: np.ndarray, haze: np.ndarray, gain: np.ndarray, noise_floor_hu: float
) -> np.ndarray:
    """Return the cells that contain a solid or a shell, according to the CBCT or to the network."""
    window = 2 * max(round(_MAX_SHELL_THICKNESS_MM / 2 / cells.grid.spacing_mm[1]), 1) + 1
    ridge = (cells.cbct - ndimage.grey_opening(cells.cbct, (1, window, window))) * gain
    shell_contrast = np.minimum(ridge, measured - _RELATIVE_HAZE_ERROR * haze * gain)
    is_shell = (shell_contrast > max(_RIDGE_CONTRAST_HU, 3 * noise_floor_hu)) & cells.outside
    is_predicted = cells.has_network & (np.minimum(cells.outside_network, measured) > _RIDGE_CONTRAST_HU)
    return is_shell | is_predicted | (measured - haze * gain > _SOLID_CONTRAST_HU)


def _find_cushions(
    cells: Surroundings,
    brighter: np.ndarray,
    near_dense: np.ndarray,
    difference: np.ndarray,
    gain: np.ndarray,
    reliable: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks of the thick, faint parts of `brighter`: those that are objects, and those that may be."""
    grid = cells.grid
    in_plane_spacing_mm = get_in_plane_spacing(cells.grid.spacing_mm)
    faint = brighter & ~near_dense
    thick = dilate(erode(brighter | ~cells.outside, 7.0, in_plane_spacing_mm) & faint, 7.0, in_plane_spacing_mm) & faint
    thick = select_components(thick, reliable, grid.spacing_mm, _MIN_CUSHION_CC, _MIN_CUSHION_LENGTH_MM)
    cushions, undecided = np.zeros((2, *thick.shape), bool)
    if not thick.any():
        return cushions, undecided
    excess = cells.normalise(cells.outside_cbct * gain - cells.outside_sct)
    labels, _ = ndimage.label(thick)
    for label, tight_box in enumerate(ndimage.find_objects(labels), start=1):
        box = tuple(slice(max(side.start - 5, 0), side.stop + 5) for side in tight_box)
        component = labels[box] == label
        border = dilate(component, 1, _IN_PLANE_UNIT_SPACING) & ~component
        background = cells.outside[box] & ~near_dense[box] & ~component
        step_hu = _measure_edge_step(excess[box], component, background)
        contrast_hu = float(np.median(difference[box][component]))
        is_foam_core = near_dense[box][border].mean() > 0.75
        has_no_visible_edge = background[border].mean() < 0.1
        is_large = contrast_hu > _UNDECIDED_CONTRAST_HU and component.sum() * grid.cell_cc > _UNDECIDED_VOLUME_CC
        if is_foam_core or (not has_no_visible_edge and step_hu > max(_MIN_EDGE_STEP_HU, 0.5 * contrast_hu)):
            cushions[box] |= component
        elif is_large and (has_no_visible_edge or step_hu > max(_UNDECIDED_STEP_HU, 0.3 * contrast_hu)):
            undecided[box] |= component
    return cushions, undecided


def _measure_edge_step(excess: np.ndarray, component: np.ndarray, background: np.ndarray) -> float:
    """Return the largest rise of `excess` over two cells across the edge from `background` into `component`.

    The rises before and after those two cells are subtracted, so a constant slope gives 0.
    """
    outer_border = dilate(component, 1, _IN_PLANE_UNIT_SPACING) & background
    outward_profile = _compute_ring_medians(excess, component, background)
    inward_profile = _compute_ring_medians(excess, outer_border, component)
    rises = np.diff(outward_profile[::-1] + inward_profile)
    steps = rises[1:-2] + rises[2:-1] - np.abs(rises[:-3]) - np.abs(rises[3:]) if len(rises) > 3 else rises[:0]
    return float(steps.max(initial=0))


def _compute_ring_medians(values: np.ndarray, start: np.ndarray, region: np.ndarray) -> list[float]:
    """Return the median of `values` in each of up to four rings of cells that grow from `start` in `region`."""
    medians = []
    visited = start
    for _ in range(4):
        ring = dilate(visited, 1, _IN_PLANE_UNIT_SPACING) & region & ~visited
        if not ring.any():
            break
        medians.append(float(np.median(values[ring])))
        visited = visited | ring
    return medians
