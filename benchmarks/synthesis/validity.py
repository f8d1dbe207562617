"""The coverage of a new patient by each conformal method at α = 0.1, over 1,000 draws of correlated slices.

A patient's slices share a bias and a scale of error. With unequal slice counts, patients with small errors have more.
"""

from pathlib import Path

import numpy as np

from benchmarks.measure import Figures, run_benchmarks
from opentps_stfrue.conformal.intervals import ScanErrors
from opentps_stfrue.conformal.registry import CONFORMAL_METHODS

ALPHA = 0.1

_CALIBRATION_PATIENT_COUNT = 10
_TEST_PATIENT_COUNT = 20
_SLICE_COUNT = 24


def _draw_patient(rng: np.random.Generator, has_equal_slice_counts: bool) -> ScanErrors:
    patient_scale = rng.lognormal(0, 0.6)
    slice_count = _SLICE_COUNT if has_equal_slice_counts else int(np.clip(_SLICE_COUNT / patient_scale**2, 1, 120))
    voxel_scale = rng.uniform(0.5, 2, (slice_count, 2, 2))  # The only part of the error that a network can predict.
    patient_bias = rng.normal()
    slice_bias = 0.15 * rng.normal(size=(slice_count, 1, 1))
    voxel_noise = 0.15 * rng.exponential(size=voxel_scale.shape)
    error_hu = 40 * patient_scale * voxel_scale * (patient_bias + slice_bias + voxel_noise)
    return ScanErrors(
        np.rint(error_hu).clip(-4000, 4000),
        lower_radius_hu=np.rint(30 * voxel_scale),
        upper_radius_hu=np.rint(50 * voxel_scale),
        coverage_mask=np.ones(voxel_scale.shape, bool),
    )


def _compute_coverages(draw_count: int, has_equal_slice_counts: bool) -> dict[str, np.ndarray]:
    """Return, for each method and each drawn calibration set, the mean coverage of the test patients."""
    rng = np.random.default_rng(0)
    coverages = {name: np.empty(draw_count) for name in CONFORMAL_METHODS}
    for draw_index in range(draw_count):
        calibration_patients = [_draw_patient(rng, has_equal_slice_counts) for _ in range(_CALIBRATION_PATIENT_COUNT)]
        test_patients = [_draw_patient(rng, has_equal_slice_counts) for _ in range(_TEST_PATIENT_COUNT)]
        error_hu = np.concatenate([patient.error_hu for patient in test_patients])
        lower_radius_hu = np.concatenate([patient.lower_radius_hu for patient in test_patients])
        upper_radius_hu = np.concatenate([patient.upper_radius_hu for patient in test_patients])
        slice_counts = np.array([len(patient.error_hu) for patient in test_patients])
        slice_weights = np.repeat(1 / slice_counts, slice_counts)
        for name, method in CONFORMAL_METHODS.items():
            calibrator = method.create_calibrator()
            for patient in calibration_patients:
                calibrator.add_scan(patient)
            rule = calibrator.fit_rule(ALPHA, _CALIBRATION_PATIENT_COUNT)
            is_above_lower_bound = -rule.compute_radius_hu(lower_radius_hu) <= error_hu
            is_covered = is_above_lower_bound & (error_hu <= rule.compute_radius_hu(upper_radius_hu))
            coverages[name][draw_index] = np.average(is_covered.mean(axis=(1, 2)), weights=slice_weights)
    return coverages


def measure_validity(work_directory: Path, small: bool) -> Figures:
    draw_count = 20 if small else 1000
    return {
        slice_counts: {
            name: {
                "coverage": round(coverages.mean(), 4),
                "standard_error": round(coverages.std() / draw_count**0.5, 4),
            }
            for name, coverages in _compute_coverages(draw_count, slice_counts == "equal").items()
        }
        for slice_counts in ("equal", "unequal")
    }


if __name__ == "__main__":
    run_benchmarks(__doc__, {"validity": measure_validity})
