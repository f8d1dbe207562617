"""Inference with untrained networks of the small presets."""

import numpy as np
import pytest
import torch

from opentps_stfrue.synthesis.networks.base import InputMode
from opentps_stfrue.synthesis.networks.inference import predict_volume
from opentps_stfrue.training.presets import PRESETS

GUIDE_CHANNEL = 6


def build_small_network(name, input_mode=InputMode.CBCT_AND_PRIORS):
    torch.manual_seed(0)
    config = PRESETS[name]["small"].network_config
    if name == "fast-ddpm":
        config = config.copy_with_changes(sampling_step_count=4, sample_count=3)
    return config.build_network(input_mode).eval()


def generate_channels(seed=0, shape=(3, 21, 30)):
    """Return a random CBCT, body mask and bone mask."""
    rng = np.random.default_rng(seed)
    return rng.normal(0, 200, shape), rng.random(shape) < 0.7, rng.random(shape) < 0.2


@pytest.mark.parametrize("name", ["unetpp", "fast-ddpm"])
@pytest.mark.parametrize(
    ("input_mode", "uses_cbct", "uses_priors"),
    [(InputMode.CBCT, True, False), (InputMode.PRIORS, False, True), (InputMode.CBCT_AND_PRIORS, True, True)],
)
def test_predict_volume_depends_only_on_channels_of_input_mode(name, input_mode, uses_cbct, uses_priors):
    network = build_small_network(name, input_mode)
    cbct_hu, *priors = generate_channels()
    other_cbct_hu, *other_priors = generate_channels(1)
    outputs_hu = predict_volume(network, [cbct_hu, *priors])
    assert outputs_hu.shape == (3, *cbct_hu.shape)
    assert (outputs_hu[1:] >= 0).all()
    assert np.array_equal(outputs_hu, predict_volume(network, [other_cbct_hu, *priors])) != uses_cbct
    assert np.array_equal(outputs_hu, predict_volume(network, [cbct_hu, *other_priors])) != uses_priors


def test_predict_volume_guided_network_uses_every_image_and_guide_only_if_flagged():
    network = build_small_network("guided")
    cbct_hu, body, bone = generate_channels()
    preceding_hu, following_hu, guide_hu = (generate_channels(seed)[0] for seed in (1, 2, 3))
    ones = np.ones_like(body)

    def depends_on_channel(index, has_guide):
        channels = [cbct_hu, body, bone, preceding_hu, following_hu, ones, guide_hu, has_guide * ones, *[0 * ones] * 4]
        outputs_hu = predict_volume(network, channels)
        channels[index] = channels[index][:, ::-1]
        return not np.array_equal(outputs_hu, predict_volume(network, channels))

    assert all(depends_on_channel(index, has_guide=True) for index in (0, 1, 2, 3, 4, GUIDE_CHANNEL))
    assert not depends_on_channel(GUIDE_CHANNEL, has_guide=False)


def test_predict_volume_pixels_finer_than_training_keeps_edge_and_removes_noise():
    clean_hu = np.where(np.arange(96) < 48, 0, 1000) + np.zeros((1, 96, 1))
    hu = clean_hu + np.random.default_rng(0).normal(0, 30, clean_hu.shape)
    ones = np.ones_like(clean_hu)
    network = build_small_network("guided")  # Before training, it copies the CBCT.
    sct_hu = predict_volume(network, [hu, ones, ones, hu, hu, ones, hu, ones, *[0 * ones] * 4], zoom=(0.33, 0.33))[0]
    assert (sct_hu[..., 48] - sct_hu[..., 47]).mean() == pytest.approx(1000, abs=60)
    assert (sct_hu - clean_hu)[..., :36].std() < 20


def test_predict_volume_diffusion_samples_do_not_depend_on_batch_size(monkeypatch):
    network = build_small_network("fast-ddpm")
    expected_hu = predict_volume(network, generate_channels())
    monkeypatch.setattr("opentps_stfrue.synthesis.networks.inference._PIXELS_PER_BATCH", 1)
    np.testing.assert_allclose(predict_volume(network, generate_channels()), expected_hu, atol=0.5)
    assert (expected_hu[1] + expected_hu[2]).mean() > 1
