import shlex
import shutil

import pytest

import opentps_stfrue as stfrue
from opentps_stfrue.dose.engines.registry import ENGINES, EngineSpec
from tests.manual import read_snippets, write_site
from tests.programs import run_cli


@pytest.fixture
def skip_mcsquare_probe(monkeypatch):
    monkeypatch.setattr("opentps_stfrue.workflow.doctor._probe_mcsquare", lambda: "skipped")


def list_faults(**options):
    return [finding for finding in stfrue.doctor(**options) if not finding.ok]


def test_doctor_command_of_manual_passes(tmp_path, monkeypatch):
    write_site(tmp_path, *read_snippets("docs/commissioning.md", "toml"))
    monkeypatch.chdir(tmp_path)
    program, *arguments = shlex.split(read_snippets("docs/commissioning.md", "sh")[0], comments=True)
    process = run_cli(*arguments)
    assert (program, process.returncode) == ("stfrue", 0), process.stdout
    assert [line.split()[:2] for line in process.stdout.splitlines()] == [
        ["ok", part] for part in ("host", "manifest", "engines", "MCsquare", "site", "model", "device")
    ]


@pytest.mark.usefixtures("skip_mcsquare_probe")
def test_doctor_invalid_site_file_gives_one_fault(tmp_path):
    (tmp_path / "site.toml").write_text("scanner = 'absent'")
    assert [fault.part for fault in list_faults(site=tmp_path / "site.toml")] == ["site"]


@pytest.mark.usefixtures("skip_mcsquare_probe")
@pytest.mark.parametrize("line", ["engine = 'pencil'", "contours = 'deformable'", "segmentation = 'theirs'"])
def test_misspelt_setting_names_site_file_in_doctor_and_course(tmp_path, line):
    site_path = tmp_path / "site.toml"
    site_path.write_text(line)
    (fault,) = list_faults(site=site_path)
    assert str(site_path) in fault.text
    with pytest.raises(stfrue.InputError, match=r"site\.toml"):
        stfrue.course(tmp_path, out=tmp_path.with_name("out"), site=site_path, beam_model="generic", scanner="generic")


@pytest.mark.usefixtures("skip_mcsquare_probe")
def test_doctor_registered_engine_that_cannot_be_imported_is_a_fault(monkeypatch):
    monkeypatch.setitem(ENGINES, "broken", EngineSpec("broken", "absent_module:Engine", "Broken"))
    (fault,) = list_faults()
    assert fault.part == "engines"
    assert "absent_module" in fault.text


@pytest.mark.parametrize(
    ("target", "value", "part", "remedy"),
    [
        ("workflow.doctor.version", lambda name: "3.0.1", "host", "pip install"),
        (
            "opentps_adapter.mcsquare.runner.select_executable",
            lambda: shutil.which("false"),
            "MCsquare",
            "cache directory",
        ),
        ("synthesis.bundle.storage._CARD_FILE_NAME", "missing.json", "model", "Copy the bundle"),
    ],
)
def test_doctor_fault_has_remedy(monkeypatch, request, target, value, part, remedy):
    if part != "MCsquare":
        request.getfixturevalue("skip_mcsquare_probe")
    monkeypatch.setattr(f"opentps_stfrue.{target}", value)
    (fault,) = list_faults()
    assert fault.part == part
    assert remedy in fault.text
