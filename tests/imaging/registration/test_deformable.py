"""The deformation of a cylinder of 80 mm radius to one that has lost 6 mm, of which a CBCT shows the left half."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opentps_stfrue.imaging.extrapolation import extrapolate_smoothly
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.imaging.registration.deformable import deform_ct_to_cbct
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates

GRID = create_centred_image(np.zeros((8, 140, 180)), (1.5, 1.5, 3))
X, Y, Z = get_voxel_coordinates(GRID)
RADIUS_MM = np.hypot(X, Y)


def test_deform_ct_to_cbct_continues_the_skin_across_the_edge_and_then_fades():
    ct = create_painted_image(GRID, (RADIUS_MM < 80, 0))
    fov = X < -30
    cbct_hu = np.where(fov, get_array_view(create_painted_image(GRID, (RADIUS_MM < 74, 0))), get_array_view(ct))
    deformed_hu = deform_ct_to_cbct(ct, cbct_hu, fov, (slice(None),) * 3)

    def measure_radius_mm(x_mm):
        column = np.abs(X[0, 0] - x_mm).argmin()
        return np.hypot(X[0, 0, column], 1.5 * (1 + deformed_hu[4, :, column] / 1000).sum() / 2)

    assert measure_radius_mm(-35) == pytest.approx(74, abs=1)
    assert measure_radius_mm(-27) == pytest.approx(measure_radius_mm(-33), abs=1)
    assert measure_radius_mm(65) == pytest.approx(80, abs=1)


@given(st.integers(0, 2**32 - 1), st.integers(0, 4))
def test_extrapolate_smoothly_keeps_known_values_and_never_overshoots(seed, level_count):
    rng = np.random.default_rng(seed)
    values = rng.uniform(2, 5, rng.integers(1, 12, 3)).astype("f4")
    is_known = rng.random(values.shape) < 0.2
    extrapolated = extrapolate_smoothly(values, is_known, level_count)
    np.testing.assert_array_equal(extrapolated[is_known], values[is_known])
    assert 0 <= extrapolated.min() <= extrapolated.max() <= 5.001
