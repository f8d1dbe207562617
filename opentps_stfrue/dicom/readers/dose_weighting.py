"""Decide whether an RT Dose with the DoseType PHYSICAL already includes the RBE.

The relative biological effectiveness (RBE) is the constant factor from physical proton dose to Gy(RBE). Eclipse labels
a weighted dose PHYSICAL and RayStation an unweighted one, so the dose is compared with the doses that its plan states.
"""

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.treatment.plan import RBE, PlanMetadata

_POINT_RELATIVE_TOLERANCE = 0.025
_PLATEAU_RANGE = (0.98, 1.06)
"""The target dose of an RBE-weighted distribution, relative to its prescription."""


def includes_rbe(dose: sitk.Image, plan_metadata: PlanMetadata, site_setting: bool | None, source: str) -> bool:
    """Decide by the plan's doses at points, else by `site_setting`, else by the prescription of its target volume.

    Raises:
        InputError: None of these decides.
    """
    point_results = _compare_points(dose, plan_metadata)
    if len(point_results) == 1:
        return point_results.pop()
    if site_setting is not None:
        return site_setting
    plateau_result = None if point_results else _compare_plateau(dose, plan_metadata)
    if plateau_result is not None:
        return plateau_result
    raise InputError(
        f"{source}: DoseType is PHYSICAL, which includes the RBE of {RBE} in Eclipse's exports and excludes it in "
        "RayStation's, and the plan's own doses do not show which applies. Specify `physical_dose_includes_rbe=True` "
        "or `physical_dose_includes_rbe=False`, or set physical_dose_includes_rbe to true or false in the site file.",
        "physical_dose_includes_rbe",
    )


def _compare_points(dose: sitk.Image, plan_metadata: PlanMetadata) -> set[bool]:
    """For each point dose that matches `dose` with or without the RBE, return whether it matches as stored."""
    results = set()
    for point_dose in plan_metadata.point_doses:
        index = np.array(dose.TransformPhysicalPointToContinuousIndex(point_dose.point_mm))
        if (index >= 0).all() and (index <= np.array(dose.GetSize()) - 1).all():
            ratio = dose.EvaluateAtContinuousIndex(index.tolist()) / point_dose.dose_gy
            results |= {factor == 1 for factor in (1, RBE) if abs(factor * ratio - 1) < _POINT_RELATIVE_TOLERANCE}
    return results


def _compare_plateau(dose: sitk.Image, plan_metadata: PlanMetadata) -> bool | None:
    """Return whether the plateau matches the prescription as stored (True) or times the RBE (False), or else None.

    The plateau is the median of the voxels with at least 90% of the maximum dose.
    """
    if plan_metadata.volume_prescription_gy is None:
        return None
    dose_gy = get_array_view(dose)
    ratio = np.median(dose_gy[dose_gy >= 0.9 * dose_gy.max()]) / plan_metadata.volume_prescription_gy
    min_ratio, max_ratio = _PLATEAU_RANGE
    if min_ratio <= RBE * ratio <= max_ratio:
        return False
    # A physical dose with a hot centre, as in stereotactic plans, also has its plateau near the prescription.
    if min_ratio <= ratio <= max_ratio and not plan_metadata.has_unprescribed_beam_doses:
        return True
    return None
