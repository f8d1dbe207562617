"""`stfrue paper`: the STF-RUE paper's Table 1 and Figures 3 and 4, for any dataset."""

import json
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from threading import Event

import numpy as np

from opentps_stfrue.conformal.sample_size import require_patient_count
from opentps_stfrue.datasets.dataset import ScanDataset
from opentps_stfrue.datasets.split import Split, SplitRole, get_split_members
from opentps_stfrue.errors import InputError, parse_choice, require_at_least
from opentps_stfrue.report.figures.training import draw_example_slices, draw_prior_perturbation
from opentps_stfrue.report.paper_table import write_paper_table
from opentps_stfrue.results.directory import create_result_directory
from opentps_stfrue.results.record import create_record
from opentps_stfrue.results.work_directory import ARRAY_CACHE_NAME, open_work_directory
from opentps_stfrue.runtime.csv_writer import write_csv_records
from opentps_stfrue.runtime.progress import ProgressListener, RunContext, Step
from opentps_stfrue.settings.paths import PathLike
from opentps_stfrue.synthesis.bundle.storage import save_bundle
from opentps_stfrue.synthesis.networks.base import InputMode
from opentps_stfrue.synthesis.networks.fast_ddpm import DiffusionConfig
from opentps_stfrue.training.calibration import calibrate_bounds
from opentps_stfrue.training.checkpoint import read_completed_steps
from opentps_stfrue.training.config import TrainingConfig, create_training_config
from opentps_stfrue.training.evaluation import (
    BASELINES,
    PERTURBATION_LEVELS,
    evaluate_bundles,
    evaluate_perturbed_priors,
)
from opentps_stfrue.training.metrics.aggregation import ScoreRow, average_by_patient, summarise_patients
from opentps_stfrue.training.trainer import create_accelerator
from opentps_stfrue.workflow.research.dataset_loading import describe_cbct_origin, load_dataset, require_test_patients
from opentps_stfrue.workflow.research.evaluate import EvaluateResult
from opentps_stfrue.workflow.research.runtime_estimate import ModelTimings, measure_model_timings
from opentps_stfrue.workflow.research.train import choose_split, train_bundle, write_curves

_METHODS_BY_NETWORK = {
    "unetpp": ("pw-scp", "pw-scp-adj", "adaptive"),
    "fast-ddpm": ("pw-crc", "pw-crc-adj", "adaptive"),
}
_PRIOR_SOURCES = {"truth": ("truth",), "stale": ("stale",), "both": ("truth", "stale")}


@dataclass(frozen=True)
class _Experiment:
    """What all models of one call share. `work_directory` keeps each finished model across interruptions."""

    dataset: ScanDataset
    split: Split
    alpha: float
    slice_count: int | None
    work_directory: Path

    def select_role(self, role: SplitRole) -> ScanDataset:
        return self.dataset.select_patients(get_split_members(self.split, role))

    def get_scores_path(self, model_name: str) -> Path:
        """Return the path of a model's scores, which are written last and so mark the model as finished."""
        return self.work_directory / f"{model_name}.json"

    def get_checkpoint_path(self, model_name: str) -> Path:
        return self.work_directory / f"{model_name}.safetensors"

    def get_example_path(self, model_name: str) -> Path:
        return self.work_directory / f"{model_name}.npz"


def reproduce_paper(
    dataset: PathLike,
    *,
    out: PathLike,
    preset: str = "small",
    priors: str = "both",
    steps: int | None = None,
    batch: int | None = None,
    crop: int | None = None,
    slices: int | None = None,
    samples: int | None = None,
    deform: bool = False,
    alpha: float = 0.1,
    seed: int = 0,
    announce: Callable[[float], None] | None = None,
    progress: ProgressListener | None = None,
    cancel: Event | None = None,
) -> EvaluateResult:
    """Train, calibrate and evaluate both of the paper's networks on each of its three inputs.

    After an interruption, the same call continues.

    Args:
        dataset: A directory of patients, SynthRAD, Pancreatic-CT-CBCT-SEG, or a prepared dataset.
        out: A new or empty output directory.
        preset: The network size and schedule: "small" for a CPU, or "paper".
        priors: "truth" (the paper's protocol), "stale" (from the planning CT), or "both".
        steps: The number of training steps. The default is the preset's.
        batch: The number of slices in a step, over all processes. The default is the preset's.
        crop: The side of the central square to train and evaluate on, in pixels. The default is the preset's.
        slices: The number of evenly spread slices to use of each scan. The default is all.
        samples: The number of diffusion samples. The default is the preset's.
        deform: Whether each CT is deformed to its CBCT, for pairs that were scanned on different days.
        alpha: The fraction of voxels that the bounds may miss.
        seed: The seed of every random choice.
        announce: Called before the work starts, with the estimated run time in seconds.
        progress: Called with the name of a step and its completed fraction, from 0 to 1.
        cancel: An event that stops the call when it is set.

    Returns:
        The scores of each model and patient, and their summary.

    Raises:
        InputError: An input or an option cannot be used.
        Cancelled: `cancel` was set.
    """
    run = RunContext(progress, cancel)
    require_at_least(1, slices=slices, samples=samples)
    if create_accelerator().num_processes > 1:
        raise InputError("stfrue paper runs in one process. Start it without a launcher.")
    scans = load_dataset(dataset, deform, out, run)
    prior_sources = _PRIOR_SOURCES[parse_choice("priors", priors, _PRIOR_SOURCES)]
    configs = _create_configs(preset, prior_sources, steps, batch, crop, samples, seed)
    split = choose_split(scans, alpha, seed, None, run)
    require_patient_count(len(get_split_members(split, SplitRole.CALIBRATION)), alpha, scans.directory)
    require_test_patients(scans.select_patients(get_split_members(split, SplitRole.TEST)))
    settings = {
        "preset": preset,
        "priors": priors,
        "steps": steps,
        "batch": batch,
        "crop": crop,
        "slices": slices,
        "samples": samples,
        "deform": deform,
        "alpha": alpha,
    }

    with open_work_directory(out, settings | {"seed": seed, "dataset": scans.compute_fingerprint()}) as work_directory:
        experiment = _Experiment(scans, split, alpha, slices, work_directory)
        pending_configs = {name: configs[name] for name in configs if not experiment.get_scores_path(name).exists()}
        with run.track_step(Step.ESTIMATE):
            expected_s = _estimate_runtime_s(experiment, pending_configs)
        if announce:
            announce(expected_s)
        with run.track_step(Step.PREPARE) as report_progress:
            cached_scans = scans.cache_samples(work_directory / ARRAY_CACHE_NAME, report_progress, with_guide=True)
        experiment = replace(experiment, dataset=cached_scans)
        for name, config in pending_configs.items():
            _run_model(name, config, experiment, run, include_baselines=name == next(iter(configs)))

        patient_counts = {role.value: len(get_split_members(split, role)) for role in dict.fromkeys(split.values())}
        record = create_record(
            "paper",
            run,
            inputs={"dataset": str(dataset)},
            settings=settings,
            seed=seed,
            patients=patient_counts,
            cbct=describe_cbct_origin(scans),
            expected_s=round(expected_s),
        )
        caption = f"{patient_counts[SplitRole.TEST]} test patients. CBCT: {record['cbct']}."
        with create_result_directory(out, record) as directory, run.track_step(Step.WRITE):
            patient_rows, summary_rows = _write_tables(directory, configs, experiment, caption)
            _draw_examples(directory / "figure3.png", configs, experiment, caption)
            shutil.copytree(work_directory / "models", directory / "models")
    return EvaluateResult(patient_rows, summary_rows, record)


def _create_configs(
    preset: str,
    prior_sources: Sequence[str],
    steps: int | None,
    batch: int | None,
    crop: int | None,
    samples: int | None,
    seed: int,
) -> dict[str, TrainingConfig]:
    """Return each model's configuration by its name. A model that sees only the CBCT serves both kinds of prior."""
    configs = {}
    for network, priors, input_mode in product(_METHODS_BY_NETWORK, prior_sources, InputMode):
        config = create_training_config(network, input_mode, preset, priors, steps, batch, crop, "auto", seed)
        if samples and isinstance(config.network_config, DiffusionConfig):
            config = replace(config, network_config=config.network_config.copy_with_changes(sample_count=samples))
        configs["_".join(_get_labels(config).values())] = config
    return configs


def _get_labels(config: TrainingConfig) -> dict[str, str]:
    """Return the table columns that identify a model."""
    input_mode = config.input_config.input_mode
    priors = "stale" if config.input_config.uses_stale_priors else "truth"
    return {
        "network": config.network_config.network,
        "inputs": input_mode.value,
        "priors": "none" if input_mode == InputMode.CBCT else priors,
    }


def _run_model(
    name: str, config: TrainingConfig, experiment: _Experiment, run: RunContext, include_baselines: bool
) -> None:
    """Train, calibrate and evaluate one model, and write its bundle, example slice and scores to the work directory."""

    def report_model_progress(step: str, completed_fraction: float) -> None:
        if run.progress:
            run.progress(f"{step} {name}", completed_fraction)

    model_run = replace(run, progress=report_model_progress)
    checkpoint_path = experiment.get_checkpoint_path(name)
    crop_size = config.input_config.crop_size
    slice_count = experiment.slice_count
    network = config.network_config.network
    calibration_set = experiment.select_role(SplitRole.CALIBRATION)
    test_set = experiment.select_role(SplitRole.TEST)

    bundle, training = train_bundle(name, experiment.dataset, experiment.split, config, checkpoint_path, model_run)
    with model_run.track_step(Step.CALIBRATE) as report_progress:
        methods = _METHODS_BY_NETWORK[network]
        bundles = calibrate_bounds(
            bundle, calibration_set, methods, experiment.alpha, crop_size, slice_count, report_progress
        )
    with model_run.track_step(Step.EVALUATE) as report_progress:
        evaluation = evaluate_bundles(bundles, test_set, crop_size, slice_count, include_baselines, report_progress)
        perturbation_scores = (
            evaluate_perturbed_priors(bundle, test_set, crop_size, slice_count, config.seed, report_progress)
            if network == "unetpp"
            else []
        )

    model_directory = experiment.work_directory / "models" / name
    save_bundle(bundle, model_directory)
    write_curves(training.curve, model_directory)
    np.savez(experiment.get_example_path(name), allow_pickle=False, **evaluation.examples[0])
    partial_path = experiment.work_directory / "scores.partial"
    partial_path.write_text(json.dumps({"table": evaluation.scored_scans, "levels": perturbation_scores}))
    partial_path.replace(experiment.get_scores_path(name))
    checkpoint_path.unlink()


def _estimate_runtime_s(experiment: _Experiment, configs: dict[str, TrainingConfig]) -> float:
    """Estimate the seconds that preparing the dataset and running `configs` will take, from timings on two scans."""
    start = time.perf_counter()
    training_scan, test_scan = (
        replace(experiment.dataset, entries=experiment.select_role(role).entries[:1]).cache_samples(
            experiment.work_directory / ARRAY_CACHE_NAME, with_guide=True
        )
        for role in (SplitRole.TRAIN, SplitRole.TEST)
    )
    total_s = (time.perf_counter() - start) / 2 * (len(experiment.dataset.entries) - 2)
    calibration_count = len(experiment.select_role(SplitRole.CALIBRATION).entries)
    test_count = len(experiment.select_role(SplitRole.TEST).entries)
    timings_by_network: dict[str, ModelTimings] = {}
    for name, config in configs.items():
        network = config.network_config.network
        if network not in timings_by_network:
            timings_by_network[network] = measure_model_timings(
                config, training_scan, test_scan, experiment.slice_count
            )
        timings = timings_by_network[network]
        step_count = config.schedule.step_count - read_completed_steps(experiment.get_checkpoint_path(name))
        perturbation_count = len(PERTURBATION_LEVELS) if network == "unetpp" else 0
        prediction_count = calibration_count + test_count * (1 + perturbation_count)
        total_s += (
            timings.step_s * step_count + timings.prediction_s * prediction_count + timings.scoring_s * test_count
        )
    return total_s


def _write_tables(
    directory: Path, configs: dict[str, TrainingConfig], experiment: _Experiment, caption: str
) -> tuple[list[ScoreRow], list[ScoreRow]]:
    """Write Table 1, Figure 4 and their CSV files, and return the rows of the patients and of the summary."""
    patient_rows = []
    summary_rows = []
    perturbation_rows = []
    for name, config in configs.items():
        scores = json.loads(experiment.get_scores_path(name).read_bytes())
        model_rows = average_by_patient(scores["table"], experiment.alpha)
        level_rows = average_by_patient(scores["levels"], experiment.alpha)
        patient_rows += _label_rows(model_rows, config)
        summary_rows += _label_rows(summarise_patients(model_rows, experiment.alpha), config)
        for row in _label_rows(summarise_patients(level_rows, experiment.alpha), config):
            perturbation_rows.append({"level" if key == "image" else key: value for key, value in row.items()})
    write_csv_records(directory / "patients.csv", patient_rows)
    write_csv_records(directory / "summary.csv", summary_rows)
    write_csv_records(directory / "figure4.csv", perturbation_rows)
    write_paper_table(summary_rows, caption, directory)
    draw_prior_perturbation(perturbation_rows, caption, directory / "figure4.png")
    return patient_rows, summary_rows


def _label_rows(rows: list[ScoreRow], config: TrainingConfig) -> list[ScoreRow]:
    """Prepend the model's labels to each row. A baseline image belongs to no model, and gets empty labels."""
    labels = _get_labels(config)
    return [(dict.fromkeys(labels, "") if row["image"] in BASELINES else labels) | row for row in rows]


def _draw_examples(path: Path, configs: dict[str, TrainingConfig], experiment: _Experiment, caption: str) -> None:
    """Draw Figure 3: one slice with its bounds, for each model that sees both the CBCT and the priors."""
    examples = []
    for name, config in configs.items():
        labels = _get_labels(config)
        if labels["inputs"] == "cbct+seg":
            title = f"{labels['network']}\n{labels['priors']} priors"
            with np.load(experiment.get_example_path(name)) as example:
                examples.append((title, _METHODS_BY_NETWORK[labels["network"]][1:], dict(example)))
    draw_example_slices(examples, caption, path)
