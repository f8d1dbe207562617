"""The random rays on which the proton range bounds are calibrated and scored.

Each ray runs in an axial slice, from a random gantry angle to a random point of the body. The range bounds are two CTs
whose water-equivalent thickness (WET) along a ray should bracket the true WET. Voxel errors partly cancel along a ray,
so the range bounds are narrower than the voxel bounds.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from opentps_stfrue.conformal.risk_control import FACTOR_STEP
from opentps_stfrue.datasets.sample import TrainingSample
from opentps_stfrue.synthesis.prediction import SctEstimate, create_range_rule
from opentps_stfrue.training.metrics.image import Scores
from opentps_stfrue.training.metrics.wet import approximate_stopping_power

_RAY_COUNT = 1500
_BISECTION_STEP_COUNT = 12
_MIN_OUTSIDE_PATH_MM = 5.0


@dataclass(frozen=True)
class RangeRays:
    """One scan's rays. The arrays are [1, ray, step], so that they can substitute for [z, y, x] volumes.

    Attributes:
        voxel_indices: The z, y and x index of the voxel at each step.
        step_length_mm: The length of each step. It is 0 where a voxel is outside the body and has no bounds.
        estimate: The synthetic CT and its heuristic radii, sampled at `voxel_indices`.
        true_wet_mm: The true CT's WET, as [ray].
    """

    voxel_indices: tuple[np.ndarray, ...]
    step_length_mm: np.ndarray
    estimate: SctEstimate
    true_wet_mm: np.ndarray

    @classmethod
    def from_sample(cls, sample: TrainingSample, estimate: SctEstimate, crosses_outside_fov: bool = False) -> Self:
        """Draw rays with a fixed seed, and keep those that do, or do not, cross tissue outside the field of view."""
        rng = np.random.default_rng(0)
        body = sample.get_mask("true_body")
        has_truth = sample.get_mask("in_loss")
        has_bounds = estimate.bounds_mask
        outside_fov = ~sample.get_mask("fov")
        outside_distance_mm = estimate.outside_distance_mm
        if crosses_outside_fov and outside_distance_mm is not None:
            has_truth = has_truth | outside_fov
            has_bounds = has_bounds | (outside_distance_mm > 0)
        spacing_mm = sample.spacing_mm
        end_points = np.unravel_index(
            rng.choice(np.flatnonzero(sample.get_mask("scored") & sample.get_mask("fov")), _RAY_COUNT), body.shape
        )
        angles = rng.uniform(0, 2 * np.pi, (_RAY_COUNT, 1))
        step_mm = max(spacing_mm[1] / 2, 1)
        distances_mm = np.arange(0, np.hypot(*(spacing_mm * body.shape)[1:]), step_mm)
        y, x = (
            np.rint(end_points[axis][:, None] + distances_mm * projection(angles) / spacing_mm[axis]).astype(int)
            for axis, projection in ((1, np.cos), (2, np.sin))
        )
        indices: tuple[np.ndarray, ...] = (
            end_points[0][:, None],
            y.clip(0, body.shape[1] - 1),
            x.clip(0, body.shape[2] - 1),
        )
        is_in_image = (y == indices[1]) & (x == indices[2])
        is_valid_ray = ~((body & ~has_truth)[indices] & is_in_image).any(axis=1)
        if crosses_outside_fov:
            is_valid_ray &= step_mm * ((body & outside_fov)[indices] & is_in_image).sum(axis=1) > _MIN_OUTSIDE_PATH_MM
        is_integrated = (is_in_image & (has_truth & (body | has_bounds))[indices])[is_valid_ray]
        is_used_step = is_integrated.any(axis=0)
        indices = (
            indices[0][None, is_valid_ray],
            *(index[is_valid_ray][None, :, is_used_step] for index in indices[1:]),
        )
        step_length_mm = np.float32(step_mm) * is_integrated[None, :, is_used_step]
        sampled_estimate = replace(
            estimate,
            hu=estimate.hu[indices],
            lower_radius_hu=estimate.lower_radius_hu[indices],
            upper_radius_hu=estimate.upper_radius_hu[indices],
            bounds_mask=estimate.bounds_mask[indices],
            outside_distance_mm=None if outside_distance_mm is None else outside_distance_mm[indices],
        )
        true_wet_mm = _integrate_wet_mm(sample.get_hu("truth")[indices], step_length_mm)
        return cls(indices, step_length_mm, sampled_estimate, true_wet_mm)

    def compute_bounds_mm(
        self, factor: float | np.ndarray, outside_factor: float | np.ndarray = 0.0
    ) -> list[np.ndarray]:
        """Return each ray's lower and upper WET, with one factor inside the field of view and one outside it.

        Each factor is a number or [ray, 1].
        """
        bounds_hu = self.estimate.apply_rule(create_range_rule(factor), outside_factor)
        return [_integrate_wet_mm(hu, self.step_length_mm) for hu in bounds_hu]

    def find_minimum_factors(self, is_outside_fov: bool = False) -> np.ndarray:
        """Find, by bisection, each ray's smallest multiple of `FACTOR_STEP` whose bounds contain its true WET.

        With `is_outside_fov`, only the voxels outside the field of view have bounds. The factor then holds with any
        factor inside it.
        """
        largest_miss = np.full(len(self.true_wet_mm), -1)
        for increment in 2 ** np.arange(_BISECTION_STEP_COUNT)[::-1]:
            factors = FACTOR_STEP * (largest_miss + increment)[:, None]
            lower_mm, upper_mm = (
                self.compute_bounds_mm(0, factors) if is_outside_fov else self.compute_bounds_mm(factors)
            )
            largest_miss += increment * ((self.true_wet_mm < lower_mm) | (self.true_wet_mm > upper_mm))
        return FACTOR_STEP * (largest_miss + 1)

    def compute_scores(self, factor: float, lower_hu: np.ndarray, upper_hu: np.ndarray) -> Scores:
        """Score the range bounds with `factor`, and add the WET half-width of the voxel bounds for comparison."""
        lower_mm, upper_mm = self.compute_bounds_mm(factor)
        voxel_lower_mm, voxel_upper_mm = (
            _integrate_wet_mm(hu[self.voxel_indices], self.step_length_mm) for hu in (lower_hu, upper_hu)
        )
        return _average_over_rays(
            {
                "ray_coverage": (lower_mm <= self.true_wet_mm) & (self.true_wet_mm <= upper_mm),
                "ray_half_width_mm": (upper_mm - lower_mm) / 2,
                "voxel_ray_half_width_mm": (voxel_upper_mm - voxel_lower_mm) / 2,
            }
        )

    def compute_outside_scores(self, factor: float, outside_factor: float) -> Scores:
        """Score the estimate and the range bounds on rays that cross tissue outside the field of view."""
        lower_mm, upper_mm = self.compute_bounds_mm(factor, outside_factor)
        estimate_mm = _integrate_wet_mm(self.estimate.hu, self.step_length_mm)
        return _average_over_rays(
            {
                "outside_ray_error_mm": np.abs(estimate_mm - self.true_wet_mm),
                "outside_ray_coverage": (lower_mm <= self.true_wet_mm) & (self.true_wet_mm <= upper_mm),
                "outside_ray_half_width_mm": (upper_mm - lower_mm) / 2,
            }
        )


def _average_over_rays(values_by_metric: dict[str, np.ndarray]) -> Scores:
    return {name: float(values.mean()) if values.size else float("nan") for name, values in values_by_metric.items()}


def _integrate_wet_mm(hu: np.ndarray, step_length_mm: np.ndarray) -> np.ndarray:
    return (approximate_stopping_power(hu) * step_length_mm).sum(axis=(0, 2))
