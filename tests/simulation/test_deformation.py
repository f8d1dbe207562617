import numpy as np
import pytest

from opentps_stfrue.imaging.grid import get_array_view, get_mask_array, get_voxel_volume_cc
from opentps_stfrue.simulation.deformation import AnatomicalVariation
from tests.builders.image_space_cbct import change_weight
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates


@pytest.mark.parametrize("loss_mm", [8, -5])
def test_weight_change_cylinder_moves_skin_by_specified_distance(loss_mm):
    grid = create_centred_image(np.zeros((150, 110, 110)))
    length_mm = 300
    x, y, _ = get_voxel_coordinates(grid)
    changed_ct = change_weight(create_painted_image(grid, (np.hypot(x, y) < 80, 0)), loss_mm, np.random.default_rng(0))
    volume_mm3 = get_mask_array(changed_ct > -500).sum() * get_voxel_volume_cc(grid) * 1000
    assert np.sqrt(volume_mm3 / length_mm / np.pi) == pytest.approx(80 - loss_mm, abs=1.5)


def test_create_planning_ct_tumour_shrinkage_only_enlarges_body():
    grid = create_centred_image(np.zeros((30, 100, 130)))
    x, y, _ = get_voxel_coordinates(grid)
    daily_body = np.hypot(x / 120, y / 85) < 1
    variation = AnatomicalVariation(surface_loss_mm=0, tumour_shrinkage_mm=8)
    planning_ct = variation.create_planning_ct(create_painted_image(grid, (daily_body, 40)), np.random.default_rng(0))
    planning_body = get_array_view(planning_ct) > -500
    assert (planning_body & ~daily_body).sum() * get_voxel_volume_cc(grid) > 3
    assert (daily_body & ~planning_body).sum() * get_voxel_volume_cc(grid) < 3
