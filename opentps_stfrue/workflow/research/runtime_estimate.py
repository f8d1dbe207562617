"""Estimating how long a model takes to train and evaluate on this computer, from a few seconds of measurement."""

import time
from dataclasses import dataclass, replace

from opentps_stfrue.datasets.dataset import ScanDataset
from opentps_stfrue.datasets.split import SplitRole
from opentps_stfrue.runtime.progress import RunContext
from opentps_stfrue.synthesis.bundle.storage import ModelBundle
from opentps_stfrue.synthesis.networks.base import select_device
from opentps_stfrue.synthesis.networks.fast_ddpm import DiffusionConfig
from opentps_stfrue.training.config import TrainingConfig
from opentps_stfrue.training.evaluation import score_scan
from opentps_stfrue.training.metrics.image import SegmentedCt
from opentps_stfrue.training.prediction import predict_sample
from opentps_stfrue.workflow.research.train import train_bundle


@dataclass(frozen=True)
class ModelTimings:
    """The seconds for one training step, for predicting one scan, and for scoring one scan."""

    step_s: float
    prediction_s: float
    scoring_s: float


def measure_model_timings(
    config: TrainingConfig, training_dataset: ScanDataset, test_dataset: ScanDataset, slice_count: int | None
) -> ModelTimings:
    """Time a few small steps and slices, and scale the times to `config`. Each dataset holds one prepared scan."""
    schedule = config.schedule
    micro_batch_size = min(schedule.micro_batch_size, schedule.batch_size)
    split = {training_dataset.patients[0]: SplitRole.TRAIN}
    timed_step_count = min(schedule.step_count, max(micro_batch_size // 2, 1))
    for step_count in (1, timed_step_count):  # The first run warms up.
        short_config = replace(config, schedule=replace(schedule, step_count=step_count, batch_size=micro_batch_size))
        bundle, training = train_bundle("estimate", training_dataset, split, short_config, None, RunContext())
    step_s = training.training_s / timed_step_count * schedule.batch_size / micro_batch_size

    prediction_multiplier = 1.0
    if isinstance(config.network_config, DiffusionConfig):
        diffusion = config.network_config
        sampling_step_count = min(diffusion.sampling_step_count, micro_batch_size)
        prediction_multiplier = diffusion.sampling_step_count / sampling_step_count * diffusion.sample_count
        short_diffusion = diffusion.copy_with_changes(sample_count=1, sampling_step_count=sampling_step_count)
        network = short_diffusion.build_network(config.input_config.input_mode)
        bundle = ModelBundle(bundle.card, network.to(select_device()).eval())

    sample = test_dataset.load_sample(test_dataset.entries[0]).extract_region(
        config.input_config.crop_size, slice_count
    )
    timed_sample = sample.extract_region(slice_count=micro_batch_size)
    start = time.perf_counter()
    predict_sample(bundle, config.input_config, timed_sample)
    slice_s = (time.perf_counter() - start) * prediction_multiplier / len(timed_sample.stack)
    start = time.perf_counter()
    score_scan(sample.get_hu("cbct"), SegmentedCt.from_hu(sample.get_hu("truth"), sample.spacing_mm), sample)
    return ModelTimings(step_s, slice_s * len(sample.stack), time.perf_counter() - start)
