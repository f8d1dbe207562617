"""Conformal calibration of a bundle's voxel bounds and proton range bounds, on patients outside its training set.

The voxel bounds are an HU interval around each voxel of the synthetic CT. The proton range bounds are two CTs whose
water-equivalent thickness along a ray should bracket the true one. A per-pixel conformal method yields a margin map:
the half-width of the HU interval at each in-plane position, measured from the centre of the body.

A patient is stored only as hashes: that of the name in the dataset, and the alias hashes, which are those of any other
name, of the Patient ID and of the CTs' voxels. With them, evaluation detects a calibration patient under another name.

The scans are processed one at a time, so memory does not grow with their number.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opentps_stfrue.conformal.intervals import ScanErrors, classify_tissue
from opentps_stfrue.conformal.registry import CONFORMAL_METHODS
from opentps_stfrue.conformal.sample_size import require_patient_count
from opentps_stfrue.conformal.scale_factors import FactorCalibrator
from opentps_stfrue.datasets.dataset import ScanDataset, get_patient_hashes
from opentps_stfrue.datasets.sample import SampleMetadata, TrainingSample
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.sidecar import ACQUISITION_KEYWORDS
from opentps_stfrue.runtime.progress import ProgressCallback, ignore_progress, scale_progress
from opentps_stfrue.runtime.serialization import compute_short_hash
from opentps_stfrue.synthesis.bundle.calibration import BoundsCalibration, compute_small_sample_coverage_percentiles
from opentps_stfrue.synthesis.bundle.calibration_domain import CalibrationDomain, PixelSizeRange
from opentps_stfrue.synthesis.bundle.margin_map import MarginMap, PixelGrid
from opentps_stfrue.synthesis.bundle.model_card import InputConfig
from opentps_stfrue.synthesis.bundle.storage import ModelBundle
from opentps_stfrue.synthesis.networks.base import WINDOW_HU
from opentps_stfrue.synthesis.prediction import SctEstimate
from opentps_stfrue.synthesis.quality_control.image_quality import QualityMetrics, get_worst_quality_metrics
from opentps_stfrue.training.metrics.range_rays import RangeRays
from opentps_stfrue.training.outside_fov_calibration import OutsideFovCalibrator
from opentps_stfrue.training.prediction import predict_sample, require_held_out_patient, resolve_input_config

_MAP_SIDE_MM = 560.0
"""The side length of the square margin map, if there is no crop."""

_MAX_MAP_SIZE = 480
"""The maximum of that side length, in pixels."""


def calibrate_bounds(
    bundle: ModelBundle,
    dataset: ScanDataset,
    methods: Sequence[str],
    alpha: float,
    crop_size: int | None = None,
    slice_count: int | None = None,
    report_progress: ProgressCallback = ignore_progress,
) -> dict[str, ModelBundle]:
    """Return a calibrated copy of `bundle` for each of `methods`, from one run of the network on every scan.

    Args:
        bundle: The trained model.
        dataset: The calibration patients.
        methods: Keys of `CONFORMAL_METHODS`.
        alpha: The permitted miscoverage.
        crop_size: Use only a centre crop with this side in pixels.
        slice_count: Use at most this many slices of each scan.
        report_progress: Called with the fraction that is complete.
    """
    require_patient_count(len(dataset.patients), alpha, dataset.directory)
    for entry in dataset.entries:
        require_held_out_patient(bundle, entry)
    input_config = resolve_input_config(dataset, bundle)
    scan_counts = Counter(entry.patient for entry in dataset.entries)
    calibrators = {method: CONFORMAL_METHODS[method].create_calibrator() for method in methods}
    range_calibrator = FactorCalibrator()
    outside_calibrator = OutsideFovCalibrator()
    slice_counts = Counter[str]()
    metadata_by_scan: list[SampleMetadata] = []
    quality_by_scan: list[QualityMetrics] = []
    identifier_hashes: set[str] = set()
    map_grid = None
    calibrated_mask = np.zeros((1, 1), bool)
    for index, (entry, sample) in enumerate(dataset.iterate_samples(with_guide=input_config.guided)):
        require_held_out_patient(bundle, entry, sample)
        scan_progress = scale_progress(
            report_progress, index / len(dataset.entries), (index + 1) / len(dataset.entries)
        )
        sample = sample.extract_region(crop_size, slice_count)
        estimate = predict_sample(bundle, input_config, sample, scan_progress)
        errors = compute_scan_errors(sample, estimate, 1 / scan_counts[entry.patient])
        scan_grid = estimate.get_pixel_grid()
        map_size = crop_size or min(round(_MAP_SIDE_MM / sample.spacing_mm[1]), _MAX_MAP_SIZE)
        map_grid = map_grid or PixelGrid.create_square(map_size)
        for method, calibrator in calibrators.items():
            is_per_pixel = CONFORMAL_METHODS[method].is_per_pixel
            calibrator.add_scan(resample_errors(errors, scan_grid, map_grid) if is_per_pixel else errors)
        range_calibrator.add_scan(RangeRays.from_sample(sample, estimate).find_minimum_factors(), errors.scan_weight)
        outside_calibrator.add_scan(entry.patient, sample, estimate)
        calibrated_mask = calibrated_mask | scan_grid.resample(errors.coverage_mask.any(axis=0), map_grid, False)
        slice_counts[entry.patient] += int(errors.coverage_mask.any(axis=(1, 2)).sum())
        metadata_by_scan.append(sample.metadata)
        quality_by_scan.append(estimate.quality_metrics)
        identifier_hashes |= get_patient_hashes(entry, sample)
        del estimate, errors  # Free these before the next scan's are allocated.

    patient_count = len(scan_counts)
    name_hashes = set(map(compute_short_hash, scan_counts))
    domain = _create_domain(metadata_by_scan, quality_by_scan, input_config, not (crop_size or slice_count))
    range_factor = range_calibrator.fit_factor(alpha) if range_calibrator.has_enough_patients(alpha) else None
    calibrated_bundles = {}
    for method, calibrator in calibrators.items():
        rule = calibrator.fit_rule(alpha, patient_count)
        margin_map = MarginMap(rule.margin_hu, calibrated_mask) if isinstance(rule.margin_hu, np.ndarray) else None
        calibration = BoundsCalibration(
            method=method,
            alpha=alpha,
            factor=float(rule.factor),
            margin_hu=None if margin_map else float(rule.margin_hu),
            tissue_multipliers=rule.tissue_multipliers,
            patient_hashes=tuple(sorted(name_hashes)),
            alias_hashes=tuple(sorted(identifier_hashes - name_hashes)),
            has_equal_slice_counts=len(set(slice_counts.values())) == 1,
            coverage_percentiles=compute_small_sample_coverage_percentiles(patient_count, alpha),
            domain=domain,
            range_factor=range_factor,
            outside_fov=outside_calibrator.fit_calibration(alpha),
        )
        card = bundle.card.copy_with_changes(calibration=calibration, other_calibrations=())
        calibrated_bundles[method] = replace(bundle, card=card, margin_map=margin_map)
    return calibrated_bundles


def compute_scan_errors(sample: TrainingSample, estimate: SctEstimate, scan_weight: float) -> ScanErrors:
    """Compute the errors of `estimate`, with the regions in which the bounds must reach their coverage.

    The sample's mask "scored" marks the voxels that evaluation scores: the dataset's own scoring mask, or else the
    body. Its mask "in_loss" marks those that the training loss uses: the field of view, where the true CT is reliable.
    There are three regions, each limited to the voxels that have bounds:

    1. The "scored" voxels in the field of view.
    2. The part of region 1 inside the true body, so that air, which is easy to cover, cannot hide misses in tissue.
    3. The "in_loss" voxels. These include the layer of air around the skin, to which a check also assigns bounds.
    """
    coverage_mask = sample.get_mask("scored") & sample.get_mask("fov") & estimate.bounds_mask
    body = coverage_mask & sample.get_mask("true_body")
    if not body.any():
        raise InputError(
            f"{sample.metadata.patient}: the synthetic CT shows no body. Train the model with more `steps`."
        )
    additional_masks = (body, sample.get_mask("in_loss") & estimate.bounds_mask)
    # Anything above the network's HU window is metal, whose HU are not meaningful.
    truth_hu, sct_hu = (
        hu.clip(max=int(WINDOW_HU[1])).astype("i2", copy=False) for hu in (sample.get_hu("truth"), estimate.hu)
    )
    return ScanErrors(
        truth_hu - sct_hu,
        estimate.lower_radius_hu,
        estimate.upper_radius_hu,
        coverage_mask,
        additional_masks,
        scan_weight,
        classify_tissue(truth_hu),
    )


def resample_errors(errors: ScanErrors, scan_grid: PixelGrid, map_grid: PixelGrid) -> ScanErrors:
    """Resample `errors.error_hu` to `map_grid`. Positions outside the scan are air, so their error is 0."""
    return replace(errors, error_hu=scan_grid.resample(errors.error_hu, map_grid, 0))


def _create_domain(
    metadata_by_scan: Sequence[SampleMetadata],
    quality_by_scan: Sequence[QualityMetrics],
    input_config: InputConfig,
    has_whole_scans: bool,
) -> CalibrationDomain:
    """Describe the calibration scans. An acquisition setting that differs between them is recorded as unknown."""
    descriptions = [metadata.description for metadata in metadata_by_scan]
    settings = {name: {getattr(description, name) for description in descriptions} for name in ACQUISITION_KEYWORDS}
    pixel_sizes_mm = [size_mm for metadata in metadata_by_scan for size_mm in metadata.spacing_mm[1:]]
    return CalibrationDomain(
        **{name: next(iter(values)) if len(values) == 1 else None for name, values in settings.items()},
        has_unnamed_protocol=settings["protocol"] == {None},
        has_real_scans=not any(description.simulated for description in descriptions),
        uses_stale_priors=input_config.uses_stale_priors,
        uses_shading_correction=input_config.uses_shading_correction,
        has_whole_scans=has_whole_scans,
        pixel_size_range=PixelSizeRange.from_sizes(pixel_sizes_mm),
        worst_quality_metrics=get_worst_quality_metrics(quality_by_scan),
    )
