"""Conformal calibration of the bounds on the tissue beside the CBCT's field of view (FOV)."""

from collections import defaultdict

import numpy as np

from opentps_stfrue.conformal.risk_control import RADIUS_OFFSET_HU
from opentps_stfrue.conformal.sample_size import compute_min_patient_count
from opentps_stfrue.conformal.scale_factors import FactorCalibrator
from opentps_stfrue.datasets.sample import TrainingSample
from opentps_stfrue.synthesis.bundle.calibration import OutsideFovCalibration
from opentps_stfrue.synthesis.outside_fov import BEYOND_SCAN_MM
from opentps_stfrue.synthesis.prediction import SctEstimate
from opentps_stfrue.training.metrics.range_rays import RangeRays

_MIN_RAY_COUNT = 30
"""A scan with fewer rays through unseen tissue counts as not truncated."""

_SAMPLED_VOXEL_COUNT = 5000


class OutsideFovCalibrator:
    """Calibrates on the patients whom the FOV truncates, each with equal weight. It stores only scores."""

    def __init__(self) -> None:
        self._factors_by_patient: dict[str, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
        self._max_distances_mm: dict[str, int] = defaultdict(int)

    def add_scan(self, patient: str, sample: TrainingSample, estimate: SctEstimate) -> None:
        """Add the smallest factors that cover the voxels and the rays of a scan, if it is truncated."""
        distances_mm = estimate.outside_distance_mm
        if distances_mm is None:
            return
        rays = RangeRays.from_sample(sample, estimate, crosses_outside_fov=True)
        mask = sample.get_mask("true_body") & (distances_mm > 0) & (distances_mm < BEYOND_SCAN_MM)
        if len(rays.true_wet_mm) < _MIN_RAY_COUNT or not mask.any():
            return
        errors_hu = sample.get_hu("truth")[mask] - estimate.hu[mask].astype("f4")
        radii_hu = np.where(errors_hu < 0, estimate.lower_radius_hu[mask], estimate.upper_radius_hu[mask])
        voxel_factors = np.abs(errors_hu) / (radii_hu + RADIUS_OFFSET_HU)
        voxel_factors = np.random.default_rng(0).choice(voxel_factors, _SAMPLED_VOXEL_COUNT)
        self._factors_by_patient[patient].append((voxel_factors, rays.find_minimum_factors(is_outside_fov=True)))
        self._max_distances_mm[patient] = max(self._max_distances_mm[patient], int(distances_mm[mask].max()))

    def fit_calibration(self, alpha: float) -> OutsideFovCalibration | None:
        """Return the calibration, or None if too few patients were truncated for the miscoverage `alpha`."""
        if len(self._factors_by_patient) < compute_min_patient_count(alpha):
            return None
        voxel_calibrator = FactorCalibrator()
        ray_calibrator = FactorCalibrator()
        for scans in self._factors_by_patient.values():
            for voxel_factors, ray_factors in scans:
                voxel_calibrator.add_scan(voxel_factors, 1 / len(scans))
                ray_calibrator.add_scan(ray_factors, 1 / len(scans))
        return OutsideFovCalibration(
            factor=voxel_calibrator.fit_factor(alpha),
            range_factor=ray_calibrator.fit_factor(alpha),
            max_distance_mm=float(np.percentile(list(self._max_distances_mm.values()), 90)),
            patient_count=len(self._factors_by_patient),
        )
