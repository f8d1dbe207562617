"""The checkpoint from which a training run resumes: one safetensors file.

A tensor's key is `networks/NAME` for a weight, or `INDEX/NAME` for the optimiser's state of the parameter at INDEX. The
step count, losses, learning curve and gradient scaler are JSON in the metadata entry `run`.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn

from opentps_stfrue.errors import translate_read_errors

type LearningCurve = list[dict[str, float]]
"""The `step`, the `training_loss` and, with validation patients, the `validation_mae_hu` of each point."""


@dataclass
class TrainingState:
    """Everything that changes during training.

    Attributes:
        networks: The "trained" network and, if the schedule has a moving average of the weights, the "averaged" one.
        optimiser: The optimiser of the trained network.
        scaler: The gradient scaler, which is enabled only for fp16.
        completed_steps: The number of optimiser steps so far.
        losses: The loss of each step since the last point of `curve`.
        curve: The learning curve so far.
    """

    networks: nn.ModuleDict
    optimiser: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    completed_steps: int = 0
    losses: list[float] = field(default_factory=list)
    curve: LearningCurve = field(default_factory=list)

    def save(self, path: Path) -> None:
        """Replace the checkpoint at `path` atomically."""
        tensors = {f"networks/{name}": tensor for name, tensor in self.networks.state_dict().items()}
        for index, parameter_state in self.optimiser.state_dict()["state"].items():
            tensors |= {f"{index}/{name}": tensor for name, tensor in parameter_state.items()}
        metadata = {
            "done": self.completed_steps,
            "losses": self.losses,
            "curve": self.curve,
            "scaler": self.scaler.state_dict(),
        }
        temporary_path = path.with_suffix(".partial")
        safetensors.torch.save_file(
            {key: tensor.cpu().contiguous() for key, tensor in tensors.items()},
            temporary_path,
            {"run": json.dumps(metadata)},
        )
        temporary_path.replace(path)

    def load(self, path: Path) -> None:
        """Restore the state from the checkpoint at `path`."""
        with _open_checkpoint(path) as file:
            groups: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
            for key in file.keys():  # noqa: SIM118 - The file is not a mapping.
                group, name = key.split("/")
                groups[group][name] = file.get_tensor(key)
            self.networks.load_state_dict(groups.pop("networks"))
            parameters = self.optimiser.param_groups[0]["params"]
            # The fused optimiser needs each tensor to have the memory layout of its parameter.
            optimiser_state = {
                int(index): {
                    name: tensor if name == "step" else torch.empty_like(parameters[int(index)]).copy_(tensor)
                    for name, tensor in tensors.items()
                }
                for index, tensors in groups.items()
            }
            self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": optimiser_state})
            metadata = json.loads(file.metadata()["run"])
            self.completed_steps = metadata["done"]
            self.losses = metadata["losses"]
            self.curve = metadata["curve"]
            if metadata["scaler"]:
                self.scaler.load_state_dict(metadata["scaler"])


def read_completed_steps(path: Path) -> int:
    """Return the number of completed steps in the checkpoint at `path`, or 0 if there is none."""
    if not path.exists():
        return 0
    with _open_checkpoint(path) as file:
        return int(json.loads(file.metadata()["run"])["done"])


@contextmanager
def _open_checkpoint(path: Path) -> Iterator[Any]:
    with (
        translate_read_errors(path, "a checkpoint", "Delete the file to restart the training."),
        safetensors.safe_open(path, "pt") as file,
    ):
        yield file
