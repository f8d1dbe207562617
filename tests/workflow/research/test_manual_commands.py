"""The research commands that the manual lists, run as they are printed."""

import shlex
import shutil

import pytest

from opentps_stfrue.synthesis.bundle.storage import load_bundle
from tests.builders.cohort import PATIENTS, write_split_table
from tests.manual import read_snippets, write_site
from tests.programs import run_cli


def run_commands(script):
    for line in script.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "stfrue"
        process = run_cli(*arguments)
        assert process.returncode == 0, process.stderr


@pytest.mark.usefixtures("skip_preprocessing", "skip_figures")
def test_training_page_commands_give_calibrated_model_and_scores(cohort, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my-pairs").symlink_to(cohort)
    (script,) = read_snippets("docs/training.md", "sh")
    run_commands(script.replace("2000", "2 --batch 2"))
    assert load_bundle(tmp_path / "my-model").card.calibration.method == "adaptive"
    assert (tmp_path / "scores" / "summary.csv").exists()


@pytest.mark.usefixtures("skip_figures")
def test_commissioning_page_commands_calibrate_starter(prepared_cohort, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dataset = shutil.copytree(prepared_cohort, tmp_path / "my-pairs")
    write_split_table(dataset, calibration=PATIENTS[:9], test=PATIENTS[9:10], train=PATIENTS[10:])
    write_site(tmp_path, *read_snippets("docs/commissioning.md", "toml"))
    run_commands(read_snippets("docs/commissioning.md", "sh")[1])
    assert len(load_bundle(tmp_path / "my-model").card.calibration.patient_hashes) == 9
    assert "sCT,coverage," in (tmp_path / "scores" / "summary.csv").read_text()
