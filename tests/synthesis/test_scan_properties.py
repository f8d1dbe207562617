"""What is measured on a trunk of 300 × 200 mm before and after the network: contrast agent, haze, site and bounds."""

import numpy as np
import pytest

from opentps_stfrue.imaging.grid import get_array_view, get_spacing_zyx
from opentps_stfrue.synthesis.body_site import detect_body_site
from opentps_stfrue.synthesis.contrast_agent import remove_contrast_agent
from opentps_stfrue.synthesis.haze import measure_haze
from opentps_stfrue.synthesis.outside_fov import BEYOND_SCAN_MM, add_outside_fov_radii
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates

GRID = create_centred_image(np.zeros((12, 130, 180)), (2, 2, 3))
SPACING_MM = get_spacing_zyx(GRID)
X, Y, Z = get_voxel_coordinates(GRID)
BODY = np.hypot(X / 150, Y / 100) < 1
KIDNEY = np.hypot(X - 60, Y - 20) < 25
VERTEBRA = np.hypot(X, Y - 50) < 20
LUNGS = np.hypot(np.abs(X) - 75, Y) < 50
TRACHEA = np.hypot(X, Y + 30) < 9
EVERYWHERE = np.ones_like(BODY)


def paint_hu(*layers, **options):
    return get_array_view(create_painted_image(GRID, *layers, **options))


def test_remove_contrast_agent_lowers_an_enhanced_kidney_and_keeps_marrow():
    hu = paint_hu((BODY, 30), (KIDNEY, 190), (VERTEBRA, 700), (np.hypot(X, Y - 50) < 17, 190))
    np.testing.assert_array_equal(remove_contrast_agent(hu, BODY, VERTEBRA, SPACING_MM), np.where(KIDNEY, 50, hu))


@pytest.mark.parametrize("bright_region", [BODY, np.hypot(X, Y) < 8], ids=["acrylic phantom", "thyroid"])
def test_remove_contrast_agent_keeps_an_unenhanced_ct(bright_region):
    hu = paint_hu((BODY, 30), (bright_region, 120))
    np.testing.assert_array_equal(remove_contrast_agent(hu, BODY, VERTEBRA, SPACING_MM), hu)


def test_measure_haze_reads_air_and_not_a_change_of_the_lung():
    guide_hu = paint_hu((BODY, 30), (LUNGS, -920), (TRACHEA, -1000))
    cbct_hu = paint_hu((BODY, 30), (LUNGS, -700), (TRACHEA, -920), background=-970)
    assert measure_haze(cbct_hu, guide_hu, EVERYWHERE, SPACING_MM) == pytest.approx([30, 80, 1, 1])


def test_measure_haze_without_air_in_the_field_flags_both_as_unmeasured():
    hu = paint_hu((BODY, 30))
    assert not measure_haze(hu, hu, np.hypot(X, Y) < 90, SPACING_MM).any()


@pytest.mark.parametrize(
    ("body", "lung_hu", "expected"),
    [(np.hypot(X, Y) < 70, 30, "head and neck"), (BODY, -800, "thorax"), (BODY, 30, "abdomen and pelvis")],
)
def test_detect_body_site_is_independent_of_a_narrow_field(body, lung_hu, expected):
    assert detect_body_site(paint_hu((body, 30), (LUNGS, lung_hu)), body, np.hypot(X, Y) < 60, SPACING_MM) == expected


def test_outside_fov_radii_allow_more_skin_motion_farther_from_the_field():
    hu = paint_hu((BODY, 0))
    fov = (X < 0) & (Z < 10)
    lower_hu, upper_hu = np.zeros((2, *hu.shape), "i2")
    distances_mm = add_outside_fov_radii(hu, BODY, fov, SPACING_MM, (lower_hu, upper_hu))

    def measure_skin_motion_mm(x_mm):
        return 2 * upper_hu[0, :, np.abs(X[0, 0] - x_mm).argmin()].sum() / 1000 / 2

    assert 3 < measure_skin_motion_mm(5) < 8 < 12 < measure_skin_motion_mm(80) < 25
    assert not (distances_mm[fov].any() or lower_hu[fov].any() or upper_hu[fov].any())
    assert (lower_hu[BODY & ~fov] >= 20).all()
    assert (distances_mm[BODY & (Z > 10)] == BEYOND_SCAN_MM).all()
    assert distances_mm[0, 65, np.abs(X[0, 0] - 100).argmin()] == pytest.approx(100, abs=4)
