import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mapie.regression import SplitConformalRegressor
from sklearn.dummy import DummyRegressor

from opentps_stfrue.conformal.intervals import ScanErrors
from opentps_stfrue.conformal.split_conformal import PixelQuantileCalibrator


def create_calibrator(error_hu, patient_count, adjusted=False):
    """Divide the slices of `error_hu` among `patient_count` scans, and add those to a new calibrator."""
    calibrator = PixelQuantileCalibrator(adjusted)
    for scan_error_hu in np.array_split(error_hu, patient_count):
        radius_hu = np.zeros_like(scan_error_hu)
        calibrator.add_scan(ScanErrors(scan_error_hu, radius_hu, radius_hu, np.ones(scan_error_hu.shape, bool)))
    return calibrator


@pytest.mark.parametrize(("slice_count", "alpha"), [(29, 0.1), (57, 0.1), (200, 0.1), (333, 0.05), (64, 0.25)])
def test_pw_scp_each_pixel_matches_mapie(slice_count, alpha):
    error_hu = np.rint(np.random.default_rng(slice_count).laplace(20, 200, (slice_count, 2, 3)))
    margins_hu = create_calibrator(error_hu, 20).fit_rule(alpha, 20).margin_hu
    features = np.zeros((slice_count, 1))
    zero_predictor = DummyRegressor(strategy="constant", constant=0.0).fit(features, features[:, 0])
    for margin_hu, pixel_errors_hu in zip(margins_hu.ravel(), error_hu.reshape(slice_count, -1).T, strict=True):
        regressor = SplitConformalRegressor(zero_predictor, confidence_level=1 - alpha, prefit=True)
        _, expected_interval = regressor.conformalize(features, pixel_errors_hu).predict_interval(features[:1])
        assert expected_interval.ravel().tolist() == [-margin_hu, margin_hu]


@given(st.integers(9, 40), st.integers(0, 200))
def test_pw_scp_adj_random_cohort_uses_papers_rank(patient_count, extra_slice_count):
    slice_count = patient_count + extra_slice_count
    error_hu = np.random.default_rng(extra_slice_count).integers(-4095, 4096, (slice_count, 1, 2))
    rank = math.ceil(Fraction(9, 10) * (slice_count + Fraction(slice_count, patient_count)))
    rule = create_calibrator(error_hu, patient_count, adjusted=True).fit_rule(0.1, patient_count)
    np.testing.assert_array_equal(rule.margin_hu, np.sort(np.abs(error_hu), axis=0)[rank - 1])


def test_pw_scp_more_slices_than_16_bits_counts_exactly():
    calibrator = create_calibrator(np.where(np.arange(70_000) < 68_000, 3, 9).reshape(-1, 1, 1), 100)
    assert calibrator.fit_rule(0.1, 100).margin_hu.item() == 3
    assert calibrator.fit_rule(0.02, 100).margin_hu.item() == 9
