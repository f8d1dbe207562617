"""Rigid propagation of the structures of phantoms that underwent known motions."""

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from opentps_stfrue.imaging.grid import indices_to_points
from opentps_stfrue.imaging.registration.deformable import transform_ct
from opentps_stfrue.imaging.registration.transforms import create_rigid_transform, transform_points
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.imaging.structures.rasterisation import ContourSet, RoiContours
from opentps_stfrue.imaging.structures.rigid_propagation import DailyAnatomy, RigidPropagation, move_structure
from opentps_stfrue.simulation.phantom import create_neck_phantom
from opentps_stfrue.synthesis.priors import segment_priors
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates

CT, MASKS = create_neck_phantom(4.0)


def create_motion(shift_mm=(0, 0, 0), rotation_deg=(0, 0, 0)):
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_rotvec(rotation_deg, degrees=True).as_matrix()
    matrix[:3, 3] = shift_mm
    return matrix


def move_ct(ct, motion):
    return transform_ct(ct, create_rigid_transform(np.linalg.inv(motion)))


def create_structure(mask):
    return ContourSet("", [RoiContours("CTV", mask)]).rasterise_structures(Scan(mask, "")).structures[0]


def propagate_mask(planning_ct, daily_ct, mask, reference_motion):
    anatomy = DailyAnatomy(
        planning=planning_ct,
        planning_body=segment_priors(planning_ct).body,
        reference=move_ct(planning_ct, reference_motion),
        reference_motion=reference_motion,
        sct=daily_ct,
        body=segment_priors(daily_ct).body,
        fov=daily_ct > -2000,
    )
    return RigidPropagation(anatomy).propagate_structure(create_structure(mask))


@settings(max_examples=6)
@given(st.tuples(*[st.floats(-2, 2)] * 3), st.tuples(*[st.floats(-1.2, 1.2)] * 3))
def test_propagate_structure_small_setup_error_follows_it(shift_mm, rotation_deg):
    motion = create_motion(shift_mm, rotation_deg)
    moved = propagate_mask(CT, move_ct(CT, motion), MASKS["CTV"], np.eye(4))
    centre_mm = indices_to_points(CT, create_structure(MASKS["CTV"]).get_indices().mean(axis=0))
    assert moved.shift_mm == pytest.approx(transform_points(motion, centre_mm) - centre_mm, abs=0.6)


def test_propagate_structure_only_noise_leaves_it_unchanged():
    moved = propagate_mask(CT, sitk.AdditiveGaussianNoise(CT, 20, 0, 1), MASKS["CTV"], np.eye(4))
    assert moved.displacement_mm == 0
    assert moved.sample_indices is None


def test_propagate_structure_soft_tissue_match_ignores_displaced_spine():
    """The skeleton is displaced by 14 mm, and the match has put the organ at its planned position."""
    grid = create_centred_image(np.zeros((36, 60, 70)), (3, 3, 3))
    x, y, z = get_voxel_coordinates(grid)
    organ = np.linalg.norm([x, (y + 25) * 1.3, z], axis=0) < 22

    def create_ct(shift_mm):
        body = np.hypot((x - shift_mm) / 1.1, y) < 80
        spine = (np.hypot(x - shift_mm, y - 50) < 18) & (z % 30 < 23)
        return create_painted_image(grid, (body, -90), (organ, 50), (spine, 600))

    organ_mask = create_painted_image(grid, (organ, 1)) > 0
    assert propagate_mask(create_ct(0), create_ct(14), organ_mask, create_motion((14, 0, 0))).displacement_mm < 1


def test_move_structure_partly_out_of_image_moves_mask_and_counts_outside_volume():
    cord = create_structure(MASKS["SpinalCord"])
    moved = move_structure(cord, create_motion((8, 0, 20)), CT)
    expected = np.roll(sitk.GetArrayFromImage(MASKS["SpinalCord"]), (5, 2), (0, 2))
    expected[:5] = 0
    assert np.array_equal(sitk.GetArrayFromImage(moved.to_image(CT)), expected)
    assert moved.voxel_count == expected.sum()
    assert moved.voxel_count + moved.outside_voxel_count == cord.voxel_count
