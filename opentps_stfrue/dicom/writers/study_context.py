"""The identifiers that let a planning system file a written object with the planning CT and its plan."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from opentps_stfrue.dicom.writers.base import create_study_attributes, create_uid
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.treatment.plan import Plan


@dataclass(frozen=True)
class DicomStudyContext:
    """The patient, study and frame of reference of the objects to write."""

    study_attributes: Mapping[str, str]
    """The patient and study attributes, by DICOM keyword."""
    frame_of_reference_uid: str
    patient_position: str
    plan_uid: str
    """The SOP Instance UID of the plan that an RT Dose references."""

    @classmethod
    def from_planning_ct(cls, planning_ct: Scan, plan: Plan | None = None) -> Self:
        """Take each value from `planning_ct`, or else from `plan`. A UID that neither has is generated."""
        plan = Plan("", (), 0) if plan is None else plan
        return cls(
            create_study_attributes(planning_ct.tags, plan.metadata.tags),
            planning_ct.frame_uid or plan.frame_of_reference_uid or create_uid(),
            planning_ct.tags.get("PatientPosition") or next((beam.position for beam in plan.beams), ""),
            plan.metadata.uid or create_uid(),
        )
