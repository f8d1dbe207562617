"""The margins that the pixel-wise conformal methods store."""

import numpy as np

from opentps_stfrue.synthesis.bundle.margin_map import MarginMap, PixelGrid


def test_resample_margins_beyond_map_gives_widest_margin():
    margin_map = MarginMap(np.arange(9.0).reshape(3, 3), np.ones((3, 3), bool))
    assert margin_map.resample_margins(PixelGrid((1, 5), (0, 3))).tolist() == [[8, 8, 3, 4, 5]]
