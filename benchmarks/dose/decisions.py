"""Range bounds, DVH intervals and verdicts of the starter, on simulated CBCTs with stale priors.

Each figure is the mean over 200 random splits of a body site's calibration and test patients; and that of the
fixed split, with its 95% confidence interval over patients.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.dose import dosed_patients
from benchmarks.dose.dosed_patients import RANGE_FACTORS, SHARED_DIRECTORY, DosedPatient, load_patients
from benchmarks.dose.small_inputs import prepare_small_neck
from benchmarks.measure import Figures, run_benchmarks
from benchmarks.synthesis.starter_data import BODY_SITE
from opentps_stfrue.analysis.dvh import MEAN_DOSE_METRIC, DvhMetric, DvhMetricKind, WorstCaseDirection, WorstCaseSpec
from opentps_stfrue.analysis.dvh_intervals import add_dvh_intervals
from opentps_stfrue.analysis.dvh_metrics import DoseOnCt
from opentps_stfrue.analysis.goals.assessment import assess_goal
from opentps_stfrue.analysis.goals.model import Goal
from opentps_stfrue.analysis.goals.verdict import Verdict
from opentps_stfrue.conformal.scale_factors import FactorCalibrator, ScaleFactors, calibrate_factors
from opentps_stfrue.dose.scenarios import RobustnessSettings
from opentps_stfrue.dose.statistical_uncertainty import compute_root_mean_square
from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.pipeline.density_overrides import apply_overrides
from opentps_stfrue.pipeline.dose_recalculation import recalculate_doses
from opentps_stfrue.pipeline.inputs.loading import load_plan
from opentps_stfrue.planning.beam_arrangement import RESEARCH_DOSE_GY
from opentps_stfrue.runtime.progress import RunContext
from opentps_stfrue.synthesis.bundle.storage import ModelBundle, load_bundle
from opentps_stfrue.synthesis.quality_control.image_quality import get_quality_warnings, get_worst_quality_metrics
from opentps_stfrue.training.metrics.aggregation import average_by_patient, summarise_patients
from opentps_stfrue.training.metrics.image import Scores
from opentps_stfrue.workflow.research.dose_scores import compute_dose_scores, create_metric_rows
from opentps_stfrue.workflow.research.dose_validation import DoseValidation
from opentps_stfrue.workflow.research.validation_images import TRUE_CT, synthesize_validation_scan
from tests import public_data

type Cohort = Sequence[DosedPatient]
type Scorer = Callable[[Cohort, Cohort, float], list[Scores]]
"""Takes the calibration patients, the test patients and α, and returns each test patient's scores."""

_MCSQUARE_PRIMARIES = 1.5e6

_D95 = DvhMetric(DvhMetricKind.DOSE_AT_VOLUME_PERCENT, 95)
_D2 = DvhMetric(DvhMetricKind.DOSE_AT_VOLUME_PERCENT, 2)
_TARGET_GOAL_RELATIONS = {
    DvhMetric(DvhMetricKind.DOSE_AT_VOLUME_PERCENT, 98): ">=",
    _D95: ">=",
    replace(_D95, worst_case=WorstCaseSpec(WorstCaseDirection.LOWEST, RobustnessSettings())): ">=",
    _D2: "<=",
}


def _fit_range_factor(patients: Cohort, alpha: float) -> float:
    calibrator = FactorCalibrator()
    for patient in patients:
        calibrator.add_scan(patient.min_range_factors, 1)
    return calibrator.fit_factor(alpha)


def _fit_dose_factors(patients: Cohort, alpha: float) -> ScaleFactors:
    return calibrate_factors(((patient.factor_scores, 1) for patient in patients if patient.validation), alpha)


def _list_validations(patients: Cohort) -> list[DoseValidation]:
    return [patient.validation for patient in patients if patient.validation]


def score_rays(calibration_patients: Cohort, test_patients: Cohort, alpha: float) -> list[Scores]:
    factor = _fit_range_factor(calibration_patients, alpha)
    return [
        {
            "ray_coverage": float(np.mean(patient.min_range_factors <= factor + 1e-9)),
            "half_width_mm": float(np.interp(factor, RANGE_FACTORS, patient.half_widths_mm)),
            "voxel_half_width_mm": patient.voxel_half_width_mm,
        }
        for patient in test_patients
    ]


def score_intervals(calibration_patients: Cohort, test_patients: Cohort, alpha: float) -> list[Scores]:
    factors = _fit_dose_factors(calibration_patients, alpha)
    return [
        compute_dose_scores(create_metric_rows(validation, factors), CtRole.SCT)
        for validation in _list_validations(test_patients)
    ]


def get_goal_relations(is_target: bool, high_dose_gy: float) -> dict[DvhMetric, str]:
    """Return the metrics that a structure has goals for, each with its relation."""
    if is_target:
        return _TARGET_GOAL_RELATIONS
    organ_metrics = [
        MEAN_DOSE_METRIC,
        DvhMetric(DvhMetricKind.DOSE_AT_VOLUME_CC, 0.03),
        DvhMetric(DvhMetricKind.VOLUME_PERCENT_AT_DOSE, round(0.3 * high_dose_gy, 1)),
    ]
    return dict.fromkeys(organ_metrics, "<=")


def draw_limits(value: float, scale: float, rng: np.random.Generator) -> np.ndarray:
    """Draw 20 limits evenly within 10% of a metric's `value`, or none if that is under a tenth of its `scale`."""
    return value / (1 + rng.uniform(-0.1, 0.1, 20)) if value > 0.1 * scale else np.empty(0)


def _draw_goals(validation: DoseValidation, factors: ScaleFactors) -> Iterator[tuple[Goal, float, Verdict]]:
    """Yield goals on the assessable metrics, each with the metric's true value and the verdict by its interval."""
    comparison = add_dvh_intervals(validation.comparison, factors)
    rng = np.random.default_rng(zlib.crc32(validation.patient.encode()))
    for structure in replace(validation, comparison=comparison).assessed_structures:
        is_target = structure.name in comparison.target_names
        for metric, relation in get_goal_relations(is_target, comparison.high_dose_gy).items():
            true_value = validation.true_values[structure.name].get(metric.name, 0)
            for limit in draw_limits(true_value, comparison.high_dose_gy if metric.is_dose else 100, rng):
                result = structure.metrics[metric.name]
                goal = Goal(structure.name, metric, relation, limit, "")
                yield goal, true_value, assess_goal(goal, result.interval_low, result.interval_high)


def score_verdicts(calibration_patients: Cohort, test_patients: Cohort, alpha: float) -> list[Scores]:
    """Score the verdicts. A scan of worse quality than all calibration scans is `uncalibrated`, as in a check."""
    factors = _fit_dose_factors(calibration_patients, alpha)
    worst_quality = get_worst_quality_metrics(
        [validation.quality_metrics for validation in _list_validations(calibration_patients)]
    )
    scores = []
    for validation in _list_validations(test_patients):
        goals = list(_draw_goals(validation, factors))
        is_out_of_domain = bool(get_quality_warnings(validation.quality_metrics, worst_quality))
        is_satisfied = np.array([goal.is_satisfied_by(true_value) for goal, true_value, _ in goals])
        is_near_limit = [abs(true_value / goal.limit - 1) <= 0.05 for goal, true_value, _ in goals]
        verdicts = np.array([Verdict.UNCALIBRATED if is_out_of_domain else verdict for *_, verdict in goals])
        scores.append(
            {
                "truly_failing": np.mean(~is_satisfied),
                "within_5_percent_of_the_limit": np.mean(is_near_limit),
                "failing_called_met": np.mean(verdicts[~is_satisfied] == Verdict.MET),
                "holding_called_not_met": np.mean(verdicts[is_satisfied] == Verdict.NOT_MET),
                "other_verdict": np.mean((verdicts != Verdict.MET) & (verdicts != Verdict.NOT_MET)),
                "uncalibrated": np.mean(verdicts == Verdict.UNCALIBRATED),
            }
        )
    return scores


def _load_split(
    work_directory: Path, small: bool, body_site: str = BODY_SITE
) -> tuple[list[DosedPatient], list[DosedPatient], float]:
    """Return the calibration patients, the test patients and α. A `small` run tests its one calibration patient."""
    if small:
        patients = [dosed_patients.load_patient(prepare_small_neck(work_directory), work_directory)]
        return patients, patients, 0.5
    return load_patients(body_site, "calibration"), load_patients(body_site, "test"), 0.1


def _summarise_scores(patient_scores: Sequence[Scores], alpha: float, digits: int) -> dict[str, list[float]]:
    """Return the mean of each score over the patients, and the limits of its 95% confidence interval."""
    rows = average_by_patient((("", str(index), scores) for index, scores in enumerate(patient_scores)), alpha)
    return {
        row["metric"]: [round(row[key], digits) for key in ("mean", "ci_low", "ci_high")]
        for row in summarise_patients(rows, alpha)
    }


def measure_splits(scorer: Scorer, work_directory: Path, small: bool, body_site: str = BODY_SITE) -> Figures:
    """Return each score of `scorer` as its `mean` over the random splits, and for the `fixed` split."""
    calibration_patients, test_patients, alpha = _load_split(work_directory, small, body_site)
    patients = calibration_patients + test_patients
    calibration_count = len(calibration_patients)
    rng = np.random.default_rng(0)
    split_means = []
    for _ in range(2 if small else 200):
        shuffled = [patients[index] for index in rng.permutation(len(patients))]
        patient_scores = scorer(shuffled[:calibration_count], shuffled[calibration_count:], alpha)
        split_means.append(average_by_patient((("", "", scores) for scores in patient_scores), alpha)[0])
    fixed_split = _summarise_scores(scorer(calibration_patients, test_patients, alpha), alpha, 3)
    return {
        name: {
            "mean": round(float(np.nanmean([means.get(name, np.nan) for means in split_means])), 3),
            "fixed": summary,
        }
        for name, summary in fixed_split.items()
    }


def measure_leave_one_out(body_site: str, work_directory: Path, small: bool) -> Figures:
    """Score each calibration patient with the factors of the others. It needs no dose beyond those of calibration."""
    patients, _, alpha = (
        _load_split(work_directory, small) if small else (load_patients(body_site, "calibration"), [], 0.1)
    )
    scores = [
        patient_scores
        for scorer in (score_rays, score_intervals, score_verdicts)
        for patient in patients
        for patient_scores in scorer(
            [other for other in patients if other is not patient] or patients, [patient], alpha
        )
    ]
    means = average_by_patient((("", "", patient_scores) for patient_scores in scores), alpha)[0]
    exclusions = Counter(patient.exclusion_reason for patient in patients if patient.exclusion_reason)
    return {name: round(value, 3) for name, value in means.items() if isinstance(value, float)} | {
        "excluded": exclusions
    }


def measure_gamma(work_directory: Path, small: bool) -> Figures:
    """Compare the sCT's dose with the true CT's at 2%/2 mm, on the test patients whose planning CT passes under 99%."""
    test_patients = _load_split(work_directory, small)[1]
    pass_rates = [
        patient.gamma_percent
        for patient in test_patients
        if patient.gamma_percent and patient.gamma_percent[CtRole.PLANNING] < 99
    ]
    patient_scores = [{f"{role}_percent": percent for role, percent in rates.items()} for rates in pass_rates]
    return {
        "excluded": Counter(patient.exclusion_reason for patient in test_patients if patient.exclusion_reason),
        "patients": len(pass_rates),
        **_summarise_scores(patient_scores, 0, 2),
        "min_sct_percent": round(min(rates[CtRole.SCT] for rates in pass_rates), 2),
        "at_least_99": sum(rates[CtRole.SCT] >= 99 for rates in pass_rates),
    }


def _calculate_mcsquare_doses(patient_name: str, bundle: ModelBundle) -> list[DoseOnCt]:
    """Return MCsquare's doses on the sCT and on the true CT of a stored patient."""
    dataset = dosed_patients.simulate_patient(
        public_data.unpack_dataset("head-neck") / patient_name / "ct.nii.gz", SHARED_DIRECTORY
    )
    entry = dataset.entries[0]
    scan = synthesize_validation_scan(bundle, entry, dataset.load_sample(entry, with_guide=True))
    plan = load_plan(SHARED_DIRECTORY / "planned" / patient_name / "plan.dcm", scan.planning_ct)
    site = dosed_patients.create_site().override_settings(engine="mcsquare", primaries=_MCSQUARE_PRIMARIES)
    run = RunContext()
    setup = dosed_patients.load_site_setup(plan, scan.planning_ct, site, run)
    cts = {role: scan.images.cts[role] for role in (CtRole.SCT, TRUE_CT)}
    coarse_cts = apply_overrides(cts, scan.images.bodies, (), setup.machine, run).coarse
    doses = recalculate_doses(coarse_cts, setup, run, cross_check=False).doses
    return [DoseOnCt(dose, dose.resample_to_grid(cts[role]), scan.images.bodies[role]) for role, dose in doses.items()]


def measure_with_mcsquare(patient_index: int, work_directory: Path, small: bool) -> Figures:
    """Repeat a test patient's doses with MCsquare. An error is sCT minus truth, in percent of the prescription.

    `covered` counts the structures' Dmean, D95 and D2 whose error by MCsquare lies within the starter's interval,
    widened by two standard errors; and all of those metrics.
    """
    test_cts = public_data.list_cts("head-neck", "test").values()
    validations = (dosed_patients.load_patient(ct_path, SHARED_DIRECTORY).validation for ct_path in test_cts)
    validation = next(islice(filter(None, validations), patient_index, None))
    bundle = load_bundle("starter").select_site(BODY_SITE)
    validation = replace(validation, comparison=add_dvh_intervals(validation.comparison, bundle.card.dose_factors))
    sct_dose, true_dose = _calculate_mcsquare_doses(validation.patient, bundle)
    figures: Figures = {"patient": validation.patient, "noise_percent": round(100 * sct_dose.dose.relative_noise, 1)}
    metrics = [MEAN_DOSE_METRIC, _D95, _D2]
    is_covered = []
    for structure in validation.assessed_structures:
        daily_structure = structure.daily_structure
        sct_values_gy = sct_dose.compute_metrics(daily_structure.intersect(sct_dose.body), metrics)[0]
        true_values_gy = true_dose.compute_metrics(daily_structure.intersect(true_dose.body), metrics)[0]
        noises_gy = np.sqrt(2) * compute_root_mean_square(sct_dose.sample_metric_errors(daily_structure, metrics))
        for metric, error_gy, noise_gy in zip(metrics, sct_values_gy - true_values_gy, noises_gy, strict=True):
            result = structure.metrics[metric.name]
            is_covered.append(abs(error_gy) <= result.interval_high - result.sct + 2 * noise_gy)
            if structure.name in validation.comparison.target_names:
                fast_error_gy = result.sct - validation.true_values[structure.name][metric.name]
                figures[metric.name] = {
                    name: round(100 * float(value_gy) / RESEARCH_DOSE_GY, 2)
                    for name, value_gy in (("fast", fast_error_gy), ("mcsquare", error_gy), ("noise", noise_gy))
                }
    return figures | {"covered": [int(sum(is_covered)), len(is_covered)]}


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {
            "rays": partial(measure_splits, score_rays),
            "intervals": partial(measure_splits, score_intervals),
            "verdicts": partial(measure_splits, score_verdicts),
            "thorax-rays": partial(measure_splits, score_rays, body_site="thorax"),
            "thorax-intervals": partial(measure_splits, score_intervals, body_site="thorax"),
            "thorax-verdicts": partial(measure_splits, score_verdicts, body_site="thorax"),
            "neck-left-out": partial(measure_leave_one_out, BODY_SITE),
            "thorax-left-out": partial(measure_leave_one_out, "thorax"),
            "sct-gamma": measure_gamma,
            **{f"confirmed-{index + 1}": partial(measure_with_mcsquare, index) for index in range(5)},
        },
    )
