"""Compositing on a cylinder of 60 mm radius, with an immobilisation mask in front and a couch behind."""

import numpy as np

from opentps_stfrue.imaging.grid import get_array_view, get_spacing_zyx
from opentps_stfrue.synthesis.compositing import composite_with_planning_ct
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates

GRID = create_centred_image(np.zeros((10, 200, 200)), (1, 1, 2))
SPACING_MM = get_spacing_zyx(GRID)
X, Y, Z = get_voxel_coordinates(GRID)
RADIUS = np.hypot(X, Y)
PLANNING_BODY = RADIUS < 60
MASK = (RADIUS > 64) & (RADIUS < 67) & (Y < 0)
COUCH = (Y > 70) & (Y < 75)
PLANNING_HU = get_array_view(create_painted_image(GRID, (PLANNING_BODY, 20), (MASK, 120), (COUCH, 200)))
FOV = Z < 4


def composite_layers(*layers):
    predicted_hu = get_array_view(create_painted_image(GRID, *layers, background=-930))  # Scatter raises the air.
    return composite_with_planning_ct(predicted_hu, PLANNING_HU, PLANNING_BODY, FOV, SPACING_MM)


def test_composite_weight_loss_leaves_air_gap_and_planning_devices():
    cbct_couch = (Y > 82) & (Y < 87)
    hu = composite_layers((RADIUS < 52, 40), (MASK, -100), (cbct_couch, 400)).hu
    assert (hu[FOV & (RADIUS < 52)] == 40).all()
    assert (hu[FOV & (RADIUS > 54) & (RADIUS < 63)] == -1000).all()
    np.testing.assert_array_equal(hu[RADIUS > 63], PLANNING_HU[RADIUS > 63])
    np.testing.assert_array_equal(hu[~FOV], PLANNING_HU[~FOV])


def test_composite_weight_gain_replaces_mask_with_tissue():
    assert (composite_layers((RADIUS < 68, 40)).hu[FOV & (RADIUS < 67.5)] == 40).all()


def test_composite_bounds_mask_covers_body_and_shell_but_no_device_and_nothing_outside_fov():
    bounds_mask = composite_layers((RADIUS < 61, 40)).bounds_mask
    assert bounds_mask[FOV & (RADIUS < 64)].all()
    assert not bounds_mask[~FOV | MASK | COUCH | (RADIUS > 68)].any()


def test_composite_at_fov_edge_blends_tissue_but_not_gas():
    gas = np.hypot(X - 36, Y) < 5
    predicted_hu = get_array_view(create_painted_image(GRID, (PLANNING_BODY, 120), (gas, -1000)))
    hu = composite_with_planning_ct(predicted_hu, PLANNING_HU, PLANNING_BODY, RADIUS < 40, SPACING_MM).hu
    assert np.abs(np.diff(hu[5, 100, 45:100])).max() < 15
    assert (hu[RADIUS < 30] == 120).all()
    assert (hu[gas & (RADIUS < 40)] == -1000).all()


def test_composite_outside_fov_takes_the_deformed_patient_and_the_planned_devices():
    deformed_hu = get_array_view(create_painted_image(GRID, (RADIUS < 54, 20), ((Y > 64) & (Y < 69), 200)))
    composite = composite_with_planning_ct(deformed_hu, PLANNING_HU, PLANNING_BODY, X < 0, SPACING_MM, deformed_hu)
    np.testing.assert_array_equal(composite.body, RADIUS < 54)
    assert (composite.hu[(RADIUS > 56) & (RADIUS < 62)] == -1000).all()
    np.testing.assert_array_equal(composite.hu[RADIUS > 63], PLANNING_HU[RADIUS > 63])


def test_composite_chest_wall_in_front_of_truncated_lungs_stays_in_body():
    body = (np.abs(X) < 90) & (np.abs(Y) < 70)
    lungs = (np.abs(X) > 15) & (np.abs(Y) < 50)
    planning_hu = get_array_view(create_painted_image(GRID, (body, 20), (lungs & (np.abs(X) < 85), -850)))
    composite = composite_with_planning_ct(planning_hu, planning_hu, body, np.ones_like(body), SPACING_MM)
    assert composite.body[body & ~lungs & (np.abs(X) < 80)].all()
