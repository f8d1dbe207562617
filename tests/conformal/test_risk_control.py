from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opentps_stfrue.conformal.intervals import ScanErrors, classify_tissue
from opentps_stfrue.conformal.registry import CONFORMAL_METHODS
from opentps_stfrue.errors import InputError

ALPHA = Fraction(1, 10)
SLICE_COUNTS = st.lists(st.integers(1, 5), min_size=9, max_size=25)
SEEDS = st.integers(0, 1000)


def create_random_scans(slice_counts, seed):
    rng = np.random.default_rng(seed)
    scans = []
    for slice_count in slice_counts:
        values_hu = rng.integers([[-90], [0], [0]], [[60], [30], [30]], (3, slice_count * 6))
        error_hu, lower_radius_hu, upper_radius_hu = values_hu.reshape(3, -1, 2, 3)
        coverage_mask = rng.random(error_hu.shape) < 0.7
        coverage_mask[:, 0, 0] = True
        scans.append(ScanErrors(error_hu, lower_radius_hu, upper_radius_hu, coverage_mask))
    return scans


def fit_rule(method, scans, patient_count=None, alpha=0.1):
    calibrator = CONFORMAL_METHODS[method].create_calibrator()
    for scan in scans:
        calibrator.add_scan(scan)
    return calibrator.fit_rule(alpha, patient_count or len(scans))


def compute_miscoverage(scan, lower_radius_hu, upper_radius_hu, slice_index=...):
    is_missed = (scan.error_hu < -lower_radius_hu) | (scan.error_hu > upper_radius_hu)
    is_missed = is_missed[slice_index][scan.coverage_mask[slice_index]]
    return Fraction(int(is_missed.sum()), is_missed.size)


def compute_patient_risk(losses):
    return (sum(losses) + 1) / (len(losses) + 1)


@pytest.mark.parametrize("method", ["pw-crc", "pw-crc-adj"])
@given(SLICE_COUNTS, SEEDS)
def test_pw_crc_random_cohort_gives_infimum_of_papers_inequality(method, slice_counts, seed):
    scans = create_random_scans(slice_counts, seed)
    sample_count = sum(slice_counts)
    unit_size = Fraction(sample_count, len(scans)) if method.endswith("adj") else Fraction(1)

    def is_risk_controlled(margin_hu):
        losses = [
            compute_miscoverage(scan, scan.lower_radius_hu + margin_hu, scan.upper_radius_hu + margin_hu, z)
            for scan in scans
            for z in range(len(scan.coverage_mask))
        ]
        mean_loss = sum(losses) / sample_count
        return sample_count / (sample_count + unit_size) * mean_loss + unit_size / (sample_count + unit_size) <= ALPHA

    rule = fit_rule(method, scans)
    assert rule.factor == 1
    assert rule.margin_hu == next(filter(is_risk_controlled, range(100)))


@given(SLICE_COUNTS, SEEDS)
def test_patient_weighted_margin_random_cohort_is_smallest_that_controls_risk(slice_counts, seed):
    scans = create_random_scans(slice_counts, seed)

    def is_risk_controlled(margin_hu):
        return compute_patient_risk([compute_miscoverage(scan, margin_hu, margin_hu) for scan in scans]) <= ALPHA

    assert fit_rule("patient-weighted-margin", scans).margin_hu == next(filter(is_risk_controlled, range(100)))


@given(SLICE_COUNTS, SEEDS)
def test_adaptive_random_cohort_controls_risk_and_narrower_intervals_do_not(slice_counts, seed):
    scans = create_random_scans(slice_counts, seed)
    rule = fit_rule("adaptive", scans)

    def compute_risk(scale):
        losses = []
        for scan in scans:
            lower_radius_hu = scale * rule.compute_radius_hu(scan.lower_radius_hu)
            upper_radius_hu = scale * rule.compute_radius_hu(scan.upper_radius_hu)
            losses.append(compute_miscoverage(scan, lower_radius_hu, upper_radius_hu))
        return compute_patient_risk(losses)

    assert compute_risk(1) <= ALPHA < compute_risk(0.9)


def test_patient_weighted_margin_many_scans_of_one_patient_count_as_one():
    ones = np.ones((1, 1, 10))
    accurate_scan = ScanErrors(5 * ones, ones, ones, ones > 0)
    inaccurate_scan = ScanErrors(50 * ones, ones, ones, ones > 0, scan_weight=1 / 30)
    scans = [accurate_scan] * 20 + [inaccurate_scan] * 30
    assert fit_rule("patient-weighted-margin", scans, patient_count=21).margin_hu == 5


def test_patient_weighted_margin_error_free_air_does_not_narrow_body_interval():
    body = np.arange(100).reshape(1, 10, 10) < 3
    scan = ScanErrors(80 * body, 0 * body, 0 * body, np.ones_like(body), additional_masks=(body,))
    assert fit_rule("patient-weighted-margin", [scan] * 40).margin_hu == 80


@pytest.mark.parametrize("method", CONFORMAL_METHODS)
@pytest.mark.parametrize(("alpha", "min_patient_count"), [(0.1, 9), (0.05, 19), (0.3, 3)])
def test_fit_rule_too_few_patients_raises_despite_many_slices(method, alpha, min_patient_count):
    rule = fit_rule(method, create_random_scans([3] * min_patient_count, 0), alpha=alpha)
    assert np.isfinite(rule.margin_hu).all()
    with pytest.raises(InputError, match=f"at least {min_patient_count} "):
        fit_rule(method, create_random_scans([50] * (min_patient_count - 1), 0), alpha=alpha)


def test_adaptive_rare_tissue_with_large_error_covers_each_tissue():
    """Bone has ten times the error of the other tissues, and the heuristic radius does not reflect that."""
    rng = np.random.default_rng(0)

    def sample_truth_and_estimate():
        true_hu = rng.choice([-800, -100, 40, 700], 4000, p=[0.1, 0.2, 0.66, 0.04])
        return true_hu, np.rint(true_hu + rng.normal(0, np.where(true_hu > 200, 150, 15)))

    radius_hu = np.full(4000, 20)
    scans = [
        ScanErrors(true_hu - estimate_hu, radius_hu, radius_hu, radius_hu > 0, tissue_classes=classify_tissue(true_hu))
        for true_hu, estimate_hu in (sample_truth_and_estimate() for _ in range(60))
    ]
    true_hu, estimate_hu = np.hstack([sample_truth_and_estimate() for _ in range(20)])
    radius_hu = np.tile(radius_hu, 20)
    lower_hu, upper_hu = fit_rule("adaptive", scans).compute_bounds_hu(estimate_hu, radius_hu, radius_hu)
    is_covered = (lower_hu <= true_hu) & (true_hu <= upper_hu)
    for tissue_hu in np.unique(true_hu):
        assert is_covered[true_hu == tissue_hu].mean() >= 0.9
    assert np.median((upper_hu - lower_hu)[true_hu == -100]) < 100
    assert np.median((upper_hu - lower_hu)[true_hu == 700]) > 400


def test_adaptive_patients_without_tissue_do_not_count_as_covering_it():
    air_class = 0
    soft_class = 2

    def create_scan(error_hu, tissue_classes):
        radius_hu = np.full(len(error_hu), 92)
        return ScanErrors(error_hu, radius_hu, radius_hu, np.ones(len(error_hu), bool), tissue_classes=tissue_classes)

    scan_with_gas = create_scan(np.r_[np.arange(1000), np.zeros(1000, int)], np.repeat([air_class, soft_class], 1000))
    scan_without_gas = create_scan(np.zeros(1000, int), np.full(1000, soft_class))
    rule = fit_rule("adaptive", [scan_with_gas] * 19 + [scan_without_gas] * 40)
    air_radius_hu = rule.compute_radius_hu(np.array([92]), rule.tissue_multipliers[air_class])[0]
    assert air_radius_hu == pytest.approx(1000 * (1 - 1 / 19), abs=2)
