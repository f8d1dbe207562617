import torch

from opentps_stfrue.synthesis.networks.base import WINDOW_HU, denormalise_hu, normalise_hu


def test_normalise_hu_clips_to_fixed_window():
    assert normalise_hu(torch.tensor([-3000, -1024, 3071, 9000])).tolist() == [-1, -1, 1, 1]


def test_denormalise_hu_maps_unit_interval_to_window():
    assert denormalise_hu(torch.tensor([-1, 1])).tolist() == list(WINDOW_HU)
