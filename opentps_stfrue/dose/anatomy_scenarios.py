"""Anatomy scenarios: the synthetic CT with other plausible values where the CBCT does not determine them.

The CBCT does not determine the tissue outside its field of view (FOV), or the tissue in a doubtful region: voxels whose
error the calibrated HU bounds do not cover, such as a streak artefact. The doses on these CTs show how much a DVH
metric depends on that tissue.
"""

from dataclasses import replace

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.grid import DOSE_VOXEL_MM
from opentps_stfrue.imaging.arrays import find_bounding_box
from opentps_stfrue.imaging.doubtful_region import DoubtfulRegion
from opentps_stfrue.imaging.grid import (
    create_image_like,
    crop_image,
    downsample_image,
    get_array_view,
    get_mask_array,
    get_spacing_zyx,
    resample_image,
)
from opentps_stfrue.imaging.morphology import dilate, erode, get_in_plane_spacing
from opentps_stfrue.treatment.ct_calibration import HuTable
from opentps_stfrue.treatment.plan import Beam

OUTSIDE_FOV_SKIN_SHIFT_MM = 10.0
"""How far the skin outside the FOV may have moved, inwards or outwards."""

OUTSIDE_FOV_DENSITY_FRACTION = 0.05
"""How much the density outside the FOV may have changed."""

_NEGLIGIBLE_DOSE_FRACTION = 0.01


def create_outside_fov_cts(
    dose: DoseDistribution, body: sitk.Image, fov: sitk.Image, hu_table: HuTable
) -> list[sitk.Image]:
    """Return `dose.ct` with less and with more tissue outside `fov`, or no CT if no dose reaches that tissue."""
    spacing_mm = get_in_plane_spacing(get_spacing_zyx(dose.ct))
    in_body = get_mask_array(resample_image(body, dose.ct))
    outside_fov = ~get_mask_array(resample_image(fov, dose.ct))
    tissue = in_body & outside_fov
    if not _receives_dose(dose, tissue):
        return []
    lost_tissue = tissue & ~erode(in_body, OUTSIDE_FOV_SKIN_SHIFT_MM, spacing_mm)
    gained_tissue = dilate(tissue, OUTSIDE_FOV_SKIN_SHIFT_MM, spacing_mm) & outside_fov & ~in_body
    density = np.interp(get_array_view(dose.ct), hu_table.hu, hu_table.density)
    # Lost tissue becomes vacuum, and gained tissue has at least the density of water.
    density_changes = (
        np.where(lost_tissue, -density, -OUTSIDE_FOV_DENSITY_FRACTION * density * tissue),
        np.where(gained_tissue, (1 - density).clip(0), OUTSIDE_FOV_DENSITY_FRACTION * density * tissue),
    )
    return [_add_density(dose.ct, density_change, hu_table) for density_change in density_changes]


def create_region_cts(
    dose: DoseDistribution, region: DoubtfulRegion, sct: sitk.Image, hu_table: HuTable
) -> list[sitk.Image]:
    """Return `dose.ct` with each alternative of `region`, or no CT if no dose reaches the region.

    `region` is on the grid of the full-resolution synthetic CT `sct`.
    """
    if not region.mask.any():
        return []
    box = find_bounding_box(region.mask, 2 * DOSE_VOXEL_MM / get_spacing_zyx(sct))
    mask = region.mask[box]
    cropped_sct = crop_image(sct, box)
    density = hu_table.look_up(hu_table.density, get_array_view(cropped_sct)[mask])
    density_changes = []
    for alternative_hu in region.alternatives_hu:
        density_change = np.zeros(mask.shape, "f4")
        density_change[mask] = hu_table.look_up(hu_table.density, alternative_hu) - density
        downsampled_change = downsample_image(create_image_like(density_change, cropped_sct), DOSE_VOXEL_MM)
        density_changes.append(get_array_view(resample_image(downsampled_change, dose.ct)))
    if not _receives_dose(dose, np.any(density_changes, axis=0)):
        return []
    return [_add_density(dose.ct, density_change, hu_table) for density_change in density_changes]


def select_spots(beam: Beam, spot_mask: np.ndarray) -> Beam:
    """Return `beam` with only the spots in `spot_mask`, which is in the order of `beam.mu`."""
    layer_masks = np.split(spot_mask, np.cumsum([len(layer.mu) for layer in beam.layers])[:-1])
    layers = (
        replace(layer, spots_mm=layer.spots_mm[layer_mask], mu=layer.mu[layer_mask])
        for layer, layer_mask in zip(beam.layers, layer_masks, strict=True)
        if layer_mask.any()
    )
    return replace(beam, layers=tuple(layers))


def _receives_dose(dose: DoseDistribution, mask: np.ndarray) -> bool:
    dose_gy = get_array_view(dose.mean)
    return bool(dose_gy.max(where=mask, initial=0) > _NEGLIGIBLE_DOSE_FRACTION * dose_gy.max())


def _add_density(ct: sitk.Image, density_change: np.ndarray, hu_table: HuTable) -> sitk.Image:
    """Return a copy of `ct` whose density differs by `density_change`, in g/cm³."""
    hu = get_array_view(ct).copy()
    is_changed = density_change != 0
    density = np.interp(hu[is_changed], hu_table.hu, hu_table.density)
    hu[is_changed] = hu_table.find_hu_by_density(density + density_change[is_changed])
    return create_image_like(hu, ct)
