"""`stfrue train`: training a network that converts a CBCT to a synthetic CT."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event

from opentps_stfrue.conformal.sample_size import compute_min_patient_count
from opentps_stfrue.datasets.dataset import ScanDataset, get_patient_hashes
from opentps_stfrue.datasets.split import Split, SplitRole, add_validation_patients, draw_split, get_split_members
from opentps_stfrue.errors import InputError
from opentps_stfrue.report.figures.training import draw_training_curves
from opentps_stfrue.results.directory import Written, create_result_directory
from opentps_stfrue.results.model_section import create_model_section
from opentps_stfrue.results.record import create_record
from opentps_stfrue.results.work_directory import get_work_directory, open_work_directory
from opentps_stfrue.runtime.csv_writer import write_csv_records
from opentps_stfrue.runtime.progress import ProgressListener, RunContext, Step
from opentps_stfrue.runtime.serialization import compute_short_hash
from opentps_stfrue.settings.paths import PathLike
from opentps_stfrue.synthesis.bundle.calibration_domain import PixelSizeRange
from opentps_stfrue.synthesis.bundle.model_card import ModelCard
from opentps_stfrue.synthesis.bundle.storage import ModelBundle, load_bundle, save_bundle
from opentps_stfrue.training.batches import SliceSampler
from opentps_stfrue.training.checkpoint import LearningCurve
from opentps_stfrue.training.config import TrainingConfig, create_training_config
from opentps_stfrue.training.trainer import TrainingResult, create_accelerator, fit_network
from opentps_stfrue.workflow.research.dataset_loading import cache_scans, load_dataset


def train(
    dataset: PathLike,
    *,
    out: PathLike,
    network: str | None = None,
    inputs: str | None = None,
    preset: str = "small",
    steps: int | None = None,
    batch: int | None = None,
    crop: int | None = None,
    priors: str = "stale",
    deform: bool = False,
    fine_tune: PathLike | None = None,
    precision: str = "auto",
    alpha: float = 0.1,
    seed: int = 0,
    progress: ProgressListener | None = None,
    cancel: Event | None = None,
) -> Written:
    """Train a network, and write it as a model bundle without bounds.

    After an interruption, the same call continues from the last checkpoint.

    Args:
        dataset: A directory of patients or of their DICOM exports, SynthRAD, Pancreatic-CT-CBCT-SEG, or a prepared
            dataset.
        out: A new or empty output directory.
        network: "unetpp" (the default), "guided" or "fast-ddpm".
        inputs: What the network is given: "cbct", "seg" (the body and bone priors) or "cbct+seg" (the default).
        preset: The network size and schedule: "small" for a CPU, "paper", or "gpu" for the guided network.
        steps: The number of training steps. The default is the preset's.
        batch: The number of slices in a step, over all processes. The default is the preset's.
        crop: The side of the central square to train and evaluate on, in pixels. The default is the preset's.
        priors: "stale" takes the priors from the planning CT, as a check does. "truth" is the paper's protocol.
        deform: Whether each CT is deformed to its CBCT, for pairs that were scanned on different days.
        fine_tune: The bundle to start from, or "starter".
        precision: "bf16", "fp16", "fp32", or "auto" for the fastest that the device has.
        alpha: The miscoverage level for which a random split keeps enough calibration patients.
        seed: The seed of every random choice.
        progress: Called with the name of a step and its completed fraction, from 0 to 1.
        cancel: An event that stops the call when it is set.

    Returns:
        The directory of the bundle, and its record.

    Raises:
        InputError: An input or an option cannot be used.
        Cancelled: `cancel` was set.
    """
    accelerator = create_accelerator()
    is_main_process = accelerator.is_main_process
    run = RunContext(progress if is_main_process else None, cancel)
    scans = load_dataset(dataset, deform, out, run)
    if accelerator.num_processes > 1 and not scans.is_prepared:
        raise InputError(f"{dataset}: several processes need a prepared dataset. Run stfrue prepare on it first.")
    parent = None if fine_tune is None else load_bundle(fine_tune)
    config = create_training_config(network, inputs, preset, priors, steps, batch, crop, precision, seed, parent)
    split = choose_split(scans, alpha, seed, parent, run)
    config = _configure_shading_correction(config, scans, run)

    resume_settings = config.to_record() | {"dataset": scans.compute_fingerprint(), "split": split}
    work_context = (
        open_work_directory(out, resume_settings) if is_main_process else nullcontext(get_work_directory(out))
    )
    with work_context as work_directory:
        accelerator.wait_for_everyone()
        scans = cache_scans(_select_training_patients(scans, split), work_directory, run, config.input_config.guided)
        checkpoint_path = work_directory / "checkpoint.safetensors"
        bundle, training = train_bundle(Path(out).resolve().name, scans, split, config, checkpoint_path, run)
        record = create_record(
            "train",
            run,
            inputs={"dataset": str(dataset), "fine_tune": fine_tune and str(fine_tune)},
            settings=config.to_record()
            | {"preset": preset, "deform": scans.deform, "processes": accelerator.num_processes},
            seed=seed,
            patients={role.value: len(get_split_members(split, role)) for role in SplitRole},
            resumed_at_step=training.first_step,
            step_s=round(training.training_s / max(config.schedule.step_count - training.first_step, 1), 3),
            loading_share=training.training_s and round(training.loading_s / training.training_s, 4),
            last=training.curve[-1],
        )
        if is_main_process:
            with create_result_directory(out, record) as directory:
                record["model"] = create_model_section(save_bundle(bundle, directory)).to_dict()
                write_curves(training.curve, directory)
    return Written(Path(out), record)


def choose_split(dataset: ScanDataset, alpha: float, seed: int, parent: ModelBundle | None, run: RunContext) -> Split:
    """Return the dataset's own split, or else a random one that holds out none of `parent`'s training patients."""
    training_hashes = parent.card.training_hashes if parent else ()
    trained_patients = {entry.patient for entry in dataset.entries if not entry.name_hashes.isdisjoint(training_hashes)}
    split = dataset.split or draw_split(dataset.patients, alpha, seed, trained_patients, dataset.directory)
    if not get_split_members(split, SplitRole.TRAIN):
        raise InputError(f"{dataset.directory / 'split.csv'}: the split has no training patients. Mark some as train.")
    calibration_count = len(get_split_members(split, SplitRole.CALIBRATION))
    min_count = compute_min_patient_count(alpha)
    if calibration_count < min_count:
        run.warnings.append(
            f"The split has {calibration_count} calibration patients, and α = {alpha} needs {min_count}."
        )
    return add_validation_patients(split)


def train_bundle(
    name: str,
    dataset: ScanDataset,
    split: Split,
    config: TrainingConfig,
    checkpoint_path: Path | None,
    run: RunContext,
) -> tuple[ModelBundle, TrainingResult]:
    """Train on a prepared `dataset`. The learning curves so far are written beside each checkpoint."""
    network = config.build_network()
    training_sampler, validation_sampler = (
        SliceSampler(
            dataset.select_patients(get_split_members(split, role)),
            config.input_config,
            config.schedule.patch_size,
            network.stride,
            config.seed,
            augment=role == SplitRole.TRAIN,
        )
        for role in (SplitRole.TRAIN, SplitRole.VALIDATION)
    )
    with run.track_step(Step.TRAIN) as report_progress:
        training = fit_network(
            network,
            training_sampler,
            validation_sampler if validation_sampler.pixel_sizes_mm else None,
            config.schedule,
            checkpoint_path,
            config.precision,
            report_progress,
            partial(write_curves, directory=checkpoint_path.parent) if checkpoint_path else None,
        )
    card = _create_model_card(name, dataset, split, config, PixelSizeRange.from_sizes(training_sampler.pixel_sizes_mm))
    return ModelBundle(card, training.network), training


def write_curves(curve: LearningCurve, directory: Path) -> None:
    write_csv_records(directory / "curves.csv", curve)
    draw_training_curves(curve, directory / "curves.png")


def _configure_shading_correction(config: TrainingConfig, dataset: ScanDataset, run: RunContext) -> TrainingConfig:
    """Enable the shading correction if the priors are stale and every scan has a planning CT, and warn otherwise."""
    uses_stale_priors = config.input_config.uses_stale_priors
    if not uses_stale_priors:
        run.warnings.append("The priors come from the true CT (the paper's protocol). A check has only stale ones.")
    elif not dataset.has_planning:
        run.warnings.append(f"{dataset.missing_planning_message}, so the model is trained without shading correction.")
    is_enabled = uses_stale_priors and dataset.has_planning
    return replace(config, input_config=config.input_config.copy_with_changes(uses_shading_correction=is_enabled))


def _select_training_patients(dataset: ScanDataset, split: Split) -> ScanDataset:
    return dataset.select_patients(get_split_members(split, SplitRole.TRAIN, SplitRole.VALIDATION))


def _create_model_card(
    name: str, dataset: ScanDataset, split: Split, config: TrainingConfig, pixel_size_range: PixelSizeRange
) -> ModelCard:
    """Describe the trained model, with the hashes that keep its patients out of calibration and evaluation."""
    training_dataset = _select_training_patients(dataset, split)
    training_hashes = set(config.parent.card.training_hashes if config.parent else ())
    for entry, sample in training_dataset.iterate_samples():
        training_hashes |= get_patient_hashes(entry, sample)
    description = (
        f"{config.schedule.step_count} steps on {len(training_dataset.entries)} scans of "
        f"{len(training_dataset.patients)} patients."
    )
    if config.parent:
        description = f"{config.parent.card.training_description} Then {description}"
    return ModelCard(
        name=name,
        network_config=config.network_config,
        input_config=config.input_config.copy_with_changes(pixel_size_range=pixel_size_range),
        training_hashes=tuple(sorted(training_hashes)),
        split={role: tuple(sorted(map(compute_short_hash, get_split_members(split, role)))) for role in SplitRole},
        training_description=description,
    )
