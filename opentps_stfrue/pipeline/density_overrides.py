"""Preparing CTs for a dose engine: applying density overrides, downsampling, and checking the scanner's HU table.

A density override is a structure, such as a couch or an implant, whose density the planning system set by hand.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import SimpleITK as sitk

from opentps_stfrue.dose.density_overrides.application import (
    apply_overrides_to_ct,
    compute_override_padding,
    is_bolus_removed,
)
from opentps_stfrue.dose.density_overrides.model import USER_CHOICE_REASON, DensityOverride
from opentps_stfrue.dose.density_overrides.selection import get_override_warnings, select_overrides
from opentps_stfrue.dose.grid import DOSE_VOXEL_MM, downsample_ct
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.ct_role import CT_NAMES, CtRole
from opentps_stfrue.imaging.grid import create_image_like, get_array_view, get_spacing_zyx, get_voxel_volume_cc
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.imaging.structures.model import StructureSet
from opentps_stfrue.results.schema import DensitySections
from opentps_stfrue.results.sections import create_density_sections, create_override_section
from opentps_stfrue.runtime.progress import RunContext
from opentps_stfrue.settings.choices import OverrideScope
from opentps_stfrue.settings.options import OverrideOptions
from opentps_stfrue.synthesis.segmentation import segment_body
from opentps_stfrue.treatment.machine import Machine
from opentps_stfrue.treatment.plan import Plan


@dataclass(frozen=True)
class OverriddenCts:
    """CTs with their density overrides, by role."""

    coarse: dict[str, sitk.Image]
    """For the dose engine: downsampled, and padded where a couch extends beyond the scan."""
    full_resolution: dict[str, sitk.Image]
    """On the original grid."""
    sections: DensitySections
    """The overrides and the voxels beyond the scanner's HU table, for result.json."""


@dataclass(frozen=True)
class DailyOverrides:
    """The overrides of the daily CTs and the planning CT's body mask, both moved to the patient's daily position."""

    overrides: Sequence[DensityOverride]
    planning_body: sitk.Image


def segment_body_image(ct: Scan) -> sitk.Image:
    """Return the body mask of `ct` as an image."""
    return create_image_like(segment_body(get_array_view(ct.image), get_spacing_zyx(ct.image)), ct.image)


def resolve_overrides(
    structure_set: StructureSet | None, plan: Plan | None, ct: Scan, machine: Machine, options: OverrideOptions
) -> list[DensityOverride]:
    """Return the density overrides in `structure_set` and the boluses of `plan`, each with the CTs that receive it."""
    bolus_numbers = plan.metadata.bolus_roi_numbers if plan else frozenset()
    if structure_set is None:
        if plan and bolus_numbers:
            raise InputError(
                f"{plan.source}: the plan uses a bolus, which is defined in its structure set. "
                "Specify that structure set with `structures`.",
                "structures",
            )
        if options.overrides:
            raise InputError(
                f'`overrides` names "{next(iter(options.overrides))}", but there are no structures. '
                "Specify them with `structures`.",
                "overrides",
            )
        return []
    has_density = any(structure.partial_volume for structure in structure_set.structures)
    if not (bolus_numbers or options.overrides or has_density):
        return []
    body = segment_body_image(ct)
    return select_overrides(
        structure_set, bolus_numbers, options.overrides, options.site_overrides, body, machine.get_hu_table()
    )


def apply_overrides(
    cts: Mapping[str, sitk.Image],
    bodies: Mapping[str, sitk.Image],
    overrides: Sequence[DensityOverride],
    machine: Machine,
    run: RunContext,
    fov: sitk.Image | None = None,
    voxel_mm: float = DOSE_VOXEL_MM,
    daily: DailyOverrides | None = None,
) -> OverriddenCts:
    """Apply `overrides` to `cts`, and downsample them for the dose engine.

    Args:
        cts: The CTs by role, all on one grid. The role "planning" also receives the overrides that are for it alone.
        bodies: The body mask of each CT. The first is that of the CT on which the overrides were drawn.
        overrides: The overrides where they were drawn.
        machine: Supplies the scanner's HU table.
        run: Receives the warnings.
        fov: The field of view of the CBCT, if there is one.
        voxel_mm: The voxel size of the downsampled CTs.
        daily: The overrides for every CT but the planning CT. By default, they lie where they were drawn.
    """
    grid = next(iter(cts.values()))
    planning_body = next(iter(bodies.values()))
    hu_table = machine.get_hu_table()
    planning_overrides = [override for override in overrides if override.applied_to != OverrideScope.NONE]
    if daily is None:
        shared_overrides = [override for override in overrides if override.applied_to == OverrideScope.ALL]
        daily = DailyOverrides(shared_overrides, planning_body)
    padding = compute_override_padding([*planning_overrides, *daily.overrides], grid)

    coarse_cts = {}
    full_resolution_cts = {}
    voxel_counts = {}
    for role, ct in cts.items():
        is_planning_ct = role == CtRole.PLANNING
        ct_overrides = planning_overrides if is_planning_ct else daily.overrides
        reference_body = planning_body if is_planning_ct else daily.planning_body
        padded_ct, voxel_counts[role] = apply_overrides_to_ct(
            ct, ct_overrides, reference_body, bodies[role], fov, padding, hu_table
        )
        coarse_cts[role] = downsample_ct(padded_ct, hu_table, voxel_mm)
        full_resolution_cts[role] = sitk.Crop(padded_ct, *padding[::-1].T.tolist()) if padding.any() else padded_ct
        del padded_ct  # Free it before the next one is allocated.

    excess_by_role = _measure_table_excess(cts, full_resolution_cts, machine.max_table_hu)
    run.warnings += _get_table_warnings(excess_by_role, machine.max_table_hu)
    run.warnings += [warning for override in overrides for warning in get_override_warnings(override)]
    if fov is not None:
        run.warnings += _get_bolus_warnings(daily, bodies, fov)
    override_sections = [
        create_override_section(
            override, grid, {role: voxel_counts[role].get(override.structure.name, 0.0) for role in cts}
        )
        for override in overrides
    ]
    sections = create_density_sections(override_sections, machine.max_table_hu, excess_by_role)
    return OverriddenCts(coarse_cts, full_resolution_cts, sections)


def _measure_table_excess(
    cts: Mapping[str, sitk.Image], overridden_cts: Mapping[str, sitk.Image], max_table_hu: float
) -> dict[str, dict[str, float]]:
    """Return the maximum and the volume of the voxels above `max_table_hu` that no override replaced, for each CT."""
    excess_by_role = {}
    for role, ct in cts.items():
        is_above_table = get_array_view(ct) > max_table_hu
        hu = get_array_view(ct)[is_above_table]
        hu = hu[hu == get_array_view(overridden_cts[role])[is_above_table]]
        if len(hu):
            excess_by_role[role] = {"highest_hu": float(hu.max()), "volume_cc": len(hu) * get_voxel_volume_cc(ct)}
    return excess_by_role


def _get_table_warnings(excess_by_role: Mapping[str, Mapping[str, float]], max_table_hu: float) -> list[str]:
    if not excess_by_role:
        return []
    maxima = "; ".join(
        f"the {CT_NAMES.get(role, 'CT')} reaches {excess['highest_hu']:.0f} HU"
        for role, excess in excess_by_role.items()
    )
    return [f"The scanner table ends at {max_table_hu:g} HU, and densities beyond it are extrapolated: {maxima}."]


def _get_bolus_warnings(daily: DailyOverrides, bodies: Mapping[str, sitk.Image], fov: sitk.Image) -> list[str]:
    return [
        f'The CBCT does not show the bolus "{override.structure.name}", so today\'s dose is without it. If it was put '
        f"on after the scan, specify `overrides={override.structure.name}=all`."
        for override in daily.overrides
        if override.reason != USER_CHOICE_REASON
        and is_bolus_removed(override, daily.planning_body, bodies[CtRole.SCT], fov)
    ]
