import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path
from scipy import ndimage

from opentps_stfrue.imaging.morphology import dilate, fill_holes, fill_polygon


@given(st.floats(4, 12), st.tuples(*[st.sampled_from([0.6, 1.0, 2.0, 3.0])] * 3))
def test_dilate_single_voxel_approximates_ball(radius_mm, spacing_mm):
    mask = np.zeros((45,) * 3, bool)
    mask[22, 22, 22] = True
    distance_mm = ndimage.distance_transform_edt(~mask, spacing_mm)
    dilated = dilate(mask, radius_mm, np.array(spacing_mm))
    assert dilated[distance_mm < 0.6 * radius_mm].all()
    assert distance_mm[dilated].max() < 1.5 * radius_mm + max(spacing_mm)


@given(st.integers(0, 999))
def test_fill_holes_random_mask_matches_scipy_in_each_slice(seed):
    mask = np.random.default_rng(seed).random((3, 12, 12)) < 0.55
    np.testing.assert_array_equal(fill_holes(mask), [ndimage.binary_fill_holes(slice_mask) for slice_mask in mask])


@given(st.integers(0, 999))
def test_fill_polygon_random_vertices_matches_matplotlib(seed):
    vertices = np.random.default_rng(seed).uniform(-5, 25, (7, 2))
    expected = Path(vertices).contains_points(np.argwhere(np.ones((20, 18))))
    np.testing.assert_array_equal(fill_polygon(vertices, (20, 18)).ravel(), expected)
