"""The record of which CBCTs of a clinic's DICOM exports were paired with a repeat CT, and why the others were not."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from opentps_stfrue.runtime.csv_writer import write_csv

PAIRS_FILE_NAME = "pairs.csv"

MAX_DAYS_APART = 3
"""A CBCT and a repeat CT are paired if their dates differ by at most this. It spans a weekend."""


class PairingOutcome(StrEnum):
    """The values complete the sentence "The scan was ...", and name no patient."""

    PAIRED = "paired"
    INCOMPLETE_EXPORT = "left out, because its export lacks a usable plan, structure set, planning CT or CBCT"
    NO_DATE = "left out, because it has no date"
    NO_REPEAT_CT = f"left out, because no repeat CT lies within {MAX_DAYS_APART} days of it"
    SEVERAL_REPEAT_CTS = "left out, because the nearest day has several CT series"
    UNUSABLE_IMAGES = "left out, because its images cannot be read or aligned"


@dataclass(frozen=True)
class ScanPairing:
    """What became of one CBCT, or of a whole export if `scan` is empty.

    Attributes:
        patient: The name of the patient's directory.
        scan: The CBCT's name in the dataset, which counts the patient's CBCTs in chronological order.
        outcome: Whether it was paired.
        days_apart: The date of its repeat CT minus its own, if it has one.
        detail: The descriptions of the paired series, or an error message. Either can identify the patient.
    """

    patient: str
    scan: str
    outcome: PairingOutcome
    days_apart: int | None = None
    detail: str = ""

    def __str__(self) -> str:
        return f"{'/'.join(filter(None, (self.patient, self.scan)))} was {self.outcome}. {self.detail}".strip()


def summarise_omissions(pairings: Sequence[ScanPairing]) -> list[str]:
    """Return one sentence for each reason for which scans were left out. They name no patient."""
    counts = Counter(pairing.outcome for pairing in pairings if pairing.outcome != PairingOutcome.PAIRED)
    return [f"For {count} of {len(pairings)} scans: the scan was {outcome}." for outcome, count in counts.items()]


def write_pairings(pairings: Sequence[ScanPairing], directory: Path, is_anonymous: bool = False) -> None:
    """Write `pairs.csv`, unless `pairings` is empty.

    With `is_anonymous`, a patient is the position of the export in alphabetical order, and there are no details.
    """
    numbers = {patient: number for number, patient in enumerate(sorted({row.patient for row in pairings}), start=1)}
    rows = [
        (
            numbers[pairing.patient] if is_anonymous else pairing.patient,
            pairing.scan,
            pairing.outcome.value,
            "" if pairing.days_apart is None else pairing.days_apart,
            "" if is_anonymous else pairing.detail,
        )
        for pairing in pairings
    ]
    if rows:
        write_csv(directory / PAIRS_FILE_NAME, "patient,scan,outcome,days_apart,detail", rows)
