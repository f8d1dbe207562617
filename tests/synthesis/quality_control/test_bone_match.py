"""The skeleton distinguishes another patient's scan."""

import numpy as np
import pytest
from scipy import ndimage

from opentps_stfrue.simulation.random_fields import generate_smooth_noise
from opentps_stfrue.synthesis.quality_control.self_check import measure_soft_tissue_agreement

SHAPE = (24, 64, 64)
SPACING_MM = np.full(3, 3.0)
BODY = np.broadcast_to(np.hypot(*(np.indices(SHAPE[1:]) - 32)) < 27, SHAPE)


def build_patient(seed):
    """Return a CT with the outline `BODY`, and random bones that depend on `seed`."""
    bone = generate_smooth_noise(SHAPE, 10 / SPACING_MM, np.random.default_rng(seed)) > 1.1
    return ndimage.gaussian_filter(np.where(BODY, 30.0 + 600 * bone, -1000), 0.6).astype("f4")


@pytest.mark.parametrize(("seed", "expected"), [(0, True), (1, False)], ids=["same patient", "another patient"])
def test_agreement_shifted_cbct_is_same_anatomy_only_with_same_skeleton(seed, expected):
    planning_hu = build_patient(0)
    cbct_hu = ndimage.shift(build_patient(seed), (1.5, 0.5, -1.2), order=1, mode="nearest")
    cbct_hu += np.random.default_rng(2).normal(0, 30, SHAPE)
    agreement = measure_soft_tissue_agreement(
        cbct_hu, cbct_hu, planning_hu, BODY, np.ones(SHAPE, bool), SPACING_MM, planning_hu
    )
    assert agreement.shared_fraction > 0.6
    assert agreement.correlation > 0.4
    assert agreement.is_same_anatomy is expected
