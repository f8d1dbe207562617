"""The U-Net of DDPM, which Fast-DDPM also uses: residual blocks conditioned on the time step, and self-attention.

The modules' attribute names are the keys of `weights.safetensors`, and must not be renamed.
"""

import math
from collections.abc import Sequence

import torch
from torch import nn

_ATTENTION_LEVEL = 4
"""The level with self-attention. Each level halves the resolution, so this one has a sixteenth of it."""


def _create_group_norm(channel_count: int) -> nn.GroupNorm:
    return nn.GroupNorm(math.gcd(32, channel_count // 2), channel_count)


def _add_preactivation(channel_count: int, layer: nn.Module) -> nn.Sequential:
    """Return `layer`, preceded by a group normalisation of `channel_count` channels and a SiLU."""
    return nn.Sequential(_create_group_norm(channel_count), nn.SiLU(), layer)


def _create_convolution(in_channels: int, out_channels: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, stride, padding=1)


class _SelfAttention(nn.Module):
    """Single-head self-attention over all pixels, with a residual connection."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.norm = _create_group_norm(channel_count)
        self.attend = nn.MultiheadAttention(channel_count, 1, batch_first=True)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        tokens = self.norm(features).flatten(2).mT
        return features + self.attend(tokens, tokens, tokens, need_weights=False)[0].mT.reshape(features.shape)


class _ResidualBlock(nn.Module):
    """Two convolutions, `first` and `second`. Between them, `time` adds a projection of the time embedding."""

    def __init__(self, in_channels: int, out_channels: int, embedding_size: int, has_attention: bool) -> None:
        super().__init__()
        self.first = _add_preactivation(in_channels, _create_convolution(in_channels, out_channels))
        self.second = _add_preactivation(out_channels, _create_convolution(out_channels, out_channels))
        self.time = nn.Linear(embedding_size, out_channels)
        self.skip = nn.Identity() if in_channels == out_channels else nn.Conv2d(in_channels, out_channels, 1)
        self.attention = _SelfAttention(out_channels) if has_attention else nn.Identity()

    def forward(self, features: torch.Tensor, embedding: torch.Tensor) -> torch.Tensor:
        return self.attention(
            self.skip(features) + self.second(self.first(features) + self.time(embedding)[..., None, None])
        )


class Denoiser(nn.Module):
    """A U-Net from four channels (the noisy image, CBCT, body and bone) to one.

    Args:
        channels: The channel count of each level, from the finest.
        blocks_per_level: The number of residual blocks in each level of the encoder. The decoder has one more.
        unshuffle_factor: The side of the square of pixels that the first layer stacks into channels. A factor of 2
            saves most of the computation.
    """

    def __init__(self, channels: Sequence[int], blocks_per_level: int, unshuffle_factor: int) -> None:
        super().__init__()
        width = channels[0]  # The channel count after the layers that exist so far.
        self._sinusoid_count = width
        embedding_size = 4 * width
        self.time = nn.Sequential(  # The time embedding.
            nn.Linear(width, embedding_size), nn.SiLU(), nn.Linear(embedding_size, embedding_size), nn.SiLU()
        )
        self.stem = nn.Sequential(
            nn.PixelUnshuffle(unshuffle_factor), _create_convolution(4 * unshuffle_factor**2, width)
        )
        self.down = nn.ModuleList()  # The encoder.
        self.up = nn.ModuleList()  # The decoder.
        skip_widths = [width]
        for level, level_width in enumerate(channels):
            if level:
                self.down.append(_create_convolution(width, width, stride=2))
                skip_widths.append(width)
            for _ in range(blocks_per_level):
                self.down.append(_ResidualBlock(width, level_width, embedding_size, level == _ATTENTION_LEVEL))
                width = level_width
                skip_widths.append(width)
        has_attention = len(channels) > _ATTENTION_LEVEL
        self.middle = nn.ModuleList(  # The bottleneck.
            [
                _ResidualBlock(width, width, embedding_size, has_attention),
                _ResidualBlock(width, width, embedding_size, False),
            ]
        )
        for level, level_width in reversed(list(enumerate(channels))):
            for _ in range(blocks_per_level + 1):
                in_channels = width + skip_widths.pop()
                self.up.append(_ResidualBlock(in_channels, level_width, embedding_size, level == _ATTENTION_LEVEL))
                width = level_width
            if level:
                self.up.append(nn.Sequential(nn.Upsample(scale_factor=2), _create_convolution(width, width)))
        self.head = nn.Sequential(
            _add_preactivation(width, _create_convolution(width, unshuffle_factor**2)),
            nn.PixelShuffle(unshuffle_factor),
        )

    def forward(self, features: torch.Tensor, time_steps: torch.Tensor) -> torch.Tensor:
        """Return [slice, 1, y, x] for `features` [slice, 4, y, x] and one time step for each slice."""
        angles = time_steps[:, None] * torch.logspace(0, -4, self._sinusoid_count // 2, device=time_steps.device)
        embedding = self.time(torch.cat([angles.sin(), angles.cos()], dim=1))
        features = self.stem(features)
        skips = [features]
        for layer in self.down:
            features = layer(features, embedding) if isinstance(layer, _ResidualBlock) else layer(features)
            skips.append(features)
        for layer in self.middle:
            features = layer(features, embedding)
        for layer in self.up:
            if isinstance(layer, _ResidualBlock):
                features = layer(torch.cat([features, skips.pop()], dim=1), embedding)
            else:
                features = layer(features)
        return self.head(features).float()
