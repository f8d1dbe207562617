"""Inference on a volume of any size and pixel spacing, in batches of slices."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch.nn import functional

from opentps_stfrue.runtime.progress import ProgressCallback, ignore_progress, scale_progress
from opentps_stfrue.synthesis.networks.base import TranslationNetwork

_PIXELS_PER_BATCH = 150_000


@contextmanager
def _use_full_precision() -> Iterator[None]:
    """Turn off TF32, with which a GPU rounds a convolution's inputs to 10 bits and so differs from the CPU."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous_precision = convolutions.fp32_precision
    convolutions.fp32_precision = "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = previous_precision


@torch.inference_mode()
@_use_full_precision()
def predict_volume(
    network: TranslationNetwork,
    channels: Sequence[np.ndarray],
    zoom: tuple[float, float] = (1.0, 1.0),
    report_progress: ProgressCallback = ignore_progress,
) -> np.ndarray:
    """Run `network.predict` on every slice, with the slice's index as its seed.

    Args:
        network: The network, in evaluation mode.
        channels: The network's input channels, each [z, y, x].
        zoom: The (y, x) factors by which the slices are resized for the network. The output is resized back.
        report_progress: Called with the fraction that is complete.

    Returns:
        The synthetic CT and its lower and upper heuristic radii, in HU, as float32 [3, z, y, x].
    """
    device = next(network.parameters()).device
    slice_count, *slice_shape = channels[0].shape
    row_count, column_count = (max(1, round(length * factor)) for length, factor in zip(slice_shape, zoom, strict=True))
    batch_size = max(1, _PIXELS_PER_BATCH // max(row_count * column_count, slice_shape[0] * slice_shape[1] // 4))
    padding = (0, -column_count % network.stride, 0, -row_count % network.stride)
    outputs_hu = np.empty((3, slice_count, *slice_shape), "f4")
    for start in range(0, slice_count, batch_size):
        stop = min(start + batch_size, slice_count)
        report_progress(start / slice_count)
        inputs = torch.from_numpy(np.stack([channel[start:stop] for channel in channels], 1, dtype="f4"))
        resized_inputs = _resize_slices(inputs, [row_count, column_count])
        padded_inputs = functional.pad(resized_inputs, padding, mode="replicate")
        batch_hu = network.predict(
            padded_inputs.to(device, memory_format=torch.channels_last),
            range(start, stop),
            scale_progress(report_progress, start / slice_count, stop / slice_count),
        )
        batch_hu = _resize_slices(batch_hu[..., :row_count, :column_count].cpu(), slice_shape)
        batch_hu[:, 1:].clamp_(min=0)
        if network.residual and max(zoom) < 1:
            fine_hu, coarse_hu = (network.select_inputs(batch)[:, :1] for batch in (inputs, resized_inputs))
            batch_hu += _restore_detail(fine_hu - _resize_slices(coarse_hu, slice_shape), inputs[:, 1:2] > 0)
        outputs_hu[:, start:stop] = batch_hu.transpose(0, 1).numpy()
    return outputs_hu


def _resize_slices(batch: torch.Tensor, slice_shape: list[int]) -> torch.Tensor:
    if list(batch.shape[2:]) == slice_shape:
        return batch
    return functional.interpolate(batch, slice_shape, mode="bicubic", antialias=True)


def _restore_detail(detail_hu: torch.Tensor, body: torch.Tensor) -> torch.Tensor:
    """Return what to add to the three outputs for `detail_hu`, the part of the CBCT that downsampling removed.

    A Wiener filter keeps its edges and removes its noise. No network has corrected the detail, so half of its local
    amplitude is added to both heuristic radii.
    """
    power = functional.avg_pool2d(detail_hu**2, 3, 1, 1)
    noise_power = torch.where(body, power, torch.nan)[..., ::2, ::2].flatten(1).nanmedian(dim=1).values.nan_to_num()
    filtered_hu = detail_hu * (1 - noise_power[:, None, None, None] / power.clamp(min=1)).clamp(min=0)
    radius_hu = power.sqrt() / 2
    return torch.cat([filtered_hu, radius_hu, radius_hu], dim=1)
