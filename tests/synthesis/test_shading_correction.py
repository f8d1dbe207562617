import numpy as np
import pytest

from opentps_stfrue.imaging.grid import create_image_like, get_array_view
from opentps_stfrue.synthesis.shading_correction import correct_shading
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates

GRID = create_centred_image(np.zeros((24, 100, 130)))
X, Y, Z = get_voxel_coordinates(GRID)
BODY = np.hypot(X / 120, Y / 85) < 1
LUNG = np.hypot(X - 55, Y) < 40
EFFUSION = LUNG & (Y > 15)
GAS = np.hypot(X + 50, Y) < 15


def test_correct_shading_removes_shading_and_keeps_effusion_and_new_gas():
    planning_ct = create_painted_image(GRID, (BODY, 30), (LUNG, -800))
    true_hu = get_array_view(create_painted_image(GRID, (BODY, 30), (LUNG, -750), (EFFUSION, 10), (GAS, -1000)))
    cbct = create_image_like((true_hu + 1000) * (0.75 + 0.0008 * X + 1e-5 * Y**2) - 1000, GRID)
    fov = create_image_like(np.ones_like(BODY), GRID)
    error_hu = get_array_view(correct_shading(cbct, planning_ct, create_image_like(BODY, GRID), fov)) - true_hu
    assert np.abs(error_hu[BODY & ~LUNG]).mean() < 5
    assert error_hu[EFFUSION].mean() == pytest.approx(0, abs=25)
    assert error_hu[LUNG & ~EFFUSION].mean() == pytest.approx(0, abs=8)
