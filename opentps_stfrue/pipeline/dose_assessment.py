"""From the doses of a treatment day to DVH metrics, their intervals and the verdicts on the clinical goals.

A check takes the whole path, `assess_daily_doses`. The calibration and the evaluation of the intervals take its first
part, `compare_daily_doses` and `get_plan_traits`, so that they measure exactly what a check computes.

A DVH is a dose-volume histogram. A *doubtful region* is a part of the synthetic CT whose HU the CBCT does not
determine, with its other plausible values.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import SimpleITK as sitk

from opentps_stfrue.analysis.beam_paths import BeamPath, trace_beam
from opentps_stfrue.analysis.comparison import DoseComparison, compare_doses
from opentps_stfrue.analysis.dvh import DvhMetric
from opentps_stfrue.analysis.dvh_intervals import add_dvh_intervals
from opentps_stfrue.analysis.dvh_metrics import DoseOnCt
from opentps_stfrue.analysis.goals.assessment import PlanAssessment, assess_plan, mark_unconfirmed_position
from opentps_stfrue.analysis.goals.model import Goal, group_metrics_by_structure
from opentps_stfrue.dose.engines.pencil_beam.applicability import measure_heterogeneity
from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.imaging.structures.model import Structure
from opentps_stfrue.pipeline.daily_doses import COMPARED_ROLES, DailyDoses
from opentps_stfrue.pipeline.sensitivity_doses import calculate_sensitivity_doses
from opentps_stfrue.pipeline.synthetic_ct import SynthesisOutput
from opentps_stfrue.runtime.progress import RunContext, Step
from opentps_stfrue.synthesis.bundle.calibration import PlanTraits
from opentps_stfrue.treatment.plan import RESEARCH_MACHINE, Plan


@dataclass(frozen=True)
class DoseAssessment:
    plan_assessment: PlanAssessment
    """The verdicts, with their reasons."""
    comparison: DoseComparison
    """The DVH metrics of each structure, with their intervals."""
    beam_paths: tuple[BeamPath, ...]


def assess_daily_doses(
    daily_doses: DailyDoses,
    structures: Sequence[Structure],
    daily_structures: Mapping[str, Structure],
    goals: Sequence[Goal],
    synthesis: SynthesisOutput,
    run: RunContext,
) -> DoseAssessment:
    """Compare the doses, add the calibrated intervals, and give a verdict on each of `goals` and on the plan."""
    card = synthesis.model_card
    goal_metrics = group_metrics_by_structure(goals)
    comparison, beam_paths = compare_daily_doses(daily_doses, structures, daily_structures, goal_metrics, run)
    with run.track_step(Step.COMPARE):
        comparison = mark_unconfirmed_position(comparison, synthesis.alignment.unconfirmed_residual)
        comparison = add_dvh_intervals(comparison, card.dose_factors, card.has_one_target_per_plan)
        plan_assessment = assess_plan(
            comparison,
            _get_out_of_domain_reasons(daily_doses, synthesis),
            daily_doses.setup.machine.generic_parts,
            daily_doses.recalculation.cross_check,
            goals,
        )
    return DoseAssessment(plan_assessment, comparison, beam_paths)


def compare_daily_doses(
    daily_doses: DailyDoses,
    structures: Sequence[Structure],
    daily_structures: Mapping[str, Structure],
    metrics: Mapping[str, Sequence[DvhMetric]],
    run: RunContext,
) -> tuple[DoseComparison, tuple[BeamPath, ...]]:
    """Trace the beams, and compute the DVH metrics with their sensitivity to unseen and doubtful regions.

    Args:
        daily_doses: The doses to compare.
        structures: The planning structures, in which the planning dose is measured.
        daily_structures: The propagated structures by name, in which the other doses are measured. A structure that
            is absent keeps its planning coordinates.
        metrics: The metrics to compute besides the default ones, by structure name.
        run: The progress and warnings of the call.
    """
    images = daily_doses.images
    anatomy = images.anatomy
    with run.track_step(Step.COMPARE):
        calibrated_mask = images.compute_calibrated_mask()
        beam_paths = _trace_beams(daily_doses, calibrated_mask)
    sensitivity_doses = calculate_sensitivity_doses(
        daily_doses.doses[CtRole.SCT].dose,
        replace(anatomy, sct=daily_doses.overridden_cts.full_resolution[CtRole.SCT], fov=calibrated_mask),
        [*images.doubtful_regions, *daily_doses.override_regions, *filter(None, [images.region_beside_fov])],
        beam_paths,
        daily_doses.setup,
        run,
    )
    with run.track_step(Step.COMPARE):
        doses = cast("Mapping[CtRole, DoseOnCt]", daily_doses.doses)  # An evaluation adds the true CT's dose.
        comparison = compare_doses(doses, structures, anatomy.fov, daily_structures, metrics, sensitivity_doses)
    return comparison, beam_paths


def get_plan_traits(daily_doses: DailyDoses) -> PlanTraits:
    """Return the properties that decide whether the plan resembles those on which the intervals were calibrated."""
    plan = daily_doses.setup.plan
    machine = daily_doses.setup.machine
    cts = [daily_doses.doses[role].dose.ct for role in COMPARED_ROLES]
    beams = measure_heterogeneity(cts, plan, machine.source_axis_distances_mm, machine.get_hu_table())
    first_exceeded_limit = next((beam.exceeded_limit for beam in beams if beam.exceeded_limit), "")
    return PlanTraits(is_research_plan=_is_research_plan(plan), heterogeneity=first_exceeded_limit)


def _trace_beams(daily_doses: DailyDoses, calibrated_mask: sitk.Image) -> tuple[BeamPath, ...]:
    machine = daily_doses.setup.machine
    cts = daily_doses.overridden_cts.full_resolution
    anatomy = daily_doses.images.anatomy
    return tuple(
        trace_beam(
            beam,
            machine.source_axis_distances_mm,
            machine.get_hu_table(),
            planning_ct=cts[CtRole.PLANNING],
            sct=cts[CtRole.SCT],
            body=anatomy.body,
            fov=anatomy.fov,
            range_cts=daily_doses.images.range_cts,
            native_cbct=anatomy.cbct,
            calibrated_mask=calibrated_mask,
        )
        for beam in daily_doses.setup.plan.beams
    )


def _get_out_of_domain_reasons(daily_doses: DailyDoses, synthesis: SynthesisOutput) -> list[str]:
    """Return the reasons why the calibration of the intervals may not hold for this scan and plan."""
    plan_traits = get_plan_traits(daily_doses)
    reasons = synthesis.out_of_domain_reasons + synthesis.model_card.get_dose_out_of_domain_reasons(plan_traits)
    if daily_doses.recalculation.cross_check is None and not plan_traits.is_research_plan:
        reasons.append("neither the plan nor a planned dose confirms the beam model")
    return reasons


def _is_research_plan(plan: Plan) -> bool:
    """Return whether `stfrue plan` made the plan. Among plans that are not DICOM, only those state a dose."""
    if plan.metadata.uid:
        return plan.metadata.machine_names == {RESEARCH_MACHINE}
    return plan.stated_dose is not None
