"""Deriving the jobs of a course: one check for each scan that has no valid stored result.

A check is stored in `scans/DATE-FINGERPRINT` under its patient's directory. The fingerprint covers everything that can
change the result, so the result is valid exactly if that directory exists.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from opentps_stfrue.settings.options import CheckRequest
from opentps_stfrue.workflow.course.discovery import CoursePatient
from opentps_stfrue.workflow.jobs.check_job import CheckJob
from opentps_stfrue.workflow.jobs.fingerprint import compute_file_digest, compute_job_fingerprint


@dataclass(frozen=True)
class CourseSchedule:
    """The checks of a course. All paths are relative to the course's output directory."""

    check_directories: Mapping[tuple[Path, int], Path]
    """By the patient's directory and the index of the scan. A refused scan has no entry."""
    requests: Mapping[Path, CheckRequest]
    """By check directory. Two copies of a scan share one check."""

    def create_jobs(self, output_directory: Path, staging_directory: Path) -> dict[Path, CheckJob]:
        """Return a job, by check directory, for each check that `output_directory` lacks.

        The jobs write under `staging_directory`, so that a stopped run leaves `output_directory` unchanged.
        """
        return {
            check_directory: CheckJob(request, staging_directory / check_directory)
            for check_directory, request in self.requests.items()
            if not (output_directory / check_directory).exists()
        }


def schedule_checks(patients: Mapping[Path, CoursePatient], course_request: CheckRequest) -> CourseSchedule:
    """Give each scan a request and a directory. `course_request` holds the goals and the options that all share."""
    get_file_digest = cache(compute_file_digest)
    check_directories = {}
    requests = {}
    for patient_directory, patient in patients.items():
        for scan_index, scan in enumerate(patient.scans):
            if scan.inputs is None:
                continue
            sources = course_request.inputs.copy_with_changes(patient_export=scan.inputs)
            request = course_request.copy_with_changes(inputs=sources)
            fingerprint = compute_job_fingerprint(request, get_file_digest)
            check_directory = patient_directory / "scans" / f"{scan.day}-{fingerprint}"
            check_directories[patient_directory, scan_index] = check_directory
            requests[check_directory] = request
    return CourseSchedule(check_directories, requests)
