"""The networks of the paper's size."""

import pytest
import torch

from opentps_stfrue.synthesis.networks.base import InputMode
from opentps_stfrue.training.presets import PRESETS


@pytest.mark.parametrize(("name", "million_parameters", "image_size"), [("unetpp", 112, 64), ("fast-ddpm", 114, 32)])
def test_paper_preset_has_papers_size_finite_gradients_and_finite_prediction(name, million_parameters, image_size):
    """`image_size` is the smallest on which the network can train."""
    preset = PRESETS[name]["paper"]
    config = preset.network_config
    if name == "fast-ddpm":
        config = config.copy_with_changes(sample_count=1, sampling_step_count=2)
    torch.manual_seed(0)
    network = config.build_network(InputMode.CBCT_AND_PRIORS)
    assert sum(parameter.numel() for parameter in network.parameters()) / 1e6 == pytest.approx(
        million_parameters, abs=0.5
    )
    assert preset.crop_size % network.stride == 0

    inputs = 200 * torch.randn(1, 3, image_size, image_size)
    loss = network(inputs, inputs[:, :1], torch.ones_like(inputs[:, :1]), [0])
    loss.backward()
    assert loss > 0
    assert all(parameter.grad.sum().isfinite() for parameter in network.parameters())

    with torch.inference_mode():
        outputs_hu = network.eval().predict(inputs, [0])
    assert outputs_hu.shape == (1, 3, image_size, image_size)
    assert outputs_hu.isfinite().all()
