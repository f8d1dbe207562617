"""The schema of a course's `result.json`. `schema.py` describes the conventions.

A *course* checks each cone-beam CT (a *scan*) of a treatment. An *estimate* is a dose metric on the scan's synthetic
CT, regardless of its interval.
"""

from enum import StrEnum
from typing import Annotated

from pydantic import Field

from opentps_stfrue.results.schema import ResultRecord, Section


class CourseStatus(StrEnum):
    """The status of a scan or of a patient's course. It follows the estimates, whether or not they are calibrated."""

    REFUSED = "refused"
    """The scan could not be checked."""
    FAILS = "fails"
    """A goal fails that passed at planning."""
    NOT_ASSESSABLE = "not assessable"
    """The scan was checked, but some estimates cannot be relied on."""
    DRIFTS = "drifts"
    """The dose or the anatomy has changed enough to precede a failure."""
    FAILED_AT_PLANNING = "failed at planning"
    """A goal fails that also failed on the planning CT."""
    STABLE = "stable"
    """No other status applies."""


class CourseScanSection(Section):
    """One scan of a course. `directory`, `verdict` and `alignment` are None if it was refused."""

    scan: str
    """The path of the image file, or a description of the DICOM series."""
    date: str | None
    """In ISO 8601, or None if the scan has no date."""
    plan: str
    """The label of the plan in force on that date."""
    directory: Annotated[str | None, Field(alias="folder")]
    """The directory of the scan's check, relative to the patient's."""
    status: str
    """The most severe `CourseStatus` that applies."""
    findings: dict[str, tuple[str, ...]] = {}  # noqa: RUF012 - pydantic copies it
    """The reasons for each status that applies."""
    verdict: str | None = None
    """The verdict of the scan's check. Unlike `status`, it takes the intervals into account."""
    alignment: str | None = None
    """How the scan was aligned: `treatment match`, `as scanned` or `our registration`."""
    warnings: tuple[str, ...] = ()


class CoursePatientSection(Section):
    """One patient's course."""

    name: str
    directory: Annotated[str, Field(alias="folder")]
    """Relative to the course's directory, which is "." for a single patient."""
    status: str
    """The `CourseStatus` of the whole course."""
    answer: str = ""
    """A sentence that explains `status`, such as "the estimate first drifts on 2027-03-15"."""
    common_warnings: tuple[str, ...] = ()
    """The warnings that every checked scan has."""
    first_flagged_date: Annotated[str | None, Field(alias="first_flagged")] = None
    """The date of the first scan that drifts or fails."""
    first_drift_date: Annotated[str | None, Field(alias="first_drift")] = None
    first_failure_date: Annotated[str | None, Field(alias="first_failure")] = None
    scans: tuple[CourseScanSection, ...]


class CourseRecord(ResultRecord):
    """The record of `course`."""

    new_check_count: Annotated[int | None, Field(alias="checked_now")] = None
    """The number of scans that this run checked, since no earlier run had."""
    patients: tuple[CoursePatientSection, ...]
