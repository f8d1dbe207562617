"""Training, calibration and inference on a CUDA device. These tests need no OpenTPS, and so run on a GPU server."""

import csv
from threading import Event

import numpy as np
import pytest
import torch

import opentps_stfrue as stfrue
from benchmarks.synthesis import gpu
from opentps_stfrue.synthesis.bundle.storage import load_bundle
from opentps_stfrue.synthesis.networks.inference import predict_volume
from opentps_stfrue.training.presets import PRESETS
from tests.builders.phantom_dataset import write_phantom_dataset

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    splits = ["train", "validation", "test", *["calibration"] * 3]
    patients = {f"p{index}": (split, 6) for index, split in enumerate(splits)}
    return write_phantom_dataset(tmp_path_factory.mktemp("gpu") / "data", patients, 64)


def test_inference_benchmark_gives_the_cpu_sct_on_the_gpu(tmp_path):
    figures = gpu.measure_inference(tmp_path, small=True)
    differences_hu = [network["mean_hu"] for network in figures.values() if isinstance(network, dict)]
    assert len(differences_hu) == 3
    assert max(differences_hu) < 1


@pytest.mark.parametrize("network_name", PRESETS)
def test_predict_volume_on_gpu_equals_cpu(network_name):
    config = PRESETS[network_name]["small"].network_config
    if network_name == "fast-ddpm":
        config = config.copy_with_changes(sampling_step_count=4, sample_count=3)
    network = config.build_network("cbct+seg").eval()
    hu = np.random.default_rng(0).normal(0, 200, (3, 21, 30))
    fov = np.ones(hu.shape, bool)
    channels = [hu, hu > -100, hu > 200, hu, hu, fov, hu + 10, fov]
    assert np.abs(predict_volume(network, channels) - predict_volume(network.cuda(), channels)).mean() < 1


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("network", PRESETS)
def test_train_after_cancel_resumes_and_lowers_the_loss(dataset, tmp_path, network, precision):
    options = {"out": tmp_path / "model", "network": network, "precision": precision, "steps": 80}
    cancel = Event()

    def cancel_after_first_checkpoint(step, completed_fraction):
        if "train" in step and completed_fraction > 0.3:
            cancel.set()

    with pytest.raises(stfrue.Cancelled):
        stfrue.train(dataset, **options, cancel=cancel, progress=cancel_after_first_checkpoint)
    assert stfrue.train(dataset, **options).record["resumed_at_step"] == 20
    with (tmp_path / "model" / "curves.csv").open() as file:
        losses = [float(row["training_loss"]) for row in csv.DictReader(file)]
    assert losses[-1] < losses[0]


def test_calibrate_and_evaluate_on_gpu_reach_the_coverage(dataset, tmp_path):
    trained = stfrue.train(dataset, out=tmp_path / "model", network="guided", steps=80).folder
    calibrated = stfrue.calibrate(trained, dataset, out=tmp_path / "calibrated", alpha=0.3, dose=False).folder
    assert next(load_bundle(calibrated).network.parameters()).device == torch.device("cuda", 0)
    summary = stfrue.evaluate(calibrated, dataset).summary
    assert next(row["mean"] for row in summary if (row["image"], row["metric"]) == ("sCT", "coverage")) >= 0.7
