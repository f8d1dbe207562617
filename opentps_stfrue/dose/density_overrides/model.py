"""A density override: a structure to which the planning system assigns a material in place of the scanned HU."""

from dataclasses import dataclass
from enum import StrEnum

from opentps_stfrue.imaging.structures.model import PartialVolumeMask, Structure
from opentps_stfrue.settings.choices import OverrideScope

USER_CHOICE_REASON = "your choice"
"""The `reason` of an override whose scope comes from the `overrides` option or from the site file."""


class OverrideRole(StrEnum):
    """What an overridden structure represents. The values are stored in results."""

    COUCH = "couch"
    BOLUS = "bolus"
    DEVICE = "device"
    """Any other object outside the body, such as a mask or a headrest."""
    IMPLANT = "implant"
    TISSUE = "tissue"


@dataclass(frozen=True)
class DensityOverride:
    """A structure's assigned material, and the CTs that receive it.

    Attributes:
        structure: The overridden structure.
        role: What the structure represents.
        applied_to: The CTs that receive the override.
        reason: Why those CTs receive it, as a phrase for the report.
        material_description: The property that the structure set states, such as "relative mass density 1.2".
        hu: The HU that represents the material in the CT scanner's HU-to-density table, or None if the override has no
            usable material.
        rsp: The stopping power of `hu`, relative to water.
    """

    structure: Structure
    role: OverrideRole
    applied_to: OverrideScope
    reason: str
    material_description: str = ""
    hu: float | None = None
    rsp: float | None = None


def get_partial_volume(structure: Structure) -> PartialVolumeMask:
    """Return the fraction of each voxel that `structure` fills. Every structure that can change density has it."""
    assert structure.partial_volume is not None
    return structure.partial_volume


def get_total_voxel_count(structure: Structure) -> float:
    """Return the volume of `structure` in voxels, including the part outside the CT."""
    return structure.voxel_count + structure.outside_voxel_count
