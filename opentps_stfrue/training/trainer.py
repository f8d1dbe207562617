"""The training loop, for one process or for several that `accelerate launch` or `torchrun` started."""

import copy
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

from opentps_stfrue.errors import InputError
from opentps_stfrue.runtime.parallel import CORE_COUNT
from opentps_stfrue.runtime.progress import ProgressCallback, ignore_progress
from opentps_stfrue.synthesis.networks.base import TranslationNetwork
from opentps_stfrue.training.batches import SliceSampler, StepBatches, TrainingBatch
from opentps_stfrue.training.checkpoint import LearningCurve, TrainingState
from opentps_stfrue.training.presets import TrainingSchedule

PRECISIONS = {"auto": None, "bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
"""The dtype for each value of the option `precision`. None selects the device's fastest."""

_CHECKPOINT_INTERVAL_S = 300
_MAX_LOADER_WORKER_COUNT = 12
_MAX_WARMUP_STEPS = 100


@dataclass(frozen=True)
class TrainingResult:
    """The outcome of `fit_network`.

    Attributes:
        network: The trained network, or the moving average of its weights if the schedule has one.
        curve: The learning curve of the whole run.
        first_step: The step at which this call resumed, or 0.
        loading_s: The time spent waiting for batches.
        training_s: The time spent on steps, including `loading_s` but not validation or checkpoints.
    """

    network: TranslationNetwork
    curve: LearningCurve
    first_step: int
    loading_s: float
    training_s: float


def create_accelerator() -> Accelerator:
    """Return the handle to the processes that train together, which may be this one alone."""
    return Accelerator(cpu=not torch.cuda.is_available(), mixed_precision="no")


def fit_network(
    network: TranslationNetwork,
    training: SliceSampler,
    validation: SliceSampler | None,
    schedule: TrainingSchedule,
    checkpoint_path: Path | None,
    precision: str = "auto",
    report_progress: ProgressCallback = ignore_progress,
    report_curve: Callable[[LearningCurve], None] | None = None,
) -> TrainingResult:
    """Train `network` in place. The result does not depend on where an earlier call was interrupted.

    Args:
        network: The network with its initial weights.
        training: The source of training batches.
        validation: The source of the patches on which the learning curve's error is measured.
        schedule: The optimiser's settings.
        checkpoint_path: The file to save the state to, and to resume from if it exists.
        precision: A key of `PRECISIONS`.
        report_progress: Called before each step with the fraction that is complete.
        report_curve: Called on the main process whenever the learning curve has a new point.
    """
    accelerator = create_accelerator()
    if schedule.batch_size % accelerator.num_processes:
        raise InputError(
            f"`batch` is {schedule.batch_size}, which cannot be shared by {accelerator.num_processes} processes. "
            f"Use a multiple of {accelerator.num_processes}.",
            "batch",
        )
    dtype = PRECISIONS[precision] or _select_fastest_dtype(accelerator.device)
    network.to(accelerator.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    final_network = copy.deepcopy(network) if schedule.ema_decay else network
    state = TrainingState(
        nn.ModuleDict({"trained": network} | ({"averaged": final_network} if schedule.ema_decay else {})),
        _create_optimiser(network, schedule),
        torch.amp.GradScaler(accelerator.device.type, enabled=dtype == torch.float16),
    )
    _resume_from_checkpoint(state, checkpoint_path, accelerator)
    distributed_network = accelerator.prepare_model(network)
    first_step = state.completed_steps
    batches = _create_loader(training, schedule, first_step, accelerator)

    loading_s = training_s = 0.0
    last_save_time = start_time = time.perf_counter()
    for batch in batches:
        loading_s += time.perf_counter() - start_time
        report_progress(state.completed_steps / schedule.step_count)
        _run_step(distributed_network.train(), batch, state, schedule, accelerator, dtype)
        if schedule.ema_decay:
            _update_moving_average(final_network, network, schedule.ema_decay, state.completed_steps)
        training_s += time.perf_counter() - start_time

        is_curve_due = (
            state.completed_steps % schedule.validation_interval == 0 or state.completed_steps == schedule.step_count
        )
        if is_curve_due:
            point = {"step": state.completed_steps, "training_loss": sum(state.losses) / len(state.losses)}
            if validation and accelerator.is_main_process:
                point["validation_mae_hu"] = _compute_validation_mae_hu(
                    final_network, validation, schedule, accelerator.device
                )
            state.curve = [*state.curve, point]
            state.losses = []
        is_save_due = is_curve_due or time.perf_counter() - last_save_time > _CHECKPOINT_INTERVAL_S
        if checkpoint_path and accelerator.is_main_process and is_save_due:
            state.save(checkpoint_path)
            last_save_time = time.perf_counter()
        if is_curve_due and report_curve and accelerator.is_main_process:
            report_curve(state.curve)
        start_time = time.perf_counter()
    accelerator.wait_for_everyone()
    return TrainingResult(final_network.eval(), state.curve, first_step, loading_s, training_s)


def _create_optimiser(network: TranslationNetwork, schedule: TrainingSchedule) -> torch.optim.Optimizer:
    if schedule.uses_muon:
        return torch.optim.Muon(
            network.parameters(), weight_decay=schedule.weight_decay, adjust_lr_fn="match_rms_adamw"
        )
    return torch.optim.AdamW(network.parameters(), weight_decay=schedule.weight_decay, fused=True)


def _resume_from_checkpoint(state: TrainingState, checkpoint_path: Path | None, accelerator: Accelerator) -> None:
    """Load the checkpoint into `state` if it exists, and verify that all processes are then at the same step."""
    if checkpoint_path and checkpoint_path.exists():
        state.load(checkpoint_path)
    steps_by_process = accelerator.gather(torch.tensor([state.completed_steps], device=accelerator.device)).tolist()
    if len(set(steps_by_process)) > 1:
        raise InputError(
            f"{checkpoint_path}: not all processes see the same checkpoint, so they would resume at the steps "
            f"{steps_by_process}. Put `out` on a disk that all machines share.",
            "out",
        )


def _create_loader(
    sampler: SliceSampler, schedule: TrainingSchedule, first_step: int, accelerator: Accelerator
) -> torch.utils.data.DataLoader[TrainingBatch]:
    """Create the loader of this process's batches. Only a GPU is fast enough to need worker processes."""
    worker_count = max(1, min(_MAX_LOADER_WORKER_COUNT, CORE_COUNT // accelerator.num_processes - 1))
    return torch.utils.data.DataLoader(
        StepBatches(sampler, schedule.batch_size, accelerator.process_index, accelerator.num_processes),
        batch_size=None,
        sampler=range(first_step, schedule.step_count),
        num_workers=worker_count if accelerator.device.type == "cuda" else 0,
    )


def _run_step(
    network: nn.Module,
    batch: TrainingBatch,
    state: TrainingState,
    schedule: TrainingSchedule,
    accelerator: Accelerator,
    dtype: torch.dtype,
) -> None:
    """Take one optimiser step, with the gradient accumulated over the micro-batches of `batch`."""
    state.optimiser.param_groups[0]["lr"] = _compute_learning_rate(schedule, state.completed_steps)
    state.optimiser.zero_grad()
    batch_loss = torch.zeros((), device=accelerator.device)
    slice_count = len(batch.seeds)
    for start in range(0, slice_count, schedule.micro_batch_size):
        micro_batch = slice(start, start + schedule.micro_batch_size)
        seeds = batch.seeds[micro_batch]
        with accelerator.no_sync(network) if micro_batch.stop < slice_count else nullcontext():
            with torch.autocast(accelerator.device.type, dtype, enabled=dtype != torch.float32):
                loss = network(*batch.to_device(accelerator.device, micro_batch), seeds) * len(seeds) / slice_count
            state.scaler.scale(loss).backward()
        batch_loss += loss.detach()
    mean_loss = accelerator.reduce(batch_loss, "mean").item()
    if not math.isfinite(mean_loss):
        raise InputError(
            f"Training diverged at step {state.completed_steps + 1}, where the loss is {mean_loss}. Restart with "
            "another `seed`, or with `precision=fp32`."
        )
    state.scaler.unscale_(state.optimiser)
    nn.utils.clip_grad_norm_(network.parameters(), 1.0)
    state.scaler.step(state.optimiser)
    state.scaler.update()
    state.completed_steps += 1
    state.losses.append(mean_loss)


def _compute_learning_rate(schedule: TrainingSchedule, step: int) -> float:
    """Return the rate after a linear warm-up, with a cosine decay unless the weights are averaged."""
    factor = min(1, (step + 1) / min(_MAX_WARMUP_STEPS, schedule.step_count / 10))
    if not schedule.ema_decay:
        factor *= (1 + math.cos(math.pi * step / schedule.step_count)) / 2
    return schedule.learning_rate * factor


def _update_moving_average(averaged: nn.Module, trained: nn.Module, max_decay: float, completed_steps: int) -> None:
    """Move the weights of `averaged` towards `trained`. The decay starts low, to forget the random initial weights."""
    decay = min(max_decay, completed_steps / (completed_steps + 9))
    torch.optim.swa_utils.get_ema_multi_avg_fn(decay)(list(averaged.parameters()), list(trained.parameters()), 0)


@torch.no_grad()
def _compute_validation_mae_hu(
    network: TranslationNetwork, validation: SliceSampler, schedule: TrainingSchedule, device: torch.device
) -> float:
    """Return the mean absolute error in tissue, on the same few patches at every call."""
    error_sum_hu = weight_sum = 0.0
    patch_count = min(2 * schedule.batch_size, 8 * schedule.micro_batch_size)
    for start in range(0, patch_count, schedule.micro_batch_size):
        batch = validation.sample_batch(range(start, min(start + schedule.micro_batch_size, patch_count)))
        inputs, truth_hu, weight = batch.to_device(device)
        tissue_weight = weight * (truth_hu > -500)
        sct_hu = network.eval().predict_for_validation(inputs, batch.seeds)
        error_sum_hu += ((sct_hu - truth_hu).abs() * tissue_weight).sum().item()
        weight_sum += tissue_weight.sum().item()
    return error_sum_hu / max(weight_sum, 1)


def _select_fastest_dtype(device: torch.device) -> torch.dtype:
    """Select bfloat16 only if the hardware has it, because its emulation is several times slower than float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
