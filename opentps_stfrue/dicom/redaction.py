"""Remove a patient's name and birth date from paths and labels, which planning systems often derive from them.

A patient is a mapping from DICOM keyword to value, of which PatientName, PatientID and PatientBirthDate are used.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping

REDACTED_TEXT = "[withheld]"

_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH_PATTERN = re.compile(f"[-._ ]?({'|'.join(_MONTH_NAMES)})[a-z]*[-._ ]?", re.IGNORECASE)
_WORD_PATTERN = re.compile(r"[^\W\d_]+")
_TRANSLITERATION = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "å": "aa", "ø": "oe", "æ": "ae"})
_BASE_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "æ": "ae"})
"""Replacements for the letters that Unicode does not decompose into a base letter and an accent."""


def redact_identifiers(text: str, patients: Iterable[Mapping[str, str]]) -> str:
    """Replace each path component of `text` that contains a name or birth date of `patients` by `REDACTED_TEXT`."""
    patients = list(patients)
    names = {name for patient in patients for name in _iterate_name_spellings(patient.get("PatientName", ""))}
    dates = tuple(date for patient in patients for date in _list_date_spellings(patient.get("PatientBirthDate", "")))

    def contains_identifier(component: str) -> bool:
        split_at_capitals = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", component)
        words = _WORD_PATTERN.findall(_normalise_text(split_at_capitals))
        # A short ASCII name must match a whole word, because it is a substring of many unrelated words.
        has_name = any(name in (words if len(name) < 4 and name.isascii() else "".join(words)) for name in names)
        return has_name or any(digits.startswith(dates) for digits in _extract_date_candidates(component))

    return re.sub(r"[^/\\]+", lambda match: REDACTED_TEXT if contains_identifier(match[0]) else match[0], text)


def redact_label(label: str, patients: Iterable[Mapping[str, str]]) -> str:
    """Return the name of a structure or beam without the words that contain a name or birth date of `patients`.

    A Patient's Name that equals the Patient ID is a pseudonym. It is kept, since its words may be those of an organ.
    """
    patients = [{**patient, "PatientName": ""} if _has_pseudonym(patient) else patient for patient in patients]
    redacted_label = re.sub(r"[^\s_]+", lambda word: redact_identifiers(word[0], patients), label)
    # An identifier can also span several words, in which case the whole label is redacted.
    return redact_identifiers(redacted_label, patients) if redacted_label == label else redacted_label


def _has_pseudonym(patient: Mapping[str, str]) -> bool:
    return _normalise_text(patient.get("PatientName", "")) == _normalise_text(patient.get("PatientID", ""))


def _iterate_name_spellings(patient_name: str) -> Iterator[str]:
    """Yield the words of a name and their concatenated pairs, with accents both removed and transliterated."""
    patient_name = patient_name.casefold()
    for spelling in (patient_name, patient_name.translate(_TRANSLITERATION)):
        words = _WORD_PATTERN.findall(_normalise_text(spelling))
        yield from (word for word in words if len(word) > 1)
        yield from (first + second for first, second in itertools.permutations(words[:4], 2) if len(first + second) > 2)


def _list_date_spellings(dicom_date: str) -> list[str]:
    """Return the digits of a date in the orders YMD, DMY and MDY, with a year of four digits and of two."""
    digits = re.sub(r"\D", "", dicom_date)
    years = (digits[:4], digits[2:4]) if len(digits) == 8 else ()
    month = digits[4:6]
    day = digits[6:]
    return [spelling for year in years for spelling in (year + month + day, day + month + year, month + day + year)]


def _extract_date_candidates(text: str) -> list[str]:
    """Return the digits of each date in `text`, and each number that may start with a date, as national IDs do."""
    numeric_text = _MONTH_PATTERN.sub(lambda match: f"-{_MONTH_NAMES.index(match[1].lower()) + 1}-", text)
    separated_dates = re.findall(r"(?<!\d)(?=(\d{1,4})[-._ ](\d{1,2})[-._ ](\d{1,4})(?!\d))", numeric_text)
    long_numbers = re.findall(r"(?<!\d)\d{6,12}(?!\d)", text)
    return ["".join(field.zfill(2) for field in date) for date in separated_dates] + long_numbers


def _normalise_text(text: str) -> str:
    """Return `text` in lower case and without accents."""
    letters = unicodedata.normalize("NFKD", text.casefold().translate(_BASE_LETTERS))
    return "".join(letter for letter in letters if not unicodedata.combining(letter))
