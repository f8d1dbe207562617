"""Read the doses that an RT Ion Plan states, and infer whether they include the RBE.

A plan can state prescriptions (DICOM PS3.3, C.8.8.10), which are in Gy(RBE), and the dose of each beam at a point
(C.8.8.13), which includes the relative biological effectiveness (RBE) or not, depending on the planning system.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from pydicom import Dataset

from opentps_stfrue.dicom.dataset import get_text
from opentps_stfrue.treatment.plan import RBE, Point, ScheduledBeam, StatedDose

_EXACT_TOLERANCE = 1e-3
"""The relative difference up to which a sum of beam doses equals a prescription, apart from rounding."""

_APPROXIMATE_TOLERANCE = 0.03
"""The relative difference up to which a dose at a point in the target is consistent with a prescription."""

type _BeamReferences = Sequence[tuple[ScheduledBeam, Dataset]]
"""Each beam of each fraction group, with its item of the Referenced Beam Sequence."""


@dataclass(frozen=True)
class PlanDoses:
    """The stated doses of a plan, over all fractions."""

    stated_dose: StatedDose | None
    """The sum of the beam doses if they share a point, or else a prescription, preferably one with a point."""
    prescriptions_gy: tuple[float, ...]
    """The distinct prescriptions in increasing order. With several fraction groups there are none."""
    point_doses: tuple[StatedDose, ...]
    """The doses at points that are known to be in Gy(RBE)."""
    volume_prescription_gy: float | None
    """The highest prescription, if it has no point."""
    has_unprescribed_beam_doses: bool
    """Whether the beams state doses whose sum equals no prescription."""


def read_plan_doses(dataset: Dataset, beam_references: _BeamReferences) -> PlanDoses:
    """Read the target prescriptions of `dataset` and the beam doses of `beam_references`."""
    prescriptions = [
        StatedDose(float(item.TargetPrescriptionDose), parse_point(item.get("DoseReferencePointCoordinates")))
        for item in dataset.get("DoseReferenceSequence", [])
        if item.get("DoseReferenceType") == "TARGET" and item.get("TargetPrescriptionDose")
    ]
    beam_doses_gy = [float(item.get("BeamDose") or 0) * beam.fraction_count for beam, item in beam_references]
    is_prescribed = _matches_prescription(sum(beam_doses_gy), prescriptions, _EXACT_TOLERANCE)
    beam_dose_sum = _sum_beam_doses(dataset, beam_references, beam_doses_gy, prescriptions)
    if _has_several_fraction_groups(beam_references):
        prescriptions = []  # Each may apply to only one phase of the treatment.
    preferred_prescription = max(
        prescriptions, key=lambda dose: (dose.point_mm is not None, dose.dose_gy), default=None
    )
    max_prescription = max(prescriptions, key=lambda dose: dose.dose_gy, default=None)
    return PlanDoses(
        beam_dose_sum or preferred_prescription,
        tuple(sorted({dose.dose_gy for dose in prescriptions})),
        tuple(dose for dose in (beam_dose_sum, *prescriptions) if dose and dose.point_mm and not dose.may_be_physical),
        max_prescription.dose_gy if max_prescription and not max_prescription.point_mm else None,
        any(beam_doses_gy) and not is_prescribed,
    )


def parse_point(values: Sequence[float] | None) -> Point | None:
    """Convert an attribute of three coordinates to (x, y, z), or to None if it is absent or empty."""
    return (float(values[0]), float(values[1]), float(values[2])) if values else None


def _sum_beam_doses(
    dataset: Dataset,
    beam_references: _BeamReferences,
    beam_doses_gy: Sequence[float],
    prescriptions: Sequence[StatedDose],
) -> StatedDose | None:
    """Return the dose at the point that all beams share, if there is one."""
    points = {parse_point(item.get("BeamDoseSpecificationPoint")) for _, item in beam_references}
    if len(points) > 1 or None in points or not all(beam_doses_gy):
        return None
    (point_mm,) = points
    total_gy = sum(beam_doses_gy)
    dose_types = [get_text(item, "BeamDoseType").upper() for _, item in beam_references]
    # Eclipse's beam doses add up to the prescription exactly. RayStation's are physical.
    seems_effective = _matches_prescription(total_gy, prescriptions, _EXACT_TOLERANCE)
    if set(dose_types) <= {"PHYSICAL", "EFFECTIVE"}:
        if seems_effective and "PHYSICAL" in dose_types:
            return StatedDose(total_gy, point_mm, may_be_physical=True)
        factors = [RBE if dose_type == "PHYSICAL" else 1 for dose_type in dose_types]
        weighted_total_gy = sum(dose_gy * factor for dose_gy, factor in zip(beam_doses_gy, factors, strict=True))
        return StatedDose(weighted_total_gy, point_mm)
    if _has_several_fraction_groups(beam_references) and not seems_effective:
        return None
    if seems_effective:
        may_be_physical = _matches_prescription(RBE * total_gy, prescriptions, _EXACT_TOLERANCE)
        return StatedDose(total_gy, point_mm, may_be_physical=may_be_physical)
    is_raystation = "raysearch" in get_text(dataset, "Manufacturer").lower()
    seems_physical = is_raystation or _matches_prescription(RBE * total_gy, prescriptions, _APPROXIMATE_TOLERANCE)
    if seems_physical and not _matches_prescription(total_gy, prescriptions, _APPROXIMATE_TOLERANCE):
        return StatedDose(RBE * total_gy, point_mm)
    return StatedDose(total_gy, point_mm, may_be_physical=True)


def _has_several_fraction_groups(beam_references: _BeamReferences) -> bool:
    return len({beam.group_number for beam, _ in beam_references}) > 1


def _matches_prescription(dose_gy: float, prescriptions: Sequence[StatedDose], relative_tolerance: float) -> bool:
    return any(abs(dose_gy / prescription.dose_gy - 1) < relative_tolerance for prescription in prescriptions)
