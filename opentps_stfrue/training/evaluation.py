"""Scoring of a model's synthetic CT (sCT) and its bounds against the true CT of each test scan.

A baseline is an image that is scored like an sCT but needs no network, such as the raw CBCT.

"The paper" is STF-RUE, the publication that this package implements (see docs/paper.md).
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from opentps_stfrue.datasets.dataset import ScanDataset
from opentps_stfrue.datasets.sample import VOLUME_NAMES, TrainingSample, VolumeName
from opentps_stfrue.runtime.progress import ProgressCallback, ignore_progress, scale_progress
from opentps_stfrue.synthesis.bundle.model_card import InputConfig
from opentps_stfrue.synthesis.bundle.storage import ModelBundle
from opentps_stfrue.synthesis.network_input import NetworkInput
from opentps_stfrue.synthesis.prediction import predict_network_only
from opentps_stfrue.training.augmentation import apply_affine, draw_affine
from opentps_stfrue.training.metrics.image import (
    Scores,
    SegmentedCt,
    compute_image_scores,
    compute_interval_scores,
    compute_mae_scores,
    compute_wet_error,
)
from opentps_stfrue.training.metrics.range_rays import RangeRays
from opentps_stfrue.training.prediction import (
    predict_sample,
    require_held_out_patient,
    resolve_input_config,
    select_sample_site,
)

BASELINES: dict[str, VolumeName] = {"raw CBCT": "cbct", "planning CT": "planning", "deformed planning CT": "deformed"}
PERTURBATION_LEVELS = range(5)
_MAX_PERTURBATION = {"max_rotation_deg": 15.0, "max_shift": 0.15, "max_scale": 0.15}
_MAX_EXAMPLE_COUNT = 3

type ScoredScans = list[tuple[str, str, Scores]]
"""For each scan and each bundle or baseline: its name, the patient, and the scores."""


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate_bundles`.

    Attributes:
        scored_scans: The scores.
        examples: One slice of each of the first three patients, for figures. The keys are `cbct`, `body`, `bone`,
            `truth`, `sct`, `seen` (the voxels that the training loss uses), and the name of each calibrated bundle,
            whose value is the width of its intervals.
    """

    scored_scans: ScoredScans
    examples: list[dict[str, np.ndarray]]


def evaluate_bundles(
    bundles: Mapping[str, ModelBundle],
    dataset: ScanDataset,
    crop_size: int | None,
    slice_count: int | None,
    include_baselines: bool,
    report_progress: ProgressCallback = ignore_progress,
) -> Evaluation:
    """Score `bundles` on every scan of `dataset`.

    Args:
        bundles: The bundles by name. They must differ only in their calibration, because the network runs once.
        dataset: The test patients.
        crop_size: Use only a centre crop with this side in pixels.
        slice_count: Use at most this many slices of each scan.
        include_baselines: Also score the `BASELINES` that the dataset has, and the range bounds.
        report_progress: Called with the fraction that is complete.
    """
    first_bundle = next(iter(bundles.values()))
    for entry in dataset.entries:
        require_held_out_patient(first_bundle, entry, is_test=True)
    input_config = resolve_input_config(dataset, first_bundle)
    scored_scans = []
    examples: dict[str, dict[str, np.ndarray]] = {}
    samples = dataset.iterate_samples(with_guide=include_baselines or input_config.guided)
    for index, (entry, whole_sample) in enumerate(samples):
        require_held_out_patient(first_bundle, entry, whole_sample, is_test=True)
        sample = whole_sample.extract_region(crop_size, slice_count)
        scan_progress = scale_progress(
            report_progress, index / len(dataset.entries), (index + 1) / len(dataset.entries)
        )
        estimate = predict_sample(first_bundle, input_config, sample, scan_progress)
        truth = SegmentedCt.from_hu(sample.get_hu("truth"), sample.spacing_mm)
        coverage_mask = (
            sample.get_mask("scored") & sample.get_mask("fov") & (estimate.bounds_mask | sample.get_mask("true_body"))
        )
        # The example is the slice at the upper quartile of bone area.
        example_z = int(np.argsort((coverage_mask & truth.bone).sum(axis=(1, 2)))[len(coverage_mask) * 3 // 4])
        example = _extract_example(sample, input_config, truth.hu, estimate.hu, example_z)

        image_scores = score_scan(estimate.hu, truth, sample)
        for name, all_sites_bundle in bundles.items():
            bundle = select_sample_site(all_sites_bundle, whole_sample)
            bounds_scores: Scores = {}
            calibration = bundle.card.calibration
            if calibration:
                lower_hu, upper_hu = estimate.compute_bounds_hu(bundle)
                bounds_scores = compute_interval_scores(lower_hu, upper_hu, truth.hu, coverage_mask)
                example[name] = upper_hu[example_z] - lower_hu[example_z]
                if include_baselines and calibration.range_factor is not None:
                    rays = RangeRays.from_sample(sample, estimate)
                    bounds_scores |= rays.compute_scores(calibration.range_factor, lower_hu, upper_hu)
                    if calibration.outside_fov:
                        outside_rays = RangeRays.from_sample(sample, estimate, crosses_outside_fov=True)
                        bounds_scores |= outside_rays.compute_outside_scores(
                            calibration.range_factor, calibration.outside_fov.range_factor
                        )
            scored_scans.append((name, entry.patient, image_scores | bounds_scores))
        if include_baselines:
            for name, volume in BASELINES.items():
                if volume == "cbct" or (dataset.has_planning and VOLUME_NAMES.index(volume) < sample.stack.shape[1]):
                    scored_scans.append((name, entry.patient, score_scan(sample.get_hu(volume), truth, sample)))
        if len(examples) < _MAX_EXAMPLE_COUNT:
            examples.setdefault(entry.patient, example)
    return Evaluation(scored_scans, list(examples.values()))


def evaluate_perturbed_priors(
    bundle: ModelBundle,
    dataset: ScanDataset,
    crop_size: int | None,
    slice_count: int | None,
    seed: int,
    report_progress: ProgressCallback = ignore_progress,
) -> ScoredScans:
    """Measure the sCT's error when the body and bone masks are displaced, as in the paper's Figure 4.

    Each slice has its own random affine transform, which grows with the level. The results are named by level.
    """
    scored_scans = []
    for index, (entry, whole_sample) in enumerate(dataset.iterate_samples(report_progress)):
        sample = whole_sample.extract_region(crop_size, slice_count)
        network_input = sample.to_network_input(bundle.card.input_config)
        truth = SegmentedCt.from_hu(sample.get_hu("truth"), sample.spacing_mm)
        for level in PERTURBATION_LEVELS:
            perturbed_input = _perturb_priors(network_input, level, crop_size, np.random.default_rng([seed, index]))
            sct = _segment_with_truth_outside(predict_network_only(bundle, perturbed_input).hu, sample)
            scored_scans.append((str(level), entry.patient, compute_mae_scores(sct, truth, sample.get_mask("scored"))))
    return scored_scans


def score_scan(hu: np.ndarray, truth: SegmentedCt, sample: TrainingSample) -> Scores:
    """Compute the image metrics and the water-equivalent thickness error of `hu`, an sCT or a baseline."""
    sct = _segment_with_truth_outside(hu, sample)
    scored = sample.get_mask("scored")
    in_loss = sample.get_mask("in_loss")
    return compute_image_scores(sct, truth, scored, in_loss) | compute_wet_error(sct, truth, in_loss, sample.spacing_mm)


def _extract_example(
    sample: TrainingSample, input_config: InputConfig, truth_hu: np.ndarray, sct_hu: np.ndarray, z: int
) -> dict[str, np.ndarray]:
    """Copy slice `z` of the images of an example in `Evaluation.examples`. The CBCT is the uncorrected one."""
    uncorrected_input = sample.to_network_input(input_config.copy_with_changes(uses_shading_correction=False))
    cbct_hu, body, bone = uncorrected_input.get_channels(guided=False)
    volumes = {
        "cbct": cbct_hu,
        "body": body,
        "bone": bone,
        "truth": truth_hu,
        "sct": sct_hu,
        "seen": sample.get_mask("in_loss"),
    }
    return {name: volume[z].copy() for name, volume in volumes.items()}


def _perturb_priors(
    network_input: NetworkInput, level: int, crop_size: int | None, rng: np.random.Generator
) -> NetworkInput:
    """Apply one random affine transform to the body and bone masks of each slice."""
    limits = {name: limit * level / PERTURBATION_LEVELS[-1] for name, limit in _MAX_PERTURBATION.items()}
    shape = network_input.fov.shape[1:]
    centre_yx = (shape[0] // 2, shape[1] // 2)
    perturbed_slices = []
    for priors in np.stack([network_input.body, network_input.bone], axis=1):
        matrix = draw_affine(rng, crop_size or max(shape), **limits)
        transformed, is_inside = apply_affine(priors, matrix, centre_yx, shape)
        perturbed_slices.append(transformed & is_inside)
    body, bone = np.stack(perturbed_slices, axis=1)
    return replace(network_input, body=body, bone=bone)


def _segment_with_truth_outside(hu: np.ndarray, sample: TrainingSample) -> SegmentedCt:
    """Segment `hu`, completed with the true CT where nothing is scored, so a truncated body is segmented as a whole."""
    is_evaluated = sample.get_mask("in_loss") | sample.get_mask("scored")
    return SegmentedCt.from_hu(np.where(is_evaluated, hu, sample.get_hu("truth")), sample.spacing_mm)
