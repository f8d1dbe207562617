import numpy as np
import pytest

from opentps_stfrue.dicom.readers.ct_series import read_scan
from opentps_stfrue.imaging.grid import get_array_view, get_mask_array
from opentps_stfrue.imaging.morphology import fill_holes
from opentps_stfrue.synthesis.priors import segment_priors
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates


def create_grid(pixel_mm):
    """Return an empty image, and the x and y of its voxels."""
    grid = create_centred_image(np.zeros((8, round(260 / pixel_mm), round(480 / pixel_mm))), (pixel_mm, pixel_mm, 3))
    x, y, _ = get_voxel_coordinates(grid)
    return grid, x, y


@pytest.mark.parametrize("pixel_mm", [1, 2, 3])
@pytest.mark.parametrize(("gap_mm", "couch_mm"), [(0, 3), (0, 20), (10, 20)])
def test_segment_priors_body_includes_limbs_and_excludes_couch(pixel_mm, gap_mm, couch_mm):
    grid, x, y = create_grid(pixel_mm)
    limbs = (np.hypot(np.abs(x) - 75, y) < 60) | (np.hypot(np.abs(x) - 190, y) < 25)
    couch = (y > 60 + gap_mm) & (y <= 60 + gap_mm + couch_mm) & (np.abs(x) < 230)
    body = get_mask_array(segment_priors(create_painted_image(grid, (couch, 100), (limbs, 30))).body)
    assert body[limbs].mean() > 0.99
    assert body[couch].mean() < 0.1
    assert body[~limbs & ~couch].mean() < 0.005


@pytest.mark.parametrize("pixel_mm", [0.6, 1, 2])
def test_segment_priors_bone_includes_thin_skull_and_excludes_brain(pixel_mm):
    grid, x, y = create_grid(pixel_mm)
    radius = np.hypot(x, y / 1.2)
    priors = segment_priors(create_painted_image(grid, (radius < 80, 30), (radius < 75, 900), (radius < 72.5, 35)))
    assert get_mask_array(priors.body)[radius < 80].all()
    assert get_mask_array(priors.bone)[(radius < 75) & (radius >= 72.5)].all()
    assert not get_mask_array(priors.bone)[radius < 68].any()


def test_segment_priors_noisy_chest_fills_vertebra_rib_and_lung():
    grid, x, y = create_grid(1)
    vertebra_radius = np.hypot(x / 22, (y - 40) / 17)
    rib_radius = np.hypot((x - 130) / 5, y / 9)
    lung = np.hypot(x - 70, y) < 45
    hu = get_array_view(
        create_painted_image(
            grid,
            (np.hypot(x / 160, y / 100) < 1, 30),
            (lung, -800),
            (vertebra_radius < 1, 450),
            ((vertebra_radius < 0.92) | ((vertebra_radius < 1) & (np.abs(x) < 2)), 110),  # Vessels pierce the cortex.
            (rib_radius < 1, 600),
            (rib_radius < 0.7, 50),
        )
    )
    priors = segment_priors(create_centred_image(hu + np.random.default_rng(0).normal(0, 20, hu.shape), (1, 1, 3)))
    assert get_mask_array(priors.bone)[vertebra_radius < 1].mean() > 0.98
    assert get_mask_array(priors.bone)[rib_radius < 1].all()
    assert get_mask_array(priors.body)[lung].all()


def test_segment_priors_clinical_ct_fills_vertebrae_and_excludes_couch(shared_data):
    ct = read_scan(shared_data("pancreas") / "planning-ct").image
    priors = segment_priors(ct)
    assert (
        get_mask_array(priors.body)[:, 385:].sum() < 0.01 * (get_array_view(ct)[:, 385:] > -500).sum()
    )  # These rows are couch.
    assert get_mask_array(priors.bone)[:22, 285:300, 250:262].mean() > 0.9  # The lumbar spine, with its discs.
    assert np.array_equal(fill_holes(get_mask_array(priors.body)), get_mask_array(priors.body))


def test_segment_priors_front_of_neck_above_lungs_is_not_couch():
    """Only the front of this patient is solid in most slices, because the lungs fill the rest."""
    grid = create_centred_image(np.zeros((40, 70, 100)), (3, 3, 3))
    x, y, z = get_voxel_coordinates(grid)
    chest = (z < 0) & (np.abs(x) < 120) & (y > -70) & (y < 90)
    lungs = (z < 0) & (np.abs(x) > 12) & (np.abs(x) < 110) & (y > -10) & (y < 80)
    neck = (z >= 0) & (np.abs(x) < 50) & (y > -40) & (y < 70)
    body = get_mask_array(segment_priors(create_painted_image(grid, (chest | neck, 30), (lungs, -800))).body)
    assert body[neck].mean() > 0.99
