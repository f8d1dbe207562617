import numpy as np
import pytest

from opentps_stfrue.analysis.dvh import compute_default_metrics_gy
from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.statistical_uncertainty import DEFAULT_BATCH_COUNT, get_batch_halves
from opentps_stfrue.imaging.grid import get_array_view
from tests.builders.images import create_centred_image

WATER = create_centred_image(np.zeros((10, 10, 10)))
TRUE_DOSE_GY = np.linspace(55, 62, 1000).reshape(10, 10, 10)
BATCH_NOISE_GY = 3


def create_noisy_doses(batch_count, run_count):
    rng = np.random.default_rng(0)
    return [
        DoseDistribution(TRUE_DOSE_GY + rng.normal(0, BATCH_NOISE_GY, (batch_count, 10, 10, 10)), WATER, 1000)
        for _ in range(run_count)
    ]


@pytest.mark.parametrize("batch_count", [DEFAULT_BATCH_COUNT, 7, 20])
def test_estimate_standard_error_equals_spread_of_repeated_runs(batch_count):
    doses = create_noisy_doses(batch_count, 150)
    spread_gy = np.std([compute_default_metrics_gy(get_array_view(dose.mean).ravel()) for dose in doses], axis=0)
    estimate_gy = np.mean(
        [dose.estimate_standard_error(TRUE_DOSE_GY > 0, compute_default_metrics_gy) for dose in doses], axis=0
    )
    assert estimate_gy[0] == pytest.approx(spread_gy[0], rel=0.15)
    np.testing.assert_allclose(estimate_gy, spread_gy, rtol=0.25)
    assert doses[0].relative_noise == pytest.approx(BATCH_NOISE_GY / np.sqrt(batch_count) / 58.5, rel=0.1)


@pytest.mark.parametrize("batch_count", [2, 3, 5, DEFAULT_BATCH_COUNT])
def test_sample_errors_any_batch_count_has_variance_of_mean(batch_count):
    (dose,) = create_noisy_doses(batch_count, 1)
    voxel_errors_gy = dose.sample_errors(TRUE_DOSE_GY > 0, lambda dose_gy: dose_gy)
    assert np.mean(voxel_errors_gy**2) == pytest.approx(BATCH_NOISE_GY**2 / batch_count, rel=0.1)


def test_estimate_standard_error_deterministic_dose_is_zero():
    dose = DoseDistribution(TRUE_DOSE_GY[None], WATER, 0)
    assert not dose.is_stochastic
    assert dose.relative_noise == 0
    assert dose.estimate_standard_error(TRUE_DOSE_GY > 0, np.mean) == 0


def test_get_batch_halves_default_count_is_orthogonal():
    signs = np.where(get_batch_halves(DEFAULT_BATCH_COUNT)[0], 1, -1)
    np.testing.assert_array_equal(signs @ signs.T, DEFAULT_BATCH_COUNT * np.eye(11))
