"""The split of a dataset's patients into training, validation, calibration and test patients."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import StrEnum
from pathlib import Path

import numpy as np

from opentps_stfrue.conformal.sample_size import compute_min_patient_count
from opentps_stfrue.errors import InputError
from opentps_stfrue.runtime.table_reader import read_text_rows


class SplitRole(StrEnum):
    """What a patient is used for. The values are those of `split.csv`."""

    TRAIN = "train"
    VALIDATION = "validation"
    CALIBRATION = "calibration"
    TEST = "test"


type Split = dict[str, SplitRole]
"""The role of each patient, by name."""

_ROLE_PATTERNS = {
    SplitRole.TRAIN: "train(ing)?",
    SplitRole.VALIDATION: "val(id(ation|ate)?)?",
    SplitRole.CALIBRATION: "cal(ib(ration|rate)?)?",
    SplitRole.TEST: "test(ing)?",
}
_PATIENT_HEADINGS = ("patient", "patientid", "subject", "subjectid", "case", "caseid")
_ROLE_HEADINGS = ("split", "set", "subset")


def read_split(path: Path, patients: Collection[str]) -> Split:
    """Read the role of each of `patients` from a table, which may also list other patients."""
    roles_by_key: Split = {}
    for location, patient, role_text in _read_assignments(path):
        role = _parse_role(role_text)
        if role is None and patient.startswith("#"):  # A comment. A patient of that name is reported as missing below.
            continue
        if not patient:
            raise InputError(
                f'{location}: the patient cell beside "{role_text}" is empty. Enter the patient, or delete the row.'
            )
        if role is None:
            raise InputError(f'{location}: the split of {patient} is "{role_text}". Use {", ".join(SplitRole)}.')
        first_role = roles_by_key.setdefault(_normalise_name(patient), role)
        if first_role != role:
            raise InputError(f"{location}: {patient} is in both {first_role} and {role}. Keep one row.")
    missing_patients = [patient for patient in patients if _normalise_name(patient) not in roles_by_key]
    if missing_patients:
        raise InputError(
            f"{path}: the table does not list {missing_patients[0]}. Add a row, or move the patient out of the dataset."
        )
    return {patient: roles_by_key[_normalise_name(patient)] for patient in patients}


def draw_split(
    patients: Collection[str], alpha: float, seed: int, trained_patients: Collection[str], source: object
) -> Split:
    """Assign 70% of the patients at random to training, 20% to calibration and 10% to testing.

    Args:
        alpha: The miscoverage level. Calibration gets more than 20% of the patients if `alpha` needs them.
        trained_patients: The patients on whom the model was already trained. They remain training patients.
        source: The dataset, for the error message.
    """
    min_calibration_count = compute_min_patient_count(alpha)
    calibration_count = max(round(0.2 * len(patients)), min_calibration_count)
    test_count = max(round(0.1 * len(patients)), 1)
    new_patients = sorted(set(patients) - set(trained_patients))
    if len(new_patients) < calibration_count + test_count or len(patients) == calibration_count + test_count:
        raise InputError(
            f"{source}: the dataset has {len(new_patients)} new patients. α = {alpha} needs {min_calibration_count} "
            f"for calibration, so a split needs at least {min_calibration_count + 2}. Add patients, raise `alpha`, or "
            "supply a split.csv."
        )
    shuffled_patients = np.random.default_rng(seed).permutation(new_patients).tolist()
    held_out_roles = [SplitRole.CALIBRATION] * calibration_count + [SplitRole.TEST] * test_count
    roles = dict(zip(shuffled_patients, held_out_roles, strict=False))
    return {patient: roles.get(patient, SplitRole.TRAIN) for patient in patients}


def add_validation_patients(split: Split) -> Split:
    """Make every tenth training patient a validation patient, unless the split already has some."""
    training_patients = get_split_members(split, SplitRole.TRAIN)
    if get_split_members(split, SplitRole.VALIDATION) or len(training_patients) < 2:
        return split
    return split | dict.fromkeys(training_patients[1::10], SplitRole.VALIDATION)


def get_split_members(split: Mapping[str, str], *roles: SplitRole) -> list[str]:
    """Return the patients who have any of `roles`, sorted by name."""
    return sorted(patient for patient, role in split.items() if role in roles)


def _parse_role(text: str) -> SplitRole | None:
    return next((role for role, pattern in _ROLE_PATTERNS.items() if re.fullmatch(pattern, text.lower())), None)


def _normalise_name(name: str) -> str:
    """Return `name` without differences in letter case, Unicode composition or the kind of space."""
    return unicodedata.normalize("NFKC", name).casefold()


def _find_columns(cells: Sequence[str]) -> list[list[int]]:
    """Return the indices of the patient columns and of the role columns. Of synonyms, the first listed is used."""
    headings = [re.sub(r"[\W_]", "", _normalise_name(cell)) for cell in cells]
    columns = []
    for synonyms in (_PATIENT_HEADINGS, _ROLE_HEADINGS):
        preferred_heading = next((synonym for synonym in synonyms if synonym in headings), None)
        columns.append([index for index, heading in enumerate(headings) if heading == preferred_heading])
    return columns


def _read_assignments(path: Path) -> Iterator[tuple[str, str, str]]:
    """Yield the location, the patient and the role's text of each row below the header."""
    rows = [row for row in read_text_rows(path, lambda cells: all(_find_columns(cells))) if row.header]
    if not rows:
        raise InputError(f"{path}: no rows follow a header. Start the table with the headings patient and split.")
    for row in rows:
        columns = _find_columns(row.header)
        if any(len(indices) > 1 for indices in columns):
            raise InputError(f"{path}: the header has two patient columns or two split columns. Keep one of each.")
        patient, role_text = (row.cells[index] if index < len(row.cells) else "" for (index,) in columns)
        if patient or role_text:
            yield row.location, patient.removeprefix("'"), role_text
