import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from opentps_stfrue.training.augmentation import apply_affine, draw_affine

DISC = np.hypot(*np.ogrid[-50:50, -50:50]) < 20


@given(st.integers(0, 1000))
def test_draw_affine_zero_limits_gives_identity(seed):
    matrix = draw_affine(np.random.default_rng(seed), 100, 0, 0, 0)
    np.testing.assert_array_equal(apply_affine(DISC, matrix, (50, 50), DISC.shape)[0], DISC)


@given(st.integers(0, 1000))
def test_draw_affine_scale_and_shift_stay_within_limits(seed):
    matrix = draw_affine(np.random.default_rng(seed), 100, 15, 0.15, 0.15)
    transformed, _ = apply_affine(DISC, matrix, (50, 50), DISC.shape)
    assert 0.84 < (transformed.sum() / DISC.sum()) ** 0.5 < 1.16
    assert np.linalg.norm(np.argwhere(transformed).mean(axis=0) - 50) < 15 * 2**0.5 * 1.16
