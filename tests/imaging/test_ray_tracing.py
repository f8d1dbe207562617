import numpy as np

from opentps_stfrue.imaging.ray_tracing import RayBundle


def test_compute_sums_uniform_volume_gives_chord_length_and_zero_for_miss():
    volume = np.ones((10, 40, 40), "u1")
    starts = np.array([[4.5, 19.5, 19.5], [30, 0, 0]])
    steps = np.array([[0, 0.6, 0.8], [0, 1, 0]])
    sums = RayBundle.from_lines(volume.shape, starts, steps).compute_sums(volume, lookup_table=np.arange(2))
    np.testing.assert_allclose(sums, [50, 0], atol=1)
