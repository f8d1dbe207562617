"""Taking a dataset's scans through the dose steps of a check, and comparing the metrics with those on the true CTs.

`calibrate` fits the DVH intervals to these comparisons, and `evaluate` scores the intervals on them.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from opentps_stfrue.analysis.comparison import DoseComparison, StructureDose
from opentps_stfrue.analysis.dvh import DvhMetric
from opentps_stfrue.analysis.dvh_intervals import compute_dvh_scores, list_calibration_metrics
from opentps_stfrue.analysis.gamma import compute_gamma
from opentps_stfrue.conformal.scale_factors import FactorScore, ScaleFactors, calibrate_factors
from opentps_stfrue.datasets.dataset import ScanDataset
from opentps_stfrue.errors import EngineNotApplicableError, InputError
from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.imaging.grid import get_array_view, get_mask_array, get_spacing_zyx, resample_image, upsample_image
from opentps_stfrue.pipeline.contour_propagation import move_structures
from opentps_stfrue.pipeline.daily_doses import DailyDoses, calculate_daily_doses
from opentps_stfrue.pipeline.density_overrides import resolve_overrides
from opentps_stfrue.pipeline.dose_assessment import compare_daily_doses, get_plan_traits
from opentps_stfrue.pipeline.dose_recalculation import DoseCalculationSetup, load_dose_setup, recalculate_doses
from opentps_stfrue.pipeline.inputs.loading import load_plan
from opentps_stfrue.pipeline.inputs.machine_selection import load_default_machine
from opentps_stfrue.runtime.progress import ProgressCallback, RunContext
from opentps_stfrue.synthesis.bundle.calibration import DoseCalibration, PlanTraits
from opentps_stfrue.synthesis.bundle.storage import ModelBundle
from opentps_stfrue.synthesis.quality_control.image_quality import QualityMetrics
from opentps_stfrue.workflow.research.dose_options import DoseValidationOptions
from opentps_stfrue.workflow.research.research_plan import make_research_plan
from opentps_stfrue.workflow.research.validation_images import TRUE_CT, ValidationScan, synthesize_validation_scan

_LOGGER = logging.getLogger(__name__)
_GAMMA_VOXEL_MM = 2.0


@dataclass(frozen=True)
class DoseValidation:
    """The DVH metrics of one scan as a check computes them, and their true values.

    Attributes:
        true_values: The value on the true CT of each assessable metric, by structure name and metric name.
        quality_metrics: The image quality of the scan's CBCT.
        dose_factors: The model's factors of the DVH intervals for the scan's body site.
    """

    patient: str
    plan_traits: PlanTraits
    comparison: DoseComparison
    true_values: dict[str, dict[str, float]]
    quality_metrics: QualityMetrics
    dose_factors: ScaleFactors

    @property
    def assessed_structures(self) -> list[StructureDose]:
        return [structure for structure in self.comparison.structures if structure.name in self.true_values]

    def compute_scores(self) -> list[FactorScore]:
        """Return, for each metric, the smallest scale factor whose interval holds the true value."""
        return [
            score
            for structure in self.assessed_structures
            for score in compute_dvh_scores(self.comparison, structure, self.true_values[structure.name])
        ]


def fit_dose_calibration(validations: Iterable[DoseValidation], alpha: float, engine: str) -> DoseCalibration:
    """Calibrate the DVH intervals, with equal weight for each patient, and record the kinds of plan that were used."""
    scans = [(validation.patient, validation.plan_traits, validation.compute_scores()) for validation in validations]
    scan_counts = Counter(patient for patient, *_ in scans)
    clinical_plan_patients = {patient for patient, traits, _ in scans if not traits.is_research_plan}
    return DoseCalibration(
        factors=calibrate_factors(((scores, 1 / scan_counts[patient]) for patient, _, scores in scans), alpha),
        patient_count=len(scan_counts),
        research_patient_count=len(scan_counts.keys() - clinical_plan_patients),
        heterogeneous_patient_count=len({patient for patient, traits, _ in scans if traits.heterogeneity}),
        engine=engine,
    )


def iterate_dose_validations(
    bundle: ModelBundle,
    dataset: ScanDataset,
    options: DoseValidationOptions,
    run: RunContext,
    report_progress: ProgressCallback,
) -> Iterator[tuple[DoseValidation, DailyDoses]]:
    """Validate each scan that has structures. Scans that give no metric are counted in the warnings of `run`."""
    entries = dataset.entries_with_structures
    exclusion_counts = Counter[str]()
    errors = []
    for index, entry in enumerate(entries):
        report_progress(index / len(entries))
        scan_run = RunContext(cancel=run.cancel)
        try:
            sample = dataset.load_sample(entry, bundle.card.input_config.guided)
            planned_scan = load_or_make_plan(synthesize_validation_scan(bundle, entry, sample), options, scan_run)
            result = planned_scan and validate_scan(*planned_scan, options, scan_run)
        except EngineNotApplicableError:
            exclusion_counts["`engine=mc` is needed for lung, metal or an edge"] += 1
        except InputError as error:
            errors.append(error)
            if not dataset.pairings or len(errors) == len(entries):  # In an archive, one plan must not end the run.
                raise errors[0] from None
            _LOGGER.warning("%s has no dose figures. %s", entry, error)
            exclusion_counts["their plan or structures were refused"] += 1
        else:
            if result is None:
                reason = "they have no plan.dcm, and the CBCT shows no target (PTV, CTV, GTV or ITV) to plan for"
                exclusion_counts[reason] += 1
            elif result[0].true_values:
                yield result
            else:
                exclusion_counts["a check could not assess them"] += 1
    for reason, count in sorted(exclusion_counts.items()):
        run.warnings.append(f"{count} of {len(entries)} scans have no dose figures: {reason}.")


def load_or_make_plan(
    scan: ValidationScan, options: DoseValidationOptions, run: RunContext
) -> tuple[ValidationScan, DoseCalculationSetup] | None:
    """Return `scan` and the set-up of its own plan or else of a research plan, or None if it has no target.

    With a research plan, that plan's target replaces all targets of the returned scan.
    """
    if "plan" in scan.entry.planning_files:
        plan = load_plan(scan.entry.planning_files["plan"], scan.planning_ct)
    else:
        planning_body = scan.images.bodies[CtRole.PLANNING]
        anatomy = scan.images.anatomy
        machine = load_default_machine(options.machine)
        research_plan = make_research_plan(
            scan.planning_ct, scan.structure_set, planning_body, anatomy.body, anatomy.fov, machine, run
        )
        if research_plan is None:
            return None
        plan, target = research_plan
        organs = [structure for structure in scan.structure_set.structures if not structure.is_target]
        scan = replace(scan, structure_set=replace(scan.structure_set, structures=(target, *organs)))
    return scan, load_dose_setup(plan, scan.planning_ct, options.machine, options.dose, None, run)


def validate_scan(
    scan: ValidationScan, setup: DoseCalculationSetup, options: DoseValidationOptions, run: RunContext
) -> tuple[DoseValidation, DailyDoses]:
    """Compute the calibration metrics of `scan`, without the worst cases if only their engine refuses the anatomy."""
    try:
        return _validate_metrics(scan, setup, options, run, options.includes_worst_cases)
    except EngineNotApplicableError:
        if setup.engine_spec.scenario_engine is None:
            raise
    return _validate_metrics(scan, setup, options, run, include_worst_cases=False)


def _validate_metrics(
    scan: ValidationScan,
    setup: DoseCalculationSetup,
    options: DoseValidationOptions,
    run: RunContext,
    include_worst_cases: bool,
) -> tuple[DoseValidation, DailyDoses]:
    def list_metrics(high_dose_gy: float) -> list[DvhMetric]:
        return [
            metric for metric in list_calibration_metrics(high_dose_gy) if include_worst_cases or not metric.worst_case
        ]

    structures = scan.structure_set.structures
    overrides = resolve_overrides(scan.structure_set, setup.plan, scan.planning_ct, setup.machine, options.overrides)
    # The dose step reads only the metrics' robustness settings, which do not depend on the dose level.
    daily_doses = calculate_daily_doses(
        scan.images, setup, overrides, list_metrics(1), run, (CtRole.SCT, TRUE_CT), structures=structures
    )
    metrics = list_metrics(daily_doses.doses[CtRole.PLANNING].dose.high_dose_gy)
    daily_structures = move_structures(structures, scan.images.anatomy)
    metrics_by_structure = {structure.name: metrics for structure in structures}
    comparison, _ = compare_daily_doses(daily_doses, structures, daily_structures, metrics_by_structure, run)

    true_dose = daily_doses.doses[TRUE_CT]
    true_values = {}
    for structure in comparison.structures:
        true_structure = daily_structures.get(structure.name, structure.planning_structure).intersect(true_dose.body)
        assessable = [metric for metric in metrics if not structure.metrics[metric.name].unassessable_reason]
        if assessable and true_structure.voxel_count:
            values = true_dose.compute_metrics(true_structure, assessable)[1].tolist()
            true_values[structure.name] = {metric.name: value for metric, value in zip(assessable, values, strict=True)}
    plan_traits = get_plan_traits(daily_doses)
    validation = DoseValidation(
        scan.entry.patient, plan_traits, comparison, true_values, scan.estimate.quality_metrics, scan.dose_factors
    )
    return validation, daily_doses


def compute_gamma_against_truth(daily_doses: DailyDoses, run: RunContext) -> dict[str, float]:
    """Return the 2%/2 mm gamma pass rates of the sCT's and the planning CT's doses, in the true body.

    The doses are calculated again on voxels of at most 2 mm. The rates are NaN if the engine refuses that finer grid.
    """
    compared_roles = (CtRole.SCT, CtRole.PLANNING)
    coarse_cts = daily_doses.overridden_cts.coarse
    cts = {role: upsample_image(coarse_cts[role], _GAMMA_VOXEL_MM) for role in (CtRole.PLANNING, CtRole.SCT, TRUE_CT)}
    try:
        doses = recalculate_doses(cts, daily_doses.setup, run).doses
    except EngineNotApplicableError:
        return {role.value: float("nan") for role in compared_roles}
    grid = doses[TRUE_CT].ct
    true_gy = get_array_view(doses[TRUE_CT].mean)
    body = get_mask_array(resample_image(daily_doses.doses[TRUE_CT].body, grid))
    spacing_mm = get_spacing_zyx(grid)
    return {
        role.value: compute_gamma(true_gy, get_array_view(doses[role].mean), spacing_mm, body, 2, 2).pass_percent
        for role in compared_roles
    }
