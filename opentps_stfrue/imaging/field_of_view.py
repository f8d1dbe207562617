"""Finding the field of view (FOV) of a CBCT: the region in which the scanner measured the patient or the air.

A CBCT has a constant padding value outside a circle, but many scanners also clip air to that value. Treating such air
as unmeasured would restore lost tissue from the planning CT, whereas treating truncated tissue as air would remove real
tissue. An edge of the signal therefore counts as an edge of the FOV only on evidence. It must pass through measured
air, or deep through the planning body, or along one exact circle in most slices of a patient who is not round.

Terms:
    signal: The voxels that do not have the padding value.
    hull: The convex hull of the signal in one slice.
    core: The part of the planning body that is too deep to be lost with weight.
    circle: An array of the centre's y, the centre's x and the radius, in mm from the first pixel of a slice.
"""

from itertools import pairwise

import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from scipy.optimize import least_squares
from scipy.spatial import ConvexHull

from opentps_stfrue.imaging.arrays import AIR_HU, find_bounding_box
from opentps_stfrue.imaging.grid import (
    create_image_like,
    crop_image,
    downsample_image,
    get_array_view,
    get_mask_array,
    get_spacing_zyx,
    resample_image,
)
from opentps_stfrue.imaging.morphology import dilate, erode, fill_holes, fill_polygon, get_in_plane_spacing

RIM_MM = 4.0
"""The outermost rim of the FOV is saturated or blurred with the padding, and is not used."""

_DARK_RIM_MM = 12.0
"""Where the FOV truncates the body, the image can be dark up to this distance from the FOV's edge."""

_DARK_CORNER_MM = 40.0
"""The same distance near the points where the FOV's edge crosses the skin."""

_CORE_DEPTH_MM = 20.0
_MIN_TISSUE_HU = -700.0

_CONE_LENGTH_MM = 30.0
"""The cone beam narrows the FOV over at most this length at each end."""

_MIN_TRUNCATED_AREA_MM2 = 50.0
_MIN_LUNG_RADIUS_MM = 8.0

_PLEURA_MOTION_MM = 12.0
"""Tissue within this distance of the planning CT's lung can be dark because the pleura moved."""

_PIXEL_SPACING = np.ones(2)
"""The spacing with which a radius in a slice is in pixels."""


def convert_to_hounsfield(cbct: sitk.Image) -> sitk.Image:
    """Subtract 1000 from a CBCT that was exported as HU + 1000, with air at 0. Return any other unchanged."""
    subsample = get_array_view(cbct)[:, ::4, ::4]
    low, high = np.percentile(subsample, [0.5, 99.5])
    return cbct - 1000.0 if low > -300 and high > 500 else cbct


def compute_signal_hull(cbct: sitk.Image) -> sitk.Image:
    """Return the mask of the hull of each slice, on the grid of `cbct`. It lies within the FOV."""
    signal = _find_signal(get_array_view(cbct))
    hulls = [_fill_hull(_find_hull_vertices(slice_signal), slice_signal.shape) for slice_signal in signal]
    return create_image_like(np.stack(hulls), cbct)


def find_field_of_view(
    cbct: sitk.Image, planning: sitk.Image, planning_body: sitk.Image, planning_to_cbct: sitk.Transform
) -> sitk.Image:
    """Return the mask of the usable FOV of `cbct`, on the grid of the `planning` CT and its `planning_body` mask."""
    fov = _resample_fov(_find_measured_region(cbct, planning_body, planning_to_cbct), planning, planning_to_cbct)
    body = get_mask_array(planning_body)
    tissue = body & (get_array_view(planning) > -300)
    if (tissue & fov).any() and (tissue & ~fov).any():
        box = find_bounding_box(fov, 2)
        attenuation = get_array_view(resample_image(cbct, crop_image(planning, box), AIR_HU, planning_to_cbct)) - AIR_HU
        brightness = attenuation / max(np.median(attenuation[(tissue & fov)[box]]), 1)
        dark_rim = _find_dark_rim(brightness, fov[box], tissue[box], body[box], get_spacing_zyx(planning))
        if dark_rim.any():  # A dark region that does not reach the edge of the FOV is anatomy.
            fov[box] &= fill_holes(fov[box] & ~dark_rim)
    return create_image_like(fov, planning)


def _resample_fov(cbct_fov: sitk.Image, planning: sitk.Image, planning_to_cbct: sitk.Transform) -> np.ndarray:
    """Return the voxels of `planning` whose interpolated CBCT value takes at least 95% from inside `cbct_fov`."""
    fov = get_mask_array(resample_image(cbct_fov, planning, 0, planning_to_cbct)).copy()
    # Within a slice the rim is excluded already, so only slices that differ from a neighbour need interpolation.
    differs_from_next = np.count_nonzero(fov[1:] != fov[:-1], axis=(1, 2)) > 0.02 * fov.sum(axis=(1, 2)).max()
    cbct_fov_percent = cbct_fov * 100
    for z in np.flatnonzero(np.r_[differs_from_next, True] | np.r_[True, differs_from_next]).tolist():
        if fov[z].any():
            percent = sitk.Resample(cbct_fov_percent, planning[:, :, z : z + 1], planning_to_cbct, sitk.sitkLinear)
            fov[z] &= get_array_view(percent)[0] >= 95
    return fov


def _find_dark_rim(
    brightness: np.ndarray, fov: np.ndarray, tissue: np.ndarray, body: np.ndarray, spacing_mm: np.ndarray
) -> np.ndarray:
    """Return the region that is dark because the FOV truncates the body there, and not because tissue was lost.

    Under the skin the artefact extends farther inward. It is recognised there by its wide ramp of brightness, whereas
    real skin has a sharp edge. `brightness` is the CBCT's attenuation relative to its median in `tissue`. `tissue` and
    `body` are masks of the planning CT.
    """
    spacing_mm = get_in_plane_spacing(spacing_mm)
    truncated_tissue = tissue & ~fov
    lung_interior = erode(body & ~tissue, _MIN_LUNG_RADIUS_MM, spacing_mm)
    tissue = tissue & ~dilate(lung_interior, _MIN_LUNG_RADIUS_MM + _PLEURA_MOTION_MM, spacing_mm)
    dark = tissue & fov & (brightness < 0.5)
    rim = dark & dilate(truncated_tissue, _DARK_RIM_MM, spacing_mm)

    corner = dilate(truncated_tissue, _DARK_CORNER_MM, spacing_mm) & dilate(~body, _DARK_CORNER_MM, spacing_mm)
    ramp = corner & tissue & fov & (brightness > 0.2) & (brightness < 0.6)
    ramp = dilate(erode(ramp, 2.5, spacing_mm), 2.5, spacing_mm)
    if ramp.any():  # Keep only the ramps that touch the rim.
        ramp = ndimage.binary_propagation(ramp & dilate(rim, 2.0, spacing_mm), mask=ramp)
    return dilate(rim | ramp | (dark & dilate(ramp, _DARK_RIM_MM, spacing_mm)), 2.0, spacing_mm)


def _find_measured_region(cbct: sitk.Image, planning_body: sitk.Image, planning_to_cbct: sitk.Transform) -> sitk.Image:
    """Return the FOV without its rim, on the grid of `cbct`: each hull, extended unless its edge is the FOV's."""
    hu = get_array_view(cbct)
    spacing_mm = get_spacing_zyx(cbct)
    slice_shape = hu.shape[1:]
    pixel_mm = spacing_mm[1:]
    body, core = _resample_body_and_core(planning_body, cbct, planning_to_cbct)
    signal = _find_signal(hu)
    signal[_find_attenuated_end_slices(hu, signal)] = False
    tissue = signal & (hu > _MIN_TISSUE_HU)
    air = ~dilate(tissue, 5.0, get_in_plane_spacing(spacing_mm))

    hull_vertices = list(map(_find_hull_vertices, signal))
    hulls = np.stack([_fill_hull(vertices, slice_shape) for vertices in hull_vertices])
    signal_slices = [z for z, vertices in enumerate(hull_vertices) if len(vertices)]
    complete_slices = set(signal_slices) - _find_truncated_end_slices(hulls, tissue, body, signal_slices, spacing_mm)

    # Collect the evidence in each slice: a circular edge of the FOV, or an edge of another shape in measured air.
    circles = {}
    air_bounded_slices = set()
    for z in complete_slices:
        is_in_air = air[z][tuple(hull_vertices[z].T)]
        is_in_core = core[z][tuple(hull_vertices[z].T)]
        circle = _fit_circle(hull_vertices[z][is_in_air | is_in_core] * pixel_mm, pixel_mm.max())
        if circle is not None and _is_plausible_fov(_fill_circle(circle, slice_shape, pixel_mm), hulls[z], core[z]):
            circles[z] = circle
        elif is_in_air.mean() >= 0.5 and signal[z][hulls[z] & air[z]].mean() > 0.2:  # Isolated pixels are no edge.
            air_bounded_slices.add(z)

    median_circle = np.median(list(circles.values()), axis=0) if circles else None
    if median_circle is None:
        common_disc = _find_common_disc(hull_vertices, body.any(axis=0), pixel_mm) if signal_slices else None
    else:
        common_disc = _fill_circle(median_circle, slice_shape, pixel_mm)
    max_fov = _get_default_fov(signal.any(axis=0)) if common_disc is None else common_disc

    fov = hulls.copy()
    for z in complete_slices:
        if median_circle is not None and z in circles:
            disc = _fill_circle(circles[z], slice_shape, pixel_mm)
            # A fit to a short arc can overestimate the radius.
            fov[z] |= disc if circles[z][2] <= median_circle[2] + spacing_mm[1] else disc & max_fov
        elif z not in air_bounded_slices or len(circles) > len(air_bounded_slices):
            if common_disc is None:
                is_truncated = _truncates_core(~hulls[z], core[z], hulls[z])
            else:
                is_truncated = _truncates_core_in_disc(common_disc, core[z], hulls[z])
            if not is_truncated:
                fov[z] |= max_fov
    return create_image_like(erode(fov, RIM_MM, get_in_plane_spacing(spacing_mm)), cbct)


def _resample_body_and_core(
    planning_body: sitk.Image, cbct: sitk.Image, planning_to_cbct: sitk.Transform
) -> tuple[np.ndarray, np.ndarray]:
    """Return the planning body and its core on the grid of `cbct`. One resampling serves both, as levels 1 and 2."""
    coarse_image = downsample_image(planning_body, 4.0)
    coarse_body = get_array_view(coarse_image) > 0.5
    coarse_core = erode(coarse_body, _CORE_DEPTH_MM, get_spacing_zyx(coarse_image))
    coarse_levels = create_image_like(coarse_body, coarse_image) + create_image_like(coarse_core, coarse_image)
    levels = get_array_view(resample_image(coarse_levels, cbct, transform=planning_to_cbct.GetInverse()))
    return levels > 0, levels > 1


def _find_signal(hu: np.ndarray) -> np.ndarray:
    """Return the voxels that have neither the minimum value nor the value that most corners of the slices share."""
    signal = hu > hu.min()
    corners_hu = hu[:, [0, 0, -1, -1], [0, -1, 0, -1]]
    padding_hu = np.median(corners_hu)
    if (corners_hu == padding_hu).mean() > 0.7:
        signal &= hu != padding_hu
    return signal


def _find_attenuated_end_slices(hu: np.ndarray, signal: np.ndarray) -> list[int]:
    """Return the first and the last slice with signal, each only if resampling has mixed it with the padding."""
    signal_slices = np.flatnonzero(signal.any(axis=(1, 2)))
    if len(signal_slices) <= 4:
        return []
    attenuated_slices = []
    for end_z, inner_z in (signal_slices[:2], signal_slices[:-3:-1]):
        tissue = (hu[end_z] > AIR_HU + 100) & (hu[inner_z] > _MIN_TISSUE_HU)
        if tissue.any() and np.median((hu[end_z][tissue] - AIR_HU) / (hu[inner_z][tissue] - AIR_HU)) < 0.95:
            attenuated_slices.append(end_z)
    return attenuated_slices


def _find_truncated_end_slices(
    hulls: np.ndarray, tissue: np.ndarray, body: np.ndarray, signal_slices: list[int], spacing_mm: np.ndarray
) -> set[int]:
    """Return the consecutive slices at each end in which the cone beam, or a tilted end plane, truncates tissue.

    Such a slice has no signal where the next slice inward shows `tissue`, although the planning `body` continues.
    """
    truncated_slices = set()
    slice_count = min(int(_CONE_LENGTH_MM / spacing_mm[0]), len(signal_slices) // 3) + 1
    for slices_from_end in (signal_slices, signal_slices[::-1]):
        for z, inner_z in pairwise(slices_from_end[:slice_count]):
            should_continue = body[z] | ~dilate(body[inner_z], 5.0, spacing_mm[1:])
            missing_tissue = tissue[inner_z] & should_continue & ~dilate(hulls[z], 1, _PIXEL_SPACING)
            if missing_tissue.sum() * spacing_mm[1:].prod() < _MIN_TRUNCATED_AREA_MM2:
                break
            truncated_slices.add(z)
    return truncated_slices


def _find_hull_vertices(mask: np.ndarray) -> np.ndarray:
    """Return the (row, column) vertices of the convex hull of a 2D `mask`, or none if it is nearly empty."""
    rows = np.flatnonzero(mask.any(axis=1))
    if len(rows) < 3 or mask.any(axis=0).sum() < 3:
        return np.empty((0, 2), int)
    first_columns = mask[rows].argmax(axis=1)
    last_columns = mask.shape[1] - 1 - mask[rows, ::-1].argmax(axis=1)
    points = np.column_stack([np.tile(rows, 2), np.concatenate([first_columns, last_columns])])
    return points[ConvexHull(points, qhull_options="QJ").vertices]


def _fill_hull(vertices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the mask of a hull. The polygon is enlarged by 0.1%, so that the mask includes its vertices."""
    if not len(vertices):
        return np.zeros(shape, bool)
    return fill_polygon(vertices + 1e-3 * (vertices - vertices.mean(axis=0)), shape)


def _is_plausible_fov(disc: np.ndarray, hull: np.ndarray, core: np.ndarray) -> bool:
    """Return whether `disc` contains `hull`, and no part of `core` that `hull` truncates."""
    return bool((hull & ~disc).sum() < 0.02 * hull.sum()) and not _truncates_core_in_disc(disc, core, hull)


def _truncates_core_in_disc(disc: np.ndarray, core: np.ndarray, hull: np.ndarray) -> bool:
    """Return whether `hull` truncates `core` within `disc`. A separate limb that is entirely absent does not count."""
    missing_core = disc & core & ~hull
    return bool(missing_core.any()) and _truncates_core(missing_core & dilate(hull, 4, _PIXEL_SPACING), core, hull)


def _truncates_core(region: np.ndarray, core: np.ndarray, hull: np.ndarray) -> bool:
    """Return whether more than 4 pixels of `core` lie in `region` and more than 2 pixels away from `hull`."""
    missing_core = region & core
    return bool(missing_core.any() and (missing_core & ~dilate(hull, 2, _PIXEL_SPACING)).sum() > 4)


def _find_common_disc(
    hull_vertices: list[np.ndarray], body_footprint: np.ndarray, pixel_mm: np.ndarray
) -> np.ndarray | None:
    """Return the disc whose edge bounds most hulls, unless the planning body is concentric with it and round too."""
    circle = _fit_circle(np.concatenate(hull_vertices) * pixel_mm, pixel_mm.max() / 2)
    if circle is None:
        return None
    skin_vertices = _find_hull_vertices(body_footprint)
    if not len(skin_vertices):
        return None
    is_body_round = np.ptp(np.linalg.norm(skin_vertices * pixel_mm - circle[:2], axis=1)) < 4
    return None if is_body_round else _fill_circle(circle, body_footprint.shape, pixel_mm)


def _fit_circle(points_mm: np.ndarray, tolerance_mm: float) -> np.ndarray | None:
    """Return the circle that passes within `tolerance_mm` of at least 60% of the (y, x) points, or None."""
    if len(points_mm) < 6:
        return None
    design_matrix = np.column_stack([2 * points_mm, np.ones(len(points_mm))])
    initial_centre_mm = np.linalg.lstsq(design_matrix, (points_mm**2).sum(axis=1))[0][:2]
    fit = least_squares(
        lambda circle: np.linalg.norm(points_mm - circle[:2], axis=1) - circle[2],
        [*initial_centre_mm, np.linalg.norm(points_mm - initial_centre_mm, axis=1).mean()],
        loss="cauchy",
        f_scale=tolerance_mm / 2,
    )
    return fit.x if (np.abs(fit.fun) < tolerance_mm).mean() >= 0.6 else None


def _fill_circle(circle: np.ndarray, shape: tuple[int, ...], pixel_mm: np.ndarray) -> np.ndarray:
    centre_y_mm, centre_x_mm, radius_mm = circle
    y, x = np.ogrid[: shape[0], : shape[1]]
    return (x * pixel_mm[1] - centre_x_mm) ** 2 <= radius_mm**2 - (y * pixel_mm[0] - centre_y_mm) ** 2


def _get_default_fov(signal_footprint: np.ndarray) -> np.ndarray:
    """Return the FOV of a CBCT that shows no edge of it.

    That is the circle which a scanner inscribes in its square image, if all signal fits it, and else the whole slice.
    """
    row_count, column_count = signal_footprint.shape
    y, x = np.ogrid[:row_count, :column_count]
    radius = np.hypot(y - (row_count - 1) / 2, x - (column_count - 1) / 2)
    if row_count == column_count and not (signal_footprint & (radius > row_count / 2 + 1)).any():
        return radius <= row_count / 2
    return np.ones_like(signal_footprint)
