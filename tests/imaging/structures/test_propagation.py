import numpy as np
import pytest
import SimpleITK as sitk

from opentps_stfrue.imaging.grid import get_mask_array, get_voxel_volume_cc, indices_to_points
from opentps_stfrue.imaging.registration.deformation_field import DeformationField
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.imaging.structures.propagation import deform_structure, replace_with_cbct_mask
from opentps_stfrue.imaging.structures.rasterisation import ContourSet, RoiContours
from opentps_stfrue.training.metrics.image import compute_dice
from tests.builders.dicom_files import create_circle
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates

GRID = create_centred_image(np.zeros((20, 50, 50)), (3.0, 3.0, 3.0))
X, Y, Z = get_voxel_coordinates(GRID)
BONE = np.hypot(X, Y - 35) < 12


def create_sphere(centre_x_mm):
    return np.sqrt((X - centre_x_mm) ** 2 + (Y + 15) ** 2 + Z**2) < 15


def create_ct(organ):
    return create_painted_image(GRID, (np.hypot(X, Y) < 65, -60), (organ, 60), (BONE, 700))


def create_mask_image(mask):
    return create_painted_image(GRID, (mask, 1)) > 0


def create_structure(geometry):
    return ContourSet("", [RoiContours("organ", geometry)]).rasterise_structures(Scan(GRID, "ct")).structures[0]


def create_field_along_x(displacement_mm):
    return DeformationField(GRID, np.stack([displacement_mm, 0 * X, 0 * X], axis=-1))


def apply_deformation(deformation, structure):
    return deform_structure(deformation, structure, GRID, deformation.compute_jacobian_determinant())


def test_deform_structure_moved_organ_follows_it():
    planning_organ = create_sphere(0)
    daily_organ = create_sphere(9)
    deformation = DeformationField.from_images(
        create_ct(planning_organ), create_ct(daily_organ), bone=create_mask_image(BONE), fov=GRID == 0
    )
    deformed = apply_deformation(deformation, create_structure(create_mask_image(planning_organ)))
    assert compute_dice(planning_organ, daily_organ) < 0.6
    assert compute_dice(get_mask_array(deformed.to_image(GRID)), daily_organ) > 0.85


def test_regularise_stretched_tissue_preserves_bone_volume():
    determinant = create_field_along_x(0.2 * X).regularise(BONE).compute_jacobian_determinant()
    assert determinant[np.hypot(X, Y - 35) < 8] == pytest.approx(1, abs=0.01)
    assert determinant[Y < 0] == pytest.approx(1.2, abs=0.01)


def test_deform_structure_in_fold_returns_none():
    folded_field = create_field_along_x(-2 * X * np.exp(-((X / 20) ** 2)))
    assert apply_deformation(folded_field, create_structure(create_mask_image(create_sphere(0)))) is None


def test_deform_structure_linear_stretch_scales_volume_and_moves_centroid():
    """The daily coordinate x was 0.8 x + 4 at planning."""
    cylinder = create_structure([create_circle(15, z) for z in (-4.5, -1.5, 1.5, 4.5)])
    deformed = apply_deformation(create_field_along_x(4 - 0.2 * X), cylinder)
    assert deformed.voxel_count * get_voxel_volume_cc(GRID) == pytest.approx(np.pi * 1.5**2 * 1.2 / 0.8, rel=0.02)
    assert indices_to_points(GRID, deformed.sample_indices).mean(axis=0) == pytest.approx([-5, 0, 0], abs=0.3)


def test_replace_with_cbct_mask_follows_transform_and_keeps_planning_shape_outside_fov():
    structure = replace_with_cbct_mask(
        planning_structure=create_structure(create_mask_image(BONE)),
        cbct_mask=create_mask_image(create_sphere(9)),
        planning_to_cbct=sitk.TranslationTransform(3, (9, 0, 0)),
        fov=create_mask_image(np.abs(Z) < 21),
    )
    assert np.array_equal(get_mask_array(structure.to_image(GRID)), create_sphere(0) | (BONE & (np.abs(Z) > 21)))
