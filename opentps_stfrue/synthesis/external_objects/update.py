"""Update of a synthetic CT (sCT) with the matter outside the patient that was added, moved or removed since planning.

Such matter includes arms, bolus, cushions, the immobilisation mask and the couch. Differences are detected on cells of
about 4 mm, and the new values are then computed for each voxel. Arrays are [z, y, x]. Attenuation is HU + 1000, so air
is 0 and water is 1000. Haze is the value to which scatter raises air in the CBCT. FOV is the CBCT's field of view.

A doubtful region is a set of voxels whose error the calibrated bounds do not cover, with other plausible HU values.
"""

import numpy as np

from opentps_stfrue.imaging.arrays import AIR_HU, find_bounding_box
from opentps_stfrue.imaging.doubtful_region import DoubtfulRegion
from opentps_stfrue.imaging.morphology import describe_slices, dilate, erode, get_in_plane_spacing
from opentps_stfrue.synthesis.external_objects.detection import MatterDifference, find_matter_difference
from opentps_stfrue.synthesis.external_objects.surroundings import Surroundings
from opentps_stfrue.synthesis.voxel_update import VoxelIndices, VoxelUpdate

_SKIN_BLUR_MM = 2.0
_REPLACEMENT_MARGIN_MM = 6.0
"""The CBCT replaces the planning CT this far around a difference, so that an object that moved is not duplicated."""

_FOV_EDGE_MM = 8.0
"""A difference this near the FOV's edge is no evidence by itself: truncation brightens or darkens the air there."""

_TRUNCATION_GLARE_MM = 35.0
"""The same holds this near the line where the FOV's edge cuts the patient."""

_MOVED_MASS_RATIOS = (0.8, 1.45)
"""An object has moved if the planning CT's mass nearby is between these multiples of the CBCT's."""

_SOLID_ATTENUATION = 600.0
_MAX_EXTRAPOLATION_MM = 60.0
"""An object that is truncated by the FOV may continue this far outside it."""

_MIN_TRUNCATED_VOLUME_MM3 = 2000.0
_RELATIVE_GAIN_ERROR = 0.15
_HAZE_ERROR_HU = 25.0
_AIR_ERROR_HU = 5.0
_MAX_UNREPORTED_ERROR_MM = 1.0
"""Matter whose water-equivalent thickness is less certain than this is a doubtful region."""


def update_matter(
    cbct_hu: np.ndarray,
    sct_hu: np.ndarray,
    network_hu: np.ndarray,
    *,
    body: np.ndarray,
    fov: np.ndarray,
    has_network: np.ndarray,
    spacing_mm: np.ndarray,
    streaked_slices: np.ndarray,
) -> VoxelUpdate | None:
    """Find the voxels outside the patient where the CBCT contradicts the sCT, and compute their values from the CBCT.

    Args:
        cbct_hu: The uncorrected CBCT.
        sct_hu: The daily patient, with the planning CT's surroundings.
        network_hu: The network's output, which is valid in `has_network`.
        body: The daily body mask.
        fov: The mask of the CBCT's field of view.
        has_network: The part of `fov` for which the network has an output.
        spacing_mm: The voxel size.
        streaked_slices: A flag for each slice. A difference that lies only in flagged slices is a streak artefact.

    Returns:
        The update, or None if the scans agree.
    """
    grid_shape = fov.shape
    box = find_bounding_box(fov, _MAX_EXTRAPOLATION_MM / get_in_plane_spacing(spacing_mm))
    cbct_hu, sct_hu, network_hu, body, fov = (array[box] for array in (cbct_hu, sct_hu, network_hu, body, fov))
    outside = fov & ~dilate(body, _SKIN_BLUR_MM, np.minimum(spacing_mm, _SKIN_BLUR_MM))
    if not outside.any():
        return None

    # Find the cells that changed.
    cells = Surroundings.from_voxels(cbct_hu, sct_hu, network_hu, body & fov, outside, has_network[box], spacing_mm)
    grid = cells.grid
    fov_cells = grid.sample(fov)
    reliable = _find_reliable_cells(cells, fov_cells, grid.sample(body), streaked_slices[box[0]])
    difference = find_matter_difference(cells, reliable)
    changed = dilate(difference.added | difference.removed, _REPLACEMENT_MARGIN_MM, grid.spacing_mm)
    if not (changed | difference.undecided).any():
        return None

    # Select their voxels, and those outside the FOV into which a change may continue.
    added_outside_fov = _extrapolate_added_matter(difference, fov_cells, grid.spacing_mm)
    selected = grid.expand(changed | difference.undecided) & fov
    if added_outside_fov.any():
        selected |= grid.expand(added_outside_fov) & ~fov
    removed_outside_fov = _extrapolate_removed_matter(difference, fov_cells, grid.spacing_mm)
    if removed_outside_fov.any():
        selected |= grid.expand(removed_outside_fov) & ~fov & (sct_hu > AIR_HU + _HAZE_ERROR_HU)
    indices = np.nonzero(selected & ~body)
    cell_indices = tuple(index // length for index, length in zip(indices, grid.block_shape, strict=True))

    # Compute the attenuation of each selected voxel. Where the CBCT cannot decide, the planning CT's value remains.
    mass_scale, moved = _conserve_moved_mass(cells, difference, changed)
    gain = (difference.gain * difference.has_matter * mass_scale)[cell_indices]
    measured = ((cbct_hu[indices] - np.float32(AIR_HU) - difference.haze[cell_indices]) * gain).clip(0)
    measured = _remove_skin_blur(measured, indices, network_hu, outside, spacing_mm)
    planned = sct_hu[indices] - np.float32(AIR_HU)
    is_undecided = (difference.undecided & ~changed)[cell_indices]
    is_outside_fov = ~fov[indices]
    measured[is_outside_fov] = 1000 * added_outside_fov[cell_indices][is_outside_fov]
    is_undecided |= is_outside_fov
    updated = np.where(is_undecided, planned, measured)

    # Estimate its error, from the error of the density and from the contrast with its neighbours.
    haze_error_hu = (_HAZE_ERROR_HU + 0.25 * difference.haze) * difference.has_matter
    density_error_hu = np.maximum(_RELATIVE_GAIN_ERROR * measured + haze_error_hu[cell_indices], _AIR_ERROR_HU)
    minimum, maximum = _compute_neighbour_range(updated, indices, fov.shape, np.ones(3, int))
    error_hu = density_error_hu + (maximum - minimum) / 2

    uncertain = _find_uncertain_cells(cells, difference, haze_error_hu, difference.added & ~moved)
    is_doubtful = is_undecided | (uncertain[cell_indices] & (updated > 0))
    indices = tuple(index + side.start for index, side in zip(indices, box, strict=True))
    region = _create_doubtful_region(is_doubtful, indices, grid_shape, updated, measured, haze_error_hu[cell_indices])
    voxel_cc = float(spacing_mm.prod()) / 1000
    change_cc = {
        name: int(np.count_nonzero(denser > 1.5 * lighter + difference.noise_floor_hu)) * voxel_cc
        for name, denser, lighter in (("added", updated, planned), ("removed", planned, updated))
    }
    return VoxelUpdate(indices, updated + AIR_HU, error_hu, change_cc, region)


def _remove_skin_blur(
    measured: np.ndarray, indices: VoxelIndices, network_hu: np.ndarray, outside: np.ndarray, spacing_mm: np.ndarray
) -> np.ndarray:
    """Return the attenuations `measured` at `indices`, rounded, and without the patient's blur beside the skin.

    A voxel there is limited to its densest neighbour in `outside`, but is never lighter than the network predicts.
    """
    is_beside_skin = ~outside[indices]
    offsets = np.maximum(np.rint(_SKIN_BLUR_MM / spacing_mm), 1).astype(int)
    densest_neighbour = _compute_neighbour_range(measured * ~is_beside_skin, indices, outside.shape, offsets)[1]
    limited = np.maximum(np.minimum(measured, densest_neighbour), network_hu[indices] - np.float32(AIR_HU))
    return np.rint(np.where(is_beside_skin, limited, measured))


def _create_doubtful_region(
    is_doubtful: np.ndarray,
    indices: VoxelIndices,
    grid_shape: tuple[int, ...],
    updated: np.ndarray,
    measured: np.ndarray,
    haze_error_hu: np.ndarray,
) -> DoubtfulRegion | None:
    """Create the region of the `is_doubtful` voxels, whose alternatives bracket both `updated` and `measured` ± error.

    Every array has one value for each voxel of `indices`, which refer to the whole grid.
    """
    if not is_doubtful.any():
        return None
    # The errors of gain and haze are independent, so they add in quadrature.
    error_hu = np.hypot(_RELATIVE_GAIN_ERROR * measured, haze_error_hu)
    lighter = np.minimum(updated, (measured - error_hu).clip(0))
    denser = np.maximum(updated, measured + error_hu)
    mask = np.zeros(grid_shape, bool)
    mask[indices] = is_doubtful
    cause = f"matter of uncertain density outside the patient in {describe_slices(mask)}"
    alternatives_hu = tuple(np.rint(values[is_doubtful] + AIR_HU) for values in (lighter, denser))
    return DoubtfulRegion(cause, mask, alternatives_hu, is_measured=True)


def _find_reliable_cells(
    cells: Surroundings, fov: np.ndarray, body: np.ndarray, streaked_slices: np.ndarray
) -> np.ndarray:
    """Return the cells of `fov` in which a difference is evidence of matter, and not of truncation or streaks."""
    in_plane_spacing_mm = get_in_plane_spacing(cells.grid.spacing_mm)
    reliable = erode(np.pad(fov, ((0, 0), (1, 1), (1, 1))), _FOV_EDGE_MM, in_plane_spacing_mm)[:, 1:-1, 1:-1]
    is_solid = cells.has_network & (cells.outside_network > _SOLID_ATTENUATION)
    reliable &= is_solid | ~dilate(body & ~fov, _TRUNCATION_GLARE_MM, in_plane_spacing_mm)
    return reliable & (cells.grid.average(streaked_slices[:, None, None]) == 0)


def _extrapolate_added_matter(difference: MatterDifference, fov: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Return the cells outside `fov` into which a thick new object that touches the edge of `fov` may continue."""
    in_plane_spacing_mm = get_in_plane_spacing(spacing_mm)
    solid = difference.added & (difference.measured_attenuation > _SOLID_ATTENUATION)
    truncated = erode(solid | ~fov, 8.0, in_plane_spacing_mm) & solid & dilate(~fov, _FOV_EDGE_MM, in_plane_spacing_mm)
    return _extend_outside_fov(truncated, fov, spacing_mm, dilation_spacing_mm=in_plane_spacing_mm)


def _extrapolate_removed_matter(difference: MatterDifference, fov: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Return the cells outside `fov` near a removed object that touches its edge, whose rest may be removed too."""
    truncated = difference.removed & dilate(~fov, _FOV_EDGE_MM, spacing_mm)
    return _extend_outside_fov(truncated, fov, spacing_mm, dilation_spacing_mm=spacing_mm)


def _extend_outside_fov(
    truncated: np.ndarray, fov: np.ndarray, spacing_mm: np.ndarray, *, dilation_spacing_mm: np.ndarray
) -> np.ndarray:
    """Return the cells outside `fov` within `_MAX_EXTRAPOLATION_MM` of `truncated`, or none if that is too small."""
    if truncated.sum() * spacing_mm.prod() < _MIN_TRUNCATED_VOLUME_MM3:
        return np.zeros_like(truncated)
    return dilate(truncated, _MAX_EXTRAPOLATION_MM, dilation_spacing_mm) & ~fov


def _find_uncertain_cells(
    cells: Surroundings, difference: MatterDifference, haze_error_hu: np.ndarray, new_matter: np.ndarray
) -> np.ndarray:
    """Return the cells around `new_matter` that is thick enough for its density error to change a proton's range."""
    grid = cells.grid
    sigma_mm = 12.0
    if not new_matter.any():
        return new_matter
    replaced = dilate(new_matter | difference.removed, _REPLACEMENT_MARGIN_MM, grid.spacing_mm)
    increase = (difference.measured_attenuation - cells.outside_sct) * replaced
    error_hu = _RELATIVE_GAIN_ERROR * increase + new_matter * haze_error_hu * cells.outside_fraction
    # The factor converts the Gaussian mean to a line integral, which is exact for a thin slab.
    thickness_error_mm = grid.blur(error_hu, sigma_mm) * (sigma_mm * np.sqrt(2 * np.pi) / 1000)
    return dilate(thickness_error_mm > _MAX_UNREPORTED_ERROR_MM, 30.0, grid.spacing_mm)


def _conserve_moved_mass(
    cells: Surroundings, difference: MatterDifference, changed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find the objects that only moved, whose mass the planning CT measures more accurately than the CBCT.

    Returns:
        For each cell, the factor that restores the planning CT's mass; and the mask of the cells with moved objects.
    """
    grid = cells.grid
    moved = dilate(difference.added, 40.0, grid.spacing_mm) & dilate(difference.removed, 40.0, grid.spacing_mm)
    if not moved.any():
        return np.ones_like(difference.gain), moved
    measured = difference.measured_attenuation.clip(0) * difference.has_matter
    planned_mass, measured_mass = (grid.blur(values * changed, 40.0) for values in (cells.outside_sct, measured))
    mass_ratio = planned_mass / measured_mass.clip(0.01)
    moved &= (mass_ratio > _MOVED_MASS_RATIOS[0]) & (mass_ratio < _MOVED_MASS_RATIOS[1])
    return np.where(moved, mass_ratio, 1), moved


def _compute_neighbour_range(
    values: np.ndarray, indices: VoxelIndices, shape: tuple[int, ...], offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and maximum of each of `values` and its six neighbours at `offsets`. Other voxels are 0."""
    volume = np.zeros(shape + 2 * offsets, "f4")
    flat_indices = np.ravel_multi_index(
        tuple(index + offset for index, offset in zip(indices, offsets, strict=True)), volume.shape
    )
    volume.put(flat_indices, values)
    minimum = values.copy()
    maximum = values.copy()
    for stride in offsets * volume.strides // volume.itemsize:
        for neighbours in (volume.take(flat_indices - stride), volume.take(flat_indices + stride)):
            np.minimum(minimum, neighbours, out=minimum)
            np.maximum(maximum, neighbours, out=maximum)
    return minimum, maximum
