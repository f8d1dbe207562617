"""Comparison of the planning dose with the daily doses, structure by structure.

The daily doses are those on the synthetic CT and on its two bound CTs. The bound CTs have the lower or the upper bound
of each voxel's calibrated HU interval. DVH is short for dose-volume histogram.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.analysis.dvh import DEFAULT_METRICS, MEAN_DOSE_METRIC, DvhMetric, compute_cumulative_dvh
from opentps_stfrue.analysis.dvh_metrics import DoseOnCt, DvhMetricResult, compute_metric_results
from opentps_stfrue.analysis.gamma import GammaResult, compute_gamma
from opentps_stfrue.analysis.hot_spot import HotSpot, find_hot_spot
from opentps_stfrue.analysis.metric_sensitivity import SensitivityDoses, add_sensitivity_margins
from opentps_stfrue.analysis.summary import select_summary_metrics
from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.imaging.grid import (
    get_array_view,
    get_mask_array,
    get_spacing_zyx,
    get_voxel_volume_cc,
    resample_image,
)
from opentps_stfrue.imaging.structures.model import PropagationMethod, Structure

_DVH_LEVEL_COUNT = 401
_GAMMA_CRITERIA = ((2, 2), (3, 3))
"""Pairs of a dose difference in % and a distance to agreement in mm."""

_MIN_TARGET_DOSE_FRACTION = 0.8


@dataclass(frozen=True)
class StructureDose:
    """The DVHs and metrics of one structure. All volumes are those of the treatment day.

    Attributes:
        planning_structure: The structure as it was drawn on the planning CT.
        daily_structure: The structure at its daily position, cropped to the daily body.
        volume_cc: The volume of `daily_structure`.
        outside_body_cc: The volume that was cropped. It does not count in the metrics.
        outside_fov_cc: The part of `volume_cc` outside the CBCT's field of view.
        outside_image_cc: The volume outside the planning CT.
        outside_dose_grid_cc: The part of `volume_cc` that is far from all beams, and counts with zero dose.
        metrics: The results by metric name, such as "D95".
        dvh_percent: The cumulative DVH of each dose, at `DoseComparison.levels_gy`.
    """

    planning_structure: Structure
    daily_structure: Structure
    volume_cc: float
    outside_body_cc: float
    outside_fov_cc: float
    outside_image_cc: float
    outside_dose_grid_cc: float
    metrics: dict[str, DvhMetricResult]
    dvh_percent: dict[CtRole, np.ndarray]

    @property
    def name(self) -> str:
        return self.daily_structure.name

    def describe_position(self) -> str:
        """Return how the contour was propagated and how far it moved, such as "rigid, moved 3.2 mm"."""
        structure = self.daily_structure
        if structure.propagation_method == PropagationMethod.FIXED:
            return "fixed in the room"
        margin_note = ", which spends the PTV's margin" if structure.is_displaced_ptv else ""
        return f"{structure.propagation_method}, moved {structure.displacement_mm:.1f} mm{margin_note}"


@dataclass(frozen=True)
class DoseComparison:
    """The differences between the planning dose and the daily doses.

    Attributes:
        structures: The DVHs and metrics of each structure.
        target_names: The names of the structures that are targets.
        levels_gy: The dose axis of all DVHs.
        high_dose_gy: The mean planning dose in the high-dose region.
        gammas: The gamma tests of the dose on the synthetic CT against the planning dose.
        hot_spot: The maximum of the dose on the synthetic CT.
    """

    structures: tuple[StructureDose, ...]
    target_names: frozenset[str]
    levels_gy: np.ndarray
    high_dose_gy: float
    gammas: tuple[GammaResult, ...]
    hot_spot: HotSpot

    @property
    def targets(self) -> list[StructureDose]:
        return [structure for structure in self.structures if structure.name in self.target_names]

    def is_treated_target(self, structure: StructureDose) -> bool:
        """Return whether `structure` is a target that this plan covers. Any other target is assessed like an organ."""
        return structure.name in self.target_names and structure.metrics["D95"].planning > self.high_dose_gy / 2

    def map_metrics(self, update: Callable[[StructureDose, DvhMetricResult], DvhMetricResult]) -> Self:
        """Return a copy in which each metric result is replaced by `update(structure, result)`."""
        structures = (
            replace(structure, metrics={name: update(structure, result) for name, result in structure.metrics.items()})
            for structure in self.structures
        )
        return replace(self, structures=tuple(structures))

    def select_summary_metrics(self) -> list[tuple[StructureDose, DvhMetricResult]]:
        """Select D95 and D2 of the first targets, and then the metrics that changed most in other structures."""
        structures = {structure.name: structure for structure in self.structures if structure.volume_cc}
        metrics = {name: structure.metrics for name, structure in structures.items()}
        return [(structures[name], result) for name, result in select_summary_metrics(metrics, self.target_names)]


def find_target_names(structures: Sequence[Structure], planning_dose: DoseOnCt) -> frozenset[str]:
    """Return the structures whose type or name is a target's, or if there are none, those that lie in the high dose."""

    def is_in_high_dose(structure: Structure) -> bool:
        (mean_gy,), _ = planning_dose.compute_metrics(structure.intersect(planning_dose.body), [MEAN_DOSE_METRIC])
        return bool(mean_gy > _MIN_TARGET_DOSE_FRACTION * planning_dose.dose.high_dose_gy)

    targets = [structure for structure in structures if structure.is_target] or filter(is_in_high_dose, structures)
    return frozenset(target.name for target in targets)


def compare_doses(
    doses: Mapping[CtRole, DoseOnCt],
    structures: Sequence[Structure],
    fov: sitk.Image,
    daily_structures: Mapping[str, Structure] | None = None,
    extra_metrics: Mapping[str, Sequence[DvhMetric]] | None = None,
    sensitivity_doses: Sequence[SensitivityDoses] = (),
) -> DoseComparison:
    """Compute the DVHs, metrics, gamma pass rates and hot spot of the four `doses`. The metrics have no intervals yet.

    Args:
        doses: The dose on each CT.
        structures: The structures as they were drawn on the planning CT.
        fov: The mask of the CBCT's field of view, on the grid of the structures.
        daily_structures: The propagated structures, by name. Any other structure keeps its planning position.
        extra_metrics: The metrics to compute besides `DEFAULT_METRICS`, by structure name.
        sensitivity_doses: The doses with other values of the anatomy that the CBCT does not determine.
    """
    planning_dose = doses[CtRole.PLANNING]
    daily_dose = doses[CtRole.SCT]
    high_dose_gy = planning_dose.dose.high_dose_gy
    levels_gy = _compute_dvh_levels(doses)
    dose_grid_mask = resample_image(daily_dose.dose.mean >= 0, daily_dose.body)
    voxel_volume_cc = get_voxel_volume_cc(daily_dose.body)

    def measure_volume_outside(structure: Structure, mask: sitk.Image) -> float:
        return voxel_volume_cc * structure.voxels_per_sample * int((structure.sample_image(mask) == 0).sum())

    def evaluate_structure(structure: Structure) -> StructureDose:
        propagated_structure = (daily_structures or {}).get(structure.name, structure)
        planning_structure = structure.intersect(planning_dose.body)
        daily_structure = propagated_structure.intersect(daily_dose.body)
        samples = {
            role: doses[role].sample_structure(planning_structure if role == CtRole.PLANNING else daily_structure)
            for role in CtRole
        }
        results = compute_metric_results(samples, [*DEFAULT_METRICS, *(extra_metrics or {}).get(structure.name, ())])
        results = add_sensitivity_margins(
            results, propagated_structure, daily_dose, fov, sensitivity_doses, high_dose_gy
        )
        return StructureDose(
            planning_structure=structure,
            daily_structure=daily_structure,
            volume_cc=voxel_volume_cc * daily_structure.voxel_count,
            outside_body_cc=voxel_volume_cc * (propagated_structure.voxel_count - daily_structure.voxel_count),
            outside_fov_cc=measure_volume_outside(daily_structure, fov),
            outside_image_cc=voxel_volume_cc * propagated_structure.outside_voxel_count,
            outside_dose_grid_cc=measure_volume_outside(daily_structure, dose_grid_mask),
            metrics=results,
            dvh_percent={role: compute_cumulative_dvh(sample.dose_gy, levels_gy) for role, sample in samples.items()},
        )

    structure_doses = tuple(map(evaluate_structure, structures))
    return DoseComparison(
        structures=structure_doses,
        target_names=find_target_names(structures, planning_dose),
        levels_gy=levels_gy,
        high_dose_gy=high_dose_gy,
        gammas=_compute_gammas(planning_dose, daily_dose),
        hot_spot=find_hot_spot(planning_dose, daily_dose, [structure.daily_structure for structure in structure_doses]),
    )


def _compute_dvh_levels(doses: Mapping[CtRole, DoseOnCt]) -> np.ndarray:
    """Return evenly spaced doses in Gy, from zero to just above the highest dose in the body on any CT."""
    max_dose_gy = max(
        float(get_array_view(dose.image).max(where=get_mask_array(dose.body), initial=0)) for dose in doses.values()
    )
    return np.linspace(0, 1.01 * max_dose_gy, _DVH_LEVEL_COUNT)


def _compute_gammas(planning_dose: DoseOnCt, daily_dose: DoseOnCt) -> tuple[GammaResult, ...]:
    """Run the gamma tests on the dose grid, in the voxels that are inside the body on both days."""
    dose_grid = planning_dose.dose.ct
    planning_gy = get_array_view(planning_dose.dose.mean)
    daily_gy = get_array_view(daily_dose.dose.mean)
    in_both_bodies = get_mask_array(resample_image(planning_dose.body & daily_dose.body, dose_grid))
    return tuple(
        compute_gamma(planning_gy, daily_gy, get_spacing_zyx(dose_grid), in_both_bodies, dose_percent, distance_mm)
        for dose_percent, distance_mm in _GAMMA_CRITERIA
    )
