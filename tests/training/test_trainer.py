from dataclasses import replace

import pytest
import torch

from opentps_stfrue.datasets.dataset import open_dataset
from opentps_stfrue.training.batches import SliceSampler
from opentps_stfrue.training.config import create_training_config
from opentps_stfrue.training.trainer import fit_network
from tests.builders.phantom_dataset import write_phantom_dataset

SMALL_ARCHITECTURES = {
    "unetpp": {"encoder": "resnet18", "decoder_channels": (8, 8, 8)},
    "fast-ddpm": {"channels": (8, 8)},
}


@pytest.fixture(scope="module", params=SMALL_ARCHITECTURES)
def training_run(request, tmp_path_factory):
    """The configuration and the result of two steps of a paper preset, with a small network."""
    directory = write_phantom_dataset(tmp_path_factory.mktemp("dataset"), {"patient": ("train", 2)}, image_size=32)
    config = create_training_config(request.param, None, "paper", "stale", 2, 2, 32, "fp32", 0)
    architecture = SMALL_ARCHITECTURES[request.param]
    config = replace(config, network_config=config.network_config.copy_with_changes(**architecture))
    network = config.build_network()
    sampler = SliceSampler(open_dataset(directory), config.input_config, 32, network.stride, seed=0, augment=True)
    return config, fit_network(network, sampler, None, config.schedule, None, config.precision)


def test_fit_network_paper_schedule_updates_weights(training_run):
    config, result = training_run
    initial_weights, trained_weights = (
        torch.nn.utils.parameters_to_vector(parameter.cpu().contiguous() for parameter in network.parameters())
        for network in (config.build_network(), result.network)
    )
    assert result.curve[-1]["training_loss"] > 0
    assert trained_weights.isfinite().all()
    assert not torch.equal(trained_weights, initial_weights)


def test_fit_network_loading_time_is_part_of_training_time(training_run):
    _, result = training_run
    assert 0 < result.loading_s < result.training_s
