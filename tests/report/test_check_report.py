"""The report of a check, as HTML and in a browser."""

import html
import re
import shutil
from dataclasses import replace

import pytest
import SimpleITK as sitk
from playwright.sync_api import sync_playwright

import opentps_stfrue as stfrue
from opentps_stfrue.imaging.image_io import read_image
from opentps_stfrue.opentps_adapter.images import to_roi_mask
from opentps_stfrue.report import check_report
from opentps_stfrue.report.check_report import render_check_report
from opentps_stfrue.results.record import parse_record
from opentps_stfrue.results.schema import CheckRecord
from tests.builders.dicom_files import write_series
from tests.command_outputs import STORED
from tests.programs import require_program

MARKUP_NAMES = ["<script>console.log(1)</script>", "=1+1", "../x", r"$\bad$", "a", "A"]
PATIENT_NAMES = ["CTV Secret", "SecretCord", "SecretCord"]


@pytest.fixture(scope="module")
def open_report():
    """A function that opens the report of a directory in Chromium, and asserts that it loads and logs nothing else."""
    chromium = require_program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)

        def open_page(directory):
            page = browser.new_page(offline=True)
            events = []
            page.on("request", lambda request: events.append(request.url))
            page.on("console", lambda message: events.append(message.text))
            page.goto((directory / "report.html").as_uri())
            assert [event for event in events if not event.startswith("data:")] == [page.url]
            return page

        yield open_page
        browser.close()


@pytest.fixture(scope="module")
def unusual_check(run_quick_check, small_patient, tmp_path_factory):
    """The result and directory of a check of the patient Secret^Name, whose structures have unusual names.

    Its planning CT is stored in another voxel order than LPS, and its organs are deformed.
    """
    directory = tmp_path_factory.mktemp("unusual")
    planning_ct = sitk.DICOMOrient(read_image(small_patient["pct"]).image, "RAS")
    mask = read_image(small_patient["structures"] / "CTV.nii.gz").image > 0
    (directory / "goals.txt").write_text("=1+1, Dmean > 1 Gy\nCTV Secret, Dmean > 0 Gy")
    result = run_quick_check(
        pct=write_series(planning_ct, directory / "Secret"),
        structures=[to_roi_mask(mask, name) for name in MARKUP_NAMES + PATIENT_NAMES],
        goals=directory / "goals.txt",
        match_on="CTV Secret",
        contours="deformed",
        out=directory / "out",
    )
    return result, directory / "out"


@pytest.fixture
def render_text(monkeypatch):
    """A function that returns the text of the older stored check's report, with changed keys and without figures."""
    monkeypatch.setattr(check_report, "_draw_figures", lambda *_: {})
    result = stfrue.load_result(STORED / "result-1")

    def render(dose=(), **keys):
        record = result.record | keys | {"dose": result.record["dose"] | dict(dose)}
        page = render_check_report(replace(result, summary=parse_record(CheckRecord, record)))
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())

    return render


def test_report_needs_no_other_file_and_gives_the_answer_first(open_report, check_result, check_directory, tmp_path):
    shutil.copy(check_directory / "report.html", tmp_path)
    page = open_report(tmp_path)
    sections = page.eval_on_selector_all("section", "sections => sections.map(section => section.id)")
    assert sections == ["answer", "doses", "metrics", "beams", "anatomy", "uncertainty", "alignment", "provenance"]
    assert page.inner_text("h2") == "Answer: uncalibrated"
    assert page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth > 800)") == [True] * 6
    for statement in ("RBE 1.1", "dose to water", "whole course", "envelope", "scenarios"):
        assert statement in page.inner_text("body")
    skin_mm = check_result.record["anatomy"]["skin_mm"]["median"]
    assert f"Skin: typically −{-skin_mm:.1f} mm" in page.inner_text("#anatomy")
    assert skin_mm == pytest.approx(-8, abs=3)  # The patient lost 8 mm, and a voxel measures 6 mm.
    d95 = check_result.comparison.targets[0].metrics["D95"]
    assert page.inner_text("#summary tbody tr").split()[:4] == ["CTV", "D95", f"{d95.planning:.2f}", f"{d95.sct:.2f}"]


def test_report_with_goals_prints_on_a_few_a4_pages(open_report, check_directory):
    page = open_report(check_directory)
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 688, "height": 1000})  # A4 without its margins
    assert page.evaluate("document.documentElement.scrollWidth") <= 688
    assert 2 <= len(re.findall(rb"/Type /Page\b", page.pdf(prefer_css_page_size=True))) <= 5


def test_report_of_loaded_result_equals_the_original(unusual_check, tmp_path):
    _, directory = unusual_check
    result = stfrue.load_result(shutil.copytree(directory, tmp_path / "copy"))
    is_equal = render_check_report(result) == (directory / "report.html").read_text(encoding="utf-8")
    assert is_equal  # A diff of two pages would take minutes.


def test_check_with_deformed_contours_stores_the_deformation_field(unusual_check):
    _, directory = unusual_check
    assert stfrue.load_result(directory).deformation_field.GetNumberOfComponentsPerPixel() == 3


def test_report_of_older_result_has_its_tables_and_dvhs():
    page = render_check_report(stfrue.load_result(STORED / "result-1"))
    original = (STORED / "result-1" / "report.html").read_text(encoding="utf-8")
    number_cell = r"<td[^>]*>(?:<b>)?([-+−±]?\d+\.\d+)"
    assert re.findall(number_cell, page) == re.findall(number_cell, original)
    assert re.findall(r'<img [^>]* alt="([^"]*)"', page) == ["Dose-volume histograms"]
    assert "highest dose" not in page


def test_check_keeps_markup_and_formulas_in_names_as_text(open_report, unusual_check):
    _, directory = unusual_check
    page = open_report(directory)
    assert page.inner_text("table tbody tr").split()[:5] == ["=1+1", "Dmean", ">", "1", "Gy"]
    assert all(name in page.inner_text("#metrics") for name in MARKUP_NAMES[:2])
    mask_names = {path.name.lower() for path in (directory / "structures").iterdir()}
    assert len(mask_names) == len(MARKUP_NAMES + PATIENT_NAMES)
    assert "\n'=1+1," in (directory / "metrics.csv").read_text(encoding="utf-8")
    assert list(stfrue.load_result(directory).dvhs)[: len(MARKUP_NAMES)] == MARKUP_NAMES


def test_check_writes_no_text_that_names_the_patient(unusual_check):
    result, directory = unusual_check
    assert [goal.goal.structure for goal in result.answer.goals] == ["=1+1", "CTV [withheld]"]
    paths = [path for path in directory.iterdir() if path.suffix in (".csv", ".json", ".html")]
    texts = [path.read_text(encoding="utf-8") for path in paths] + [path.name for path in directory.rglob("*")]
    assert not any("Secret" in text for text in texts)


def test_report_names_options_as_flags(render_text):
    text = render_text(warnings=["Use `engine=fast`."], reasons={"not assessable": ["add `reg`"], "uncalibrated": []})
    assert "Use --engine fast." in text
    assert "add --reg" in text


@pytest.mark.parametrize(
    ("dose", "expected", "is_approximate"),
    [
        ({"engine": "fast"}, "Dose The fast engine, voxels", True),
        (
            {"anchored": True, "anchor_engine": "mcsquare", "primaries": 2000},
            "changes, on MCsquare's planning dose of 2,000",
            True,
        ),
        (
            {"anchored": True, "anchor_engine": "mc", "primaries": 2000},
            "on the Monte Carlo engine's planning dose",
            True,
        ),
        (
            {"engine": "mcsquare", "primaries": 2000},
            "Dose MCsquare, 2,000 primaries in the planning dose, voxels",
            False,
        ),
        ({"engine": "unregistered"}, "Dose Unregistered, voxels", False),
    ],
)
def test_report_describes_the_engine_from_the_registry(render_text, dose, expected, is_approximate):
    text = render_text(dose=dose)
    assert expected in text
    caveat = "fast engine, whose own error is not in the noise. The Monte Carlo engine gives the dose of record."
    assert (caveat in text) == is_approximate


def test_report_shows_patient_overrides_and_table_excess(render_text):
    override = {"structure": "Table", "role": "couch", "applied_to": "all", "why": "it is a couch", "stated": ""}
    override |= {"hu": None, "rsp": None, "volume_cc": 12.0, "applied_cc": {"planning": 11.0, "sct": 10.0}}
    text = render_text(
        patient={"name": "Doe^Jo", "id": "7", "birth_date": "19500102"},
        overrides=[override],
        scanner_table={"last_hu": 1500.0, "beyond": {"sct": {"highest_hu": 3000.0, "volume_cc": 0.5}}},
        dose={"positions": ["FFS"]},
    )
    assert "Doe, Jo · ID 7 · born 19500102" in text
    assert "Table couch – – 12.0 11.0, 10.0 all four CTs : it is a couch" in text
    assert "0.50 cm³ of the sCT, up to 3000 HU" in text
    assert "The patient is treated FFS." in text
