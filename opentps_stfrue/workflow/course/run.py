"""The `course` command: find the scans, check those without a stored result, and aggregate all results."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from threading import Event
from typing import Any

from opentps_stfrue.analysis.goals.parser import read_goals
from opentps_stfrue.dicom.plan_timeline import parse_dicom_date
from opentps_stfrue.dose.engines.registry import get_engine_spec
from opentps_stfrue.errors import InputError, require_at_least
from opentps_stfrue.imaging.image_io import get_image_suffix
from opentps_stfrue.pipeline.inputs.alignment_source import get_alignment_roles
from opentps_stfrue.report.course_report import write_cohort_report, write_course_report
from opentps_stfrue.results.course_directory import (
    create_patient_section,
    publish_course,
    read_checked_scan_digests,
    require_same_course,
    write_trend_table,
)
from opentps_stfrue.results.course_schema import CourseRecord
from opentps_stfrue.results.course_trend import PatientCourse, ScanResult
from opentps_stfrue.results.loading import load_check
from opentps_stfrue.results.record import RECORD_FILE_NAME, Record, create_record, parse_record
from opentps_stfrue.results.redaction import redact_message, redact_record
from opentps_stfrue.results.work_directory import open_work_directory
from opentps_stfrue.runtime.progress import ProgressListener, RunContext, Step
from opentps_stfrue.settings.choices import InputRole
from opentps_stfrue.settings.options import CheckRequest
from opentps_stfrue.settings.paths import PathLike, require_readable_path
from opentps_stfrue.settings.request import build_check_request
from opentps_stfrue.settings.site_file import SiteInput, load_site
from opentps_stfrue.workflow.course.discovery import CoursePatient, CourseSelection, find_patients
from opentps_stfrue.workflow.course.execution import execute_jobs
from opentps_stfrue.workflow.course.scheduling import CourseSchedule, schedule_checks
from opentps_stfrue.workflow.jobs.check_job import CheckJob, JobFailure

type PlanOption = PathLike | Mapping[date | str, PathLike] | None


@dataclass(frozen=True)
class CourseResult:
    """The result of `course`.

    Attributes:
        patients: Each patient's course, with its `status`, its `first_flagged` scan and its `scans`.
        record: The content of `result.json`.
    """

    patients: tuple[PatientCourse, ...]
    record: Record

    @property
    def refused(self) -> list[ScanResult]:
        """The scans of all patients that could not be checked, each with its `refusal`."""
        return [scan for patient in self.patients for scan in patient.scans if scan.refusal]


def course(
    folder: PathLike,
    *,
    out: PathLike,
    plan: PlanOption = None,
    pct: PathLike | None = None,
    structures: PathLike | None = None,
    goals: PathLike | None = None,
    aligned: bool = False,
    match_on: str | None = None,
    overrides: Mapping[str, str] | None = None,
    site: SiteInput = None,
    scheduler: str | None = None,
    workers: int | None = None,
    progress: ProgressListener | None = None,
    cancel: Event | None = None,
    **settings: Any,
) -> CourseResult:
    """Check each CBCT of a patient, or of a cohort, against the plan in force on its day.

    Args:
        folder: A directory with one patient's scans and plans, or a directory of such directories.
        out: A new or empty directory outside `folder`, or the output of an earlier run of this course. In that case,
            only the scans are checked whose inputs, options or calculating code have changed, and new scans.
        plan: The path or UID of the plan, or a mapping from each plan's first treatment day to its path or UID. By
            default, the plans in `folder` apply from their own dates.
        pct: The path or UID of the planning CT. By default, it is the one that each plan refers to.
        structures: The path or UID of the structures. By default, they are those that each plan refers to.
        goals: A file of clinical goals.
        aligned: Whether every CBCT already shows the treatment position.
        match_on: The name of a structure, or the path of a mask image, on which to register each CBCT.
        overrides: For a structure's name or pattern, the CTs that get its density override: planning, all or none.
        site: The site file. By default, it is the one that STFRUE_SITE names, or the user's own.
        scheduler: The address of a Dask scheduler on which to run the checks. Its workers must see the inputs and
            `out` at the same paths.
        workers: The number of local Dask workers, or 0 to check the scans in this process. The default is 0 for one
            patient, and as many as fit the computer for a cohort.
        progress: Called with the name of a step and the fraction of it that is done.
        cancel: An event that stops the run when it is set. The next run resumes from the finished checks.
        **settings: Settings of the site file to replace, such as `beam_model`, `scanner` and `engine`.

    Returns:
        The course of each patient. A scan that cannot be checked is listed in `refused`, and raises nothing.

    Raises:
        InputError: An option or `out` is invalid, or a single patient has no usable plans or no scans.
        Cancelled: `cancel` was set.
    """
    run = RunContext(progress, cancel)
    require_at_least(0, workers=workers)
    input_directory, output_directory = _resolve_directories(folder, out)
    checked_scan_digests = read_checked_scan_digests(output_directory)
    request = _build_course_request(site, settings, goals, aligned, match_on, overrides)
    selection = _build_selection(request, plan, pct, structures)

    with run.track_step(Step.FIND) as report_progress:
        patients = find_patients(input_directory, selection, report_progress)
        schedule = schedule_checks(patients, request)
    require_same_course(output_directory, checked_scan_digests, schedule.requests)
    run.warnings += dict.fromkeys(warning for patient in patients.values() for warning in patient.warnings)
    is_cohort = Path() not in patients

    with open_work_directory(output_directory, {"command": "course"}) as work_directory:
        staging_directory = work_directory / "new"
        jobs = schedule.create_jobs(output_directory, staging_directory)
        with run.track_step(Step.CHECK) as report_progress:
            worker_count = workers if is_cohort else workers or 0
            failures = execute_jobs(jobs, scheduler, worker_count, report_progress, cancel)
        courses = _aggregate_results(patients, schedule, jobs, failures, output_directory, request.output.show_patient)
        record = _create_course_record(run, request, input_directory, patients, courses, len(jobs))
        with run.track_step(Step.WRITE):
            _write_trends(courses, record, staging_directory, is_cohort)
            publish_course(courses, record, staging_directory, output_directory)
    return CourseResult(tuple(courses.values()), record)


def _resolve_directories(input_path: PathLike, output_path: PathLike) -> tuple[Path, Path]:
    input_directory = require_readable_path(input_path).resolve()
    output_directory = Path(output_path).resolve()
    if not input_directory.is_dir():
        raise InputError(f"`folder` is {input_path}, which is not a directory. Specify a patient's export.", "folder")
    if output_directory.is_relative_to(input_directory):
        raise InputError(
            f"`out` is {output_path}, which lies inside the input {input_path}. Specify a directory beside that one.",
            "out",
        )
    return input_directory, output_directory


def _build_course_request(
    site: SiteInput,
    settings: Mapping[str, Any],
    goals: PathLike | None,
    aligned: bool,
    match_on: str | None,
    overrides: Mapping[str, str] | None,
) -> CheckRequest:
    """Build what the requests of all scans share. Paths are absolute, since a worker has another working directory."""
    if match_on and get_image_suffix(Path(match_on)):
        match_on = str(require_readable_path(match_on).resolve())
    request = build_check_request(
        load_site(site).override_settings(**settings).make_paths_absolute(),
        goals=require_readable_path(goals).resolve() if goals else None,
        aligned=aligned,
        match_on=match_on,
        overrides=overrides,
    )
    get_engine_spec(request.dose.engine, request.site_file)
    request.machine.require_machine()
    return request


def _build_selection(
    request: CheckRequest, plan: PlanOption, planning_ct: PathLike | None, structures: PathLike | None
) -> CourseSelection:
    goal_file = read_goals(request.inputs.goals) if request.inputs.goals else None
    sources = {InputRole.PCT: planning_ct, InputRole.STRUCTURES: structures}
    return CourseSelection(
        plans=_parse_plan_option(plan),
        explicit_inputs={role: _resolve_path_or_uid(source) for role, source in sources.items() if source},
        alignment_roles=frozenset(get_alignment_roles(request.alignment)),
        needs_equal_fractions=goal_file is not None and not goal_file.fraction_count,
    )


def _parse_plan_option(plan: PlanOption) -> dict[date, PathLike]:
    """Return the path or UID of each plan by its first treatment day. A single plan applies from `date.min`."""
    if not isinstance(plan, Mapping):
        return {date.min: _resolve_path_or_uid(plan)} if plan else {}
    plans = {}
    for start, source in plan.items():
        start_date = parse_dicom_date(str(start))
        if start_date is None:
            raise InputError(
                f'`plan` has the day "{start}". Write the year first, as in `plan=2027-03-01=FILE`.', "plan"
            )
        plans[start_date] = _resolve_path_or_uid(source)
    return plans


def _resolve_path_or_uid(source: PathLike) -> PathLike:
    return Path(source).resolve() if Path(source).exists() else source


def _aggregate_results(
    patients: Mapping[Path, CoursePatient],
    schedule: CourseSchedule,
    jobs: Mapping[Path, CheckJob],
    failures: Mapping[Path, JobFailure],
    output_directory: Path,
    show_patient: bool,
) -> dict[Path, PatientCourse]:
    """Combine the refusals with the new and the stored checks into each patient's course, by patient directory."""
    courses = {}
    for patient_directory, patient in patients.items():
        results = []
        for scan_index, scan in enumerate(patient.scans):
            result = ScanResult(scan.name, scan.day, scan.plan_label, refusal=scan.refusal)
            check_directory = schedule.check_directories.get((patient_directory, scan_index))
            failure = failures.get(check_directory) if check_directory else None
            if failure:
                result = replace(result, refusal=failure.message, is_internal_error=failure.is_internal_error)
            elif check_directory is not None:
                job = jobs.get(check_directory)
                record = _load_check_record(job.output_directory if job else output_directory / check_directory)
                relative_directory = check_directory.relative_to(patient_directory).as_posix()
                result = replace(result, directory=relative_directory, record=record)
            results.append(result if show_patient else _redact_scan_result(result, patient))
        courses[patient_directory] = PatientCourse(patient.name, tuple(results))
    return courses


def _load_check_record(directory: Path) -> Record:
    if not directory.exists():
        raise InputError(
            f"{directory / RECORD_FILE_NAME}: a worker has written this result, but it does not exist here. "
            "All workers must share `out` with this computer, at the same path.",
            "out",
        )
    try:
        return load_check(directory).record
    except InputError as error:
        raise InputError(f"{error} To check that scan again, first remove {directory}.") from error


def _redact_scan_result(result: ScanResult, patient: CoursePatient) -> ScanResult:
    name = redact_message(result.name, patient.identities)
    return replace(result, name=name, refusal=redact_message(result.refusal, patient.identities))


def _create_course_record(
    run: RunContext,
    request: CheckRequest,
    input_directory: Path,
    patients: Mapping[Path, CoursePatient],
    courses: Mapping[Path, PatientCourse],
    job_count: int,
) -> Record:
    goals = request.inputs.goals
    alignment_settings = {"aligned": request.alignment.aligned, "match_on": request.alignment.match_on}
    record = create_record(
        "course",
        run,
        inputs={"folder": str(input_directory), "goals": goals and str(goals), "site": request.site_file},
        settings=request.dose.get_stored_settings() | request.contours.get_stored_settings() | alignment_settings,
        seed=request.dose.seed,
        checked_now=job_count,
    )
    if not request.output.show_patient:
        identities = [identity for patient in patients.values() for identity in patient.identities]
        record = redact_record(record, False, *identities)
    record["patients"] = [create_patient_section(course, directory).to_dict() for directory, course in courses.items()]
    return record


def _write_trends(
    courses: Mapping[Path, PatientCourse], record: Record, staging_directory: Path, is_cohort: bool
) -> None:
    """Write each patient's trend table and report and, for a cohort, the list of its patients."""
    summary = parse_record(CourseRecord, record)
    for patient_section, patient_course in zip(summary.patients, courses.values(), strict=True):
        directory = staging_directory / patient_section.directory
        directory.mkdir(parents=True, exist_ok=True)
        rows = [row for scan in patient_course.scans for row in scan.make_trend_rows()]
        write_trend_table(rows, directory)
        write_course_report(summary, patient_section, rows, directory)
    if is_cohort:
        write_cohort_report(summary, staging_directory)
