"""The results of a model's conformal calibration, as stored in `bundle.json`.

Calibration scales the network's own error estimates (its heuristic radii), so that on new patients the bounds miss at
most the fraction α of the true values. Voxel HU, proton range and dose-volume (DVH) metrics are calibrated separately.
Coverage is the fraction of the true values that lie within the bounds.
"""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, NonNegativeFloat, field_validator

from opentps_stfrue.conformal.registry import CONFORMAL_METHODS
from opentps_stfrue.conformal.sample_size import (
    RECOMMENDED_PATIENT_COUNT,
    compute_coverage_percentiles,
    compute_min_patient_count,
)
from opentps_stfrue.synthesis.aliased_model import AliasedModel
from opentps_stfrue.synthesis.bundle.calibration_domain import CalibrationDomain

type PatientHashes = tuple[str, ...]
"""Hashes of what identifies patients: names, Patient IDs and CT voxels. A bundle stores no identifier in clear text."""


@dataclass(frozen=True)
class PlanTraits:
    """The properties of a plan on which a dose calibration is conditional.

    Attributes:
        is_research_plan: `stfrue plan` made the plan.
        heterogeneity: A clause that names the lung, metal or tissue edge that puts a beam beyond the fast engine's
            limits, or "" if there is none.
    """

    is_research_plan: bool
    heterogeneity: str


class DoseCalibration(AliasedModel):
    """The calibration of the DVH intervals.

    Attributes:
        factors: The multipliers of the intervals' half-widths. Each kind of DVH metric has (level, factor) pairs in
            ascending order of level, such as the 95 of D95%.
        patient_count: The number of calibration patients.
        research_patient_count: The number of patients who had only plans that `stfrue plan` made.
        engine: The name of the dose engine.
        heterogeneous_patient_count: The number of patients with a beam beyond the fast engine's limits. Bundle formats
            before version 5 do not store it.
    """

    factors: dict[str, tuple[tuple[float, NonNegativeFloat], ...]]
    patient_count: Annotated[int, Field(alias="patients")]
    research_patient_count: Annotated[int, Field(alias="research_plans")]
    engine: str
    heterogeneous_patient_count: Annotated[int, Field(alias="heterogeneous_plans")] = 0

    def get_out_of_domain_reasons(self, plan: PlanTraits, alpha: float) -> list[str]:
        """Return why `plan` is outside the domain: too few patients had its kind of plan or of beam path."""
        required_count = compute_min_patient_count(alpha)
        reasons = []
        plan_kind = "research plan" if plan.is_research_plan else "plan from a planning system"
        clinical_patient_count = self.patient_count - self.research_patient_count
        count = self.research_patient_count if plan.is_research_plan else clinical_patient_count
        if count < required_count:
            reasons.append(
                f"this is a {plan_kind}, and the dose calibration had {count} such patients of the {required_count} "
                "needed"
            )
        if plan.heterogeneity and self.heterogeneous_patient_count < required_count:
            reasons.append(
                f"{plan.heterogeneity}, and the dose calibration had {self.heterogeneous_patient_count} patients "
                f"with lung, metal or such an edge of the {required_count} needed"
            )
        return reasons


class OutsideFovCalibration(AliasedModel):
    """The calibration of the bounds on the tissue beside the CBCT's field of view.

    Attributes:
        factor: The multiplier of the heuristic radii for the voxel bounds.
        range_factor: The multiplier for the proton range bounds, calibrated on rays that cross that tissue.
        max_distance_mm: The distance from the field of view up to which a tenth of those patients had tissue.
        patient_count: The number of calibration patients whom the field of view truncated.
    """

    factor: NonNegativeFloat
    range_factor: NonNegativeFloat
    max_distance_mm: NonNegativeFloat
    patient_count: Annotated[int, Field(alias="patients")]


class BoundsCalibration(AliasedModel):
    """The calibration of the voxel bounds, which lie `factor` × heuristic radius + `margin_hu` from the synthetic CT.

    Attributes:
        method: A key of `CONFORMAL_METHODS`.
        alpha: The permitted miscoverage.
        factor: The multiplier of the heuristic radius.
        margin_hu: The constant part of the radius, or None if the bundle has a margin for each pixel position.
        tissue_multipliers: A further multiplier of the radius for each tissue class. It is empty if the classes are not
            distinguished.
        map_sha256: The checksum of `margins.safetensors`, which holds the margins by pixel position.
        patient_hashes: The hash of each calibration patient's name.
        alias_hashes: The hashes of those patients' other identifiers: other names, Patient IDs and CT voxels.
        has_equal_slice_counts: Every patient contributed the same number of slices.
        coverage_percentiles: The 5th and 95th percentiles of the coverage over calibration sets of this many patients,
            or None if there were at least `RECOMMENDED_PATIENT_COUNT`.
        domain: The kind of scan for which the calibration holds.
        range_factor: The scale factor of the proton range bounds, or None if there were too few calibration patients.
        outside_fov: The calibration outside the field of view, if that truncated enough calibration patients.
        dose: The calibration of the DVH intervals, if there is one.
    """

    method: str
    alpha: float = Field(gt=0, lt=1)
    factor: float = Field(ge=0)
    margin_hu: float | None = Field(ge=0)
    tissue_multipliers: Annotated[tuple[Annotated[float, Field(ge=1)], ...], Field(alias="widening")] = ()
    map_sha256: str | None = None
    patient_hashes: Annotated[PatientHashes, Field(alias="patients")]
    alias_hashes: Annotated[PatientHashes, Field(alias="aliases")] = ()
    has_equal_slice_counts: Annotated[bool, Field(alias="equal_slices")]
    coverage_percentiles: Annotated[tuple[float, float] | None, Field(alias="coverage_range")]
    domain: CalibrationDomain
    range_factor: NonNegativeFloat | None = None
    outside_fov: OutsideFovCalibration | None = None
    dose: DoseCalibration | None = None

    @field_validator("method")
    @classmethod
    def _validate_method(cls, method: str) -> str:
        if method not in CONFORMAL_METHODS:
            raise ValueError(f'"{method}" is not one of the methods {", ".join(CONFORMAL_METHODS)}')
        return method

    def get_method_warnings(self) -> list[str]:
        """Return why the method guarantees no coverage for a new patient, even inside the calibration domain."""
        method = CONFORMAL_METHODS[self.method]
        reasons = []
        if not method.counts_patients:
            reasons.append(f"{self.method} counts slices as if they were independent patients")
        if method.needs_equal_slice_counts and not self.has_equal_slice_counts:
            reasons.append(f"{self.method} needs equally many slices of each patient")
        if method.is_per_pixel:
            reasons.append(f"{self.method} holds for each pixel position, air included, and not for the body")
        return reasons

    def get_sample_size_warnings(self) -> list[str]:
        """Return a warning if there were so few patients that the achieved coverage varies widely."""
        if self.coverage_percentiles is None:
            return []
        minimum, maximum = self.coverage_percentiles
        return [
            f"With only {len(self.patient_hashes)} calibration patients, the coverage of new patients can lie anywhere "
            f"from {minimum:.0%} to {maximum:.0%} (9 calibrations in 10)."
        ]


def compute_small_sample_coverage_percentiles(patient_count: int, alpha: float) -> tuple[float, float] | None:
    """Return the 5th and 95th percentiles of the achieved coverage, or None if `patient_count` is large enough."""
    return compute_coverage_percentiles(patient_count, alpha) if patient_count < RECOMMENDED_PATIENT_COUNT else None
