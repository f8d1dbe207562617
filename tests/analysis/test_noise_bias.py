"""DVH metrics of noisy doses whose noise-free values are known."""

from dataclasses import replace

import numpy as np
import pytest

from opentps_stfrue.analysis.dvh import (
    MEAN_DOSE_METRIC,
    DvhMetric,
    DvhMetricKind,
    WorstCaseDirection,
    WorstCaseSpec,
    compute_dvh_metrics,
)
from opentps_stfrue.analysis.dvh_metrics import DoseOnCt
from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.scenarios import RobustnessSettings
from opentps_stfrue.dose.statistical_uncertainty import DEFAULT_BATCH_COUNT, compute_root_mean_square
from opentps_stfrue.imaging.grid import create_image_like, get_array_view
from opentps_stfrue.imaging.structures.model import Structure
from tests.builders.images import create_centred_image, get_voxel_coordinates

GRID = create_centred_image(np.zeros((24, 24, 24)))
X, Y, Z = get_voxel_coordinates(GRID)
RADIUS_MM = np.linalg.norm([X, Y, Z], axis=0)
TARGET = Structure("PTV", (slice(0, 24),) * 3, RADIUS_MM < 22)
METRICS = [
    MEAN_DOSE_METRIC,
    *(DvhMetric(DvhMetricKind.DOSE_AT_VOLUME_PERCENT, volume_percent) for volume_percent in (98, 95, 2)),
    DvhMetric(DvhMetricKind.VOLUME_PERCENT_AT_DOSE, 57),
]
TRUE_DOSES_GY = {
    "flat": np.full(RADIUS_MM.shape, 60.0),
    "rippled": 60 + np.sin(X / 4),
    "with a penumbra": (60 + 0.7 * np.sin(X / 4)) / (1 + np.exp((RADIUS_MM - 27) / 2)),
    "falling": 60 * np.exp(-RADIUS_MM / 20),
}


@pytest.mark.parametrize(
    ("profile", "batch_count"),
    [*((profile, DEFAULT_BATCH_COUNT) for profile in TRUE_DOSES_GY), ("rippled", 5), ("rippled", 16)],
)
def test_compute_metrics_noisy_dose_removes_most_of_the_bias(profile, batch_count):
    """The noise is 5% at 60 Gy, which lowers the D95 of a flat dose by 8%."""
    true_gy = TRUE_DOSES_GY[profile]
    batch_sigma_gy = 0.05 * np.sqrt(batch_count * 60 * true_gy)
    noise_gy = batch_sigma_gy * np.random.default_rng(0).standard_normal((batch_count, *true_gy.shape))
    dose = DoseDistribution((true_gy + noise_gy).astype("f4"), GRID, 1000)

    corrected, _ = DoseOnCt(dose, dose.mean, GRID == 0).compute_metrics(TARGET, METRICS)

    expected = compute_dvh_metrics(true_gy[TARGET.mask], METRICS, np.nan)
    uncorrected = compute_dvh_metrics(get_array_view(dose.mean)[TARGET.mask], METRICS, np.nan)
    corrected_errors = np.abs(corrected - expected)
    uncorrected_errors = np.abs(uncorrected - expected)
    assert corrected[0] == pytest.approx(uncorrected[0])
    assert corrected_errors[1:4].max() < uncorrected_errors[1:4].max() / 4
    assert corrected_errors[4] < uncorrected_errors[4] / 3 + 0.1


@pytest.mark.parametrize("radius_mm", [6, 22], ids=["small organ", "large organ"])
def test_sample_metric_errors_behind_a_distal_edge_equal_the_spread_of_corrected_metrics(radius_mm):
    true_gy = 60 / (1 + np.exp((X + 0.8 * radius_mm) / 2))
    organ = Structure("cord", TARGET.box, radius_mm > RADIUS_MM)
    values_gy = []
    errors_gy = []
    for seed in range(30):
        noise = np.random.default_rng(seed).standard_normal((DEFAULT_BATCH_COUNT, *true_gy.shape))
        dose = DoseDistribution((true_gy + 0.03 * np.sqrt(len(noise) * 60 * true_gy) * noise).astype("f4"), GRID, 1000)
        dose_on_ct = DoseOnCt(dose, dose.mean, GRID == 0)
        values_gy.append(dose_on_ct.compute_metrics(organ, METRICS[3:4])[0])
        errors_gy += list(dose_on_ct.sample_metric_errors(organ, METRICS[3:4]))
    assert compute_root_mean_square(np.array(errors_gy)) == pytest.approx(np.std(values_gy, ddof=1), rel=0.25)


def create_noisy_halves(rng, sigma_gy):
    """Return two halves of a flat dose of 60 Gy, whose mean has the noise `sigma_gy` in each voxel."""
    halves_gy = 60 + np.sqrt(2) * sigma_gy * rng.standard_normal((2, *RADIUS_MM.shape))
    return tuple(create_image_like(half_gy.astype("f4"), GRID) for half_gy in halves_gy)


def test_worst_case_of_noisy_scenarios_has_no_bias_and_states_their_noise():
    rng = np.random.default_rng(0)
    worst_case = WorstCaseSpec(WorstCaseDirection.LOWEST, RobustnessSettings())
    metrics = [
        DvhMetric(DvhMetricKind.DOSE_AT_VOLUME_PERCENT, 95, worst_case),
        replace(METRICS[0], worst_case=worst_case),
    ]
    dose = DoseDistribution(np.full((1, *RADIUS_MM.shape), 60, "f4"), GRID, 0)
    scenarios = {worst_case.robustness: [create_noisy_halves(rng, 1.5) for _ in range(12)]}
    sample = DoseOnCt(dose, dose.mean, GRID == 0, scenarios).sample_structure(TARGET)

    _, (worst_d95_gy, _) = sample.compute_metrics(metrics)

    assert 60 - worst_d95_gy < 1.645 * 1.5 / 3  # Uncorrected, the fifth percentile is 1.645 sigma too low.
    expected_error_gy = 1.5 / np.sqrt(TARGET.voxel_count)
    assert sample.estimate_scenario_errors(metrics)[1] == pytest.approx(expected_error_gy, rel=0.4)
