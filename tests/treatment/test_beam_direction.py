import numpy as np
import pytest

from tests.builders.plans import create_spot_plan


@pytest.mark.parametrize(
    ("gantry_deg", "couch_deg", "expected_source_direction"),
    [(0, 0, (0, -1, 0)), (90, 0, (1, 0, 0)), (180, 0, (0, 1, 0)), (90, 270, (0, 0, 1)), (90, 90, (0, 0, -1))],
    ids=["anterior", "left", "posterior", "superior", "inferior"],
)
def test_spot_axes_cardinal_angles_follow_iec_61217(gantry_deg, couch_deg, expected_source_direction):
    beam = create_spot_plan(gantry_deg=gantry_deg, couch_deg=couch_deg).beams[0]
    _, directions = beam.compute_spot_axes((2000, 2000))
    np.testing.assert_allclose(-directions[0], expected_source_direction, atol=1e-9)
