"""Training and calibration at the paper's image size, on a phantom at 416² with noise for its CBCT."""

import time
from pathlib import Path

import torch

from benchmarks.measure import Figures, run_benchmarks, run_command
from opentps_stfrue.synthesis.bundle.storage import load_bundle
from tests.builders.phantom_dataset import write_phantom_dataset


def measure_calibration_memory(work_directory: Path, small: bool) -> Figures:
    """Calibrate 200 patients. One has the 204 slices of the paper's longest scans, and the others have two."""
    patient_count, longest_slice_count = (12, 8) if small else (200, 204)
    patients = {
        f"p{index:03}": ("calibration", longest_slice_count if index == patient_count - 2 else 2)
        for index in range(patient_count)
    }
    dataset = write_phantom_dataset(work_directory / "dataset", patients | {"training": ("train", 2)})
    model = work_directory / "model"
    run_command("train", model, dataset, "--steps", 1, "--batch", 2)
    figures = {}
    for method in ["pw-scp-adj"] if small else ["pw-scp-adj", "adaptive"]:
        record = run_command("calibrate", work_directory / method, model, dataset, "--method", method)
        figures[method] = {key: record[key] for key in ("peak_gb", "wall_s")}
    return figures


def measure_paper_networks(work_directory: Path, small: bool) -> Figures:
    """Train each of the paper's networks for one step on one slice, and predict one slice with one diffusion sample."""
    image_size = 64 if small else 416
    dataset = write_phantom_dataset(work_directory / "dataset", {"training": ("train", 2)}, image_size)
    figures = {}
    for name in ("unetpp", "fast-ddpm"):
        options = ["--network", name, "--preset", "paper", "--steps", 1, "--batch", 1, "--crop", image_size]
        record = run_command("train", work_directory / name, dataset, *options)
        bundle = load_bundle(work_directory / name)
        network = bundle.network
        if name == "fast-ddpm":
            config = bundle.card.network_config
            step_count = 2 if small else config.sampling_step_count
            network = config.copy_with_changes(sample_count=1, sampling_step_count=step_count).build_network("cbct+seg")
            network.eval().load_state_dict(bundle.network.state_dict())
        start = time.perf_counter()
        with torch.inference_mode():
            prediction = network.cpu().predict(torch.zeros(1, 3, image_size, image_size), [0])[0, 0]
        figures[name] = {
            "million_parameters": round(sum(weights.numel() for weights in network.parameters()) / 1e6, 1),
            "loss": record["last"]["training_loss"],
            "step_s": record["step_s"],
            "peak_gb": record["peak_gb"],
            "loading_share": record["loading_share"],
            "slice_s": round(time.perf_counter() - start, 1),
            "finite_pixels": int(prediction.isfinite().sum()),
        }
    return figures


def measure_loading(work_directory: Path, small: bool) -> Figures:
    """Return the fraction of a step that loads data, for the small networks, whose steps are the shortest."""
    patients = {f"p{index}": ("train", 4 if small else 40) for index in range(2 if small else 10)}
    dataset = write_phantom_dataset(work_directory / "dataset", patients)
    figures = {}
    for name in ["unetpp"] if small else ["unetpp", "fast-ddpm"]:
        record = run_command("train", work_directory / name, dataset, "--network", name, "--steps", 2 if small else 60)
        figures[name] = {key: record[key] for key in ("step_s", "loading_share")}
    return figures


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {
            "calibration-memory": measure_calibration_memory,
            "paper-networks": measure_paper_networks,
            "loading": measure_loading,
        },
    )
