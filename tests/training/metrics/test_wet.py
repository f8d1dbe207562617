import numpy as np
import pytest

from opentps_stfrue.training.metrics.wet import approximate_stopping_power, compute_midplane_wet_mm

WATER_BOX = np.pad(np.ones((2, 20, 40), bool), ((0, 0), (5, 5), (5, 5)))
WATER_BOX_HU = np.where(WATER_BOX, 0, -1000)
SPACING_MM = np.array([3.0, 2.0, 2.0])


def test_midplane_wet_water_box_equals_half_its_sides():
    wet_mm = compute_midplane_wet_mm(WATER_BOX_HU, WATER_BOX, np.ones_like(WATER_BOX), SPACING_MM)
    assert sorted(wet_mm) == [20] * 160 + [40] * 80


def test_midplane_wet_omits_rays_through_body_outside_fov():
    fov = np.ones_like(WATER_BOX)
    fov[:, :, :8] = False
    assert len(compute_midplane_wet_mm(WATER_BOX_HU, WATER_BOX, fov, SPACING_MM)) == 2 * (37 + 37 + 20)


def test_stopping_power_matches_generic_scanner_table(generic):
    table = generic.get_hu_table()
    hu = np.arange(-1000, 3072, 10)
    assert approximate_stopping_power(hu) == pytest.approx(table.look_up(table.rsp, hu), abs=0.04)
