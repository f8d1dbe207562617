"""Converting the objects that a command computes into the sections of its record.

`schema.py` defines the sections and their terms. No attribute name of a computed object is a stored key.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import SimpleITK as sitk

from opentps_stfrue.dose.engines.registry import get_engine_spec
from opentps_stfrue.imaging.grid import get_mask_array, get_voxel_volume_cc
from opentps_stfrue.results.directory import make_file_names
from opentps_stfrue.results.schema import (
    AlignmentSection,
    AnatomySection,
    AssessmentSections,
    BeamSection,
    BodyVolumeSection,
    DensitySections,
    DoseSection,
    GammaSection,
    GoalSection,
    HotSpotSection,
    MatterChangeSection,
    MetricSection,
    ModelSection,
    OverrideSection,
    PlannedDoseCheckSection,
    ReasonsSection,
    ScannerTableSection,
    SetupOffsetSection,
    SkinDisplacementSection,
    SoftTissueSection,
    StructureSection,
    SynthesisSections,
    TableExcessSection,
)
from opentps_stfrue.treatment.plan import RBE, Plan

if TYPE_CHECKING:
    from opentps_stfrue.analysis.anatomical_change import AnatomicalChanges
    from opentps_stfrue.analysis.beam_paths import BeamPath
    from opentps_stfrue.analysis.comparison import DoseComparison, StructureDose
    from opentps_stfrue.analysis.dvh_metrics import DvhMetricResult
    from opentps_stfrue.analysis.goals.assessment import GoalVerdict, PlanAssessment
    from opentps_stfrue.analysis.planned_dose_check import PlannedDoseCheck
    from opentps_stfrue.dose.density_overrides.model import DensityOverride
    from opentps_stfrue.dose.distribution import DoseDistribution
    from opentps_stfrue.imaging.doubtful_region import DoubtfulRegion
    from opentps_stfrue.imaging.registration.transforms import SetupOffset
    from opentps_stfrue.synthesis.quality_control.self_check import SoftTissueAgreement

DOSE_MEANING = f"Gy(RBE) with RBE {RBE}, dose to water: the whole course on this one day's anatomy"


def create_alignment_section(
    source: str, basis: str, is_confirmed: bool, applied: SetupOffset, residual: SetupOffset
) -> AlignmentSection:
    """Describe the alignment of the CBCT. The arguments are the fields of `AlignmentSection`."""
    return AlignmentSection(
        source=source,
        basis=basis,
        is_confirmed=is_confirmed,
        applied=SetupOffsetSection(shift_mm=applied.shift_mm, rotation_deg=applied.rotation_deg),
        residual=SetupOffsetSection(shift_mm=residual.shift_mm, rotation_deg=residual.rotation_deg),
    )


def create_synthesis_sections(
    *,
    model: ModelSection,
    alignment: AlignmentSection,
    agreement: SoftTissueAgreement,
    quality_metrics: Mapping[str, float],
    changes: AnatomicalChanges,
    matter_change_cc: Mapping[str, float],
    doubtful_regions: Sequence[DoubtfulRegion],
    planning_body: sitk.Image,
    daily_body: sitk.Image,
    fov: sitk.Image,
) -> SynthesisSections:
    """Describe an sCT.

    Args:
        matter_change_cc: The volumes of matter outside the patient that were `added` and `removed`.
        doubtful_regions: The regions whose HU the CBCT does not determine.
        planning_body: The body mask of the planning CT, moved to where the patient lies on the treatment day.
        daily_body: The body mask of the sCT.
    """
    voxel_cc = get_voxel_volume_cc(daily_body)
    planning_voxel_count = int((get_mask_array(planning_body) & get_mask_array(fov)).sum())
    daily_voxel_count = int((get_mask_array(daily_body) & get_mask_array(fov)).sum())
    return SynthesisSections(
        model=model,
        alignment=alignment,
        soft_tissue=SoftTissueSection(
            bias_hu=agreement.bias_hu,
            regional_hu=agreement.regional_hu,
            shared_fraction=agreement.shared_fraction,
            correlation=agreement.correlation,
            bone_match=agreement.bone_match,
            detail_correlation=agreement.detail_correlation,
        ),
        quality_metrics=dict(quality_metrics),
        anatomy=_create_anatomy_section(changes),
        matter_change=MatterChangeSection(added_cc=matter_change_cc["added"], removed_cc=matter_change_cc["removed"]),
        doubtful_regions=tuple(region.cause for region in doubtful_regions),
        body_fraction_in_fov=float(daily_voxel_count / get_mask_array(daily_body).sum()),
        body_volume_in_fov=BodyVolumeSection(
            planning_cc=voxel_cc * planning_voxel_count, daily_cc=voxel_cc * daily_voxel_count
        ),
    )


def create_override_section(
    override: DensityOverride, grid: sitk.Image, applied_voxel_counts: Mapping[str, float]
) -> OverrideSection:
    """Describe a density override. `applied_voxel_counts` has its number of voxels of `grid` in each CT, by role."""
    structure = override.structure
    voxel_cc = get_voxel_volume_cc(grid)
    return OverrideSection(
        structure=structure.name,
        role=override.role,
        scope=override.applied_to,
        reason=override.reason,
        material_description=override.material_description,
        hu=override.hu,
        relative_stopping_power=override.rsp,
        volume_cc=(structure.voxel_count + structure.outside_voxel_count) * voxel_cc,
        applied_cc={role: voxel_count * voxel_cc for role, voxel_count in applied_voxel_counts.items()},
    )


def create_density_sections(
    overrides: Sequence[OverrideSection], last_hu: float, excess_by_ct: Mapping[str, Mapping[str, float]]
) -> DensitySections:
    """Describe the overrides and the scanner table, which converts HU to density.

    Args:
        last_hu: The last entry of the scanner table.
        excess_by_ct: The `highest_hu` and `volume_cc` of the voxels above `last_hu`, for each CT that has any.
    """
    excess_sections = {role: TableExcessSection(**excess) for role, excess in excess_by_ct.items()}
    return DensitySections(
        overrides=tuple(overrides), scanner_table=ScannerTableSection(last_hu=last_hu, excess_by_ct=excess_sections)
    )


def create_dose_section(
    plan: Plan, engine_name: str, doses: Mapping[str, DoseDistribution], planned_dose_check: PlannedDoseCheck | None
) -> DoseSection:
    """Describe a dose calculation. `doses` are by CT role, share one grid, and start with the planning dose."""
    planning_dose = next(iter(doses.values()))
    fraction_count_by_group = {beam.group_number: beam.fraction_count for beam in plan.metadata.schedule}
    is_anchored = any(dose.is_anchored for dose in doses.values())
    return DoseSection(
        meaning=DOSE_MEANING,
        rbe=RBE,
        fraction_count=plan.fraction_count,
        group_fraction_counts=tuple(fraction_count_by_group.values()) or (plan.fraction_count,),
        patient_positions=tuple(sorted({beam.position for beam in plan.beams})),
        engine=engine_name,
        is_anchored=is_anchored,
        anchor_engine=get_engine_spec(engine_name).reference_engine if is_anchored else None,
        primaries=planning_dose.primaries,
        voxel_mm=tuple(round(spacing_mm, 3) for spacing_mm in planning_dose.ct.GetSpacing()),
        noise_percent={role: round(100 * dose.relative_noise, 2) for role, dose in doses.items()},
        planned_dose_check=_create_planned_dose_check_section(planned_dose_check) if planned_dose_check else None,
    )


def create_assessment_sections(
    assessment: PlanAssessment, comparison: DoseComparison, beam_paths: Sequence[BeamPath]
) -> AssessmentSections:
    """Describe the findings of a check."""
    file_names = make_file_names(structure.name for structure in comparison.structures)
    hot_spot = comparison.hot_spot
    return AssessmentSections(
        verdict=assessment.verdict,
        reasons=ReasonsSection(
            not_assessable=assessment.unassessable_reasons, uncalibrated=assessment.uncalibrated_reasons
        ),
        goals=tuple(map(_create_goal_section, assessment.goals)),
        targets=tuple(_create_metric_section(target.name, target.metrics["D95"]) for target in comparison.targets),
        structures={
            structure.name: _create_structure_section(structure, file_names[structure.name], assessment)
            for structure in comparison.structures
        },
        high_dose_gy=comparison.high_dose_gy,
        hot_spot=HotSpotSection(
            dose_gy=hot_spot.dose_gy,
            position_mm=hot_spot.position_mm,
            structures=hot_spot.structures,
            planning_dose_gy=hot_spot.planning_dose_gy,
            is_smoothed=hot_spot.is_smoothed,
        ),
        beams=tuple(map(_create_beam_section, beam_paths)),
        gammas=tuple(
            GammaSection(
                dose_percent=gamma.dose_percent, distance_mm=gamma.distance_mm, pass_percent=gamma.pass_percent
            )
            for gamma in comparison.gammas
        ),
    )


def _create_anatomy_section(changes: AnatomicalChanges) -> AnatomySection:
    displacements_mm = changes.skin_displacement_mm[~np.isnan(changes.skin_displacement_mm)]
    cell_cc = float(changes.spacing_mm.prod()) / 1000

    def compute_percentile_mm(percent: float) -> float | None:
        return round(float(np.percentile(displacements_mm, percent)), 1) if displacements_mm.size else None

    def compute_volume_cc(mask: np.ndarray) -> float:
        return round(int(mask.sum()) * cell_cc, 1)

    return AnatomySection(
        skin_displacement_mm=SkinDisplacementSection(
            p5=compute_percentile_mm(5), median=compute_percentile_mm(50), p95=compute_percentile_mm(95)
        ),
        new_gas_cc=compute_volume_cc(changes.gas_change > 0),
        filled_gas_cc=compute_volume_cc(changes.gas_change < 0),
        denser_cc=compute_volume_cc(changes.density_change_hu > 0),
        lighter_cc=compute_volume_cc(changes.density_change_hu < 0),
    )


def _create_planned_dose_check_section(check: PlannedDoseCheck) -> PlannedDoseCheckSection:
    return PlannedDoseCheckSection(
        source=check.source,
        location=check.location,
        stated_gy=check.stated_gy,
        calculated_gy=check.calculated_gy,
        standard_error_gy=check.standard_error_gy,
        is_target_mean=check.is_target_mean,
        deviation=check.deviation,
    )


def _create_metric_section(structure_name: str, metric: DvhMetricResult) -> MetricSection:
    return MetricSection(
        structure=structure_name,
        metric=metric.name,
        unit=metric.unit,
        unassessable_reason=metric.unassessable_reason or None,
        planning=_convert_nan_to_none(metric.planning),
        sct=_convert_nan_to_none(metric.sct),
        noise=_convert_nan_to_none(metric.noise),
        interval_low=_convert_nan_to_none(metric.interval_low),
        interval_high=_convert_nan_to_none(metric.interval_high),
    )


def _create_goal_section(goal_verdict: GoalVerdict) -> GoalSection:
    return GoalSection(
        **dict(_create_metric_section(goal_verdict.goal.structure, goal_verdict.metric)),
        goal=goal_verdict.goal.text,
        limit=goal_verdict.goal.limit,
        planning_passes=goal_verdict.planning_passes,
        estimate_passes=goal_verdict.estimate_passes,
        verdict=goal_verdict.verdict,
    )


def _create_structure_section(structure: StructureDose, file_name: str, assessment: PlanAssessment) -> StructureSection:
    daily_structure = structure.daily_structure
    return StructureSection(
        file=f"structures/{file_name}.nii.gz",
        verdict=assessment.structure_verdicts[structure.name],
        unassessable_reason=assessment.unassessable_structures.get(structure.name),
        propagation_method=daily_structure.propagation_method,
        displacement_mm=round(daily_structure.displacement_mm, 2),
        shift_mm=tuple(round(shift_mm, 2) + 0 for shift_mm in daily_structure.shift_mm),  # + 0 turns -0.0 into 0.0.
        is_displaced_ptv=daily_structure.is_displaced_ptv,
        position_description=structure.describe_position(),
        volume_cc=structure.volume_cc,
        outside_body_cc=structure.outside_body_cc,
        outside_fov_cc=structure.outside_fov_cc,
        outside_image_cc=structure.outside_image_cc,
        outside_dose_grid_cc=structure.outside_dose_grid_cc,
    )


def _create_beam_section(beam_path: BeamPath) -> BeamSection:
    return BeamSection(
        name=beam_path.name,
        gantry_deg=beam_path.gantry_deg,
        couch_deg=beam_path.couch_deg,
        outside_fov_path_mm=beam_path.outside_fov_path_mm,
        outside_fov_mu_fraction=beam_path.outside_fov_mu_fraction,
        unscanned_mu_fraction=beam_path.unscanned_mu_fraction,
        wet_change_mm=beam_path.wet_change_mm,
        significant_change_mu_fraction=beam_path.significant_change_mu_fraction,
    )


def _convert_nan_to_none(value: float) -> float | None:
    """Return None for NaN, which JSON cannot hold."""
    return None if math.isnan(value) else value
