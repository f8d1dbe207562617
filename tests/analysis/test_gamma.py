import numpy as np
import pymedphys
import pytest

from opentps_stfrue.analysis.gamma import compute_gamma
from tests.builders.images import create_centred_image, get_voxel_coordinates

GRID = create_centred_image(np.zeros((12, 22, 30)), (2, 2.5, 3))[:, 11:, 6:]
"""One quadrant of the dose, which is symmetric in y and z."""

X, Y, Z = get_voxel_coordinates(GRID)


def create_dose(shift_mm, scale):
    return scale * np.exp(-(((X - shift_mm) / 16) ** 4 + (Y / 18) ** 2 + (Z / 14) ** 2))


@pytest.mark.parametrize(("shift_mm", "scale"), [(2.6, 1.0), (1.5, 1.15)])
def test_compute_gamma_shifted_and_scaled_dose_agrees_with_pymedphys(shift_mm, scale):
    reference = create_dose(0, 1)
    evaluated = create_dose(shift_mm, scale)
    axes_mm = (Z[:, 0, 0].copy(), Y[0, :, 0].copy(), X[0, 0].copy())
    gamma_indices = pymedphys.gamma(
        axes_mm,
        reference,
        axes_mm,
        evaluated,
        2,
        2,
        lower_percent_dose_cutoff=10,
        max_gamma=1.1,
        interp_fraction=30,
        skip_once_passed=True,
    )
    expected_percent = 100 * np.mean(gamma_indices[~np.isnan(gamma_indices)] <= 1)
    assert 50 < expected_percent < 99

    result = compute_gamma(reference, evaluated, np.array([3, 2.5, 2]), reference > 0, 2, 2)
    assert result.pass_percent == pytest.approx(expected_percent, abs=1)
