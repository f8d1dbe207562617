"""`stfrue evaluate`: scoring a model, its bounds and the baseline images on test patients."""

from dataclasses import dataclass, field
from pathlib import Path
from threading import Event

from opentps_stfrue.datasets.dataset import ScanDataset
from opentps_stfrue.datasets.pairing import write_pairings
from opentps_stfrue.datasets.split import SplitRole
from opentps_stfrue.errors import require_at_least
from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.report.figures.training import draw_evaluation_summary, draw_example_slices
from opentps_stfrue.results.directory import create_result_directory
from opentps_stfrue.results.model_section import create_model_section
from opentps_stfrue.results.record import Record, create_record
from opentps_stfrue.runtime.csv_writer import write_csv_records
from opentps_stfrue.runtime.progress import ProgressListener, RunContext, Step
from opentps_stfrue.settings.options import DEFAULT_ENGINE
from opentps_stfrue.settings.paths import PathLike
from opentps_stfrue.settings.site_file import SiteInput
from opentps_stfrue.synthesis.bundle.storage import ModelBundle
from opentps_stfrue.training.evaluation import Evaluation, evaluate_bundles
from opentps_stfrue.training.metrics.aggregation import ScoreRow, average_by_patient, summarise_patients
from opentps_stfrue.workflow.research.dataset_loading import (
    describe_cbct_origin,
    load_held_out_patients,
    preprocess_archive,
    require_test_patients,
)
from opentps_stfrue.workflow.research.dose_options import DoseValidationOptions, resolve_dose_options


@dataclass(frozen=True)
class EvaluateResult:
    """The result of `evaluate` and of `reproduce_paper`.

    Attributes:
        patients: The rows of patients.csv: the scores of each image and patient.
        summary: The rows of summary.csv: the mean of each score over the patients, with its confidence interval.
        record: The content of result.json.
        dose: The rows of dose.csv: each DVH metric with its true value. It is empty if no dose was calculated.
    """

    patients: list[ScoreRow]
    summary: list[ScoreRow]
    record: Record
    dose: list[ScoreRow] = field(default_factory=list)

    @property
    def caption(self) -> str:
        """The number of patients, and the origin of the CBCTs and of the priors."""
        return "{patients} test patients. CBCT: {cbct}. Priors: {priors}.".format(**self.record)


def evaluate(
    model: PathLike,
    dataset: PathLike,
    *,
    slices: int | None = None,
    deform: bool = False,
    dose: bool = True,
    site: SiteInput = None,
    beam_model: PathLike | None = None,
    scanner: PathLike | None = None,
    engine: str = DEFAULT_ENGINE,
    out: PathLike | None = None,
    progress: ProgressListener | None = None,
    cancel: Event | None = None,
) -> EvaluateResult:
    """Score a model's synthetic CTs and bounds on the test patients, beside the raw CBCT and the planning CT.

    Args:
        model: The directory of a model bundle, or "starter".
        dataset: A directory of patients or of their DICOM exports, SynthRAD, Pancreatic-CT-CBCT-SEG, or a prepared
            dataset.
        slices: The number of evenly spread slices to use of each scan. The default is all.
        deform: Whether each CT is deformed to its CBCT, for pairs that were scanned on different days.
        dose: Whether dose is calculated for the patients who have structures.
        site: The site file, which supplies the machine and the density overrides.
        beam_model: The plans' MCsquare beam data library, or "generic" for OpenTPS's.
        scanner: The CTs' MCsquare scanner directory, or "generic" for OpenTPS's.
        engine: The name of the dose engine.
        out: A new or empty output directory. By default nothing is written.
        progress: Called with the name of a step and its completed fraction, from 0 to 1.
        cancel: An event that stops the call when it is set.

    Returns:
        The scores of each patient, their summary, and the DVH metrics.

    Raises:
        InputError: An input or an option cannot be used.
        Cancelled: `cancel` was set.
    """
    run = RunContext(progress, cancel)
    require_at_least(1, slices=slices)
    scans, bundle = load_held_out_patients(model, dataset, SplitRole.TEST, deform, out, run)
    require_test_patients(scans)
    dose_options = resolve_dose_options(scans, site, beam_model, scanner, engine, run) if dose else None
    calibration = bundle.card.calibration
    crop_size = bundle.card.input_config.crop_size

    with preprocess_archive(scans, "evaluate", out, run) as scans:
        with run.track_step(Step.EVALUATE) as report_progress:
            evaluation = evaluate_bundles({"sCT": bundle}, scans, crop_size, slices, True, report_progress)
        alpha = calibration.alpha if calibration else float("nan")
        patient_rows = average_by_patient(evaluation.scored_scans, alpha)
        metric_rows: list[ScoreRow] = []
        if dose_options and calibration:
            patient_rows, metric_rows = _add_dose_scores(patient_rows, bundle, scans, dose_options, run)
    if calibration:
        run.warnings += calibration.get_sample_size_warnings()
    else:
        run.warnings.append("The model is not calibrated, so it has no bounds to score.")

    engine_name = dose_options and dose_options.dose.engine
    record = create_record(
        "evaluate",
        run,
        inputs={"model": str(model), "dataset": str(dataset)},
        settings={"slices": slices, "deform": scans.deform, "crop": crop_size, "engine": engine_name},
        model=create_model_section(bundle.card),
        patients=len(scans.patients),
        cbct=describe_cbct_origin(scans),
        priors=_describe_priors(bundle.card.input_config.uses_stale_priors, scans),
    )
    result = EvaluateResult(patient_rows, summarise_patients(patient_rows, alpha), record, metric_rows)
    if out is not None:
        with create_result_directory(out, record) as directory, run.track_step(Step.WRITE):
            _write_files(result, evaluation, bundle, directory)
            write_pairings(scans.pairings, directory)
    return result


def _write_files(result: EvaluateResult, evaluation: Evaluation, bundle: ModelBundle, directory: Path) -> None:
    write_csv_records(directory / "patients.csv", result.patients)
    write_csv_records(directory / "summary.csv", result.summary)
    if result.dose:
        write_csv_records(directory / "dose.csv", result.dose)
    draw_evaluation_summary(result.patients, result.summary, result.caption, directory / "summary.png")
    interval_names = ["sCT"] if bundle.card.calibration else []
    examples = [(bundle.card.network_config.network, interval_names, example) for example in evaluation.examples]
    draw_example_slices(examples, result.caption, directory / "examples.png")


def _add_dose_scores(
    patient_rows: list[ScoreRow],
    bundle: ModelBundle,
    dataset: ScanDataset,
    options: DoseValidationOptions,
    run: RunContext,
) -> tuple[list[ScoreRow], list[ScoreRow]]:
    """Return `patient_rows` with the dose scores appended to each, and the rows of dose.csv."""
    from opentps_stfrue.workflow.research.dose_scores import compute_dose_scores, create_metric_rows
    from opentps_stfrue.workflow.research.dose_validation import compute_gamma_against_truth, iterate_dose_validations

    metric_rows = []
    scored_scans = []
    with run.track_step(Step.DOSE) as report_progress:
        for validation, daily_doses in iterate_dose_validations(bundle, dataset, options, run, report_progress):
            scan_rows = create_metric_rows(validation, validation.dose_factors)
            metric_rows += scan_rows
            pass_percent = compute_gamma_against_truth(daily_doses, RunContext(cancel=run.cancel))
            for image_name, role in (("sCT", CtRole.SCT), ("planning CT", CtRole.PLANNING)):
                scores = {"gamma_percent": pass_percent[role]} | compute_dose_scores(scan_rows, role)
                scored_scans.append((image_name, validation.patient, scores))
    dose_rows = {(row["image"], row["patient"]): row for row in average_by_patient(scored_scans, float("nan"))}
    # A column that both rows have keeps the position and the value of the image scores.
    return [row | dose_rows.get((row["image"], row["patient"]), {}) | row for row in patient_rows], metric_rows


def _describe_priors(uses_stale_priors: bool, dataset: ScanDataset) -> str:
    if not uses_stale_priors:
        return "from the true CT (the paper's protocol)"
    return "stale, from the planning CT" if dataset.has_planning else "stale, from the true CT after a simulated change"
