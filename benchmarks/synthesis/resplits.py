"""Coverage and width of the voxel bounds, over random splits of the held-out patients into 29 and 12."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from benchmarks.measure import Figures, run_benchmarks
from benchmarks.synthesis import designs, starter_data
from benchmarks.synthesis.starter import prepare_test_set
from opentps_stfrue.conformal.intervals import IntervalRule, ScanErrors
from opentps_stfrue.conformal.registry import CONFORMAL_METHODS
from opentps_stfrue.datasets.dataset import open_dataset
from opentps_stfrue.datasets.sample import TrainingSample
from opentps_stfrue.imaging.arrays import AIR_HU
from opentps_stfrue.synthesis.bundle.margin_map import PixelGrid
from opentps_stfrue.synthesis.bundle.storage import ModelBundle, load_bundle
from opentps_stfrue.training.calibration import compute_scan_errors, resample_errors
from opentps_stfrue.training.metrics.image import Scores, compute_interval_scores
from opentps_stfrue.training.prediction import predict_sample

_MARGIN_GRID = PixelGrid.create_square(128)


@dataclass(frozen=True)
class _PatientPrediction:
    """The network's output for one patient. Each array holds only the voxels whose coverage is scored."""

    errors_by_method: dict[str, ScanErrors]
    sct_hu: np.ndarray
    lower_radius_hu: np.ndarray
    upper_radius_hu: np.ndarray
    true_hu: np.ndarray
    has_bounds: np.ndarray
    margin_grid_indices: np.ndarray

    @classmethod
    def from_sample(cls, bundle: ModelBundle, sample: TrainingSample) -> Self:
        estimate = predict_sample(bundle, bundle.card.input_config, sample)
        errors = compute_scan_errors(sample, estimate, 1)
        has_bounds = estimate.bounds_mask
        error_arrays = (errors.error_hu, errors.lower_radius_hu, errors.upper_radius_hu, errors.coverage_mask)
        bounded_errors = ScanErrors(
            *(array[has_bounds] for array in error_arrays),
            tuple(mask[has_bounds] for mask in errors.additional_masks),
            tissue_classes=errors.tissue_classes[has_bounds],
        )
        pixel_grid = estimate.get_pixel_grid()
        flat_indices = np.arange(np.prod(_MARGIN_GRID.shape)).reshape(_MARGIN_GRID.shape)
        indices = np.broadcast_to(_MARGIN_GRID.resample(flat_indices, pixel_grid, 0), has_bounds.shape)
        volumes = (
            estimate.hu,
            estimate.lower_radius_hu,
            estimate.upper_radius_hu,
            sample.get_hu("truth"),
            has_bounds,
            indices,
        )
        scored_mask = sample.get_mask("scored") & sample.get_mask("fov")
        return cls(
            {"adaptive": bounded_errors, "pw-scp-adj": resample_errors(errors, pixel_grid, _MARGIN_GRID)},
            *(volume[scored_mask] for volume in volumes),
        )

    def score_rule(self, rule: IntervalRule) -> Scores:
        if isinstance(rule.margin_hu, np.ndarray):
            rule = replace(rule, margin_hu=rule.margin_hu.ravel()[self.margin_grid_indices])
        bounds_hu = rule.compute_bounds_hu(self.sct_hu, self.lower_radius_hu, self.upper_radius_hu)
        lower_hu, upper_hu = (np.where(self.has_bounds, hu, self.sct_hu) for hu in bounds_hu)
        return compute_interval_scores(lower_hu.clip(AIR_HU), upper_hu, self.true_hu, np.ones(len(lower_hu), bool))


def measure_resplits(
    method: str, alpha: float, work_directory: Path, small: bool, design: str | None = None
) -> Figures:
    """Calibrate `method` on each split, with the starter's network or with that of `design`."""
    dataset_directories = [prepare_test_set(work_directory, small)]
    if small:
        calibration_count, alpha, split_count = 3, 0.4, 4
    else:
        calibration_count, split_count = 29, 200
        dataset_directories.insert(0, starter_data.prepare_held_out_set(["head-neck"], "calibration"))
    bundle = designs.train_design(design, work_directory.with_name(design), small) if design else load_bundle("starter")
    patients = [
        _PatientPrediction.from_sample(bundle, sample)
        for directory in dataset_directories
        for _, sample in open_dataset(directory).iterate_samples()
    ]
    rng = np.random.default_rng(0)
    split_means = []
    for _ in range(split_count):
        order = rng.permutation(len(patients))
        calibrator = CONFORMAL_METHODS[method].create_calibrator()
        for index in order[:calibration_count]:
            calibrator.add_scan(patients[index].errors_by_method[method])
        rule = calibrator.fit_rule(alpha, calibration_count)
        patient_scores = [patients[index].score_rule(rule) for index in order[calibration_count:]]
        split_means.append(np.nanmean([list(scores.values()) for scores in patient_scores], axis=0))
    return {
        name: {"mean": round(values.mean(), 3), "minimum": round(values.min(), 3)}
        for name, values in zip(patient_scores[0], np.transpose(split_means), strict=True)
    }


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {
            "adaptive": partial(measure_resplits, "adaptive", 0.1),
            "adaptive-0.14": partial(measure_resplits, "adaptive", 0.14),
            "pw-scp-adj": partial(measure_resplits, "pw-scp-adj", 0.1),
            "pw-scp-adj-paper": partial(measure_resplits, "pw-scp-adj", 0.1, design="papers-protocol"),
        },
    )
