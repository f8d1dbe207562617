"""The manual's snippets and the examples run, and its references exist. `tests/gui` runs the launcher's snippet."""

import pkgutil
import re
import runpy
from functools import partial
from unittest import mock

import pytest

import opentps_stfrue as stfrue
from opentps_stfrue.workflow.demo import build_check_request
from opentps_stfrue.workflow.demo_patient import DemoPatient
from tests.manual import link_demo_checkout, read_snippets
from tests.public_data import ROOT


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    """The output of `stfrue demo`, with a plan by the fast engine and few primaries. `tests/demo` has the full one."""
    output_directory = tmp_path_factory.mktemp("demo") / "result"
    with (
        mock.patch("opentps_stfrue.workflow.demo.build_check_request", partial(build_check_request, primaries=12_000)),
        mock.patch("opentps_stfrue.workflow.demo_patient.make_plan", partial(stfrue.make_plan, engine="fast")),
    ):
        stfrue.demo(out=output_directory)
    return output_directory


@pytest.fixture
def checkout(demo_directory, tmp_path, monkeypatch):
    """The working directory, as it is after `make demo`."""
    monkeypatch.chdir(link_demo_checkout(tmp_path, demo_directory))


@pytest.fixture
def run_example(small_patient, monkeypatch, capsys):
    """A function that runs an example on the demo patient in 6 mm voxels, and returns what it prints."""
    files = DemoPatient(*(small_patient[name] for name in ("cbct", "pct", "plan", "structures")))
    monkeypatch.setattr(stfrue, "write_demo_patient", lambda directory: files)

    def run(name):
        runpy.run_path(str(ROOT / "examples" / name))
        return capsys.readouterr().out

    return run


def test_demo_writes_its_inputs_and_an_uncalibrated_report(demo_directory):
    assert "Answer: uncalibrated" in (demo_directory / "report.html").read_text(encoding="utf-8")
    record = stfrue.load_result(demo_directory).record
    assert record["command"] == "demo"
    assert all((demo_directory / record["inputs"][role]).exists() for role in ("cbct", "pct", "plan", "structures"))


def test_python_snippets_print_the_phantom_grid(checkout, capsys):
    for script in read_snippets("docs/python.md", "python"):
        exec(script, {})
    assert "[112 104  56]" in capsys.readouterr().out


@pytest.mark.parametrize("page", ["docs/fast.md", "docs/monte-carlo.md"])
def test_calculator_snippet_prints_the_prescription(checkout, capsys, page):
    (script,) = read_snippets(page, "python")
    exec(script, {})
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(60, rel=0.02)


def test_example_stock_calculator_gives_a_reduced_target_dose(run_example):
    mean_gy = float(re.search(r"Dmean (\S+) Gy", run_example("sct_in_an_opentps_script.py"))[1])
    assert 60 / 1.1 < mean_gy < 59  # Overshoot lowers the prescribed 60 Gy(RBE), and a missing RBE would lower it more.


def test_example_comparison_shows_a_higher_cord_dose(run_example):
    assert float(re.search(r"SpinalCord D2: (\S+) Gy", run_example("compare_dose_and_dvh.py"))[1]) > 0


def test_example_robustness_has_the_highest_cord_dose_on_the_lower_ct(run_example):
    lower_gy, sct_gy, upper_gy = map(float, re.findall(r"maximum (\S+) Gy", run_example("robustness_on_bound_cts.py")))
    assert lower_gy > sct_gy > upper_gy


def test_readme_links_lead_to_files():
    """MkDocs checks the links of the manual."""
    links = re.findall(r"\]\((?!https:)([^)#]+)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert links
    assert [link for link in links if not (ROOT / link).exists()] == []


def test_manual_names_only_existing_source_files_and_benchmarks():
    text = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "docs").rglob("*.md"))
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", text)
    modules = re.findall(r"\bbenchmarks(?:\.[a-z_]+)+", text)
    assert paths and modules
    assert [
        path for path in paths if not (ROOT / path).exists() and not (ROOT / "opentps_stfrue" / path).exists()
    ] == []
    assert [module for module in modules if not list(ROOT.glob(module.replace(".", "/") + "*"))] == []


def test_paper_page_equations_lead_to_functions():
    page = (ROOT / "docs" / "paper.md").read_text(encoding="utf-8")
    names = re.findall(r"`((?:synthesis|conformal|training)\.[\w.]+)`", page)
    assert len(names) > 15
    assert all(callable(pkgutil.resolve_name(f"opentps_stfrue.{name}")) for name in names)
