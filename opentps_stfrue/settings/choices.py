"""The closed sets of values that options accept. Each value is spelled as users type it and as results store it."""

from enum import StrEnum


class ContourMode(StrEnum):
    """How the planning structures are propagated to the anatomy of the treatment day."""

    RIGID = "rigid"
    """Each structure moves rigidly with the patient."""
    DEFORMED = "deformed"
    """Organs also follow a deformable registration."""
    FIXED = "fixed"
    """Each structure keeps its planning coordinates."""


class SegmentationMethod(StrEnum):
    """The algorithm that segments body and bone in the planning CT."""

    STFRUE = "stfrue"
    """This package's segmentation, with which models are calibrated."""
    STOCK = "stock"
    """OpenTPS's `SegmentationCT`."""


class OverrideScope(StrEnum):
    """The CTs to which the density override of a structure is applied."""

    PLANNING = "planning"
    ALL = "all"
    NONE = "none"


class InputRole(StrEnum):
    """The inputs of a check that a patient's DICOM export can supply. Each value is the keyword of its option."""

    PCT = "pct"
    """The planning CT."""
    STRUCTURES = "structures"
    PLAN = "plan"
    PLANNED_DOSE = "planned_dose"
    CBCT = "cbct"
    REG = "reg"
    """The spatial registration between the CBCT and the planning CT."""


class AlignmentMethod(StrEnum):
    """The origin of the transform between the planning CT and the CBCT."""

    TREATMENT_MATCH = "treatment match"
    """A registration file or a couch shift, which says how the patient was positioned for treatment."""
    AS_SCANNED = "as scanned"
    """The identity: the CBCT is used in its own coordinates."""
    OUR_REGISTRATION = "our registration"
    """A rigid registration by this package, which hides any set-up error."""
