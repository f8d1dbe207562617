"""Selection of the CTs that receive each density override. That set of CTs is the override's scope.

A couch, a device, an implant and a bolus that the plan uses are the same on every day, so all CTs receive them. Any
other override can mask the anatomical change that a check must detect, so the user must choose its scope.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

import SimpleITK as sitk

from opentps_stfrue.dose.density_overrides.materials import ESTIMATED_METAL_PHRASE, resolve_material
from opentps_stfrue.dose.density_overrides.model import (
    USER_CHOICE_REASON,
    DensityOverride,
    OverrideRole,
    get_partial_volume,
    get_total_voxel_count,
)
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.structures.model import DEVICE_ROI_TYPES, Structure, StructureSet
from opentps_stfrue.settings.choices import OverrideScope
from opentps_stfrue.treatment.ct_calibration import HuTable

_CONSTANT_REASON = "it is the same on every day"
_NO_DENSITY_REASON = "it states no density, so it counts as scanned"
_UNDECIDED_REASON = "undecided"
"""Marks an override whose scope the user has not chosen. `select_overrides` raises an error for it."""

_MIN_METAL_RSP = 1.9
_MIN_COUCH_WIDTH_MM = 300.0
_COUCH_NAME_REGEX = re.compile("couch|table", re.IGNORECASE)
_IMPLANT_NAME_REGEX = re.compile(r"implant|prosthe|pace.?maker", re.IGNORECASE)
_VARIABLE_ANATOMY_NAME_REGEX = re.compile(r"art[ei]fa|streak|contrast|(?<![a-z])(gas|air)|[pcgi]tv", re.IGNORECASE)

type ScopeChoices = Mapping[str, str]
"""The value of an `OverrideScope` for each structure name or glob pattern, all in any letter case."""


def select_overrides(
    structure_set: StructureSet,
    bolus_roi_numbers: Collection[int],
    user_choices: ScopeChoices,
    site_choices: ScopeChoices,
    body: sitk.Image,
    hu_table: HuTable,
) -> list[DensityOverride]:
    """Determine the role, material and scope of each structure that can change density.

    Args:
        structure_set: The structures on the planning CT.
        bolus_roi_numbers: The boluses that the plan uses.
        user_choices: The `overrides` option. Each of its patterns must match a structure that has an override.
        site_choices: The site file's defaults, whose patterns need not match anything.
        body: The body mask of the planning CT.
        hu_table: The scanner table.

    Raises:
        InputError: A choice is invalid or missing, the plan's bolus is missing, or a material is not usable.
    """
    source = structure_set.source
    candidates = [
        structure
        for structure in structure_set.structures
        if structure.partial_volume is not None and structure.partial_volume.volume_fractions.any()
    ]
    _require_matching_patterns(user_choices, candidates, source)
    missing_roi_numbers = set(bolus_roi_numbers) - {structure.observation.number for structure in candidates}
    if missing_roi_numbers:
        raise InputError(
            f"{source}: the plan uses a bolus, ROI {min(missing_roi_numbers)}, that the structure set does not "
            "contain. Specify the plan's RTSTRUCT.",
            "structures",
        )
    overrides = [
        _create_override(structure, bolus_roi_numbers, (user_choices, site_choices), body, hu_table, source)
        for structure in candidates
    ]
    _require_effective_patterns(user_choices, overrides, source)
    _require_decided_scopes(overrides, source)
    return overrides


def get_override_warnings(override: DensityOverride) -> list[str]:
    """Return a warning if `override` states no density, or if its stopping power had to be estimated."""
    name = override.structure.name
    if not override.structure.observation.properties:
        return [
            f'"{name}" is drawn as a {override.role} and states no density, so only what the CT shows of it counts.'
        ]
    if ESTIMATED_METAL_PHRASE in override.material_description:
        return [
            f'"{name}" states a density and no stopping power. It counts as a metal of that density, with a relative '
            f"stopping power of {override.rsp:.3g}."
        ]
    return []


def _create_override(
    structure: Structure,
    bolus_roi_numbers: Collection[int],
    choice_tables: Sequence[ScopeChoices],
    body: sitk.Image,
    hu_table: HuTable,
    source: str,
) -> DensityOverride:
    label = f'{source}: "{structure.name}"'
    fraction_in_body = structure.intersect(body).voxel_count / get_total_voxel_count(structure)
    is_plan_bolus = structure.observation.number in bolus_roi_numbers
    role = OverrideRole.BOLUS if is_plan_bolus else _infer_role(structure, fraction_in_body, body.GetSpacing()[0])
    if not structure.observation.properties:
        if is_plan_bolus and fraction_in_body < 0.5:
            raise InputError(
                f"{label} is the plan's bolus, and has no density. "
                "Assign a density in the planning system, and export the structure set again."
            )
        role = OverrideRole.DEVICE if role == OverrideRole.TISSUE else role
        return DensityOverride(structure, role, OverrideScope.NONE, _NO_DENSITY_REASON)
    if _find_chosen_scope(structure.name, choice_tables, allow_patterns=False) == OverrideScope.NONE:
        return DensityOverride(structure, role, OverrideScope.NONE, USER_CHOICE_REASON)

    material = resolve_material(structure.observation.properties, hu_table, label)
    resembles_implant = material.rsp >= _MIN_METAL_RSP or _IMPLANT_NAME_REGEX.search(structure.name)
    if role == OverrideRole.TISSUE and resembles_implant and not _is_variable_anatomy(structure):
        role = OverrideRole.IMPLANT
    needs_choice = role == OverrideRole.TISSUE or (role == OverrideRole.BOLUS and not is_plan_bolus)
    chosen_scope = _find_chosen_scope(structure.name, choice_tables, allow_patterns=needs_choice)
    if chosen_scope is not None:
        return DensityOverride(structure, role, chosen_scope, USER_CHOICE_REASON, *material)
    if needs_choice:
        return DensityOverride(structure, role, OverrideScope.NONE, _UNDECIDED_REASON, *material)
    return DensityOverride(structure, role, OverrideScope.ALL, _CONSTANT_REASON, *material)


def _infer_role(structure: Structure, fraction_in_body: float, pixel_width_mm: float) -> OverrideRole:
    """Infer the role from the DICOM ROI type, the name, the width and the fraction of the volume in the body."""
    roi_type = structure.observation.interpreted_type
    if roi_type == "BOLUS":
        return OverrideRole.BOLUS
    if roi_type not in DEVICE_ROI_TYPES:
        is_tissue = fraction_in_body > 0.1 or _is_variable_anatomy(structure)
        return OverrideRole.TISSUE if is_tissue else OverrideRole.DEVICE
    if fraction_in_body > 0.5:
        return OverrideRole.TISSUE
    width_mm = get_partial_volume(structure).volume_fractions.shape[2] * pixel_width_mm
    resembles_couch = width_mm > _MIN_COUCH_WIDTH_MM or _COUCH_NAME_REGEX.search(structure.name)
    return OverrideRole.COUCH if roi_type == "SUPPORT" and resembles_couch else OverrideRole.DEVICE


def _is_variable_anatomy(structure: Structure) -> bool:
    """Return whether `structure` is a target, gas, contrast agent or an artefact, whose override can hide a change."""
    name_words = re.sub("(?<=[a-z])(?=[A-Z])", " ", structure.name)  # "NasalAir" becomes "Nasal Air".
    return (
        structure.is_target
        or structure.observation.interpreted_type in ("CONTRAST_AGENT", "CAVITY")
        or bool(_VARIABLE_ANATOMY_NAME_REGEX.search(name_words))
    )


def _matches_pattern(name: str, pattern: str) -> bool:
    """Return whether `name` matches the glob `pattern`, in any letter case. Square brackets are literal."""
    name = name.casefold()
    pattern = pattern.strip().casefold()
    return name == pattern or fnmatchcase(name, pattern.replace("[", "[[]"))


def _find_chosen_scope(name: str, choice_tables: Sequence[ScopeChoices], allow_patterns: bool) -> OverrideScope | None:
    """Return the scope of the most specific entry for `name`, from the first of `choice_tables` that has any."""
    for choices in choice_tables:
        entries = [entry for entry in choices if entry.strip().casefold() == name.casefold()]
        if not entries and allow_patterns:
            entries = [entry for entry in choices if _matches_pattern(name, entry)]
        if entries:
            best_entry = max(entries, key=lambda entry: (entry == name, len(entry.replace("*", ""))))
            return _parse_scope(best_entry, choices[best_entry])
    return None


def _parse_scope(entry: str, value: str) -> OverrideScope:
    try:
        return OverrideScope(value.strip().lower())
    except ValueError:
        raise InputError(
            f'The override of "{entry}" is "{value.strip()}". Expected planning, all or none.', "overrides"
        ) from None


def _require_matching_patterns(user_choices: ScopeChoices, candidates: Sequence[Structure], source: str) -> None:
    """Refuse a pattern that matches no structure with an override."""
    names = [structure.name for structure in candidates if structure.observation.properties]
    for pattern in user_choices:
        if not any(_matches_pattern(name, pattern) for name in names):
            remedy = f"The structures with an override are: {', '.join(names)}." if names else "Omit the option."
            raise InputError(
                f'{source}: `overrides` names "{pattern}", which has no density override. {remedy}', "overrides"
            )


def _require_effective_patterns(user_choices: ScopeChoices, overrides: Sequence[DensityOverride], source: str) -> None:
    """Refuse a pattern that would be ignored, because only a full name changes a couch, a device or an implant."""
    for pattern, scope in user_choices.items():
        if pattern.strip() == "*" or scope.lower() == OverrideScope.ALL:
            continue
        matches = [
            override
            for override in overrides
            if _matches_pattern(override.structure.name, pattern) and override.material_description
        ]
        if {override.reason for override in matches} == {_CONSTANT_REASON}:
            raise InputError(
                f'{source}: the pattern "{pattern}" in `overrides` matches only a couch, device or implant. '
                f'Specify the full name, "{matches[0].structure.name}".',
                "overrides",
            )


def _require_decided_scopes(overrides: Sequence[DensityOverride], source: str) -> None:
    descriptions = []
    for override in overrides:
        if override.reason == _UNDECIDED_REASON:
            bolus_note = ", a bolus that no beam names" if override.role == OverrideRole.BOLUS else ""
            descriptions.append(f'"{override.structure.name}" ({override.material_description}{bolus_note})')
    if descriptions:
        raise InputError(
            f"{source}: a density override can hide a change, so choose the CTs for {'; '.join(descriptions)}. "
            'For each structure, specify `overrides` as "NAME=planning" (the planning CT only), "NAME=all" or '
            '"NAME=none".',
            "overrides",
        )
