"""How far anatomy that the CBCT does not determine can change each dose-volume (DVH) metric.

That anatomy is the tissue outside the CBCT's field of view (FOV), doubtful regions (voxels whose error the calibrated
HU bounds do not cover, such as streak artefacts), and the part of a structure beyond the planning CT. A small change
becomes a margin that widens the metric's interval. A large change makes the metric not assessable.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.analysis.dvh import DOSE_UNIT, DvhMetric, compute_dvh_metrics
from opentps_stfrue.analysis.dvh_metrics import DoseOnCt, DvhMetricResult, sample_scenario_doses
from opentps_stfrue.analysis.noise_bias import remove_batch_bias
from opentps_stfrue.dose.scenarios import AXIS_DIRECTIONS, ScenarioDose
from opentps_stfrue.imaging.grid import get_spacing_zyx, get_voxel_volume_cc
from opentps_stfrue.imaging.structures.model import Structure

MAX_ASSESSABLE_CHANGE_FRACTION = 0.05
"""A metric is not assessable if guessed anatomy changes it by more than this fraction of `get_metric_scale`."""

OUTSIDE_FOV_CAUSE = "tissue that the CBCT does not show"

_OUTSIDE_FOV_SHIFT_MM = 3.0
_NEGLIGIBLE_DOSE_FRACTION = 0.05
_MAX_OUTSIDE_VOLUME_RATIO = 20.0


@dataclass(frozen=True)
class SensitivityDoses:
    """The doses with other plausible values of one part of the anatomy.

    Attributes:
        cause: That part as a noun phrase for messages, such as "streaks in slices 31 to 35".
        baseline: The dose on the synthetic CT, from the same engine as the alternatives.
        alternatives: The doses with the other values, on the grid of `baseline`.
        is_symmetric: Whether the alternatives show only the size of the effect, and not its sign.
        is_measured: Whether the alternatives are error limits, which widen an interval however far apart they are.
            Otherwise they are guesses, which can make a metric not assessable.
    """

    cause: str
    baseline: ScenarioDose
    alternatives: tuple[ScenarioDose, ...]
    is_symmetric: bool = False
    is_measured: bool = False


def get_metric_scale(unit: str, high_dose_gy: float, volume_cc: float) -> float:
    """Return the value that counts as 100% for a metric in `unit`."""
    return {DOSE_UNIT: high_dose_gy, "%": 100, "cc": volume_cc}[unit]


class _MetricChanges(NamedTuple):
    """The [alternative, metric] changes from one cause. `reason` is a phrase such as "depends on streaks"."""

    reason: str
    changes: np.ndarray
    is_measured: bool = False


def add_sensitivity_margins(
    results: dict[str, DvhMetricResult],
    structure: Structure,
    daily_dose: DoseOnCt,
    fov: sitk.Image,
    sensitivity_doses: Sequence[SensitivityDoses],
    high_dose_gy: float,
) -> dict[str, DvhMetricResult]:
    """Return `results` with their anatomy margins, position margins and reasons for not being assessable.

    Args:
        results: The metric results of `structure`, by name.
        structure: The daily structure, not yet cropped to the daily body.
        daily_dose: The dose on the synthetic CT.
        fov: The mask of the CBCT's field of view.
        sensitivity_doses: The alternatives to `daily_dose`, for each cause.
        high_dose_gy: The mean planning dose in the high-dose region.
    """
    subsample = structure.subsample().intersect(daily_dose.body)
    if not subsample.voxel_count:
        is_beyond_ct = structure.extends_beyond_image
        reason = "lies outside the planning CT" if is_beyond_ct else "has no volume inside today's body"
        return {name: replace(result, unassessable_reason=reason) for name, result in results.items()}
    metrics = [result.definition for result in results.values()]
    volume_cc = daily_dose.get_volume_cc(subsample)
    scales = np.array([get_metric_scale(metric.unit, high_dose_gy, volume_cc) for metric in metrics])

    causes = [
        _MetricChanges("", np.zeros((1, len(metrics)))),  # With this entry, no reduction below is empty.
        *_compute_anatomy_changes(subsample, metrics, daily_dose, fov, sensitivity_doses, high_dose_gy),
    ]
    margins = np.array([_compute_margins(cause.changes) for cause in causes])  # [cause, side, metric]
    guessed_margins = margins * np.array([not cause.is_measured for cause in causes])[:, None, None]
    is_assessable = guessed_margins.sum(axis=0).max(axis=0) <= MAX_ASSESSABLE_CHANGE_FRACTION * scales
    dominant_cause_indices = guessed_margins.max(axis=1).argmax(axis=0)
    anatomy_below, anatomy_above = margins.sum(axis=0)

    candidates = [candidate.intersect(daily_dose.body) for candidate in structure.candidates]
    position_changes = _compute_position_changes(subsample, candidates, metrics, daily_dose)
    position_below, position_above = _compute_margins(position_changes)
    return {
        name: replace(
            result,
            anatomy_margin_below=float(anatomy_below[index]),
            anatomy_margin_above=float(anatomy_above[index]),
            position_margin_below=float(position_below[index]),
            position_margin_above=float(position_above[index]),
            unassessable_reason="" if is_assessable[index] else causes[dominant_cause_indices[index]].reason,
        )
        for index, (name, result) in enumerate(results.items())
    }


def _compute_margins(changes: np.ndarray) -> np.ndarray:
    """Reduce `changes` [alternative, metric] to the largest decrease and the largest increase, as [2, metric]."""
    return np.array([-changes.min(axis=0, initial=0), changes.max(axis=0, initial=0)])


def _compute_anatomy_changes(
    structure: Structure,
    metrics: Sequence[DvhMetric],
    daily_dose: DoseOnCt,
    fov: sitk.Image,
    sensitivity_doses: Sequence[SensitivityDoses],
    high_dose_gy: float,
) -> Iterator[_MetricChanges]:
    """Yield the changes of `metrics` for each cause that applies to `structure`."""
    volume_cc = daily_dose.get_volume_cc(structure)
    for doses in sensitivity_doses:
        samples_gy = map(
            remove_batch_bias, sample_scenario_doses(structure, [doses.baseline, *doses.alternatives], daily_dose.body)
        )
        baseline, *alternatives = (compute_dvh_metrics(dose_gy, metrics, volume_cc) for dose_gy in samples_gy)
        changes = np.array(alternatives) - baseline
        if doses.is_symmetric:
            changes = np.vstack([changes, -changes])
        yield _MetricChanges(f"depends on {doses.cause}", changes, doses.is_measured)

    is_outside_fov = structure.sample_image(fov) == 0
    if is_outside_fov.any():
        shifted_structures = _shift_sample_points(structure, is_outside_fov, fov)
        yield _MetricChanges(
            f"depends on the {_format_volume(volume_cc * is_outside_fov.mean())} cm³ that leave the field of view",
            _compute_position_changes(structure, shifted_structures, metrics, daily_dose),
        )

    if structure.extends_beyond_image:
        outside_cc = get_voxel_volume_cc(daily_dose.body) * structure.outside_voxel_count
        outside_part = f"{_format_volume(outside_cc)} cm³ that leave" if outside_cc else "part that leaves"
        yield _MetricChanges(
            f"depends on the {outside_part} the planning CT",
            _compute_truncation_changes(structure, metrics, daily_dose, high_dose_gy),
        )


def _shift_sample_points(structure: Structure, is_shifted: np.ndarray, grid: sitk.Image) -> list[Structure]:
    """Return six copies of `structure`, with the points in the mask `is_shifted` moved by 3 mm along an axis."""
    shifts_voxels = AXIS_DIRECTIONS * _OUTSIDE_FOV_SHIFT_MM / get_spacing_zyx(grid)
    last_index = np.array(grid.GetSize()[::-1]) - 1
    return [
        replace(structure, sample_indices=(structure.get_indices() + np.outer(is_shifted, shift)).clip(0, last_index))
        for shift in shifts_voxels
    ]


def _compute_position_changes(
    structure: Structure, candidates: Sequence[Structure], metrics: Sequence[DvhMetric], daily_dose: DoseOnCt
) -> np.ndarray:
    """Return the changes [candidate, metric] from `structure` to each of `candidates` that is not empty."""
    baseline, *alternatives = (
        compute_dvh_metrics(candidate.sample_image(daily_dose.image), metrics, daily_dose.get_volume_cc(candidate))
        for candidate in (structure, *candidates)
        if candidate.voxel_count
    )
    return np.reshape(alternatives, (-1, len(metrics))) - baseline


def _compute_truncation_changes(
    structure: Structure, metrics: Sequence[DvhMetric], daily_dose: DoseOnCt, high_dose_gy: float
) -> np.ndarray:
    """Return the changes [2, metric] from adding the part beyond the planning CT, with no dose and with its maximum.

    That maximum is the dose where the structure leaves the CT if the beams are far from there, and otherwise at least
    the high dose. A part of unknown size is assumed to be as large as the rest of the structure.
    """
    dose_gy = structure.sample_image(daily_dose.image)
    indices = structure.get_indices()
    volume_cc = daily_dose.get_volume_cc(structure)
    is_at_edge = ((indices < 1.5) | (indices > np.array(daily_dose.body.GetSize()[::-1]) - 2.5)).any(axis=1)
    edge_gy = float(dose_gy[is_at_edge].mean()) if is_at_edge.any() else 0.0
    max_outside_gy = max(high_dose_gy, edge_gy) if edge_gy > _NEGLIGIBLE_DOSE_FRACTION * high_dose_gy else edge_gy
    outside_ratio = min(structure.outside_voxel_count / structure.voxel_count or 1.0, _MAX_OUTSIDE_VOLUME_RATIO)
    outside_point_count = round(outside_ratio * len(dose_gy))
    total_volume_cc = volume_cc * (1 + outside_ratio)
    alternatives = [
        compute_dvh_metrics(np.r_[dose_gy, np.full(outside_point_count, outside_gy)], metrics, total_volume_cc)
        for outside_gy in (0.0, max_outside_gy)
    ]
    return np.array(alternatives) - compute_dvh_metrics(dose_gy, metrics, volume_cc)


def _format_volume(volume_cc: float) -> str:
    """Round to three significant digits, with no exponent for a volume as large as a lung or a body."""
    rounded_cc = float(f"{volume_cc:.3g}")
    return f"{rounded_cc:g}"
