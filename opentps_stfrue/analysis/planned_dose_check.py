"""Comparison of the recalculated planning dose with the dose that the planning system states.

A wrong beam model or scanner table (the CT's conversion from HU to density and material) gives a plausible but wrong
dose, which only this comparison detects. The high-dose region is the tissue whose dose is near the maximum.
"""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.dose.distribution import MIN_TISSUE_HU, DoseDistribution, find_high_dose_voxels
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.grid import get_array_view, get_spacing_zyx, points_to_indices, resample_image
from opentps_stfrue.treatment.plan import RBE, Plan, Point

MAX_PLANNED_DOSE_DEVIATION = 0.10
"""A plan is refused if its recalculated dose differs from the stated dose by more than this fraction."""

_HIGH_DOSE_FRACTION = 0.9
_POINT_RADIUS_MM = 5.0


@dataclass(frozen=True)
class PlannedDoseCheck:
    """A stated dose and the recalculated dose in the same region, in Gy(RBE)."""

    source: str
    """The file that states the dose."""
    location: str
    """The region as a phrase for messages, such as "at its reference point"."""
    stated_gy: float
    """The dose that `source` states for the region."""
    calculated_gy: float
    """The mean recalculated dose in the region."""
    standard_error_gy: float
    """The standard error of that mean."""
    is_target_mean: bool = False
    """Whether the stated dose is the high-dose mean of an RT Dose, as opposed to a point dose or a prescription."""

    @property
    def deviation(self) -> float:
        """The difference of the recalculated dose from the stated dose, as a fraction of the stated dose."""
        return self.calculated_gy / self.stated_gy - 1

    def require_agreement(self, max_deviation: float, beam_model_source: str) -> None:
        """Raise an `InputError` if `deviation` exceeds `max_deviation` by more than two standard errors.

        That allowance ensures that noise alone does not refuse a plan.
        """
        if abs(self.calculated_gy - self.stated_gy) - 2 * self.standard_error_gy > max_deviation * self.stated_gy:
            raise InputError(
                f"{self.source}: the file states {self.stated_gy:.3g} Gy(RBE) {self.location}, but the recalculation "
                f"gives {self.calculated_gy:.3g} Gy(RBE), which is over {MAX_PLANNED_DOSE_DEVIATION:.0%} off. "
                f"Most likely the beam model ({beam_model_source}) is not that of the plan's machine. Check its "
                "protons per MU, then the scanner table, the CT and the number of fractions."
            )


def compare_with_planned_dose(dose: DoseDistribution, planned_dose: sitk.Image, source: str) -> PlannedDoseCheck:
    """Compare `dose` with `planned_dose`, the RT Dose in the file `source`, in the latter's high-dose region."""
    resampled_dose = resample_image(planned_dose, dose.ct)
    region = find_high_dose_voxels(resampled_dose, dose.ct > MIN_TISSUE_HU, _HIGH_DOSE_FRACTION)
    if not region.any():
        raise InputError(
            f"{source}: the file has no dose along the plan's beams. Specify the dose of the plan that is checked.",
            "planned_dose",
        )
    stated_gy = float(get_array_view(resampled_dose)[region].mean())
    recalculated_gy, standard_error_gy = _compute_mean_dose(dose, region)
    return PlannedDoseCheck(
        source, "in its high-dose region", stated_gy, recalculated_gy, standard_error_gy, is_target_mean=True
    )


def compare_with_stated_dose(dose: DoseDistribution, plan: Plan) -> PlannedDoseCheck | None:
    """Compare `dose` with the point dose or the prescription of `plan`. Return None if the plan states neither."""
    if plan.stated_dose is None:
        return None
    if plan.stated_dose.point_mm is None:
        region_description = "as its prescription"
        region = dose.find_high_dose_region(_HIGH_DOSE_FRACTION)
    else:
        region_description = "at its reference point"
        region = _create_sphere_mask(plan.stated_dose.point_mm, dose.ct)
    if not region.any():
        raise InputError(
            f"{plan.source}: the plan's reference point is outside the CT. Specify the CT on which the plan was made."
        )
    recalculated_gy, standard_error_gy = _compute_mean_dose(dose, region)
    stated_gy = plan.stated_dose.dose_gy
    if plan.stated_dose.may_be_physical:  # Both interpretations pass, so only a grossly wrong beam model is detected.
        stated_gy = min(stated_gy, RBE * stated_gy, key=lambda candidate_gy: abs(candidate_gy - recalculated_gy))
        region_description += " (the plan does not say whether its value includes the RBE)"
    return PlannedDoseCheck(plan.source, region_description, stated_gy, recalculated_gy, standard_error_gy)


def _create_sphere_mask(centre_mm: Point, grid: sitk.Image) -> np.ndarray:
    """Return the voxels of `grid` within 5 mm of `centre_mm`, or within one voxel if that is larger."""
    spacing_mm = get_spacing_zyx(grid)
    centre_index = points_to_indices(grid, np.array(centre_mm))
    z_mm, y_mm, x_mm = (
        (np.arange(size) - centre_index[axis]) * spacing_mm[axis] for axis, size in enumerate(grid.GetSize()[::-1])
    )
    return z_mm[:, None, None] ** 2 + y_mm[:, None] ** 2 + x_mm**2 <= max(_POINT_RADIUS_MM, *spacing_mm) ** 2


def _compute_mean_dose(dose: DoseDistribution, region: np.ndarray) -> tuple[float, float]:
    """Return the mean of `dose` in the mask `region`, and its standard error."""
    return float(get_array_view(dose.mean)[region].mean()), float(dose.estimate_standard_error(region, np.mean))
