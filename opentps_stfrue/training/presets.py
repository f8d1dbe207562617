"""The size and training schedule of each network: the paper's, one for a GPU, and small ones for a CPU.

"The paper" is STF-RUE, the publication that this package implements (see docs/paper.md).
"""

from dataclasses import dataclass

from opentps_stfrue.synthesis.bundle.model_card import NetworkConfig
from opentps_stfrue.synthesis.networks.fast_ddpm import DiffusionConfig
from opentps_stfrue.synthesis.networks.guided import GuidedConfig
from opentps_stfrue.synthesis.networks.unetpp import UNetConfig


@dataclass(frozen=True)
class TrainingSchedule:
    """The settings of the optimiser and of its batches.

    Attributes:
        step_count: The number of optimiser steps.
        batch_size: The number of slices in each step, over all processes.
        micro_batch_size: The number of slices in one forward pass. A larger batch accumulates several passes.
        learning_rate: The peak learning rate.
        weight_decay: The optimiser's decoupled weight decay.
        ema_decay: The decay of an exponential moving average of the weights, which is trained at a constant learning
            rate. If None, there is no average, and the learning rate has a cosine decay.
        patch_size: The side length of a training patch in pixels, if there is no crop.
        uses_muon: The optimiser is Muon, and not AdamW.
    """

    step_count: int
    batch_size: int
    micro_batch_size: int
    learning_rate: float
    weight_decay: float = 0.0
    ema_decay: float | None = None
    patch_size: int = 80
    uses_muon: bool = False

    @property
    def validation_interval(self) -> int:
        """The number of steps between two points of the learning curve."""
        return min(max(self.step_count // 10, 20), 2000)


@dataclass(frozen=True)
class TrainingPreset:
    """An architecture with its schedule.

    Attributes:
        network_config: The network's architecture.
        schedule: The optimiser's settings.
        crop_size: The side length of the paper's centre crop in pixels. If None, training uses random patches, and
            evaluation uses whole slices.
    """

    network_config: NetworkConfig
    schedule: TrainingSchedule
    crop_size: int | None = None


PRESETS = {
    "unetpp": {
        "small": TrainingPreset(
            UNetConfig(encoder="resnet18", decoder_channels=(48, 32, 16), residual=True),
            TrainingSchedule(
                step_count=2000, batch_size=16, micro_batch_size=16, learning_rate=2e-3, weight_decay=1e-3
            ),
        ),
        "paper": TrainingPreset(
            UNetConfig(encoder="resnext101_32x8d", decoder_channels=(256, 128, 64, 32, 16), residual=False),
            TrainingSchedule(step_count=100_000, batch_size=8, micro_batch_size=4, learning_rate=1e-4),
            crop_size=416,
        ),
    },
    "guided": {
        "small": TrainingPreset(
            GuidedConfig(channels=(32, 48, 64, 96), haze=True, mirror=False),
            TrainingSchedule(
                step_count=4000,
                batch_size=16,
                micro_batch_size=16,
                learning_rate=3e-3,
                weight_decay=0.04,
                patch_size=48,
                uses_muon=True,
            ),
        ),
        "gpu": TrainingPreset(
            GuidedConfig(channels=(32, 48, 64, 96), haze=True, mirror=False),
            TrainingSchedule(
                step_count=20_000,
                batch_size=128,
                micro_batch_size=128,
                learning_rate=3e-3,
                weight_decay=0.04,
                patch_size=64,
                uses_muon=True,
            ),
        ),
    },
    "fast-ddpm": {
        "small": TrainingPreset(
            DiffusionConfig(
                channels=(16, 32, 48),
                blocks_per_level=1,
                unshuffle_factor=2,
                residual=True,
                sampling_step_count=40,
                sample_count=8,
            ),
            TrainingSchedule(step_count=4000, batch_size=16, micro_batch_size=16, learning_rate=2e-3),
        ),
        "paper": TrainingPreset(
            DiffusionConfig(
                channels=(128, 128, 256, 256, 512, 512),
                blocks_per_level=2,
                unshuffle_factor=1,
                residual=False,
                sampling_step_count=40,
                sample_count=20,
            ),
            TrainingSchedule(
                step_count=400_000, batch_size=16, micro_batch_size=1, learning_rate=2e-5, ema_decay=0.999
            ),
            crop_size=416,
        ),
    },
}
"""The presets, by the values of the options `network` and `preset`."""
