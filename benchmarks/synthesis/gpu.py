"""The networks on a GPU beside the CPU of the same machine. Neither OpenTPS nor the test data is needed."""

import time
from pathlib import Path

import numpy as np
import torch

import opentps_stfrue as stfrue
from benchmarks.measure import Figures, run_benchmarks
from opentps_stfrue.datasets.dataset import open_dataset
from opentps_stfrue.synthesis.bundle.storage import load_bundle
from opentps_stfrue.synthesis.networks.inference import predict_volume
from opentps_stfrue.training.presets import PRESETS
from tests.builders.phantom_dataset import write_phantom_dataset

_TIMED_STEP_COUNTS = {"small": 300, "gpu": 200, "paper": 12}


def _write_dataset(work_directory: Path, small: bool) -> Path:
    patients = {"training": ("train", 4 if small else 40), "validation": ("validation", 1)}
    return write_phantom_dataset(work_directory / "dataset", patients, 64 if small else 416)


def measure_inference(work_directory: Path, small: bool) -> Figures:
    """Return the seconds for a slice of 416², after one slice to warm up. The paper's networks have random weights."""
    dataset = open_dataset(_write_dataset(work_directory, small))
    sample = next(sample for entry, sample in dataset.iterate_samples() if entry.patient == "training")
    cbct_hu = sample.get_hu("cbct")
    fov = sample.get_mask("fov")
    priors = (sample.get_mask("stale_body"), sample.get_mask("stale_bone"))
    channels = [cbct_hu, *priors, cbct_hu, cbct_hu, fov, sample.get_hu("planning"), fov]
    diffusion = PRESETS["fast-ddpm"]["paper"].network_config.copy_with_changes(sample_count=1, sampling_step_count=2)
    networks_and_slice_counts = {
        "starter": (load_bundle("starter").network, 40),
        "unetpp": (PRESETS["unetpp"]["paper"].network_config.build_network("cbct+seg"), 8),
        "fast-ddpm, one sample of two steps": (diffusion.build_network("cbct+seg"), 1),
    }
    figures: Figures = {"gpu": torch.cuda.get_device_name(), "cpu_threads": torch.get_num_threads()}
    for name, (network, slice_count) in networks_and_slice_counts.items():
        figures[name] = {}
        sct_hu = {}
        for device in ("cuda", "cpu"):
            network.eval().to(device, memory_format=torch.channels_last)
            predict_volume(network, [channel[:1] for channel in channels])
            start = time.perf_counter()
            sct_hu[device] = predict_volume(network, [channel[:slice_count] for channel in channels])[0]
            figures[name][f"{device}_s"] = round((time.perf_counter() - start) / len(sct_hu[device]), 4)
        difference_hu = np.abs(sct_hu["cuda"] - sct_hu["cpu"])
        figures[name]["mean_hu"] = round(float(difference_hu.mean()), 4)
        figures[name]["worst_hu"] = round(float(difference_hu.max()), 2)
    return figures


def measure_training(work_directory: Path, small: bool) -> Figures:
    """Train each preset of each network for enough steps to time them."""
    figures: Figures = {"gpu": torch.cuda.get_device_name()}
    for network, presets in PRESETS.items():
        for preset in presets:
            figures[f"{network}-{preset}"] = _measure_preset(work_directory, small, network, preset)
    return figures


def _measure_preset(work_directory: Path, small: bool, network: str, preset: str) -> Figures:
    """`step_s` is the median over the second half of the run, which leaves out the start-up and the validation."""
    step_times: list[float] = []

    def record_time(step: str, completed_fraction: float) -> None:
        if step == "train" and 0.5 <= completed_fraction < 1:
            step_times.append(time.perf_counter())

    torch.cuda.reset_peak_memory_stats()
    record = stfrue.train(
        _write_dataset(work_directory, small),
        out=work_directory / f"{network}-{preset}",
        network=network,
        preset=preset,
        steps=4 if small else _TIMED_STEP_COUNTS[preset],
        progress=record_time,
    ).record
    step_s = float(np.median(np.diff(step_times)))
    return {
        "steps": record["settings"]["steps"],
        "train_s": record["timings_s"]["train"],
        "step_s": round(step_s, 4),
        "whole_preset_h": round(step_s * PRESETS[network][preset].schedule.step_count / 3600, 2),
        "loading_share": record["loading_share"],
        "gpu_gb": round(torch.cuda.max_memory_allocated() / 1e9, 1),
        "validation_mae_hu": round(record["last"]["validation_mae_hu"], 1),
    }


if __name__ == "__main__":
    run_benchmarks(__doc__, {"gpu-inference": measure_inference, "gpu-training": measure_training})
