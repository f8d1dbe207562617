"""The reports of a course: the trend of one patient, and the list of a cohort's patients."""

from collections.abc import Sequence
from pathlib import Path

from opentps_stfrue.report.figures.trend import TrendRow, draw_trends
from opentps_stfrue.report.rendering import encode_data_url, ignore_missing_glyphs, render_page, write_page
from opentps_stfrue.results.course_schema import CoursePatientSection, CourseRecord


def write_course_report(
    record: CourseRecord, patient: CoursePatientSection, rows: Sequence[TrendRow], directory: Path
) -> None:
    """Write the `report.html` of one patient into `directory`. `rows` are that patient's rows of `trend.csv`."""
    figure_url = None
    if any("quantity" in row for row in rows):
        with ignore_missing_glyphs():
            figure_url = encode_data_url(draw_trends(rows))
    write_page(render_page("course.html.jinja", record=record, patient=patient, figure_url=figure_url), directory)


def write_cohort_report(record: CourseRecord, directory: Path) -> None:
    """Write the `report.html` that lists all patients into `directory`."""
    write_page(render_page("cohort.html.jinja", record=record), directory)
