"""The optimisation objectives of a research plan, as plain data: a uniform target dose, and no hot spot around it.

A research plan is one that `stfrue plan` generates to validate doses. It is not for treatment.
"""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.dose.distribution import MIN_TISSUE_HU
from opentps_stfrue.imaging.grid import get_array_view, get_mask_array, get_spacing_zyx
from opentps_stfrue.imaging.morphology import dilate

_REGION_MARGIN_MM = 15.0
_RING_INNER_MARGIN_MM = 9.0


@dataclass(frozen=True)
class DoseObjective:
    """A dose for the voxels of a [z, y, x] boolean mask, and the weight of its squared deviation in the cost."""

    name: str
    mask: np.ndarray
    dose_gy: float
    weight: float


@dataclass(frozen=True)
class PlanObjectives:
    """The terms of the optimiser's cost."""

    uniform_dose: DoseObjective
    """The target, in which any deviation counts."""
    maximum_doses: tuple[DoseObjective, ...]
    """The regions in which only a higher dose counts."""
    region: np.ndarray
    """The union of all masks: the voxels for which the optimiser needs each spot's dose."""


def create_objectives(ct: sitk.Image, target: sitk.Image, dose_gy: float) -> PlanObjectives:
    """Return the objectives for `dose_gy` in the mask `target`, on the grid of `ct`. Gas is left out as noise."""
    spacing_mm = get_spacing_zyx(target)
    target_mask = get_mask_array(target)
    is_tissue = get_array_view(ct) > MIN_TISSUE_HU
    region = dilate(target_mask, _REGION_MARGIN_MM, spacing_mm) & is_tissue
    ring = region & ~dilate(target_mask, _RING_INNER_MARGIN_MM, spacing_mm)
    maximum_doses = [DoseObjective("near", region, 1.02 * dose_gy, weight=10)]
    if ring.any():
        maximum_doses.append(DoseObjective("ring", ring, 0.6 * dose_gy, weight=0.3))
    uniform_dose = DoseObjective("target", target_mask & is_tissue, dose_gy, weight=20)
    return PlanObjectives(uniform_dose, tuple(maximum_doses), region)
