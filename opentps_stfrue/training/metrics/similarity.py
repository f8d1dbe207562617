"""PSNR and masked multi-scale SSIM, as the SynthRAD2025 challenge computes them. Arrays are [z, y, x] in HU."""

import numpy as np
from scipy import ndimage

_MIN_HU = -1024.0
_MAX_HU = 3071.0
_RANGE_HU = _MAX_HU - _MIN_HU
_ROUNDING_VARIANCE = 1 / 12
"""The mean squared error of rounding to whole HU, which limits the PSNR."""

_SCALE_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
_WINDOW_SIZE = 7
_MIN_IMAGE_SIZE = 97
"""Shorter axes are padded to this length, so that the window still fits at the coarsest scale."""


def compute_psnr_db(hu: np.ndarray, truth_hu: np.ndarray, mask: np.ndarray) -> float:
    """Return the peak signal-to-noise ratio inside `mask`, with both images clipped to −1024 to 3071 HU."""
    error_hu = hu[mask].clip(_MIN_HU, _MAX_HU).astype(float) - truth_hu[mask].clip(_MIN_HU, _MAX_HU)
    return float(10 * np.log10(_RANGE_HU**2 / max(np.mean(error_hu**2), _ROUNDING_VARIANCE)))


def compute_ssim_map(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the SSIM of each voxel, with a uniform window and sample covariance. The inputs are HU + 1024."""
    c1 = (0.01 * _RANGE_HU) ** 2
    c2 = (0.03 * _RANGE_HU) ** 2
    bessel_factor = _WINDOW_SIZE**3 / (_WINDOW_SIZE**3 - 1)
    mean_1, mean_2, mean_squares, mean_product = (
        ndimage.uniform_filter(values, _WINDOW_SIZE) for values in (first, second, first**2 + second**2, first * second)
    )
    luminance = (2 * mean_1 * mean_2 + c1) / (mean_1 * mean_1 + mean_2 * mean_2 + c1)
    return (
        luminance
        * (2 * bessel_factor * (mean_product - mean_1 * mean_2) + c2)
        / (bessel_factor * (mean_squares - mean_1 * mean_1 - mean_2 * mean_2) + c2)
    )


def compute_ms_ssim(hu: np.ndarray, truth_hu: np.ndarray, mask: np.ndarray) -> float:
    """Return the 3D multi-scale SSIM inside `mask`, or NaN if the mask vanishes at some scale.

    Unlike Wang et al., the challenge applies each scale's exponent before the mean, and includes luminance in each.
    """
    missing_lengths = np.maximum(_MIN_IMAGE_SIZE - np.array(mask.shape), 0)
    padding = [(length // 2, length - length // 2) for length in missing_lengths]
    images = [
        np.pad(mask * (image.astype("f4").clip(_MIN_HU, _MAX_HU) - np.float32(_MIN_HU)), padding, "edge")
        for image in (hu, truth_hu)
    ]
    mask = np.pad(mask, padding, "edge")
    interior = (slice(_WINDOW_SIZE // 2, -(_WINDOW_SIZE // 2)),) * 3
    score = 1.0
    for weight in _SCALE_WEIGHTS:
        if not mask[interior].any():
            return float("nan")
        ssim = compute_ssim_map(*images)[interior][mask[interior]]
        score *= min(float((ssim.clip(0) ** weight).mean(dtype=float)), 1.0)
        images = [ndimage.uniform_filter(image, 2, mode="constant")[::2, ::2, ::2] for image in images]
        mask = mask[::2, ::2, ::2]
    return score
