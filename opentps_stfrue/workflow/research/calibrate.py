"""`stfrue calibrate`: fitting a model's conformal bounds on held-out patients."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from threading import Event

from opentps_stfrue.conformal.registry import CONFORMAL_METHODS
from opentps_stfrue.conformal.sample_size import compute_min_patient_count, parse_alpha
from opentps_stfrue.datasets.dataset import ScanDataset
from opentps_stfrue.datasets.pairing import write_pairings
from opentps_stfrue.datasets.split import SplitRole
from opentps_stfrue.errors import parse_choice, require_at_least
from opentps_stfrue.imaging.sidecar import ACQUISITION_KEYWORDS
from opentps_stfrue.results.directory import Written, create_result_directory
from opentps_stfrue.results.model_section import create_model_section
from opentps_stfrue.results.record import create_record
from opentps_stfrue.runtime.progress import ProgressListener, RunContext, Step
from opentps_stfrue.settings.options import DEFAULT_ENGINE
from opentps_stfrue.settings.paths import PathLike
from opentps_stfrue.settings.site_file import SiteInput
from opentps_stfrue.synthesis.bundle.calibration import BoundsCalibration
from opentps_stfrue.synthesis.bundle.storage import ModelBundle, save_bundle
from opentps_stfrue.training.calibration import calibrate_bounds
from opentps_stfrue.workflow.research.dataset_loading import load_held_out_patients, preprocess_archive
from opentps_stfrue.workflow.research.dose_options import DoseValidationOptions, resolve_dose_options


def calibrate(
    model: PathLike,
    dataset: PathLike,
    *,
    out: PathLike,
    method: str = "adaptive",
    alpha: float = 0.1,
    slices: int | None = None,
    deform: bool = False,
    dose: bool = True,
    site: SiteInput = None,
    beam_model: PathLike | None = None,
    scanner: PathLike | None = None,
    engine: str = DEFAULT_ENGINE,
    progress: ProgressListener | None = None,
    cancel: Event | None = None,
) -> Written:
    """Write a copy of a model bundle with calibrated bounds on voxels, proton ranges and DVH metrics.

    Any earlier calibration is replaced. Each body site is calibrated for itself. The DVH metrics get intervals only if
    enough patients have structures.

    Args:
        model: The directory of a model bundle, or "starter".
        dataset: A directory of patients or of their DICOM exports, SynthRAD, Pancreatic-CT-CBCT-SEG, or a prepared
            dataset.
        out: A new or empty output directory.
        method: The conformal method: "adaptive", "patient-weighted-margin", "pw-scp", "pw-scp-adj", "pw-crc" or
            "pw-crc-adj".
        alpha: The fraction of voxels, rays and metrics that the bounds may miss.
        slices: The number of evenly spread slices to use of each scan. The default is all.
        deform: Whether each CT is deformed to its CBCT, for pairs that were scanned on different days.
        dose: Whether dose is calculated for the patients who have structures.
        site: The site file, which supplies the machine and the density overrides.
        beam_model: The plans' MCsquare beam data library, or "generic" for OpenTPS's.
        scanner: The CTs' MCsquare scanner directory, or "generic" for OpenTPS's.
        engine: The name of the dose engine.
        progress: Called with the name of a step and its completed fraction, from 0 to 1.
        cancel: An event that stops the call when it is set.

    Returns:
        The directory of the calibrated bundle, and its record.

    Raises:
        InputError: An input or an option cannot be used.
        Cancelled: `cancel` was set.
    """
    run = RunContext(progress, cancel)
    method = parse_choice("method", method, CONFORMAL_METHODS)
    parse_alpha(alpha)
    require_at_least(1, slices=slices)
    scans, bundle = load_held_out_patients(model, dataset, SplitRole.CALIBRATION, deform, out, run)
    dose_options = resolve_dose_options(scans, site, beam_model, scanner, engine, run) if dose else None

    crop_size = None if CONFORMAL_METHODS[method].uses_whole_scans else bundle.card.input_config.crop_size
    with preprocess_archive(scans, "calibrate", out, run) as scans:
        site_bundles = []
        for site_scans in _split_by_site(scans, method, alpha, run):
            with run.track_step(Step.CALIBRATE) as report_progress:
                bundles = calibrate_bounds(bundle, site_scans, [method], alpha, crop_size, slices, report_progress)
            site_bundle = bundles[method]
            assert site_bundle.card.calibration is not None
            run.warnings += _get_calibration_warnings(site_bundle.card.calibration)
            if dose_options:
                site_bundle = _calibrate_dvh_intervals(site_bundle, site_scans, dose_options, run)
            site_bundles.append(site_bundle)
    bundle = merge_site_bundles(site_bundles)

    settings = {
        "method": method,
        "alpha": alpha,
        "slices": slices,
        "deform": scans.deform,
        "engine": dose_options and dose_options.dose.engine,
    }
    record = create_record("calibrate", run, inputs={"model": str(model), "dataset": str(dataset)}, settings=settings)
    bundle = replace(bundle, card=bundle.card.copy_with_changes(name=Path(out).resolve().name))
    with create_result_directory(out, record) as directory:
        record["model"] = create_model_section(save_bundle(bundle, directory)).to_dict()
        write_pairings(scans.pairings, directory, is_anonymous=True)  # A bundle is made to be shared.
    return Written(Path(out), record)


def merge_site_bundles(bundles: Sequence[ModelBundle]) -> ModelBundle:
    """Return the first of `bundles` with the calibrations of all. Each has one body site, and the same network."""
    other_calibrations = tuple(calibration for bundle in bundles[1:] for calibration in bundle.card.calibrations)
    return replace(bundles[0], card=bundles[0].card.copy_with_changes(other_calibrations=other_calibrations))


def _split_by_site(dataset: ScanDataset, method: str, alpha: float, run: RunContext) -> list[ScanDataset]:
    """Return the scans of each body site that has enough patients, the largest first, or else all scans together."""
    groups = dataset.group_by_site()
    min_patient_count = compute_min_patient_count(alpha)
    large_groups = {site: group for site, group in groups.items() if len(group.patients) >= min_patient_count}
    if CONFORMAL_METHODS[method].is_per_pixel or not large_groups:
        return [dataset]
    run.warnings += [
        f"The body site {site or 'that is not stated'} was left out: it has {len(group.patients)} patients, and "
        f"α = {alpha} needs {min_patient_count}."
        for site, group in groups.items()
        if site not in large_groups
    ]
    return sorted(large_groups.values(), key=lambda group: -len(group.patients))


def _calibrate_dvh_intervals(
    bundle: ModelBundle, dataset: ScanDataset, options: DoseValidationOptions, run: RunContext
) -> ModelBundle:
    """Return `bundle` with the factors of the DVH intervals or, with too few patients, unchanged and with a warning."""
    from opentps_stfrue.workflow.research.dose_validation import fit_dose_calibration, iterate_dose_validations

    calibration = bundle.card.calibration
    assert calibration is not None
    min_patient_count = compute_min_patient_count(calibration.alpha)
    dose_calibration = None
    if len({entry.patient for entry in dataset.entries_with_structures}) >= min_patient_count:
        with run.track_step(Step.DOSE) as report_progress:
            results = iterate_dose_validations(bundle, dataset, options, run, report_progress)
            validations = (validation for validation, _ in results)
            dose_calibration = fit_dose_calibration(validations, calibration.alpha, options.dose.engine)
    if dose_calibration is None or dose_calibration.patient_count < min_patient_count:
        run.warnings.append(
            f"The DVH metrics have no intervals: α = {calibration.alpha} needs {min_patient_count} patients whose dose "
            "can be assessed. Add structures for more patients, or raise `alpha`."
        )
        return bundle
    calibration = calibration.copy_with_changes(dose=dose_calibration)
    return replace(bundle, card=bundle.card.copy_with_changes(calibration=calibration))


def _get_calibration_warnings(calibration: BoundsCalibration) -> list[str]:
    """Return the reasons why the bounds are very wide, or will carry no guarantee in a check."""
    domain = calibration.domain
    warnings = calibration.get_sample_size_warnings() + [
        f"A check will call these bounds indicative: {reason}." for reason in calibration.get_method_warnings()
    ]
    has_fewest_patients = len(calibration.patient_hashes) == compute_min_patient_count(calibration.alpha)
    if has_fewest_patients and CONFORMAL_METHODS[calibration.method].counts_patients:
        warnings.append(
            f"These are the fewest patients that α = {calibration.alpha} allows, so the bounds must hold their worst "
            "voxel, and are very wide."
        )
    unknown_properties = [name for name in ACQUISITION_KEYWORDS if getattr(domain, name) is None]
    if domain.has_unnamed_protocol:
        unknown_properties.remove("protocol")
    if unknown_properties and domain.has_real_scans:
        warnings.append(
            f"The scans have no one known {', '.join(unknown_properties)}, so every check is outside the domain. "
            "State them in dataset.toml."
        )
    if not domain.has_whole_scans:
        warnings.append(
            "A check will call these bounds indicative: it takes whole scans, and they have seen only parts."
        )
    return warnings
