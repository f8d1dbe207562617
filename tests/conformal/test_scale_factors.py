import numpy as np
import pytest

from opentps_stfrue.conformal.scale_factors import FactorScore, calibrate_factors, look_up_factor


def create_scans(min_factors_by_patient):
    """Return one scan per patient, with a sensitive D95 score for each of the patient's values."""
    return [
        ([FactorScore("D", 95, min_factor, True) for min_factor in np.atleast_1d(min_factors)], 1.0)
        for min_factors in min_factors_by_patient
    ]


def calibrate_d95_factor(min_factors_by_patient):
    return look_up_factor(calibrate_factors(create_scans(min_factors_by_patient), 0.1), "D", 95)


def test_calibrate_factors_one_score_per_patient_gives_order_statistic():
    """The expected factor is the ⌈0.9 × 30⌉-th smallest of the 29 scores."""
    assert calibrate_factors(create_scans(np.arange(1.0, 30)), 0.1) == {"D": ((95, 27),)}


def test_calibrate_factors_too_few_patients_gives_no_factor():
    assert calibrate_factors(create_scans(np.arange(1.0, 9)), 0.1) == {}


def test_calibrate_factors_one_organ_with_triple_error_covers_it():
    """A factor for the average over these ten organs would cover that organ about half of the time."""
    rng = np.random.default_rng(0)
    error_scales = np.r_[3.0, np.ones(9)]
    coverages = []
    for _ in range(300):
        errors = np.abs(rng.standard_normal((129, 10))) * error_scales
        coverages.append((errors[29:] <= calibrate_d95_factor(errors[:29])).mean(axis=0))
    assert np.mean(coverages, axis=0).min() >= 0.9


def test_calibrate_factors_correlated_scores_covers_new_patients():
    rng = np.random.default_rng(0)
    coverages = []
    for _ in range(300):
        patients = [rng.lognormal() * rng.uniform(0.5, 1, rng.integers(1, 9)) for _ in range(40)]
        factor = calibrate_d95_factor(patients[:20])
        coverages += [np.mean(min_factors <= factor) for min_factors in patients[20:]]
    assert 0.9 <= np.mean(coverages) < 0.97


def test_calibrate_factors_insensitive_scores_do_not_lower_factor():
    sensitive_scans = create_scans(np.arange(1.0, 30))
    mixed_scans = [(scores + [FactorScore("D", 95, 0.0, False)] * 20, weight) for scores, weight in sensitive_scans]
    assert calibrate_factors(mixed_scans, 0.1) == calibrate_factors(sensitive_scans, 0.1)


def test_calibrate_factors_kind_without_sensitive_scores_uses_pooled_factor():
    scans = [
        ([*scores, FactorScore("V", 0, 0.0, False)], weight) for scores, weight in create_scans(np.arange(1.0, 30))
    ]
    assert calibrate_factors(scans, 0.1)["V"] == ((0, 27),)


@pytest.mark.parametrize(("level", "expected"), [(1, None), (2, 3), (20, 3), (50, 1), (70, 2), (99, None)])
def test_look_up_factor_between_levels_takes_larger_factor(level, expected):
    assert look_up_factor({"D": ((2, 3), (50, 1), (95, 2))}, "D", level) == expected
