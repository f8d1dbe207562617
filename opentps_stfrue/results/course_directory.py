"""The output directory of a course. It grows with each new scan, and no check in it is ever changed or deleted.

It holds `result.json` and, for each patient, `trend.csv`, `report.html` and a directory `scans/DATE-SCAN-REQUEST` for
each check. SCAN is the digest of the cone-beam CT (CBCT). REQUEST is the digest of the other input files, the options
and the calculating code. A single patient's files are at the top, and those of a cohort under `patients/NAME`. A run
writes into a *staging directory* of the same layout, and publishes that at its end.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from opentps_stfrue.errors import InputError, translate_read_errors
from opentps_stfrue.results.course_schema import CoursePatientSection, CourseScanSection, CourseStatus
from opentps_stfrue.results.course_trend import PatientCourse, ScanResult, TrendRow
from opentps_stfrue.results.directory import create_result_directory
from opentps_stfrue.results.loading import load_result
from opentps_stfrue.results.record import RECORD_FILE_NAME, Record, write_record
from opentps_stfrue.results.stored import StoredCourse
from opentps_stfrue.runtime.csv_writer import write_csv
from opentps_stfrue.settings.paths import validate_output_directory

_TREND_FILE_NAME = "trend.csv"
_TREND_HEADER = (
    "date,scan,plan,status,quantity,unit,planning,value,interval_low,interval_high,limit,estimate_passes,verdict"
)
_REPORT_FILE_NAME = "report.html"


def read_checked_scan_digests(output_directory: Path) -> set[str]:
    """Return the digests of the CBCTs whose checks an earlier run has stored in `output_directory`.

    Raises:
        InputError: `output_directory` is neither a course's, nor new, nor empty.
    """
    record_path = output_directory / RECORD_FILE_NAME
    if record_path.is_file():
        try:
            result = load_result(output_directory)
        except InputError as error:
            raise InputError(f"{error} Or specify a new or empty `out`.", "out") from error
        if isinstance(result, StoredCourse):
            with translate_read_errors(record_path, "a course's result", "Specify a new or empty `out`."):
                return _get_scan_digests(map(Path, result.scans))
    validate_output_directory(output_directory)
    return set()


def require_same_course(
    output_directory: Path, checked_scan_digests: Collection[str], check_directories: Iterable[Path]
) -> None:
    """Raise an `InputError` if `output_directory` holds a course that shares no CBCT with `check_directories`."""
    if checked_scan_digests and _get_scan_digests(check_directories).isdisjoint(checked_scan_digests):
        raise InputError(
            f"{output_directory}: the directory holds a course with none of these scans. Specify a new or empty `out`.",
            "out",
        )


def _get_scan_digests(check_directories: Iterable[Path]) -> set[str]:
    return {directory.name.split("-")[-2] for directory in check_directories}


def create_patient_section(course: PatientCourse, patient_directory: Path) -> CoursePatientSection:
    """Summarise `course` for `result.json`. `patient_directory` is relative to the course's directory."""
    return CoursePatientSection(
        name=course.name,
        directory=patient_directory.as_posix(),
        status=course.status,
        answer=str(course),  # A sentence that explains the status.
        common_warnings=tuple(course.common_warnings),
        first_flagged_date=_format_scan_date(course.first_flagged),
        first_drift_date=_format_scan_date(course.find_first_scan(CourseStatus.DRIFTS)),
        first_failure_date=_format_scan_date(course.find_first_scan(CourseStatus.FAILS)),
        scans=tuple(map(_create_scan_section, course.scans)),
    )


def _create_scan_section(scan: ScanResult) -> CourseScanSection:
    return CourseScanSection(
        scan=scan.name,
        date=_format_scan_date(scan),
        plan=scan.plan_label,
        directory=scan.directory,
        status=scan.status,
        findings={status.value: tuple(reasons) for status, reasons in scan.findings.items()},
        verdict=scan.summary.verdict if scan.summary else None,
        alignment=scan.summary.alignment.source if scan.summary else None,
        warnings=tuple(scan.warnings),
    )


def _format_scan_date(scan: ScanResult | None) -> str | None:
    return scan.day.isoformat() if scan and scan.day else None


def write_trend_table(rows: Sequence[TrendRow], directory: Path) -> None:
    """Write `trend.csv` into `directory`."""
    columns = _TREND_HEADER.split(",")
    cells = ([_format_cell(row.get(column)) for column in columns] for row in rows)
    write_csv(directory / _TREND_FILE_NAME, _TREND_HEADER, cells)


def _format_cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else value


def publish_course(
    courses: Mapping[Path, PatientCourse], record: Record, staging_directory: Path, output_directory: Path
) -> None:
    """Move the new checks, tables and reports from `staging_directory` to `output_directory`, and write `record`.

    A new output directory appears in one step. In an existing one, each check and each file appears in one step, and
    `result.json` last.

    Args:
        courses: Each patient's course, by the patient's relative directory.
    """
    relative_paths = [
        patient_directory / scan.directory
        for patient_directory, course in courses.items()
        for scan in course.scans
        if scan.directory
    ]
    for directory in {*courses, Path()}:
        relative_paths += [directory / _TREND_FILE_NAME, directory / _REPORT_FILE_NAME]
    if (output_directory / RECORD_FILE_NAME).exists():
        write_record(record, staging_directory)
        _move_paths([*relative_paths, Path(RECORD_FILE_NAME)], staging_directory, output_directory)
    else:
        with create_result_directory(output_directory, record) as new_directory:
            _move_paths(relative_paths, staging_directory, new_directory)


def _move_paths(relative_paths: Iterable[Path], source_directory: Path, target_directory: Path) -> None:
    """Move those of `relative_paths` that exist. A file replaces an earlier one, but a directory never does."""
    for relative_path in relative_paths:
        source = source_directory / relative_path
        target = target_directory / relative_path
        if source.exists() and not target.is_dir():
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
