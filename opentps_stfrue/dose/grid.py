"""The dose grid: the part of a CT around the beams, downsampled to voxels of at most 2.5 mm."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.dose.spot_rays import compute_spot_lines
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.arrays import AIR_HU, Box, find_bounding_box, map_slices
from opentps_stfrue.imaging.grid import (
    align_to_patient_axes,
    create_image_like,
    crop_image,
    downsample_image,
    get_array_view,
    get_spacing_zyx,
)
from opentps_stfrue.imaging.ray_span import intersect_rays_with_grid
from opentps_stfrue.treatment.ct_calibration import HuTable
from opentps_stfrue.treatment.plan import Plan

DOSE_VOXEL_MM = 2.5

_MIN_MATTER_HU = AIR_HU + 30
_PLANNING_MARGIN_MM = 15.0


def get_metal_threshold_hu(hu_table: HuTable) -> float:
    """Return the HU from which a voxel is rounded to a metal row of `hu_table`."""
    return hu_table.hu[hu_table.is_metal.argmax()] - 0.5


def downsample_ct(ct: sitk.Image, hu_table: HuTable, max_voxel_mm: float = DOSE_VOXEL_MM) -> sitk.Image:
    """Merge the voxels of `ct` into voxels of at most `max_voxel_mm` that have the same mass.

    Averaging HU would shift the proton range, because density is not linear in HU. A voxel that contains metal keeps
    its stopping power instead of its mass, because its material changes with its HU.
    """
    ct = align_to_patient_axes(ct, AIR_HU)

    def downsample_array(values: np.ndarray) -> sitk.Image:
        return downsample_image(create_image_like(values, ct), max_voxel_mm)

    def downsample_property(column: np.ndarray) -> sitk.Image:
        return downsample_array(map_slices(partial(hu_table.look_up, column), get_array_view(ct)))

    density = downsample_property(hu_table.density)
    hu = map_slices(hu_table.find_hu_by_density, get_array_view(density))
    metal_threshold_hu = get_metal_threshold_hu(hu_table)
    if get_array_view(ct).max() > metal_threshold_hu:
        has_metal = get_array_view(downsample_array(get_array_view(ct) > metal_threshold_hu)) > 0
        rsp = get_array_view(downsample_property(hu_table.rsp))[has_metal]
        mean_hu = get_array_view(downsample_image(ct, max_voxel_mm))[has_metal]
        hu[has_metal] = hu_table.find_hu_by_stopping_power(rsp, mean_hu)
    return create_image_like(hu, density)


def find_matter_box(cts: Sequence[sitk.Image]) -> Box:
    """Find the bounding box of all voxels that are not air in any of `cts`, which share a grid.

    With several CTs, the box includes a margin of 15 mm around the first, which is the planning CT. The box is then
    the same on most treatment days, so that the cached planning dose stays valid.
    """
    is_matter = np.array([get_array_view(ct) > _MIN_MATTER_HU for ct in cts])
    if not is_matter.any():
        return tuple(slice(0, size) for size in is_matter.shape[1:])
    if len(cts) > 1 and is_matter[0].any():
        is_matter[0][find_bounding_box(is_matter[0], _PLANNING_MARGIN_MM / get_spacing_zyx(cts[0]))] = True
    return find_bounding_box(is_matter.any(axis=0), 2)


def crop_to_beams(
    cts: Sequence[sitk.Image], plan: Plan, source_axis_distances_mm: tuple[float, float], margin_mm: float = 60.0
) -> list[sitk.Image]:
    """Crop `cts`, which share a grid, to their matter and to within `margin_mm` of the box around all spot paths."""
    matter_box = find_matter_box(cts)
    cts = [crop_image(ct, matter_box) for ct in cts]
    shape = cts[0].GetSize()[::-1]
    end_indices = []
    for beam_number, beam in enumerate(plan.beams, start=1):
        starts, steps = compute_spot_lines(beam, source_axis_distances_mm, cts[0])
        entry_mm, exit_mm = intersect_rays_with_grid(starts, steps, shape)
        crosses_grid = entry_mm < exit_mm
        if not crosses_grid.any():
            raise InputError(
                f"{plan.source}: beam {beam_number} misses the CT. Specify the CT on which the plan was made."
            )
        end_indices += [(starts + distance_mm[:, None] * steps)[crosses_grid] for distance_mm in (entry_mm, exit_mm)]
    margin_voxels = margin_mm / get_spacing_zyx(cts[0])
    box_start = (np.concatenate(end_indices).min(axis=0) - margin_voxels).clip(0).astype(int)
    box_stop = np.minimum(np.concatenate(end_indices).max(axis=0) + margin_voxels + 1, shape).astype(int)
    beam_box = tuple(map(slice, box_start.tolist(), box_stop.tolist()))
    return [crop_image(ct, beam_box) for ct in cts]
