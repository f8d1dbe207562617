"""Fast-DDPM: a diffusion model that is trained and sampled on the same few of DDPM's 1000 time steps.

At time step t, a noisy image is √ᾱ × the clean image + √(1 − ᾱ) × noise, where ᾱ falls with t. Images are in [−1, 1].

The heuristic radii are the network's uncalibrated estimates of how far below and above its output the true HU lies.

"The paper" is STF-RUE, the publication that this package implements (see docs/paper.md).
"""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field

from opentps_stfrue.runtime.progress import ProgressCallback, ignore_progress, scale_progress
from opentps_stfrue.synthesis.aliased_model import AliasedModel
from opentps_stfrue.synthesis.networks.base import (
    QUANTILES,
    InputMode,
    TranslationNetwork,
    compute_features,
    denormalise_hu,
    normalise_hu,
)
from opentps_stfrue.synthesis.networks.denoiser import Denoiser

_DDPM_STEP_COUNT = 1000
_ALPHA_BARS = torch.cumprod(1 - torch.linspace(1e-4, 0.02, _DDPM_STEP_COUNT, dtype=torch.float64), 0).float()
"""ᾱ of each time step, for a linear β schedule."""

_CORRECTION_SCALE = 0.1
"""The correction to the normalised CBCT that a residual network expresses by an output of 1."""


class DiffusionConfig(AliasedModel):
    """The architecture and sampling settings of a `FastDdpm`.

    Attributes:
        network: The architecture's name.
        channels: The channel count of each level of the U-Net.
        blocks_per_level: The number of residual blocks in each level.
        unshuffle_factor: The side of the square of pixels that the first layer stacks into channels.
        residual: Predict the clean image, as a correction to the CBCT. The paper's network predicts the noise.
        sampling_step_count: The number of time steps, in training and in sampling.
        sample_count: The number of samples from which the synthetic CT and its heuristic radii are computed.
    """

    network: Literal["fast-ddpm"] = "fast-ddpm"
    channels: tuple[Annotated[int, Field(gt=0, le=1024, multiple_of=4)], ...] = Field(min_length=1, max_length=7)
    blocks_per_level: Annotated[int, Field(alias="blocks", gt=0, le=4)]
    unshuffle_factor: Annotated[Literal[1, 2], Field(alias="packed")]
    residual: bool
    sampling_step_count: Annotated[int, Field(alias="steps", gt=0, le=_DDPM_STEP_COUNT)]
    sample_count: Annotated[int, Field(alias="samples", gt=0)]

    def build_network(self, input_mode: InputMode) -> TranslationNetwork:
        """Build the network with random weights."""
        return FastDdpm(self, input_mode)


def select_time_steps(count: int) -> list[int]:
    """Return `count` uniformly spaced time steps, starting with the noisiest."""
    return [round(_DDPM_STEP_COUNT * (count - index) / count) - 1 for index in range(count)]


def sample_ddim(
    predict_noise: Callable[[torch.Tensor, int], torch.Tensor],
    noisy: torch.Tensor,
    time_steps: Sequence[int],
    report_progress: ProgressCallback = ignore_progress,
) -> torch.Tensor:
    """Denoise `noisy` with the deterministic DDIM sampler (η = 0), which calls `predict_noise(image, time_step)`."""
    alpha_bars = [*_ALPHA_BARS[list(time_steps)].tolist(), 1.0]
    schedule = zip(time_steps, alpha_bars, alpha_bars[1:], strict=False)
    for index, (time_step, alpha_bar, next_alpha_bar) in enumerate(schedule):
        report_progress(index / len(time_steps))
        noise = predict_noise(noisy, time_step)
        clean = (noisy - (1 - alpha_bar) ** 0.5 * noise) / alpha_bar**0.5
        noisy = next_alpha_bar**0.5 * clean + (1 - next_alpha_bar) ** 0.5 * noise
    return noisy


class FastDdpm(TranslationNetwork):
    """A diffusion model conditioned on the CBCT and the priors. The spread of its samples gives the heuristic radii."""

    def __init__(self, config: DiffusionConfig, input_mode: InputMode) -> None:
        super().__init__(input_mode)
        self.residual = config.residual
        self.stride = config.unshuffle_factor * 2 ** (len(config.channels) - 1)
        self._config = config
        self._time_steps = select_time_steps(config.sampling_step_count)
        self.denoiser = Denoiser(config.channels, config.blocks_per_level, config.unshuffle_factor)

    def forward(
        self, inputs: torch.Tensor, truth_hu: torch.Tensor, weight: torch.Tensor, seeds: Sequence[int]
    ) -> torch.Tensor:
        """Return the mean squared error of the predicted noise, at one random time step for each slice."""
        time_steps = torch.tensor([self._time_steps[seed % len(self._time_steps)] for seed in seeds])
        noise = _draw_noise(_create_generators(seeds), truth_hu)
        signal_scale, noise_scale = _compute_scales(time_steps, inputs.device)
        noisy = signal_scale * normalise_hu(truth_hu) + noise_scale * noise
        error = self._predict_noise(noisy, time_steps, self.select_inputs(inputs)) - noise
        if self._config.residual:  # Use the clean image's error, or the noisiest steps would have almost no gradient.
            error = error * noise_scale / (signal_scale * _CORRECTION_SCALE)
        return (error**2 * weight).mean()

    def predict(
        self, inputs: torch.Tensor, seeds: Sequence[int], report_progress: ProgressCallback = ignore_progress
    ) -> torch.Tensor:
        """Return the median of the samples, and its distances to their lower and upper quantiles."""
        selected_inputs = self.select_inputs(inputs)
        generators = _create_generators(seeds)
        sample_count = self._config.sample_count
        samples = [
            self._draw_sample(
                selected_inputs,
                generators,
                self._time_steps,
                scale_progress(report_progress, index / sample_count, (index + 1) / sample_count),
            )
            for index in range(sample_count)
        ]
        quantiles = torch.tensor([QUANTILES[0], 0.5, QUANTILES[1]], device=inputs.device)
        lower_hu, median_hu, upper_hu = torch.stack(samples).quantile(quantiles, dim=0)
        return torch.cat([median_hu, median_hu - lower_hu, upper_hu - median_hu], dim=1)

    def predict_for_validation(self, inputs: torch.Tensor, seeds: Sequence[int]) -> torch.Tensor:
        """Return one sample, drawn with about five of the time steps."""
        time_steps = self._time_steps[:: max(len(self._time_steps) // 5, 1)]
        return self._draw_sample(self.select_inputs(inputs), _create_generators(seeds), time_steps, ignore_progress)

    def _draw_sample(
        self,
        selected_inputs: torch.Tensor,
        generators: Sequence[torch.Generator],
        time_steps: Sequence[int],
        report_progress: ProgressCallback,
    ) -> torch.Tensor:
        def predict_noise(noisy: torch.Tensor, time_step: int) -> torch.Tensor:
            return self._predict_noise(noisy, torch.full((len(selected_inputs),), time_step), selected_inputs)

        sample = sample_ddim(predict_noise, _draw_noise(generators, selected_inputs), time_steps, report_progress)
        return denormalise_hu(sample.clamp(-1, 1))

    def _predict_noise(
        self, noisy: torch.Tensor, time_steps: torch.Tensor, selected_inputs: torch.Tensor
    ) -> torch.Tensor:
        signal_scale, noise_scale = _compute_scales(time_steps, noisy.device)
        if self._config.residual:  # Start from the noise that `noisy` would contain if the CBCT were the clean image.
            noisy = (noisy - signal_scale * normalise_hu(selected_inputs[:, :1])) / noise_scale
        features = torch.cat([noisy, compute_features(selected_inputs, self._config.residual)], dim=1)
        output = self.denoiser(features.contiguous(memory_format=torch.channels_last), time_steps.to(noisy.device))
        return noisy - _CORRECTION_SCALE * output * signal_scale / noise_scale if self._config.residual else output


def _compute_scales(time_steps: torch.Tensor, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return √ᾱ and √(1 − ᾱ) for `time_steps`, each as [slice, 1, 1, 1]."""
    alpha_bars = _ALPHA_BARS[time_steps].to(device)[:, None, None, None]
    return alpha_bars.sqrt(), (1 - alpha_bars).sqrt()


def _create_generators(seeds: Sequence[int]) -> list[torch.Generator]:
    return [torch.Generator().manual_seed(seed) for seed in seeds]


def _draw_noise(generators: Sequence[torch.Generator], template: torch.Tensor) -> torch.Tensor:
    """Draw one channel of noise for each slice of `template`. It is drawn on the CPU, so every device gets the same."""
    noise = [torch.randn(1, *template.shape[2:], generator=generator) for generator in generators]
    return torch.stack(noise).to(template.device)
