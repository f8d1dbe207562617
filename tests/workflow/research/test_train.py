"""`stfrue train`: learning, resuming, fine-tuning, and training on a server."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
from threading import Event

import pytest
import torch
from safetensors.torch import load_file

import opentps_stfrue as stfrue
from opentps_stfrue.synthesis.bundle.storage import load_bundle
from tests.builders.cohort import PATIENTS, copy_patients, write_split_table
from tests.command_outputs import STORED
from tests.programs import format_cli_options

TWO_STEPS = {"steps": 2, "batch": 2, "crop": 32}
RESUMABLE_RUN = {"steps": 23, "batch": 1, "crop": 16}
INTERRUPTION_PROGRESS = 0.85
"""The progress of `RESUMABLE_RUN` first exceeds this just after the checkpoint at step 20."""
DISTRIBUTED_RUN = {"network": "fast-ddpm", "steps": 5, "batch": 4, "crop": 16, "precision": "fp32"}

# One script serves three tests, because importing torch takes longer than the work. For that reason too, torchrun's
# launcher forks its two processes.
SERVER_SCRIPT = f"""
import os, signal, sys
sys.modules.update(dict.fromkeys(["opentps", "SimpleITK", "PyQt5", "pydicom", "numba"]))
import torch._dynamo
from torch.distributed.launcher import LaunchConfig, elastic_launch
import opentps_stfrue as stfrue
import opentps_stfrue.workflow.research.train
from opentps_stfrue.cli import main

def run_train_command():
    sys.argv = ["stfrue", "train", dataset, "--out", "distributed/model", *{format_cli_options(DISTRIBUTED_RUN)}]
    try:
        main()
    except SystemExit as error:
        assert not error.code

def kill_after_checkpoint(step, progress):
    if step == "train" and progress > {INTERRUPTION_PROGRESS}:
        os.kill(os.getpid(), signal.SIGKILL)

dataset = sys.argv[1]
loopback = dict(rdzv_backend="c10d", rdzv_endpoint="127.0.0.1:0", local_addr="127.0.0.1", run_id="test")
elastic_launch(LaunchConfig(1, 1, 2, start_method="fork", max_restarts=0, **loopback), run_train_command)()
stfrue.train(dataset, out="trained", **{RESUMABLE_RUN})
stfrue.calibrate("trained", dataset, out="model", slices=2)
stfrue.evaluate("model", dataset, out="scores")
stfrue.train(dataset, out="killed", progress=kill_after_checkpoint, **{RESUMABLE_RUN})
"""


def read_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def assert_resumes_exactly(dataset, directory, **options):
    """Assert that a run that is cancelled and resumed gives the weights of an uninterrupted run."""
    options |= RESUMABLE_RUN
    cancel = Event()

    def cancel_after_checkpoint(step, progress):
        if step == "train" and progress > INTERRUPTION_PROGRESS:
            cancel.set()

    stfrue.train(dataset, out=directory / "uninterrupted", **options)
    with pytest.raises(stfrue.Cancelled):
        stfrue.train(dataset, out=directory / "resumed", **options, progress=cancel_after_checkpoint, cancel=cancel)
    assert stfrue.train(dataset, out=directory / "resumed", **options).record["resumed_at_step"] == 20
    weights, expected = (load_file(directory / name / "weights.safetensors") for name in ("resumed", "uninterrupted"))
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def server_directory(create_once, prepared_cohort):
    """The working directory of a process that has run `SERVER_SCRIPT`, up to its SIGKILL."""

    def run_script(directory):
        command = [sys.executable, "-c", SERVER_SCRIPT, prepared_cohort]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=600)
        assert process.returncode == -signal.SIGKILL, process.stderr
        return directory

    return create_once("server", run_script)


@pytest.mark.usefixtures("skip_figures")
@pytest.mark.parametrize("network", ["unetpp", "guided"])
def test_train_lowers_validation_error(prepared_cohort, tmp_path, network):
    """Each scan has other scanner settings, and a network would only memorise the three of a random split."""
    dataset = shutil.copytree(prepared_cohort, tmp_path / "dataset")
    write_split_table(dataset, train=PATIENTS[:10], validation=PATIENTS[10:])
    model = stfrue.train(dataset, out=tmp_path / "model", network=network, steps=40, batch=4, crop=24).folder
    errors_hu = [float(row["validation_mae_hu"]) for row in read_rows(model / "curves.csv")]
    assert errors_hu[-1] < errors_hu[0]


def test_train_records_split_draws_curves_and_removes_work_directory(trained_model):
    patient_counts = json.loads((trained_model / "result.json").read_text())["patients"]
    assert patient_counts == {"train": 3, "validation": 1, "calibration": 9, "test": 1}
    assert (trained_model / "curves.png").exists()
    assert not trained_model.with_name("trained.unfinished").exists()


@pytest.mark.usefixtures("skip_figures")
def test_train_guided_network_resumes_exactly(prepared_cohort, tmp_path):
    assert_resumes_exactly(prepared_cohort, tmp_path, network="guided")


@pytest.mark.usefixtures("skip_figures")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_train_diffusion_with_moving_average_and_loss_scale_resumes_exactly(
    prepared_cohort, shrink_diffusion_preset, tmp_path, precision
):
    shrink_diffusion_preset(ema_decay=0.9, channels=(8,))
    assert_resumes_exactly(prepared_cohort, tmp_path, network="fast-ddpm", precision=precision)


def test_research_commands_run_without_opentps_simpleitk_and_qt(server_directory):
    assert "coverage" in {row["metric"] for row in read_rows(server_directory / "scores" / "summary.csv")}


@pytest.mark.usefixtures("skip_figures")
def test_train_killed_process_resumes_exactly_and_only_with_same_options(server_directory, prepared_cohort):
    output_directory = server_directory / "killed"
    assert not output_directory.exists()
    with pytest.raises(stfrue.InputError, match="unfinished run that differs in its steps"):
        stfrue.train(prepared_cohort, out=output_directory, **RESUMABLE_RUN | {"steps": 24})
    assert stfrue.train(prepared_cohort, out=output_directory, **RESUMABLE_RUN).record["resumed_at_step"] == 20
    for name in ("weights.safetensors", "curves.csv"):
        assert (output_directory / name).read_bytes() == (server_directory / "trained" / name).read_bytes()


@pytest.mark.usefixtures("skip_figures")
def test_train_after_removal_of_invalid_patient_reuses_cached_scans(cohort, tmp_path, monkeypatch):
    monkeypatch.setattr("opentps_stfrue.results.work_directory._MIN_RETAINED_WORK_S", 0)
    dataset = copy_patients(cohort, PATIENTS[:2], tmp_path / "dataset")
    (dataset / "split.csv").write_text("Patient ID,split\np00,train\np01,train\n")
    (dataset / "p01" / "ct.nii.gz").write_bytes(b"")
    with pytest.raises(stfrue.InputError, match="p01"):
        stfrue.train(dataset, out=tmp_path / "model", **TWO_STEPS)
    shutil.rmtree(dataset / "p01")
    monkeypatch.delattr("opentps_stfrue.datasets.preprocessing.preprocess_entry")
    assert stfrue.train(dataset, out=tmp_path / "model", **TWO_STEPS).record["patients"]["train"] == 1


@pytest.mark.usefixtures("skip_figures")
def test_train_mixed_precision_loss_is_close_to_full_precision_but_differs(prepared_cohort, tmp_path):
    fp32_loss, bf16_loss = (
        stfrue.train(prepared_cohort, out=tmp_path / name, precision=name, **TWO_STEPS).record["last"]["training_loss"]
        for name in ("fp32", "bf16")
    )
    assert bf16_loss != fp32_loss
    assert bf16_loss == pytest.approx(fp32_loss, rel=0.1)


@pytest.mark.usefixtures("skip_figures")
def test_train_two_processes_match_one_process(server_directory, prepared_cohort, tmp_path):
    """The diffusion network has no batch statistics, so a batch that is divided gives the same gradient."""
    expected_record = stfrue.train(prepared_cohort, out=tmp_path / "model", **DISTRIBUTED_RUN).record
    record = json.loads((server_directory / "distributed" / "model" / "result.json").read_text())
    assert record["settings"]["processes"] == 2
    assert record["last"] == pytest.approx(expected_record["last"], rel=1e-3)
    assert [path.name for path in (server_directory / "distributed").iterdir()] == ["model"]


@pytest.mark.usefixtures("skip_figures")
@pytest.mark.parametrize("model", ["starter", STORED / "bundle-1"])
def test_train_fine_tuning_starts_from_parent_and_keeps_its_patients(prepared_cohort, tmp_path, model):
    parent = load_bundle(model)
    tuned = load_bundle(stfrue.train(prepared_cohort, out=tmp_path / "tuned", fine_tune=model, **TWO_STEPS).folder)
    tuned_parameters = dict(tuned.network.named_parameters())
    changes = [(tuned_parameters[name] - value).abs().max() for name, value in parent.network.named_parameters()]
    assert 0 < max(changes) < 0.01
    assert set(parent.card.training_hashes) < set(tuned.card.training_hashes)
    assert tuned.card.calibration is None
    assert model == "starter" or tuned.card.network_config.has_quantile_head


@pytest.mark.usefixtures("skip_figures")
def test_train_image_files_without_planning_cts_follow_supplied_split(cohort, tmp_path):
    dataset = copy_patients(cohort, PATIENTS[:3], tmp_path / "dataset", excluded_files=["pct.*"])
    write_split_table(dataset, train=["p01"], test=["p00", "p02"])
    result = stfrue.train(dataset, out=tmp_path / "model", **TWO_STEPS)
    assert result.record["patients"] == {"train": 1, "validation": 0, "calibration": 0, "test": 2}
    assert not any("p01" in path.read_text() for path in result.folder.iterdir() if path.suffix in (".json", ".csv"))
    assert not load_bundle(result.folder).card.input_config.uses_shading_correction
    rows = stfrue.evaluate(result.folder, dataset).patients
    expected = [(patient, image) for patient in ("p00", "p02") for image in ("sCT", "raw CBCT")]
    assert [(row["patient"], row["image"]) for row in rows] == expected


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"network": "gan"}, "unetpp, guided or fast-ddpm"),
        ({"steps": 0}, "`steps` is 0"),
        ({"alpha": 0.05}, "at least 21"),
        ({"alpha": 10}, "`alpha` is 10"),
        ({"fine_tune": "starter", "network": "fast-ddpm"}, "fine-tuning keeps"),
    ],
)
def test_train_invalid_option_raises_and_leaves_no_output(prepared_cohort, tmp_path, options, expected_message):
    with pytest.raises(stfrue.InputError, match=expected_message):
        stfrue.train(prepared_cohort, out=tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []
