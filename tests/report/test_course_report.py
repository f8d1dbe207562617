"""The reports of a course and of a cohort, from the stored course's record."""

from datetime import date

from opentps_stfrue.report.course_report import write_cohort_report, write_course_report
from opentps_stfrue.report.figures.trend import draw_trends
from opentps_stfrue.results.course_schema import CourseRecord
from opentps_stfrue.results.record import parse_record, read_record
from tests.command_outputs import STORED


def test_course_report_links_scans_and_names_options_as_flags(tmp_path):
    record = read_record(STORED / "course-1")
    scans = record["patients"][0]["scans"]
    scans.append(scans[0] | {"folder": None, "status": "refused", "findings": {"refused": ["<b>: specify `reg`"]}})
    summary = parse_record(CourseRecord, record)
    write_course_report(summary, summary.patients[0], [], tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "The estimate first fails on 2027-03-01." in page
    assert page.count('href="scans/2027-03-01-12137109-f2e4aa4f/report.html"') == 1
    assert "&lt;b&gt;: specify --reg" in page


def test_cohort_report_links_each_patient(tmp_path):
    record = read_record(STORED / "course-1")
    record["patients"][0]["folder"] = "patients/A 1"
    write_cohort_report(parse_record(CourseRecord, record), tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert '<a href="patients/A%201/report.html">export</a>' in page
    assert "<td>2027-03-01</td>" in page


def test_draw_trends_gives_all_beams_one_panel():
    scan = {"date": date(2027, 3, 1), "plan": "plan"}
    quantities = ["WET change, beam A", "WET change, beam B", "Set-up error"]
    rows = [scan, *(scan | {"quantity": quantity, "unit": "mm", "value": 1.0} for quantity in quantities)]
    assert [axes.get_title() for axes in draw_trends(rows).axes] == ["WET change", "Set-up error"]
