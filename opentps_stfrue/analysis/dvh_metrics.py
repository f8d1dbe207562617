"""The dose-volume (DVH) metrics of one structure in the four doses of a check.

The doses are those on the planning CT, on the synthetic CT (sCT), and on the two bound CTs, in which every voxel of the
sCT has the lower or the upper bound of its HU interval.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import nan

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.analysis.dvh import DvhMetric, WorstCaseDirection, compute_dvh_metrics
from opentps_stfrue.analysis.noise_bias import (
    estimate_quantile_bias,
    remove_batch_bias,
    remove_quantile_bias,
    sample_correction_errors,
)
from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.scenarios import RobustnessSettings, ScenarioDose
from opentps_stfrue.dose.statistical_uncertainty import compute_root_mean_square, sample_statistic_errors
from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.imaging.grid import create_image_like, get_mask_array, get_voxel_volume_cc, resample_image
from opentps_stfrue.imaging.structures.model import Structure

_DILATION_VOXELS = (2, 2, 2)


@dataclass(frozen=True)
class DoseOnCt:
    """The dose on one CT, ready to be sampled in structures.

    Attributes:
        dose: The dose as the engine calculated it, on the dose grid.
        image: The mean of `dose` on the grid of the structures.
        body: The body mask of that CT, on the grid of the structures. Only dose inside the body counts.
        scenario_doses: The doses of the robustness scenarios, on the dose grid, for worst-case metrics.
    """

    dose: DoseDistribution
    image: sitk.Image
    body: sitk.Image
    scenario_doses: Mapping[RobustnessSettings, Sequence[ScenarioDose]] = field(default_factory=dict)

    def get_volume_cc(self, structure: Structure) -> float:
        """Return the volume of `structure`, which is on the grid of `image`."""
        return get_voxel_volume_cc(self.body) * structure.voxel_count

    def sample_structure(self, structure: Structure) -> "SampledDose":
        """Sample the dose in `structure`, and remove the bias that noise gives its distribution."""
        raw_gy = structure.sample_image(self.image)
        bias_gy = self._estimate_bias(structure)
        return SampledDose(self, structure, raw_gy, bias_gy, remove_quantile_bias(raw_gy, bias_gy))

    def compute_metrics(self, structure: Structure, metrics: Sequence[DvhMetric]) -> tuple[np.ndarray, np.ndarray]:
        """Compute the nominal and the worst-case values of `metrics`, as `SampledDose.compute_metrics` does."""
        return self.sample_structure(structure).compute_metrics(metrics)

    def sample_metric_errors(self, structure: Structure, metrics: Sequence[DvhMetric]) -> np.ndarray:
        """Return samples [sample, metric] of the error of the bias-corrected `metrics`. No voxels give NaN."""
        if not structure.voxel_count:
            return np.full((1, len(metrics)), nan)
        if self.dose.batch_count == 1 or not structure.mask.any():
            return np.zeros((1, len(metrics)))
        region = self._resample_to_dose_grid(structure)
        if not region.any():
            return np.zeros((1, len(metrics)))
        statistic = partial(compute_dvh_metrics, metrics=metrics, volume_cc=self.get_volume_cc(structure))
        batch_doses_gy = self.dose.batches[:, region]
        return sample_statistic_errors(batch_doses_gy, statistic) + sample_correction_errors(batch_doses_gy, statistic)

    def _estimate_bias(self, structure: Structure) -> np.ndarray:
        """Estimate how far noise has moved each quantile of the dose in `structure`, in Gy."""
        if self.dose.batch_count == 1 or not structure.voxel_count:
            return np.zeros(1)
        batches = [create_image_like(batch, self.dose.ct) for batch in self.dose.batches]
        batch_doses_gy = np.array(list(structure.subsample().sample_images_on_other_grid(batches, self.body)))
        return estimate_quantile_bias(batch_doses_gy)

    def _resample_to_dose_grid(self, structure: Structure) -> np.ndarray:
        """Return the mask of `structure` on the dose grid, dilated if it would contain no dose voxel otherwise."""
        mask = structure.to_cropped_image(self.body)
        region = get_mask_array(resample_image(mask, self.dose.ct))
        if region.any():
            return region
        dilated_mask = sitk.BinaryDilate(sitk.ConstantPad(mask, _DILATION_VOXELS, _DILATION_VOXELS), _DILATION_VOXELS)
        return get_mask_array(resample_image(dilated_mask, self.dose.ct))


@dataclass(frozen=True)
class SampledDose:
    """The values of one dose in one structure.

    Attributes:
        source: The dose that was sampled.
        structure: The structure in which it was sampled.
        raw_gy: The dose at each sample point of the structure.
        bias_gy: The estimated bias that noise gives each quantile of `raw_gy`.
        dose_gy: `raw_gy` without that bias, in no particular order.
    """

    source: DoseOnCt
    structure: Structure
    raw_gy: np.ndarray
    bias_gy: np.ndarray
    dose_gy: np.ndarray

    @property
    def volume_cc(self) -> float:
        return self.source.get_volume_cc(self.structure)

    def compute_metrics(self, metrics: Sequence[DvhMetric]) -> tuple[np.ndarray, np.ndarray]:
        """Compute the DVH `metrics`.

        Returns:
            nominal: The value of each metric in the nominal dose.
            evaluated: The same, except that a worst-case metric holds its minimum or maximum over the nominal and
                scenario doses, or NaN if `source.scenario_doses` has no entry for its robustness settings.
        """
        nominal = compute_dvh_metrics(self.dose_gy, metrics, self.volume_cc)
        evaluated = np.where([metric.worst_case is None for metric in metrics], nominal, nan)
        for robustness, scenario_doses in self.source.scenario_doses.items():
            directions = {
                index: metric.worst_case.direction
                for index, metric in enumerate(metrics)
                if metric.worst_case and metric.worst_case.robustness == robustness
            }
            if not directions:
                continue
            scenario_values = [
                compute_dvh_metrics(dose_gy, metrics, self.volume_cc)
                for dose_gy in self._sample_scenarios(scenario_doses)
            ]
            values = np.array([nominal, *scenario_values])  # [scenario, metric]
            for index, direction in directions.items():
                is_lowest = direction == WorstCaseDirection.LOWEST
                evaluated[index] = values[:, index].min() if is_lowest else values[:, index].max()
        return nominal, evaluated

    def _sample_scenarios(self, scenario_doses: Sequence[ScenarioDose]) -> Iterator[np.ndarray]:
        """Yield the doses of each scenario in the structure, without their noise bias."""
        for batch_doses_gy in sample_scenario_doses(self.structure, scenario_doses, self.source.body):
            has_own_noise = len(batch_doses_gy) > 1
            yield (
                remove_batch_bias(batch_doses_gy)
                if has_own_noise
                else remove_quantile_bias(batch_doses_gy[0], self.bias_gy)
            )

    def estimate_scenario_errors(self, metrics: Sequence[DvhMetric]) -> np.ndarray:
        """Return a scenario's standard error in each worst-case metric, or 0 if it has only the nominal noise."""
        errors = np.zeros(len(metrics))
        for robustness, scenario_doses in self.source.scenario_doses.items():
            is_selected = [bool(metric.worst_case and metric.worst_case.robustness == robustness) for metric in metrics]
            if any(is_selected) and len(scenario_doses[0]) > 1 and self.structure.voxel_count:
                half_values = np.array(
                    [
                        [compute_dvh_metrics(half_gy, metrics, self.volume_cc) for half_gy in halves_gy]
                        for halves_gy in sample_scenario_doses(
                            self.structure.subsample(), scenario_doses, self.source.body
                        )
                    ]
                )
                errors += is_selected * compute_root_mean_square((half_values[:, 0] - half_values[:, 1]) / 2)
        return errors


def sample_scenario_doses(
    structure: Structure, scenario_doses: Sequence[ScenarioDose], grid: sitk.Image
) -> Iterator[np.ndarray]:
    """Yield the doses [batch, point] of each scenario in `structure`, which is on `grid`."""
    samples_gy = structure.sample_images_on_other_grid([image for dose in scenario_doses for image in dose], grid)
    for dose in scenario_doses:
        yield np.array([next(samples_gy) for _ in dose])


@dataclass(frozen=True)
class DvhMetricResult:
    """The values of one DVH metric of one structure, in the metric's unit. A value that is not known is NaN.

    Attributes:
        definition: The metric.
        planning: Its value on the planning CT.
        sct: Its value on the synthetic CT, which is the estimate for the treatment day.
        lower_ct: Its value on the lower bound CT.
        upper_ct: Its value on the upper bound CT.
        noise: The standard error of `change`, which is `sct` minus `planning`.
        sensitivity: The larger change of the nominal value on the two bound CTs. A worst-case metric adds half the
            distance between its worst case and its nominal value.
        noise_margin: How far from `sct` the value without noise may be: two standard errors, and half of the
            correction of the noise bias.
        anatomy_margin_below: How far anatomy that the CBCT does not determine can lower the value.
        anatomy_margin_above: How far that anatomy can raise the value.
        position_margin_below: How far the other candidate positions of the structure lower the value.
        position_margin_above: How far those positions raise the value.
        unassessable_reason: Why the metric can have no interval, as a predicate such as "depends on streaks in
            slices 31 to 35". It is empty for an assessable metric.
        interval_low: The lower end of the calibrated interval for the true value on the treatment day.
        interval_high: The upper end of that interval.
        is_pooled: Whether the interval was calibrated on the average over several structures, so that its coverage
            does not hold for this structure.
    """

    definition: DvhMetric
    planning: float
    sct: float
    lower_ct: float
    upper_ct: float
    noise: float
    sensitivity: float
    noise_margin: float
    anatomy_margin_below: float = 0.0
    anatomy_margin_above: float = 0.0
    position_margin_below: float = 0.0
    position_margin_above: float = 0.0
    unassessable_reason: str = ""
    interval_low: float = nan
    interval_high: float = nan
    is_pooled: bool = False

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def unit(self) -> str:
        return self.definition.unit

    @property
    def change(self) -> float:
        """The change from the planning CT to the synthetic CT."""
        return self.sct - self.planning


def compute_metric_results(
    samples: Mapping[CtRole, SampledDose], metrics: Sequence[DvhMetric]
) -> dict[str, DvhMetricResult]:
    """Compute `metrics` from the four doses in one structure, and return the results by metric name."""
    _, planning = samples[CtRole.PLANNING].compute_metrics(metrics)
    nominal_sct, sct = samples[CtRole.SCT].compute_metrics(metrics)
    nominal_lower, lower = samples[CtRole.LOWER].compute_metrics(metrics)
    nominal_upper, upper = samples[CtRole.UPPER].compute_metrics(metrics)
    bound_change = np.abs([nominal_lower - nominal_sct, nominal_upper - nominal_sct]).max(axis=0)
    sensitivity = bound_change + np.abs(sct - nominal_sct) / 2
    noise, noise_margin = _estimate_noise(samples[CtRole.PLANNING], samples[CtRole.SCT], metrics, nominal_sct)
    rows = np.column_stack([planning, sct, lower, upper, noise, sensitivity, noise_margin]).tolist()
    return {metric.name: DvhMetricResult(metric, *row) for metric, row in zip(metrics, rows, strict=True)}


def _estimate_noise(
    planning: SampledDose, daily: SampledDose, metrics: Sequence[DvhMetric], daily_values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `DvhMetricResult.noise` and `noise_margin` for `metrics`, whose nominal values are `daily_values`."""
    daily_errors = daily.source.sample_metric_errors(daily.structure, metrics)
    planning_errors = planning.source.sample_metric_errors(planning.structure, metrics)
    daily_standard_error = compute_root_mean_square(daily_errors)
    if daily.source.dose.is_correlated:  # The two doses share their noise, so most of it cancels.
        change_standard_error = compute_root_mean_square(daily_errors - planning_errors)
    else:
        change_standard_error = np.hypot(daily_standard_error, compute_root_mean_square(planning_errors))
    daily_scenario_errors = daily.estimate_scenario_errors(metrics)
    scenario_change_errors = np.hypot(daily_scenario_errors, planning.estimate_scenario_errors(metrics))
    change_standard_error = np.maximum(change_standard_error, scenario_change_errors)
    daily_standard_error = np.maximum(daily_standard_error, daily_scenario_errors)
    bias = compute_dvh_metrics(daily.raw_gy, metrics, daily.volume_cc) - daily_values if daily.bias_gy.any() else 0
    return change_standard_error, 2 * daily_standard_error + np.abs(bias) / 2
