"""The coverage of new patients, estimated by simulating many calibration sets."""

from functools import cache

import numpy as np
import pytest

from opentps_stfrue.conformal.intervals import ScanErrors
from opentps_stfrue.conformal.registry import CONFORMAL_METHODS
from opentps_stfrue.conformal.sample_size import compute_coverage_percentiles

ALPHA = 0.1
COHORT_COUNT = 400
LARGE_COHORT_COUNT = 1000
"""With equal slice counts, the slice-level methods miss by only 0.02, which takes this many cohorts to show."""
CALIBRATION_PATIENT_COUNT = 10
TEST_PATIENT_COUNT = 20
TYPICAL_SLICE_COUNT = 24


def sample_patient(rng, has_equal_slice_counts):
    """Sample a scan whose slices share a bias and an error scale. With unequal counts, accurate scans are longer."""
    error_scale = rng.lognormal(0, 0.6)
    slice_count = TYPICAL_SLICE_COUNT
    if not has_equal_slice_counts:
        slice_count = int(np.clip(TYPICAL_SLICE_COUNT / error_scale**2, 1, 120))
    shape = (slice_count, 2, 2)
    predictable_scale = rng.uniform(0.5, 2, shape)
    unit_error = rng.normal() + 0.15 * rng.normal(size=(slice_count, 1, 1)) + 0.15 * rng.exponential(size=shape)
    return ScanErrors(
        error_hu=np.rint(40 * error_scale * predictable_scale * unit_error).clip(-4000, 4000),
        lower_radius_hu=np.rint(30 * predictable_scale),
        upper_radius_hu=np.rint(50 * predictable_scale),
        coverage_mask=np.ones(shape, bool),
    )


@cache
def sample_cohorts(has_equal_slice_counts):
    """Return the calibration patients, the concatenated test slices, and those slices' weights, of each cohort."""
    rng = np.random.default_rng(0)
    cohorts = []
    for _ in range(LARGE_COHORT_COUNT if has_equal_slice_counts else COHORT_COUNT):
        calibration_patients = [sample_patient(rng, has_equal_slice_counts) for _ in range(CALIBRATION_PATIENT_COUNT)]
        test_patients = [sample_patient(rng, has_equal_slice_counts) for _ in range(TEST_PATIENT_COUNT)]
        fields = ("error_hu", "lower_radius_hu", "upper_radius_hu", "coverage_mask")
        test_slices = ScanErrors(*(np.concatenate([getattr(scan, name) for scan in test_patients]) for name in fields))
        slice_counts = np.array([len(scan.error_hu) for scan in test_patients])
        cohorts.append((calibration_patients, test_slices, np.repeat(1 / slice_counts, slice_counts)))
    return cohorts


def simulate_coverages(method, cohorts):
    """Return the mean coverage of the test patients of each cohort."""
    coverages = []
    for calibration_patients, test_slices, slice_weights in cohorts:
        calibrator = CONFORMAL_METHODS[method].create_calibrator()
        for patient in calibration_patients:
            calibrator.add_scan(patient)
        rule = calibrator.fit_rule(ALPHA, CALIBRATION_PATIENT_COUNT)
        is_above_lower = test_slices.error_hu >= -rule.compute_radius_hu(test_slices.lower_radius_hu)
        is_below_upper = test_slices.error_hu <= rule.compute_radius_hu(test_slices.upper_radius_hu)
        coverages.append(np.average((is_above_lower & is_below_upper).mean(axis=(1, 2)), weights=slice_weights))
    return np.array(coverages)


@pytest.mark.parametrize(
    ("method", "has_equal_slice_counts"),
    [("adaptive", True), ("adaptive", False), ("pw-scp-adj", True), ("pw-crc-adj", True)],
)
def test_patient_level_method_correlated_slices_covers_new_patients(method, has_equal_slice_counts):
    cohorts = sample_cohorts(has_equal_slice_counts)[:COHORT_COUNT]
    assert 0.9 <= simulate_coverages(method, cohorts).mean() < 0.98


@pytest.mark.parametrize("has_equal_slice_counts", [True, False])
@pytest.mark.parametrize("method", ["pw-scp", "pw-crc"])
def test_slice_level_method_correlated_slices_undercovers_new_patients(method, has_equal_slice_counts):
    coverages = simulate_coverages(method, sample_cohorts(has_equal_slice_counts))
    standard_error = coverages.std() / len(coverages) ** 0.5
    assert coverages.mean() < 0.9 - 5 * standard_error


@pytest.mark.parametrize(("patient_count", "rank"), [(9, 9), (19, 18), (29, 27)])
def test_coverage_percentiles_uniform_scores_matches_order_statistic(patient_count, rank):
    coverages = np.sort(np.random.default_rng(0).random((40_000, patient_count)), axis=1)[:, rank - 1]
    expected = np.quantile(coverages, [0.05, 0.95])
    assert compute_coverage_percentiles(patient_count, ALPHA) == pytest.approx(expected, abs=0.005)
