"""Compare the Patient IDs of DICOM objects."""

import re

_PLACEHOLDER_ID = re.compile(r"|anon(ymous|ymi[sz]ed)?|unknown|none|n/?a|0+|x+", re.IGNORECASE)


def is_distinctive_patient_id(patient_id: str) -> bool:
    """Return whether `patient_id` is neither empty nor a placeholder that an anonymiser gives to every patient."""
    return not _PLACEHOLDER_ID.fullmatch(patient_id)


def has_conflicting_patient_ids(*patient_ids: str) -> bool:
    """Return whether two of `patient_ids` differ by more than letter case. An empty ID conflicts with none."""
    return len({patient_id.casefold() for patient_id in patient_ids} - {""}) > 1
