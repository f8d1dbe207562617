"""The findings of the full demo, which need its Monte Carlo plan and doses. `make test-demo` runs the demo first."""

import json
import re
import runpy

import pytest
import SimpleITK as sitk
from playwright.sync_api import sync_playwright

import opentps_stfrue as stfrue
from opentps_stfrue.workflow.demo_patient import DemoPatient
from tests.manual import link_demo_checkout, read_snippets, run_snippet
from tests.programs import require_program
from tests.public_data import ROOT


@pytest.fixture
def demo_directory():
    return ROOT / "build" / "demo"


@pytest.fixture
def demo_files(demo_directory):
    inputs = demo_directory / "inputs"
    return [inputs / name for name in ("cbct.nii.gz", "pct.nii.gz", "plan/plan.dcm", "structures")]


def read_metrics(directory):
    return {(row.structure, row.metric): row for row in stfrue.load_result(directory).metrics}


def test_demo_weight_loss_moves_the_beams_into_the_cord(demo_directory):
    result = stfrue.load_result(demo_directory)
    metrics = read_metrics(demo_directory)
    assert metrics["CTV", "Dmean"].planning == pytest.approx(60, rel=0.02)
    assert metrics["CTV", "D95"].planning > 0.93 * 60
    cord = metrics["SpinalCord", "D2"]
    assert cord.change > 5 > 10 * cord.noise
    assert cord.upper_ct < cord.sct < cord.lower_ct
    for beam in result.record["beams"]:
        assert beam["wet_change_mm"] == pytest.approx(-8, abs=3)
    planning_ct = sitk.ReadImage(demo_directory / "inputs" / "pct.nii.gz")
    assert all(dose.IsSameImageGeometryAs(planning_ct) for dose in result.doses.values())


def test_demo_report_states_the_lost_skin_on_at_most_four_pages(demo_directory):
    chromium = require_program("chromium")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(offline=True)
        page.goto((demo_directory / "report.html").as_uri())
        assert re.search(r"Skin: typically −[789]\.\d mm", page.inner_text("#anatomy"))
        assert 2 <= len(re.findall(rb"/Type /Page\b", page.pdf(prefer_css_page_size=True))) <= 4


def test_anchored_fast_engine_gives_the_demo_change(demo_directory, demo_files, tmp_path):
    options = {"beam_model": "generic", "scanner": "generic", "engine": "Fast", "anchor": True, "primaries": 100_000}
    stfrue.check(*demo_files, **options, aligned=True, out=tmp_path / "result")
    expected_gy = read_metrics(demo_directory)["CTV", "Dmean"].change
    assert read_metrics(tmp_path / "result")["CTV", "Dmean"].change == pytest.approx(expected_gy, abs=0.3)


def test_first_check_snippet_gives_the_documented_verdict_and_the_monte_carlo_changes(demo_directory, tmp_path):
    checkout = link_demo_checkout(tmp_path, demo_directory)
    process = run_snippet(read_snippets("docs/index.md", "sh")[-1], checkout)
    assert process.returncode == 0, process.stderr
    (goal,) = json.loads((checkout / "build" / "my-check" / "result.json").read_text())["goals"]
    assert (goal["estimate_passes"], goal["verdict"]) == (False, "uncalibrated")
    fast_metrics = read_metrics(checkout / "build" / "my-check")
    monte_carlo_metrics = read_metrics(checkout / "build" / "demo")
    for key in (("CTV", "Dmean"), ("SpinalCord", "Dmean"), ("SpinalCord", "D2")):
        expected = monte_carlo_metrics[key]
        tolerance_gy = max(0.3, 0.1 * abs(expected.change)) + 2 * expected.noise
        assert fast_metrics[key].change == pytest.approx(expected.change, abs=tolerance_gy)


def test_example_comparison_shows_the_rise_of_the_cord_dose(demo_files, monkeypatch, capsys):
    monkeypatch.setattr(stfrue, "write_demo_patient", lambda directory: DemoPatient(*demo_files))
    runpy.run_path(str(ROOT / "examples" / "compare_dose_and_dvh.py"))
    assert float(re.search(r"SpinalCord D2: (\S+) Gy", capsys.readouterr().out)[1]) > 5
