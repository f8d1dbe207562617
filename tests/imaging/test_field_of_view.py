import numpy as np
import pytest
import SimpleITK as sitk

from opentps_stfrue.imaging.field_of_view import RIM_MM, convert_to_hounsfield, find_field_of_view
from opentps_stfrue.imaging.grid import create_image_like, get_array_view, get_mask_array, resample_image
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates

GRID = create_centred_image(np.zeros((12, 150, 190)))
X, Y, Z = get_voxel_coordinates(GRID)
RADIUS_MM = np.hypot(X, Y)


def create_body(loss_mm=0):
    return (X / (150 - loss_mm)) ** 2 + (Y / (90 - loss_mm)) ** 2 < 1


BODY = create_body()


def find_fov_mask(cbct_hu, *planning_layers):
    """Find the FOV of an aligned CBCT. The planning CT is `BODY`, plus the (mask, HU) pairs `planning_layers`."""
    planning_ct = create_painted_image(GRID, (BODY, 0), *planning_layers)
    planning_body = create_image_like(BODY | (get_array_view(planning_ct) > -500), GRID)
    cbct = convert_to_hounsfield(create_image_like(cbct_hu, GRID))
    return get_mask_array(find_field_of_view(cbct, planning_ct, planning_body, sitk.Euler3DTransform()))


@pytest.mark.parametrize(("padding_hu", "offset_hu"), [(-1000, 0), (-1024, 0), (-3000, 0), (0, 0), (-1000, 1000)])
@pytest.mark.parametrize("air_noise_hu", [0, 20], ids=["clipped air", "noisy air"])
def test_fov_cylindrical_scan_is_cylinder_including_lost_tissue(padding_hu, offset_hu, air_noise_hu):
    radius_mm = np.hypot(X - 10, Y + 5)
    air_hu = -1000 + air_noise_hu * np.abs(np.random.default_rng(0).normal(size=X.shape))
    hu = np.where(create_body(loss_mm=8), 30, air_hu)
    fov = find_fov_mask(np.where((radius_mm < 120) & (Z < 6), hu, padding_hu) + offset_hu)
    assert not fov[(radius_mm > 120) | (Z > 6)].any()
    assert fov[(radius_mm < 120 - RIM_MM - 4) & (Z < 6) & (np.abs(X) < 50)].all()


def test_fov_clipped_air_extends_beyond_skin():
    assert find_fov_mask(np.where(create_body(loss_mm=10), 30.0, -1000))[BODY].all()


@pytest.mark.parametrize(("half_height_mm", "is_fov_edge"), [(92, True), (100, False)], ids=["oval body", "round body"])
def test_fov_circle_just_under_skin_is_edge_unless_body_is_round(half_height_mm, is_fov_edge):
    planning_ct = create_painted_image(GRID, ((X / 100) ** 2 + (Y / half_height_mm) ** 2 < 1, 0))
    cbct = create_painted_image(GRID, (RADIUS_MM < 88, 0))
    fov = get_mask_array(find_field_of_view(cbct, planning_ct, planning_ct > -500, sitk.Euler3DTransform()))
    assert fov[RADIUS_MM > 88].any() != is_fov_edge


def test_fov_straight_truncation_of_body_is_edge():
    fov = find_fov_mask(np.where(BODY & (X < 60), 30.0, -1000))
    assert not fov[X > 60].any()
    assert fov[create_body(loss_mm=10) & (X < 50)].all()


def test_fov_dark_corner_is_excluded():
    corner_distance_mm = np.hypot(X + 95, Y + 70)
    attenuation = 1000 * (corner_distance_mm / 45).clip(0, 1) ** 2 * (BODY & (RADIUS_MM < 120))
    fov = find_fov_mask(attenuation - 1000)
    assert not fov[BODY & (attenuation < 450)].any()
    assert fov[BODY & (np.abs(X) < 45)].all()


def test_fov_end_slice_mixed_with_padding_is_excluded():
    attenuation = get_array_view(create_painted_image(GRID, (BODY, 0))) + 1000
    slice_gains = np.array([0, 0.5, *[1] * 10])
    fov = find_fov_mask(attenuation * slice_gains[:, None, None] - 1000)
    assert fov.any(axis=(1, 2)).tolist() == [False, False, *[True] * 10]


@pytest.mark.parametrize("air_hu", [-1000, -980], ids=["clipped air", "measured air"])
@pytest.mark.parametrize("offset_mm", [0.0, 0.8], ids=["same slices", "interpolated slices"])
def test_fov_tissue_truncated_by_cone_is_excluded(air_hu, offset_mm):
    is_measured = np.less(RADIUS_MM, np.array([110, 143, *[170] * 8, 146, 120])[:, None, None])
    cbct = create_painted_image(GRID, (is_measured, air_hu), (BODY & is_measured, 0))
    planning_ct = create_painted_image(GRID, (BODY, 0))
    transform = sitk.TranslationTransform(3, (0, 0, offset_mm))
    fov = get_mask_array(find_field_of_view(cbct, planning_ct, planning_ct > -500, transform))
    assert get_array_view(resample_image(cbct, planning_ct, -1000, transform))[fov & BODY].min() > -50
    assert fov[3:-3][BODY[3:-3]].all()


def test_fov_moved_pleura_leaves_no_hole():
    is_measured = RADIUS_MM < 130
    planning_lung = np.hypot(X - 85, Y) < 50
    daily_lung = np.hypot(X - 85, Y) < 60
    cbct = create_painted_image(GRID, (is_measured, -980), (BODY & is_measured, 0), (daily_lung & is_measured, -650))
    assert find_fov_mask(get_array_view(cbct), (planning_lung, -800))[RADIUS_MM < 130 - RIM_MM - 4].all()


def test_fov_isolated_pixels_in_clipped_air_are_no_edge():
    noise_mask = (np.random.default_rng(0).random(X.shape) < 0.02) & create_body(loss_mm=-20)
    cbct = create_painted_image(GRID, (noise_mask, -990), (BODY, 0))
    assert find_fov_mask(get_array_view(cbct))[create_body(loss_mm=-35)].all()


def test_fov_absent_limb_within_circle_is_included():
    arm = np.hypot(X, Y + 118) < 27
    radius_mm = np.hypot(X, Y + 20)
    fov = find_fov_mask(np.where(BODY & (radius_mm < 118), 0.0, -1000), (arm, 0))
    assert fov[arm & (radius_mm < 95)].all()
