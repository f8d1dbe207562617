"""Multiple Coulomb scattering against measurements."""

import numpy as np
import pytest

from opentps_stfrue.dose.physics.scattering import compute_scattering_moments
from opentps_stfrue.treatment.materials import Medium


@pytest.mark.parametrize("range_mm", [50, 150, 300])
def test_scattering_moments_at_end_of_range_match_preston_and_koehler(range_mm):
    expected_sigma_mm = 0.294 * (range_mm / 10) ** 0.896
    moments = compute_scattering_moments(Medium(1, 1), range_mm, range_mm)
    assert np.sqrt(moments.position_variance) == pytest.approx(expected_sigma_mm, rel=0.12)
