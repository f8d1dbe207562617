"""Making a research plan: OpenTPS places the spots, and optimises their MU with the doses of an engine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import SimpleITK as sitk

from opentps_stfrue.analysis.dvh import DEFAULT_METRIC_NAMES, compute_default_metrics_gy
from opentps_stfrue.dose.density_overrides.model import DensityOverride
from opentps_stfrue.dose.engines.base import DoseEngine, EngineOptions
from opentps_stfrue.dose.engines.registry import EngineSpec, create_engine
from opentps_stfrue.dose.engines.validation import require_shifters_outside
from opentps_stfrue.dose.grid import crop_to_beams
from opentps_stfrue.errors import InputError, require_at_least
from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.imaging.structures.model import StructureSet
from opentps_stfrue.opentps_adapter.optimiser import OptimisedPlan, optimise_spot_weights, place_spots
from opentps_stfrue.pipeline.density_overrides import OverriddenCts, apply_overrides, segment_body_image
from opentps_stfrue.pipeline.dose_recalculation import commission_engine
from opentps_stfrue.planning.objectives import create_objectives
from opentps_stfrue.planning.target import PLANNING_VOXEL_MM, crop_to_matter, find_reference_point_mm, resample_target
from opentps_stfrue.runtime.progress import ProgressCallback, RunContext, Step, scale_progress
from opentps_stfrue.treatment.machine import Machine
from opentps_stfrue.treatment.plan import PATIENT_POSITION_SIGNS, Plan, StatedDose

PLANNING_SEED = 0

_MAX_DOSE_GY = 1000
_BEAM_MARGIN_MM = 20
_MIN_D95_FRACTION = 0.9


@dataclass(frozen=True)
class Prescription:
    """What a plan is to deliver, and from where. An invalid value raises an `InputError`."""

    target_name: str
    gantry_deg: Sequence[float]
    dose_gy: float
    """The target's mean dose, in Gy(RBE) over all fractions."""
    fraction_count: int = 1
    range_shifter: str | None = None

    def __post_init__(self) -> None:
        angles = self.normalised_gantry_deg
        if not angles or len(set(angles)) < len(angles) or not all(map(math.isfinite, angles)):
            raise InputError(
                f"`gantry_deg` is {list(self.gantry_deg)}. Expected one or more different angles, in degrees.",
                "gantry_deg",
            )
        if not 0 < self.dose_gy < _MAX_DOSE_GY:
            raise InputError(
                f"`dose_gy` is {self.dose_gy:g}. Expected a positive dose of under {_MAX_DOSE_GY} Gy.", "dose_gy"
            )
        require_at_least(1, fractions=self.fraction_count)

    @property
    def normalised_gantry_deg(self) -> list[float]:
        """The angles from 0 up to 360."""
        return [float(angle) % 360 for angle in self.gantry_deg]


@dataclass(frozen=True)
class DesignedPlan:
    """A research plan, with the CT on which it was optimised."""

    plan: Plan
    target_metrics_gy: dict[str, float]
    """The target's DVH metrics according to the optimiser, by name."""
    overridden_cts: OverriddenCts


def design_plan(
    ct: Scan,
    structure_set: StructureSet,
    overrides: Sequence[DensityOverride],
    prescription: Prescription,
    machine: Machine,
    engine_spec: EngineSpec,
    run: RunContext,
) -> DesignedPlan:
    """Make a plan that gives the target a uniform dose, for the position in which the patient was scanned."""
    position = _get_patient_position(ct)
    with run.track_step(Step.SPOTS):
        target = structure_set.get_structure(prescription.target_name)
        cts = {CtRole.PLANNING.value: ct.image}
        bodies = {CtRole.PLANNING.value: segment_body_image(ct)}
        overridden_cts = apply_overrides(cts, bodies, overrides, machine, run, voxel_mm=PLANNING_VOXEL_MM)
        coarse_ct = crop_to_matter(overridden_cts.coarse[CtRole.PLANNING])
        target_mask = resample_target(coarse_ct, target, ct, structure_set.source)
        plan = place_spots(
            coarse_ct, target_mask, prescription.normalised_gantry_deg, position, prescription.range_shifter, machine
        )
        plan = replace(plan, source="research plan", fraction_count=prescription.fraction_count)
        (coarse_ct,) = crop_to_beams([coarse_ct], plan, machine.source_axis_distances_mm, margin_mm=_BEAM_MARGIN_MM)
        target_mask = resample_target(coarse_ct, target, ct, structure_set.source)
        require_shifters_outside([coarse_ct], plan, machine)

    engine = create_engine(engine_spec.name, machine, EngineOptions(seed=PLANNING_SEED))
    commission_engine(engine, plan, run)
    # An approximate engine's dose influence is accurate only near the MU that it was calculated for.
    pass_count = 2 if engine_spec.is_approximate else 1
    with run.track_step(Step.OPTIMISE) as report_progress:
        optimised = _optimise_plan(
            plan, coarse_ct, target_mask, prescription.dose_gy, engine, pass_count, report_progress
        )
    if engine_spec.is_approximate:
        run.warnings += _list_applicability_warnings(engine, engine_spec, coarse_ct, optimised.plan)

    metric_values_gy = compute_default_metrics_gy(optimised.target_dose_gy).round(3).tolist()
    metrics_gy = dict(zip(DEFAULT_METRIC_NAMES, metric_values_gy, strict=True))
    if metrics_gy["D95"] < _MIN_D95_FRACTION * prescription.dose_gy:
        run.warnings.append(
            f"The target's D95 is only {metrics_gy['D95'] / prescription.dose_gy:.0%} of the dose. Try other gantry "
            "angles, or `range_shifter` for a shallow target."
        )
    plan = replace(
        optimised.plan,
        frame_of_reference_uid=ct.frame_uid or structure_set.frame_uid,
        stated_dose=StatedDose(prescription.dose_gy, find_reference_point_mm(target_mask, coarse_ct)),
    )
    return DesignedPlan(plan, metrics_gy, overridden_cts)


def _get_patient_position(ct: Scan) -> str:
    position = ct.tags.get("PatientPosition") or "HFS"
    if position not in PATIENT_POSITION_SIGNS:
        raise InputError(
            f"{ct.source}: the patient position is {position}. Plan on a CT in {', '.join(PATIENT_POSITION_SIGNS)}."
        )
    return position


def _optimise_plan(
    plan: Plan,
    ct: sitk.Image,
    target_mask: sitk.Image,
    dose_gy: float,
    engine: DoseEngine,
    pass_count: int,
    report_progress: ProgressCallback,
) -> OptimisedPlan:
    """Calculate the dose influence and optimise the MU, `pass_count` times. Each pass starts from the last one's MU."""
    objectives = create_objectives(ct, target_mask, dose_gy)
    for index in range(pass_count):
        report_pass_progress = scale_progress(report_progress, index / pass_count, (index + 1) / pass_count)
        optimised = optimise_spot_weights(
            plan, ct, objectives, engine.calculate_dose_influence(ct, plan, objectives.region, report_pass_progress)
        )
        plan = optimised.plan
    return optimised


def _list_applicability_warnings(engine: DoseEngine, spec: EngineSpec, ct: sitk.Image, plan: Plan) -> list[str]:
    """Return a warning for each issue. An exceeded limit is no error here, since another engine can check the plan."""
    return [
        f"The plan will not give quite this dose: {issue.description}. Plan with `engine={spec.reference_engine}`."
        if issue.exceeds_limit
        else issue.description
        for issue in engine.check_applicability([ct], plan)
    ]
