"""UNet++, the paper's deterministic network, with an added head that estimates its error.

The modules' attribute names are the keys of `weights.safetensors`, and must not be renamed.

The heuristic radii are the network's uncalibrated estimates of how far below and above its output the true HU lies.

"The paper" is STF-RUE, the publication that this package implements (see docs/paper.md).
"""

from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import nn
from torch.nn import functional

from opentps_stfrue.runtime.progress import ProgressCallback, ignore_progress
from opentps_stfrue.synthesis.aliased_model import AliasedModel
from opentps_stfrue.synthesis.networks.base import (
    TYPICAL_ERROR_HU,
    InputMode,
    TranslationNetwork,
    compute_features,
    compute_pinball_loss,
    denormalise_hu,
)

_CORRECTION_SCALE_HU = 200.0
"""The correction to the CBCT that a residual network expresses by an output of 1."""


class UNetConfig(AliasedModel):
    """The architecture of a `UNetPlusPlus`.

    Attributes:
        network: The architecture's name.
        encoder: The encoder's name in segmentation_models_pytorch.
        decoder_channels: The channel count of each level of the decoder, from the coarsest.
        residual: Predict a correction to the CBCT, which keeps its edges sharp. The paper's network predicts the
            synthetic CT itself.
        has_quantile_head: The heuristic radii are learned. Otherwise they are computed from the local contrast.
    """

    network: Literal["unetpp"] = "unetpp"
    encoder: Literal["resnet18", "resnext101_32x8d"]
    decoder_channels: tuple[Annotated[int, Field(gt=0, le=1024)], ...] = Field(min_length=3, max_length=5)
    residual: bool
    has_quantile_head: Annotated[bool, Field(alias="spread")] = True

    def build_network(self, input_mode: InputMode) -> TranslationNetwork:
        """Build the network with random weights."""
        return UNetPlusPlus(self, input_mode)


class UNetPlusPlus(TranslationNetwork):
    """The UNet++ of segmentation_models_pytorch, as a translation network."""

    def __init__(self, config: UNetConfig, input_mode: InputMode) -> None:
        import segmentation_models_pytorch as smp  # The import takes seconds, and only this network needs it.

        super().__init__(input_mode)
        depth = len(config.decoder_channels)
        self.stride = 2**depth
        self.residual = config.residual
        self.unet = smp.UnetPlusPlus(
            config.encoder,
            encoder_depth=depth,
            encoder_weights=None,
            decoder_channels=config.decoder_channels,
            classes=12 if config.residual else 1,
        )
        for unused_level in range(depth, 5):
            setattr(self.unet.encoder, f"layer{unused_level}", nn.Identity())
        if config.residual:
            # The library's UNet++ has no skip connection at full resolution, where the noise is. `detail` adds one.
            self.detail = nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.BatchNorm2d(12), nn.ReLU())
            self.head = nn.Sequential(nn.Conv2d(24, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 1, 1))
        self.spread = _QuantileHead() if config.has_quantile_head else None

    def forward(
        self, inputs: torch.Tensor, truth_hu: torch.Tensor, weight: torch.Tensor, seeds: Sequence[int]
    ) -> torch.Tensor:
        """Return the sum of the mean absolute error and the radii's pinball loss."""
        sct_hu, lower_radius_hu, upper_radius_hu = self._compute_outputs(inputs)
        error_hu = (truth_hu - sct_hu) * weight
        loss = error_hu.abs().mean()
        if self.residual:  # Noise cancels along a ray and shading does not, so the locally averaged error counts extra.
            loss = loss + 0.5 * functional.avg_pool2d(error_hu, 8).abs().mean()
        loss = loss + compute_pinball_loss(error_hu, lower_radius_hu * weight, upper_radius_hu * weight)
        return loss / TYPICAL_ERROR_HU

    def predict(
        self, inputs: torch.Tensor, seeds: Sequence[int], report_progress: ProgressCallback = ignore_progress
    ) -> torch.Tensor:
        """Return the synthetic CT and both heuristic radii, from one pass."""
        return torch.cat(self._compute_outputs(inputs), dim=1)

    def _compute_outputs(self, inputs: torch.Tensor) -> list[torch.Tensor]:
        selected_inputs = self.select_inputs(inputs)
        features = compute_features(selected_inputs, self.residual)
        if self.residual:
            correction = self.head(torch.cat([self.unet(features), self.detail(features)], dim=1))
            sct_hu = selected_inputs[:, :1] + _CORRECTION_SCALE_HU * correction.float()
        else:
            sct_hu = denormalise_hu(self.unet(features))
        detached_hu = sct_hu.detach()  # Learning the radii must not change the synthetic CT.
        if self.spread is None:
            return [sct_hu, *_compute_contrast_radii(detached_hu)]
        return [sct_hu, *self.spread(selected_inputs, detached_hu)]


class _QuantileHead(nn.Module):
    """Quantile regression of the error, from the inputs and the synthetic CT around each pixel."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(7, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 16, 3, padding=2, dilation=2),
            nn.ReLU(),
            nn.Conv2d(16, 2, 1),
        )

    def forward(self, selected_inputs: torch.Tensor, sct_hu: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the lower and the upper heuristic radius in HU."""
        derived_hu = torch.cat([sct_hu, sct_hu - selected_inputs[:, :1], *_compute_contrast_radii(sct_hu)], dim=1)
        features = torch.cat([compute_features(selected_inputs, centred=True), torch.asinh(derived_hu / 100)], dim=1)
        return (TYPICAL_ERROR_HU * functional.softplus(self.layers(features).float())).split(1, dim=1)


def _compute_contrast_radii(hu: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Estimate both radii from the 3 × 3 neighbourhood: at a displaced edge, the true value is near a neighbour's."""
    minimum_hu, maximum_hu = (sign * functional.max_pool2d(sign * hu, 3, 1, 1) for sign in (-1, 1))
    base_radius_hu = 20 + 0.04 * (maximum_hu - minimum_hu)
    return base_radius_hu + 0.06 * (hu - minimum_hu), base_radius_hu + 0.06 * (maximum_hu - hu)
