"""Variants of the starter's network, each trained for 800 steps on its data and scored on the validation scans."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import Figures, run_benchmarks
from benchmarks.synthesis import starter_data
from opentps_stfrue.datasets.dataset import open_dataset
from opentps_stfrue.runtime.progress import RunContext
from opentps_stfrue.synthesis.bundle.storage import ModelBundle, load_bundle, save_bundle
from opentps_stfrue.training.config import create_training_config
from opentps_stfrue.training.evaluation import score_scan
from opentps_stfrue.training.metrics.image import SegmentedCt
from opentps_stfrue.training.prediction import predict_sample
from opentps_stfrue.workflow.research.train import train_bundle

DESIGNS = {
    "chosen": {},
    "no-neighbours": {"neighbours": False},
    "no-deformed-ct": {"guide": False},
    "no-residual": {"residual": False},
    "wet-loss": {"wet_loss": True},
    "no-lung-loss": {"lung_loss": False},
    "unetpp": {},
    "papers-protocol": {},
}
"""The changes to the network configuration for each design."""


def train_design(design: str, work_directory: Path, small: bool) -> ModelBundle:
    """Train `design` unless its model exists, and return it configured for stale priors, as in a check.

    The paper's protocol is trained on true priors and the raw CBCT.
    """
    model_directory = work_directory / "model"
    if not model_directory.exists():
        work_directory.mkdir(parents=True, exist_ok=True)
        follows_paper = design == "papers-protocol"
        network = "unetpp" if follows_paper or design == "unetpp" else "guided"
        config = create_training_config(network, None, "small", "stale", 2 if small else 800, None, None, "fp32", 0)
        config = replace(
            config,
            network_config=config.network_config.copy_with_changes(**DESIGNS[design]),
            input_config=config.input_config.copy_with_changes(
                uses_stale_priors=not follows_paper, uses_shading_correction=not follows_paper
            ),
            schedule=replace(config.schedule, patch_size=48),
        )
        dataset = open_dataset(
            starter_data.prepare_training_set(work_directory if small else starter_data.WORK_DIRECTORY, small)
        )
        checkpoint_path = work_directory / "checkpoint.safetensors"
        bundle, _ = train_bundle(design, dataset, dataset.split, config, checkpoint_path, RunContext(None, None))
        save_bundle(bundle, model_directory)
    bundle = load_bundle(model_directory)
    input_config = bundle.card.input_config.copy_with_changes(uses_stale_priors=True)
    return replace(bundle, card=bundle.card.copy_with_changes(input_config=input_config))


def score_bundle(bundle: ModelBundle, dataset_directory: Path) -> Figures:
    """Return the mean absolute error and the WET error, averaged over the scans of a prepared dataset."""
    scan_scores = [
        score_scan(
            predict_sample(bundle, bundle.card.input_config, sample).hu,
            SegmentedCt.from_hu(sample.get_hu("truth"), sample.spacing_mm),
            sample,
        )
        for _, sample in open_dataset(dataset_directory).iterate_samples()
    ]
    return {
        name: round(float(np.mean([scores[name] for scores in scan_scores])), 2) for name in ("mae_hu", "wet_error_mm")
    }


def measure_design(design: str, work_directory: Path, small: bool) -> Figures:
    validation_set = (
        starter_data.prepare_validation_set(work_directory, 1) if small else starter_data.prepare_validation_set()
    )
    return score_bundle(train_design(design, work_directory, small), validation_set)


if __name__ == "__main__":
    run_benchmarks(__doc__, {design: partial(measure_design, design) for design in DESIGNS})
