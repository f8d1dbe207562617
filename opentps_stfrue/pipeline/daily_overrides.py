"""Density overrides on a treatment day: moving them with the patient, and finding where the CBCT contradicts them.

A *density override* is a structure whose density the planning system set by hand. A *doubtful region* is a part of the
synthetic CT whose HU the CBCT does not determine, with its other plausible values.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.dose.density_overrides.model import USER_CHOICE_REASON, DensityOverride, OverrideRole
from opentps_stfrue.imaging.doubtful_region import DoubtfulRegion
from opentps_stfrue.imaging.grid import get_array_view, get_mask_array, resample_image
from opentps_stfrue.imaging.registration.transforms import create_rigid_transform
from opentps_stfrue.imaging.structures.rigid_propagation import DailyAnatomy, RigidPropagation
from opentps_stfrue.pipeline.density_overrides import DailyOverrides
from opentps_stfrue.settings.choices import OverrideScope

_STATIONARY_ROLES = (OverrideRole.COUCH, OverrideRole.DEVICE)
_EXTERNAL_ROLES = (*_STATIONARY_ROLES, OverrideRole.BOLUS)


def move_overrides(overrides: Sequence[DensityOverride], anatomy: DailyAnatomy) -> DailyOverrides | None:
    """Move the overrides of implants, tissue and boluses with the patient. A couch or device keeps its coordinates.

    Return None if no override applies to the daily CTs.
    """
    daily_overrides = [override for override in overrides if override.applied_to == OverrideScope.ALL]
    if not daily_overrides:
        return None
    propagation = RigidPropagation(anatomy)
    moved_overrides = [
        override
        if override.role in _STATIONARY_ROLES
        else replace(override, structure=propagation.propagate_density_override(override.structure))
        for override in daily_overrides
    ]
    inverse = create_rigid_transform(np.linalg.inv(anatomy.reference_motion))
    return DailyOverrides(moved_overrides, resample_image(anatomy.planning_body, anatomy.planning, None, inverse))


def find_contradicted_overrides(
    overrides: Sequence[DensityOverride], anatomy: DailyAnatomy, overridden_sct: sitk.Image
) -> list[DoubtfulRegion]:
    """Return the region, if any, in which a drawn couch, device or bolus replaces what the CBCT shows.

    The dose is calculated with the drawn object, whose density is better known. If the CBCT would give another dose,
    the object may have been moved or removed. An override that the user chose for all CTs is not in doubt.
    """
    quoted_names = [
        f'"{override.structure.name}"'
        for override in overrides
        if override.applied_to == OverrideScope.ALL
        and override.role in _EXTERNAL_ROLES
        and override.reason != USER_CHOICE_REASON
    ]
    if not quoted_names:
        return []
    sct_hu = get_array_view(anatomy.sct)
    mask = (get_array_view(overridden_sct) != sct_hu) & get_mask_array(anatomy.fov) & ~get_mask_array(anatomy.body)
    cause = (
        f"{' or '.join(quoted_names)}, which the CBCT does not show as drawn "
        "(confirm a drawing with `overrides=NAME=all`)"
    )
    return [DoubtfulRegion(cause, mask, (sct_hu[mask],))]
