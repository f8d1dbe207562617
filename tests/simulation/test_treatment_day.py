import numpy as np
import pytest

from opentps_stfrue.imaging.grid import create_image_like, get_array_view
from opentps_stfrue.simulation.treatment_day import simulate_day
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates


def test_simulate_day_uses_independent_noise_per_ct():
    grid = create_centred_image(np.zeros((30, 100, 130)))
    x, y, _ = get_voxel_coordinates(grid)
    relative_radius = np.hypot(x / 120, y / 85)
    body = relative_radius < 1
    noise_image = create_image_like(np.random.default_rng(0).normal(0, 10, x.shape) * body, grid)
    source_ct = create_painted_image(grid, (body, 40)) + noise_image
    images = simulate_day(source_ct, np.random.default_rng(1)).images

    def extract_noise(image):
        return np.diff(get_array_view(image), axis=2, append=0)[relative_radius < 0.6]

    daily_noise = extract_noise(images["ct"])
    planning_noise = extract_noise(images["pct"])
    is_uniform = (np.abs(daily_noise) < 40) & (np.abs(planning_noise) < 40)
    assert abs(np.corrcoef(daily_noise[is_uniform], planning_noise[is_uniform])[0, 1]) < 0.05
    assert abs(np.corrcoef(daily_noise[is_uniform], extract_noise(source_ct)[is_uniform])[0, 1]) < 0.4


@pytest.mark.parametrize(
    ("slice_count", "slice_mm", "body_end_mm"), [(2, 2, 5), (100, 6, -195)], ids=["two slices", "long empty couch"]
)
def test_simulate_day_short_body_selects_slices_with_body(slice_count, slice_mm, body_end_mm):
    grid = create_centred_image(np.zeros((slice_count, 50, 50)), (4, 4, slice_mm))
    x, y, z = get_voxel_coordinates(grid)
    body = (np.hypot(x, y) < 60) & (z < body_end_mm)
    couch = np.abs(y - 78) < 2
    ct = create_painted_image(grid, (body, 0), (couch, 100))
    for seed in range(2):
        daily_ct = simulate_day(ct, np.random.default_rng(seed)).images["ct"]
        assert (get_array_view(daily_ct) > -50).mean() > 0.2
