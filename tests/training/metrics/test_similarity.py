"""PSNR and MS-SSIM against scikit-image, under SynthRAD's rules of clipping and masking."""

import numpy as np
import pytest
from scipy import signal
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.training.metrics.similarity import compute_ms_ssim, compute_psnr_db


@pytest.fixture(scope="module")
def scans(neck):
    """A noisy synthetic CT, the true CT with a metal cube, and the body mask."""
    truth_hu = np.tile(get_array_view(neck)[:, 3:101, 7:105], (2, 1, 1))[:98]
    truth_hu[40:44, 40:44, 40:44] = 9000
    return 0.9 * truth_hu + np.random.default_rng(0).normal(-30, 60, truth_hu.shape), truth_hu, truth_hu > -500


def prepare_reference_images(sct_hu, truth_hu, mask):
    return [np.where(mask, hu.clip(-1024, 3071), -1024).astype(float) + 1024 for hu in (sct_hu, truth_hu)]


def test_psnr_matches_scikit_image(scans):
    _, _, mask = scans
    expected = peak_signal_noise_ratio(*(image[mask] for image in prepare_reference_images(*scans)), data_range=4095)
    assert compute_psnr_db(*scans) == pytest.approx(expected)


def test_ms_ssim_matches_scikit_image(scans):
    _, _, mask = scans
    images = prepare_reference_images(*scans)
    interior = np.s_[3:-3, 3:-3, 3:-3]
    expected = 1.0
    for weight in (0.0448, 0.2856, 0.3001, 0.2363, 0.1333):
        _, ssim = structural_similarity(*images, data_range=4095, full=True)
        expected *= (ssim[interior][mask[interior]].clip(0) ** weight).mean()
        images = [signal.convolve(image, np.full((2, 2, 2), 1 / 8), "same")[::2, ::2, ::2] for image in images]
        mask = mask[::2, ::2, ::2]
    assert expected < 0.99
    assert compute_ms_ssim(*scans) == pytest.approx(expected, abs=1e-4)


def test_ms_ssim_identical_images_is_1(scans):
    _, truth_hu, mask = scans
    assert compute_ms_ssim(truth_hu, truth_hu, mask) == pytest.approx(1, abs=1e-4)
