"""The guided network: a small U-Net that also sees the adjacent slices and a guide.

The guide is the planning CT, deformed to the CBCT. The twelve input channels are the CBCT, body, bone, preceding slice,
following slice, field of view, guide, a flag that is set if there is a guide, and the four results of `measure_haze`.
The modules' attribute names are the keys of `weights.safetensors`, and must not be renamed.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import nn
from torch.nn import functional

from opentps_stfrue.imaging.arrays import AIR_HU
from opentps_stfrue.runtime.progress import ProgressCallback, ignore_progress
from opentps_stfrue.synthesis.aliased_model import AliasedModel
from opentps_stfrue.synthesis.haze import HAZE_FEATURE_COUNT
from opentps_stfrue.synthesis.networks.base import (
    TYPICAL_ERROR_HU,
    WINDOW_HU,
    InputMode,
    TranslationNetwork,
    compute_pinball_loss,
)

_FEATURE_COUNT = 12
_BASIS_IMAGE_COUNT = 7
_GUIDE_DROPOUT = 0.04
"""The fraction of training slices whose guide is withheld, as in a dataset without planning CTs."""

_LUNG_PERTURBATION_HU = 60.0
_LUNG_RESPONSE = 0.85
"""The fraction of a change in the CBCT's lung that the output must follow. The rest is the weight of the guide."""

_HAS_GUIDE_CHANNEL = 7
_CBCT_CHANNELS = [0, 3, 4]


class GuidedConfig(AliasedModel):
    """The architecture of a `GuidedUNet`. The switches exist for ablation studies.

    Attributes:
        network: The architecture's name.
        channels: The channel count of each level of the U-Net.
        residual: Predict a correction to the CBCT, and not the synthetic CT itself.
        neighbours: Use the adjacent slices.
        guide: Use the guide.
        wet_loss: Add a loss on the mean error along short rays, a proxy for water-equivalent thickness.
        lung_loss: Add a loss that makes the output follow changes in lung density.
        haze: Use the scan's haze, which tells scatter from a change of lung density.
        mirror: Predict each slice and its mirror image, whose errors differ, and average the two.
    """

    network: Literal["guided"] = "guided"
    channels: tuple[Annotated[int, Field(gt=0, le=1024)], ...] = Field(min_length=2, max_length=6)
    residual: bool = True
    neighbours: bool = True
    guide: bool = True
    wet_loss: bool = False
    lung_loss: bool = True
    haze: bool = False
    mirror: bool = True

    def build_network(self, input_mode: InputMode) -> TranslationNetwork:
        """Build the network with random weights."""
        return GuidedUNet(self, input_mode)


class GuidedUNet(TranslationNetwork):
    """A U-Net that predicts, for each pixel, the coefficients of seven basis images and both heuristic radii."""

    def __init__(self, config: GuidedConfig, input_mode: InputMode) -> None:
        super().__init__(input_mode)
        self._config = config
        self.stride = 2 ** (len(config.channels) - 1)
        self.residual = config.residual
        widths = config.channels
        # `first` and `last` are the input and output layers. `down` and `up` change the resolution between levels.
        self.first = _MatrixConv(_FEATURE_COUNT + config.haze * HAZE_FEATURE_COUNT, widths[0])
        self.down = nn.ModuleList(
            _MatrixConv(fine, coarse, kernel_size=2, stride=2) for fine, coarse in pairwise(widths)
        )
        self.encode = nn.ModuleList(_ResidualBlock(width) for width in widths[1:])
        self.up = nn.ModuleList(_MatrixConv(coarse, 4 * fine, kernel_size=1) for fine, coarse in pairwise(widths))
        self.decode = nn.ModuleList(_ResidualBlock(width) for width in widths[:-1])
        self.last = _MatrixConv(widths[0], _BASIS_IMAGE_COUNT + 2, kernel_size=1, gain=0.01)

    def forward(
        self, inputs: torch.Tensor, truth_hu: torch.Tensor, weight: torch.Tensor, seeds: Sequence[int]
    ) -> torch.Tensor:
        """Return the sum of the mean absolute error, the radii's pinball loss and the optional losses."""
        draws = torch.tensor(np.array([np.random.default_rng(seed).random(2) for seed in seeds]), dtype=inputs.dtype)
        flags = draws.to(inputs.device) > inputs.new_tensor([_GUIDE_DROPOUT, 0.5])
        keeps_guide, is_lung_denser = flags.T[:, :, None, None, None]
        inputs = torch.cat([inputs[:, :_HAS_GUIDE_CHANNEL], inputs[:, _HAS_GUIDE_CHANNEL:] * keeps_guide], dim=1)
        sct_hu, lower_radius_hu, upper_radius_hu = self._compute_outputs(inputs).split(1, dim=1)
        error_hu = (truth_hu.clamp(max=WINDOW_HU[1]) - sct_hu) * weight
        # Prediction clips the output at air, so in air a lower value is no error.
        error_hu = error_hu * ((truth_hu > AIR_HU + 5) | (error_hu < 0))
        loss = error_hu.abs().mean() + compute_pinball_loss(
            error_hu, lower_radius_hu * weight, upper_radius_hu * weight
        )
        if self._config.wet_loss:  # Noise cancels along a ray, and shading does not.
            loss = loss + sum(functional.avg_pool2d(error_hu, ray).abs().mean() for ray in ((1, 16), (16, 1))) / 2
        if self._config.lung_loss:
            perturbation_hu = _LUNG_PERTURBATION_HU * (2 * is_lung_denser - 1)
            loss = loss + self._compute_lung_loss(inputs, truth_hu, weight, sct_hu, perturbation_hu)
        return loss / TYPICAL_ERROR_HU

    def predict(
        self, inputs: torch.Tensor, seeds: Sequence[int], report_progress: ProgressCallback = ignore_progress
    ) -> torch.Tensor:
        """Return the outputs for the slices or, with `mirror`, their mean with those for the mirror images."""
        outputs = self._compute_outputs(inputs)
        return (outputs + self._compute_outputs(inputs.flip(-1)).flip(-1)) / 2 if self._config.mirror else outputs

    def predict_for_validation(self, inputs: torch.Tensor, seeds: Sequence[int]) -> torch.Tensor:
        """Return the synthetic CT of one pass, without the mirror images."""
        return self._compute_outputs(inputs)[:, :1]

    def _compute_outputs(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return the synthetic CT and both radii. Every image in this function is in HU."""
        cbct, body, bone = self.select_inputs(inputs).split(1, dim=1)
        preceding, following, fov, guide, has_guide = inputs[:, 3 : _HAS_GUIDE_CHANNEL + 1].split(1, dim=1)
        has_guide = has_guide * self._config.guide
        cbct, preceding, following, guide = (hu.clamp(*WINDOW_HU) for hu in (cbct, preceding, following, guide))
        preceding, following = ((hu - cbct) * self._config.neighbours for hu in (preceding, following))
        guide_difference = (guide - cbct) * has_guide
        cbct_detail = _apply_high_pass(cbct)
        guide_detail = _apply_high_pass(guide) * has_guide
        z_curvature = (preceding + following) / 2

        compressed = torch.asinh(
            torch.cat([cbct, guide_difference, cbct_detail, z_curvature, (following - preceding) / 2], dim=1) / 80
        )
        # This feature vanishes where the difference is too large for both scans to show the same tissue.
        small_difference = guide_difference / 40 * torch.exp(-((guide_difference / 100) ** 2))
        features = torch.cat(
            [compressed, small_difference, cbct / 600, torch.asinh(guide / 80) * has_guide, body, bone, fov, has_guide],
            dim=1,
        )
        if self._config.haze:  # Haze matters in proportion to how far a pixel is from water.
            haze = inputs[:, _HAS_GUIDE_CHANNEL + 1 :] / inputs.new_tensor([50, 100, 1, 1])[:, None, None]
            features = torch.cat([features, haze * (-cbct / 700).clamp(0, 1)], dim=1)
        outputs = self._run_unet(features.contiguous(memory_format=torch.channels_last)).float()
        coefficients, log_radii = outputs.split([_BASIS_IMAGE_COUNT, 2], 1)
        if self.residual:  # A weighted sum of images suits both bone and soft tissue, and preserves their edges.
            constant = torch.full_like(cbct, 100)
            basis_images = torch.cat(
                [constant, guide_difference, cbct_detail, guide_detail, z_curvature, cbct / 2, cbct.relu()], dim=1
            )
            sct = inputs[:, :1] + (coefficients * basis_images).sum(dim=1, keepdim=True)
        else:
            sct = 500 * coefficients[:, :1]
        return torch.cat([sct, TYPICAL_ERROR_HU * log_radii.clamp(max=4).exp()], dim=1)

    def _run_unet(self, features: torch.Tensor) -> torch.Tensor:
        skips = [self.first(features)]
        for downsample, encode in zip(self.down, self.encode, strict=True):
            skips.append(encode(downsample(functional.relu(skips[-1]))))
        decoded = skips.pop()
        for upsample, decode in zip(self.up[::-1], self.decode[::-1], strict=True):
            decoded = decode(skips.pop() + functional.pixel_shuffle(upsample(decoded), 2))
        return self.last(functional.relu(decoded))

    def _compute_lung_loss(
        self,
        inputs: torch.Tensor,
        truth_hu: torch.Tensor,
        weight: torch.Tensor,
        sct_hu: torch.Tensor,
        perturbation_hu: torch.Tensor,
    ) -> torch.Tensor:
        """Change the CBCT's lungs by `perturbation_hu`, and penalise an output that does not follow the change.

        A CBCT's error is largest in lung, so without this loss the network would copy the planning CT's lung, even if
        its density has changed.
        """
        lung = ((truth_hu > -950) & (truth_hu < -350)) * inputs[:, 1:2] * weight
        lung = lung * (functional.avg_pool2d(lung, 5, 1, 2) > 0.45)
        has_lung = lung.mean(dim=(1, 2, 3)) > 0.04
        if not has_lung.any():
            return lung.new_zeros(())
        change_hu = (perturbation_hu * lung)[has_lung]
        perturbed_inputs = inputs[has_lung]
        perturbed_inputs[:, _CBCT_CHANNELS] += change_hu
        response_hu = self._compute_outputs(perturbed_inputs)[:, :1] - sct_hu[has_lung]
        error_hu = functional.avg_pool2d(response_hu - _LUNG_RESPONSE * change_hu, 8)
        return 4 * error_hu.abs().mean(dim=(1, 2, 3)).sum() / len(inputs)


def _apply_high_pass(hu: torch.Tensor) -> torch.Tensor:
    """Subtract the mean of each pixel's 3 × 3 neighbourhood."""
    return hu - functional.avg_pool2d(hu, 3, 1, 1, count_include_pad=False)


class _MatrixConv(nn.Module):
    """A 2D convolution that stores its parameters as matrices, because the Muon optimiser accepts no other shape."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, gain: float = 1.0
    ) -> None:
        super().__init__()
        self._kernel_size = kernel_size
        self._stride = stride
        fan_in = in_channels * kernel_size * kernel_size
        self.weight = nn.Parameter(torch.randn(out_channels, fan_in) * gain / fan_in**0.5)
        self.bias = nn.Parameter(torch.zeros(1, out_channels))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        kernel = self.weight.view(len(self.weight), self._kernel_size, self._kernel_size, -1).permute(0, 3, 1, 2)
        return functional.conv2d(features, kernel, self.bias[0], self._stride, (self._kernel_size - 1) // 2)


class _ResidualBlock(nn.Module):
    """Two convolutions, `inner` and then `outer`, with a residual connection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.inner = _MatrixConv(width, width, gain=1.4)
        self.outer = _MatrixConv(width, width, gain=0.3)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features + self.outer(functional.relu(self.inner(features), inplace=True))
