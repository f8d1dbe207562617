"""Conversion of the options of `train` to a validated training configuration."""

from dataclasses import dataclass, replace

import torch

from opentps_stfrue.errors import InputError, parse_choice, require_at_least
from opentps_stfrue.synthesis.bundle.model_card import InputConfig, NetworkConfig
from opentps_stfrue.synthesis.bundle.storage import ModelBundle
from opentps_stfrue.synthesis.networks.base import InputMode, TranslationNetwork
from opentps_stfrue.synthesis.networks.unetpp import UNetConfig
from opentps_stfrue.training.presets import PRESETS, TrainingSchedule
from opentps_stfrue.training.trainer import PRECISIONS

_FINE_TUNING_RATE_FACTOR = 0.25
"""Fine-tuning uses this fraction of the preset's learning rate."""


@dataclass(frozen=True)
class TrainingConfig:
    """Everything besides the dataset that determines the trained weights.

    Attributes:
        network_config: The network's architecture.
        input_config: The preparation of the network's input.
        schedule: The optimiser's settings.
        precision: A key of `PRECISIONS`.
        seed: The seed of the initial weights and of the batches.
        parent: The bundle to fine-tune, or None to start from random weights.
    """

    network_config: NetworkConfig
    input_config: InputConfig
    schedule: TrainingSchedule
    precision: str
    seed: int
    parent: ModelBundle | None = None

    def to_record(self) -> dict[str, object]:
        """Return the settings under their stored keys, for `result.json` and to recognise a run that can be resumed."""
        return {
            **self.network_config.model_dump(exclude={"sampling_step_count"}),  # Its key, "steps", is the schedule's.
            **self.input_config.model_dump(mode="json", exclude={"pixel_size_range"}),
            "steps": self.schedule.step_count,
            "batch": self.schedule.batch_size,
            "at_once": self.schedule.micro_batch_size,
            "learning_rate": self.schedule.learning_rate,
            "weight_decay": self.schedule.weight_decay,
            "averaging": self.schedule.ema_decay,
            "patch": self.schedule.patch_size,
            "muon": self.schedule.uses_muon,
            "precision": self.precision,
            "seed": self.seed,
            "parent": self.parent and self.parent.card.weights_sha256,
        }

    def build_network(self) -> TranslationNetwork:
        """Build the network with its initial weights, without changing torch's global random state."""
        with torch.random.fork_rng([]):
            torch.manual_seed(self.seed % 2**63)
            network = self.network_config.build_network(self.input_config.input_mode)
        if self.parent:  # A parent without a quantile head leaves the random weights of that head in place.
            network.load_state_dict(network.state_dict() | self.parent.network.state_dict())
        return network


def create_training_config(
    network: str | None,
    inputs: str | None,
    preset: str,
    priors: str,
    steps: int | None,
    batch: int | None,
    crop: int | None,
    precision: str,
    seed: int,
    parent: ModelBundle | None = None,
) -> TrainingConfig:
    """Validate the options of `train`, which have the same names, and apply them to the preset.

    An option that is None takes its value from `parent`, the bundle to fine-tune, or from the defaults. As in the
    paper, the result has no shading correction: the caller enables it if the dataset has planning CTs.
    """
    require_at_least(1, steps=steps, batch=batch)
    require_at_least(16, crop=crop)
    require_at_least(0, seed=seed)
    default_network = parent.card.network_config.network if parent else "unetpp"
    default_input_mode = parent.card.input_config.input_mode if parent else InputMode.CBCT_AND_PRIORS
    network = parse_choice("network", network or default_network, PRESETS)
    input_mode = parse_choice("inputs", inputs or default_input_mode, InputMode)
    if network == "guided" and (input_mode, priors.lower()) != (InputMode.CBCT_AND_PRIORS, "stale"):
        raise InputError(
            f'The guided network takes the CBCT and stale priors, but `inputs` is "{input_mode}" and `priors` is '
            f'"{priors}". Omit both options.'
        )
    defaults = PRESETS[network][parse_choice("preset", preset, PRESETS[network])]
    network_config = defaults.network_config
    schedule = replace(
        defaults.schedule,
        step_count=steps or defaults.schedule.step_count,
        batch_size=batch or defaults.schedule.batch_size,
    )
    if parent:
        if (network, input_mode) != (default_network, default_input_mode):
            raise InputError(
                f"{parent.card.name}: fine-tuning keeps the model's network ({default_network}) and inputs "
                f"({default_input_mode}), but the options select {network} and {input_mode}. "
                "Omit `network` and `inputs`."
            )
        network_config = parent.card.network_config
        if isinstance(network_config, UNetConfig):
            network_config = network_config.copy_with_changes(has_quantile_head=True)
        if network_config.residual != defaults.network_config.residual:
            raise InputError(
                f'{parent.card.name}: the model was not trained with the preset "{preset}". Set `preset` to the one '
                "that the model was trained with.",
                "preset",
            )
        schedule = replace(schedule, learning_rate=_FINE_TUNING_RATE_FACTOR * schedule.learning_rate)
    input_config = InputConfig(
        input_mode=input_mode,
        uses_stale_priors=parse_choice("priors", priors, ("stale", "truth")) == "stale",
        uses_shading_correction=False,
        guided=network == "guided",
        crop_size=crop or defaults.crop_size,
    )
    precision = parse_choice("precision", precision, PRECISIONS)
    return TrainingConfig(network_config, input_config, schedule, precision, seed, parent)
