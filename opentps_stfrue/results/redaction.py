"""Removing the patient's name and birth date from a result, unless the user asks for them.

Exports are often named after the patient, and so are some structures and beams. In this module, `patients` are the
DICOM attributes of each input by keyword, and a label is the name of a structure or beam.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opentps_stfrue.dicom.redaction import redact_identifiers, redact_label
from opentps_stfrue.imaging.structures.model import StructureSet
from opentps_stfrue.results.record import Record
from opentps_stfrue.results.schema import PatientIdentitySection
from opentps_stfrue.treatment.plan import Plan

_SETTINGS_WITH_PATHS = ("model", "match_on")


def redact_record(
    record: Record, show_patient: bool, *patients: Mapping[str, str], labels: Iterable[str] = ()
) -> Record:
    """Return a copy of `record` with the patient's identity if `show_patient`, and otherwise without any trace of it.

    Args:
        patients: The DICOM attributes of the inputs, the planning CT's first.
        labels: The names of the structures and beams that the record may mention.
    """
    if show_patient:
        return record | {"patient": _create_identity_section(patients).to_dict()}
    record = record | {
        "inputs": _redact_values(record["inputs"], record["inputs"], patients),
        "settings": _redact_values(record["settings"], _SETTINGS_WITH_PATHS, patients),
    }
    planned_dose_check = record.get("dose", {}).get("cross_check")
    if planned_dose_check:
        record["dose"] = record["dose"] | {"cross_check": _redact_values(planned_dose_check, ["source"], patients)}
    aliases = make_aliases(list(labels), patients)
    if aliases:
        # The run goes on adding to its warnings and timings, so the record must keep those two objects.
        record["warnings"][:] = _replace_labels(record["warnings"], aliases)
        record = _replace_labels(record, aliases) | {key: record[key] for key in ("warnings", "timings_s")}
    return record


def redact_message(message: str, patients: Sequence[Mapping[str, str]]) -> str:
    """Redact a message of the form "PATH: CAUSE". The cause is redacted word by word, so that it stays readable."""
    path, separator, cause = message.partition(": ")
    cause_words = [redact_identifiers(word, patients) for word in cause.split(" ")]
    return redact_identifiers(path, patients) + separator + " ".join(cause_words)


def list_labels(structure_set: StructureSet | None, plan: Plan | None) -> list[str]:
    """Return the names of the structures and beams, and the original of each repeated name that was numbered."""
    structure_names = [structure.name for structure in structure_set.structures] if structure_set else []
    beam_names = [beam.name for beam in plan.beams] if plan else []
    unnumbered_names = [re.sub(r" \(\d+\)$", "", name) for name in structure_names]
    return [*structure_names, *beam_names, *unnumbered_names]


def make_aliases(labels: Sequence[str], patients: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Return a distinct replacement for each label that contains the patient's name or birth date."""
    aliases: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        redacted_label = redact_label(label, patients)
        if redacted_label != label:
            used_labels = {*labels, *aliases.values()}
            numbered_labels = (f"{redacted_label} ({number})" for number in range(2, len(used_labels) + 3))
            aliases[label] = next(alias for alias in (redacted_label, *numbered_labels) if alias not in used_labels)
    return aliases


def _create_identity_section(patients: Sequence[Mapping[str, str]]) -> PatientIdentitySection:
    def get_first_value(keyword: str) -> str:
        return next((tags[keyword] for tags in patients if tags.get(keyword)), "")

    return PatientIdentitySection(
        name=get_first_value("PatientName"),
        patient_id=get_first_value("PatientID"),
        birth_date=get_first_value("PatientBirthDate"),
    )


def _redact_values(section: Record, keys: Iterable[str], patients: Sequence[Mapping[str, str]]) -> Record:
    """Return a copy of `section` in which the texts under `keys` are redacted."""
    return section | {
        key: redact_identifiers(section[key], patients) for key in keys if isinstance(section.get(key), str)
    }


def _replace_labels(value: Any, aliases: Mapping[str, str]) -> Any:
    """Replace the labels in every text of the JSON `value`, except in its keys."""
    if isinstance(value, str):
        pattern = "|".join(map(re.escape, sorted(aliases, key=len, reverse=True)))
        return re.sub(rf"(?<!\w)(?:{pattern})(?!\w)", lambda match: aliases[match[0]], value)
    if isinstance(value, dict):
        return {key: _replace_labels(item, aliases) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_labels(item, aliases) for item in value]
    return value
