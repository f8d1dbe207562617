"""Application of density overrides to a CT. A partly filled voxel gets the mean density of its contents."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.dose.density_overrides.model import (
    USER_CHOICE_REASON,
    DensityOverride,
    OverrideRole,
    get_partial_volume,
    get_total_voxel_count,
)
from opentps_stfrue.imaging.arrays import AIR_HU, Box
from opentps_stfrue.imaging.grid import get_array_view, get_mask_array, indices_to_points
from opentps_stfrue.imaging.structures.model import PartialVolumeMask
from opentps_stfrue.treatment.ct_calibration import HuTable

_EXTERNAL_ROLES = (OverrideRole.COUCH, OverrideRole.BOLUS, OverrideRole.DEVICE)
_MIN_FILLED_FRACTION = 1e-4


class _OverrideBlock(NamedTuple):
    """An override, with the fraction that it fills of each voxel in `box` of the padded CT."""

    override: DensityOverride
    box: Box
    volume_fractions: np.ndarray


def compute_override_padding(overrides: Sequence[DensityOverride], grid: sitk.Image) -> np.ndarray:
    """Compute the in-plane padding that makes `grid` contain all external objects, such as a couch wider than the scan.

    Returns:
        The numbers of voxels to add, as [axis (z, y, x), side (before, after)].
    """
    padding = np.zeros((3, 2), int)
    for override in overrides:
        if override.role in _EXTERNAL_ROLES:
            partial_volume = get_partial_volume(override.structure)
            block_stop = partial_volume.corner + partial_volume.volume_fractions.shape
            overhang = np.column_stack([-partial_volume.corner, block_stop - grid.GetSize()[::-1]])
            padding[1:] = np.maximum(padding[1:], overhang[1:])
    return padding


def apply_overrides_to_ct(
    ct: sitk.Image,
    overrides: Sequence[DensityOverride],
    planning_body: sitk.Image,
    body: sitk.Image,
    fov: sitk.Image | None,
    padding: np.ndarray,
    hu_table: HuTable,
) -> tuple[sitk.Image, dict[str, float]]:
    """Pad `ct` with air and apply `overrides`.

    Where overrides overlap, the smaller one takes precedence, as the core of a couch does over its shell.

    Args:
        ct: The planning CT or a daily CT. All masks are on its grid.
        overrides: The overrides that this CT receives.
        planning_body: The body of the planning CT, at the patient's position in `ct`.
        body: The body of `ct`.
        fov: The field of view of the CBCT, if there is a CBCT.
        padding: The result of `compute_override_padding`.
        hu_table: The scanner table.

    Returns:
        The padded CT, and the number of voxels that each override fills, by structure name.
    """
    if not overrides and not padding.any():
        return ct, {}
    hu = np.pad(get_array_view(ct), padding, constant_values=AIR_HU)
    in_planning_body = np.pad(get_mask_array(planning_body), padding)
    in_body = np.pad(get_mask_array(body), padding)
    blocks = []
    for override in sorted(overrides, key=_get_precedence):
        box, volume_fractions = _crop_to_padded_grid(get_partial_volume(override.structure), padding, hu.shape)
        if override.role == OverrideRole.COUCH and volume_fractions.any():
            _remove_scanned_couch(hu, box, volume_fractions, in_planning_body | in_body)
        if override.role in (OverrideRole.COUCH, OverrideRole.DEVICE):
            volume_fractions = volume_fractions * ~(in_planning_body[box] | in_body[box])
        elif override.role == OverrideRole.BOLUS:
            is_restored = (
                override.reason == USER_CHOICE_REASON
                and fov is not None
                and is_bolus_removed(override, planning_body, body, fov)
            )
            # A bolus never replaces tissue that the patient has gained. It fills a part of the planning body that is
            # now empty only if the user has restored it.
            was_body = in_planning_body[box]
            is_applied = was_body | ~in_body[box] if is_restored else was_body == in_body[box]
            volume_fractions = volume_fractions * is_applied
        blocks.append(_OverrideBlock(override, box, volume_fractions))
    filled_voxel_counts = _blend_overrides(hu, blocks, hu_table)
    padded_ct = sitk.GetImageFromArray(hu)
    padded_ct.SetOrigin(indices_to_points(ct, -padding[:, 0]).tolist())
    padded_ct.SetSpacing(ct.GetSpacing())
    padded_ct.SetDirection(ct.GetDirection())
    return padded_ct, filled_voxel_counts


def is_bolus_removed(
    override: DensityOverride, planning_body: sitk.Image, daily_body: sitk.Image, fov: sitk.Image
) -> bool:
    """Return whether `override` is a bolus that the planning CT shows, as part of its body, and the CBCT does not.

    A bolus that the CBCT shows has moved with the skin, and adding it again would hide that movement.
    """
    scanned_part = override.structure.intersect(planning_body)
    part_in_fov = scanned_part.intersect(fov)
    return (
        override.role == OverrideRole.BOLUS
        and scanned_part.voxel_count > override.structure.voxel_count / 2
        and part_in_fov.intersect(daily_body).voxel_count < 0.2 * part_in_fov.voxel_count
    )


def _get_precedence(override: DensityOverride) -> tuple[float, str]:
    """Return the sort key that puts the smallest structure first."""
    return get_total_voxel_count(override.structure), override.structure.name


def _crop_to_padded_grid(
    partial_volume: PartialVolumeMask, padding: np.ndarray, shape: tuple[int, ...]
) -> tuple[Box, np.ndarray]:
    """Return the box that `partial_volume` covers in a padded array of `shape`, and its volume fractions there."""
    corner = partial_volume.corner + padding[:, 0]
    start = corner.clip(0, shape)
    stop = (corner + partial_volume.volume_fractions.shape).clip(0, shape)
    volume_fractions = partial_volume.volume_fractions[tuple(map(slice, start - corner, stop - corner))]
    return tuple(map(slice, start, stop)), volume_fractions


def _remove_scanned_couch(hu: np.ndarray, box: Box, volume_fractions: np.ndarray, in_body: np.ndarray) -> None:
    """Set `hu` to air, in place, in a couch structure and behind it as seen from the patient.

    The structure is the treatment couch, which replaces the couch of the scanner.
    """
    columns = (box[0], slice(None), box[2])
    in_couch = np.zeros(hu[columns].shape, bool)
    in_couch[:, box[1]] = volume_fractions > 0
    rows = np.arange(hu.shape[1])
    couch_row, body_row = (np.average(rows, weights=mask.sum(axis=(0, 2))) for mask in (in_couch, in_body))
    away_from_body = slice(None, None, 1 if couch_row > body_row else -1)
    in_or_behind_couch = np.logical_or.accumulate(in_couch[:, away_from_body], axis=1)[:, away_from_body]
    hu[columns][in_or_behind_couch & ~in_body[columns]] = AIR_HU


def _blend_overrides(hu: np.ndarray, blocks: Sequence[_OverrideBlock], hu_table: HuTable) -> dict[str, float]:
    """Blend `blocks` into `hu` in place, conserving mass, and return the number of voxels that each one fills.

    A block fills at most the fraction of a voxel that the blocks before it have left.
    """
    filled_voxel_counts = {block.override.structure.name: 0.0 for block in blocks}
    for z in sorted({z for block in blocks for z in range(block.box[0].start, block.box[0].stop)}):
        filled_fraction, added_density = np.zeros((2, *hu.shape[1:]), "f4")
        for override, (z_range, *plane), volume_fractions in blocks:
            if z_range.start <= z < z_range.stop:
                fraction = np.minimum(volume_fractions[z - z_range.start], 1 - filled_fraction[*plane])
                filled_fraction[*plane] += fraction
                added_density[*plane] += fraction * hu_table.look_up(hu_table.density, np.array(override.hu))
                filled_voxel_counts[override.structure.name] += float(fraction.sum(dtype=float))
        is_changed = filled_fraction > _MIN_FILLED_FRACTION
        remaining_density = (1 - filled_fraction[is_changed]) * hu_table.look_up(hu_table.density, hu[z][is_changed])
        hu[z][is_changed] = hu_table.find_hu_by_density(added_density[is_changed] + remaining_density)
    return filled_voxel_counts
