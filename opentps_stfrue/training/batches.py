"""Training batches of random square patches.

Each patch depends only on the seed and on its index in the run. So a resumed run, and a run with any number of
processes, sees the same data.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from opentps_stfrue.datasets.dataset import ScanDataset
from opentps_stfrue.datasets.sample import TrainingSample
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.arrays import Box, find_bounding_box
from opentps_stfrue.synthesis.bundle.model_card import InputConfig
from opentps_stfrue.training.augmentation import apply_affine, draw_affine

_AUGMENTATION_LIMITS = {"max_rotation_deg": 15.0, "max_shift": 0.1, "max_scale": 0.1}


@dataclass(frozen=True)
class TrainingBatch:
    """A batch of patches.

    Attributes:
        slices: [slice, channel, y, x]. The channels are the network's inputs, the true CT in HU, and the loss weight.
        seeds: The seed of the network's random draws for each slice.
    """

    slices: torch.Tensor
    seeds: list[int]

    def to_device(self, device: torch.device, micro_batch: slice = slice(None)) -> tuple[torch.Tensor, ...]:
        """Return the inputs, the true CT and the loss weight of the slices `micro_batch`, on `device`."""
        return self.slices[micro_batch].to(device, memory_format=torch.channels_last).tensor_split([-2, -1], dim=1)


class SliceSampler:
    """A source of random patches from a prepared dataset, in which every scan is equally likely.

    Args:
        dataset: The scans.
        input_config: The preparation of the network's input. With a crop size, each patch is that centre crop.
        patch_size: The side of a patch in pixels, if there is no crop size.
        stride: The network's stride. The side is rounded up to a multiple of it, and of 8.
        seed: The seed of the run.
        augment: Apply random flips and affine transforms.

    Attributes:
        pixel_sizes_mm: The pixel height and width of every scan.
    """

    def __init__(
        self, dataset: ScanDataset, input_config: InputConfig, patch_size: int, stride: int, seed: int, augment: bool
    ) -> None:
        self._dataset = dataset
        self._input_config = input_config
        self._seed = seed
        self._augment = augment
        size_multiple = max(stride, 8)
        self._patch_size = math.ceil((input_config.crop_size or patch_size) / size_multiple) * size_multiple
        self._trainable_boxes: list[Box] = []
        self._haze_by_scan: list[np.ndarray] = []
        self.pixel_sizes_mm: list[float] = []
        for entry in dataset.entries:
            sample = dataset.load_sample(entry)
            trainable = sample.get_mask("scored") & sample.get_mask("in_loss")
            if not trainable.any():
                raise InputError(
                    f"{entry}: the scan has no voxel that can be trained on. Move the scan out of the dataset."
                )
            self._trainable_boxes.append(find_bounding_box(trainable))
            self._haze_by_scan.append(sample.to_network_input(input_config).measure_haze())
            self.pixel_sizes_mm += sample.metadata.spacing_mm[1:]

    def sample_batch(self, patch_indices: Sequence[int]) -> TrainingBatch:
        """Return the patches that have `patch_indices` in the run."""
        generators = [np.random.default_rng([self._seed, index]) for index in patch_indices]
        slices = torch.from_numpy(np.stack(list(map(self._sample_patch, generators)), dtype="f4"))
        return TrainingBatch(slices, [int(rng.integers(2**62)) for rng in generators])

    def _sample_patch(self, rng: np.random.Generator) -> np.ndarray:
        """Return one slice of a `TrainingBatch`, as [channel, y, x]."""
        input_config = self._input_config
        scan_index = rng.integers(len(self._trainable_boxes))
        sample = self._dataset.load_sample(self._dataset.entries[scan_index])
        z_range, *in_plane_ranges = self._trainable_boxes[scan_index]
        centre_yx = sample.metadata.middle_yx
        if not input_config.crop_size:
            half_size = self._patch_size // 2
            limits = np.sort([(side.start + half_size, side.stop - half_size) for side in in_plane_ranges])
            centre_yx = tuple(rng.integers(limits[:, 0], limits[:, 1], endpoint=True).tolist())
        matrix = self._draw_augmentation(rng) if self._augment else np.eye(2, 3)
        z_indices = rng.integers(z_range.start, z_range.stop) + np.array([0, -1, 1] if input_config.guided else [0])
        stacks, is_inside = apply_affine(
            sample.stack[z_indices.clip(0, len(sample.stack) - 1), None], matrix, centre_yx, (self._patch_size,) * 2
        )
        patch = TrainingSample(sample.metadata, stacks[0], tuple(stacks[1:]))
        network_input = patch.to_network_input(input_config, uncropped=True)
        channels = replace(network_input, scan_haze=self._haze_by_scan[scan_index]).get_channels(input_config.guided)
        return np.concatenate([*channels, patch.get_hu("truth"), patch.get_mask("in_loss") & is_inside])

    def _draw_augmentation(self, rng: np.random.Generator) -> np.ndarray:
        """Draw the 2 × 3 matrix of a patch's transform. Half of all patches are mirrored."""
        matrix = np.eye(2, 3)
        if self._input_config.guided:
            # The guided network learns the scanner's blur, which only flips and quarter turns preserve.
            matrix = matrix[::-1] if rng.random() < 0.25 else matrix
            matrix[:, 0] *= rng.choice([1, -1], p=[0.8, 0.2])
        elif rng.random() < 0.5:
            matrix = draw_affine(rng, self._patch_size, **_AUGMENTATION_LIMITS)
        matrix[:, 1] *= rng.choice([-1, 1])
        return matrix


@dataclass(frozen=True)
class StepBatches(torch.utils.data.Dataset[TrainingBatch]):
    """A torch dataset, indexed by training step, of one process's part of each batch."""

    sampler: SliceSampler
    batch_size: int
    process_index: int
    process_count: int

    def __getitem__(self, step: int) -> TrainingBatch:
        return self.sampler.sample_batch(
            range(step * self.batch_size + self.process_index, (step + 1) * self.batch_size, self.process_count)
        )
