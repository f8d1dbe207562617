"""The interface of a translation network, and the scaling and loss functions that the networks share.

A network predicts a synthetic CT (sCT) and two heuristic radii: how far below and above the sCT it expects the true CT.
Its input channels start with the CBCT in HU and the two priors, which are the body mask and the bone mask.

"The paper" is STF-RUE, the publication that this package implements (see docs/paper.md).
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import StrEnum

import torch
from torch import nn

from opentps_stfrue.imaging.arrays import AIR_HU
from opentps_stfrue.runtime.progress import ProgressCallback, ignore_progress

WINDOW_HU = (-1024.0, 3071.0)
"""The fixed HU range that is mapped to [−1, 1]."""

HALF_WINDOW_HU = (WINDOW_HU[1] - WINDOW_HU[0]) / 2
QUANTILES = (0.05, 0.95)
"""The error quantiles that the heuristic radii estimate. They ignore α, since calibration sets the coverage."""

TYPICAL_ERROR_HU = 50.0
"""The scale of an error, which keeps the losses near 1."""


class InputMode(StrEnum):
    """The paper's three input settings: the CBCT, the segmentation priors, or both."""

    CBCT = "cbct"
    PRIORS = "seg"
    CBCT_AND_PRIORS = "cbct+seg"


class TranslationNetwork(nn.Module, ABC):
    """A network that translates CBCT slices to sCT slices.

    Tensors are [slice, channel, y, x]. `seeds` has one integer for each slice, and determines every random draw.

    Attributes:
        stride: The numbers of rows and columns must be multiples of this.
        residual: The network predicts a correction to the CBCT, and not the sCT itself.
    """

    stride: int
    residual: bool

    def __init__(self, input_mode: InputMode) -> None:
        super().__init__()
        self._input_mode = input_mode

    @abstractmethod
    def forward(
        self, inputs: torch.Tensor, truth_hu: torch.Tensor, weight: torch.Tensor, seeds: Sequence[int]
    ) -> torch.Tensor:
        """Return the training loss, with `weight` for each pixel. It is a mean over slices, so a batch can be split."""

    @abstractmethod
    def predict(
        self, inputs: torch.Tensor, seeds: Sequence[int], report_progress: ProgressCallback = ignore_progress
    ) -> torch.Tensor:
        """Return three channels in HU: the sCT, the lower heuristic radius and the upper heuristic radius."""

    def predict_for_validation(self, inputs: torch.Tensor, seeds: Sequence[int]) -> torch.Tensor:
        """Return only the sCT in HU, by the network's fastest method."""
        return self.predict(inputs, seeds)[:, :1]

    def select_inputs(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return the CBCT, body and bone channels that the input mode lets the network see.

        Unused priors are zero. An unused CBCT is replaced by water in the body mask and 400 HU in the bone mask.
        """
        cbct_hu, body, bone = inputs[:, :3].split(1, dim=1)
        if self._input_mode == InputMode.PRIORS:
            cbct_hu = AIR_HU * (1 - body) + 400 * bone
        elif self._input_mode == InputMode.CBCT:
            body = bone = torch.zeros_like(body)
        return torch.cat([cbct_hu, body, bone], dim=1)


def normalise_hu(hu: torch.Tensor) -> torch.Tensor:
    """Clip `hu` to `WINDOW_HU`, and map that range to [−1, 1]."""
    return (hu.clamp(*WINDOW_HU) - WINDOW_HU[0]) / HALF_WINDOW_HU - 1


def denormalise_hu(values: torch.Tensor) -> torch.Tensor:
    """Map `values` from [−1, 1] to `WINDOW_HU`."""
    return (values.float() + 1) * HALF_WINDOW_HU + WINDOW_HU[0]


def compute_features(selected_inputs: torch.Tensor, centred: bool) -> torch.Tensor:
    """Scale the CBCT, body and bone channels for a network's first layer.

    If `centred`, water is 0, the CBCT is amplified and the priors are attenuated, to preserve soft-tissue contrast.
    """
    cbct = normalise_hu(selected_inputs[:, :1])
    priors = selected_inputs[:, 1:]
    return torch.cat([8 * (cbct + 0.5), 0.25 * priors] if centred else [cbct, priors], dim=1)


def compute_pinball_loss(
    error_hu: torch.Tensor, lower_radius_hu: torch.Tensor, upper_radius_hu: torch.Tensor
) -> torch.Tensor:
    """Return the loss that fits the radii to the `QUANTILES` of `error_hu`. It has no gradient to `error_hu`."""
    loss = error_hu.new_zeros(())
    for quantile, bound_hu in zip(QUANTILES, (-lower_radius_hu, upper_radius_hu), strict=True):
        excess_hu = error_hu.detach() - bound_hu
        loss = loss + torch.maximum(quantile * excess_hu, (quantile - 1) * excess_hu).mean()
    return loss


def select_device() -> torch.device:
    """Return the GPU if there is one, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
