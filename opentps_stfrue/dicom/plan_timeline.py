"""Determine which plan of a treatment course is active at the time of a scan."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import pairwise
from pathlib import Path
from typing import Self

from opentps_stfrue.dicom.dataset import normalise_dicom_date
from opentps_stfrue.dicom.index import DicomObject
from opentps_stfrue.errors import InputError

_REMEDY = "Specify each plan with its first day, as in `plan=2027-03-01=FILE`."


def parse_dicom_date(value: str) -> date | None:
    """Parse a date that starts with the year, with or without separators. Return None if it is invalid."""
    try:
        return date.fromisoformat(normalise_dicom_date(value))
    except ValueError:
        return None


@dataclass(frozen=True)
class PlanTimeline:
    """The plans of a course in chronological order. Each is active from its start until the start of the next."""

    plans: tuple[DicomObject, ...]
    start_times: tuple[tuple[date, str], ...]
    """The date and the DICOM time (HHMMSS, or empty) at which each plan starts."""
    has_explicit_dates: bool = False
    """False if the start times were inferred from the plans' own dates."""

    @classmethod
    def from_start_dates(cls, plans: Mapping[date, DicomObject]) -> Self:
        """Create a timeline from the first treatment day of each plan."""
        start_dates = sorted(plans)
        return cls(tuple(plans[day] for day in start_dates), tuple((day, "") for day in start_dates), True)

    @classmethod
    def from_plan_dates(cls, plans: Sequence[DicomObject]) -> Self:
        """Start each plan at its approval, or else at its creation. A single plan is always active."""
        if len(plans) == 1:
            return cls.from_start_dates({date.min: plans[0]})
        plan_by_start: dict[tuple[date, str], DicomObject] = {}
        for plan in plans:
            date_text, time = plan.get_timestamp("Review") if plan["ReviewDate"] else plan.timestamp
            start_date = parse_dicom_date(date_text)
            if start_date is None or plan_by_start.setdefault((start_date, time), plan) is not plan:
                raise InputError(f"{plan.paths[0]}: the plan has no date, or that of another plan. {_REMEDY}")
        start_times = tuple(sorted(plan_by_start))
        return cls(tuple(plan_by_start[start] for start in start_times), start_times)

    def get_active_plan(self, day: date, time: str, scan_path: Path) -> DicomObject:
        """Return the last plan that starts no later than `day` and `time`. `scan_path` names the scan in an error."""
        started_plans = [plan for plan, start in zip(self.plans, self.start_times, strict=True) if start <= (day, time)]
        if not started_plans:
            raise InputError(f"{scan_path}: the scan of {day} is older than every plan. Export its plan too. {_REMEDY}")
        return started_plans[-1]

    def get_label(self, plan: DicomObject) -> str:
        """Return the description of `plan`, after its number if the course has several plans."""
        return f"{self.plans.index(plan) + 1}: {plan}" if len(self.plans) > 1 else str(plan)

    def require_unambiguous_order(self, used_labels: Collection[str], directory: Path) -> None:
        """Raise an `InputError` if a plan without scans is superseded by a plan on the same CT.

        A boost or a second site is planned in advance on the same CT, so its date is not the start of its treatment.
        `used_labels` are the labels of the plans that are active for at least one scan.
        """
        if self.has_explicit_dates:
            return
        for plan, next_plan in pairwise(self.plans):
            if (
                self.get_label(plan) not in used_labels
                and self.get_label(next_plan) in used_labels
                and plan.frame_of_reference_uids == next_plan.frame_of_reference_uids
            ):
                raise InputError(
                    f"{directory}: the plans {plan} and {next_plan} share a CT, and no scan lies between their dates, "
                    f"so it is not clear which was treated when. {_REMEDY}"
                )
