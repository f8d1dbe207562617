"""The starter model on patients that it has not seen, with simulated CBCTs and stale priors."""

from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import opentps_stfrue as stfrue
from benchmarks.measure import Figures, run_benchmarks
from benchmarks.synthesis import designs, starter_data
from benchmarks.synthesis.changes import synthesize_aligned
from opentps_stfrue.datasets.dataset import open_dataset
from opentps_stfrue.datasets.sample import TrainingSample
from opentps_stfrue.dicom.readers.ct_series import read_scan
from opentps_stfrue.imaging.grid import get_array_view, get_spacing_zyx
from opentps_stfrue.simulation.treatment_day import remove_ct_noise, simulate_day
from opentps_stfrue.synthesis.bundle.storage import load_bundle
from opentps_stfrue.training.metrics.image import (
    SegmentedCt,
    compute_interval_scores,
    compute_mae_scores,
    compute_wet_error,
)
from opentps_stfrue.training.prediction import predict_sample
from tests import public_data
from tests.builders.image_space_cbct import simulate_image_space_cbct


def prepare_test_set(work_directory: Path, small: bool, dataset_name: str = "head-neck") -> Path:
    if small:
        return starter_data.prepare_held_out_set([dataset_name], "test", work_directory, 4)
    return starter_data.prepare_held_out_set([dataset_name], "test")


def measure_test_patients(work_directory: Path, small: bool, dataset_name: str = "head-neck") -> Figures:
    """Return the mean of each metric of `stfrue evaluate`, for the sCT and each baseline image."""
    figures: Figures = {}
    for row in stfrue.evaluate("starter", prepare_test_set(work_directory, small, dataset_name)).summary:
        figures.setdefault(row["image"], {})[row["metric"]] = round(row["mean"], 3)
    return figures


def measure_large_changes(work_directory: Path, small: bool, dataset_name: str = "head-neck") -> Figures:
    """Of the body voxels that changed by over 600 HU, return the fraction whose sCT is nearer to the daily value."""
    bundle = load_bundle("starter")
    voxel_fractions = [
        compute_shown_fraction(sample, predict_sample(bundle, bundle.card.input_config, sample).hu)
        for _, sample in open_dataset(prepare_test_set(work_directory, small, dataset_name)).iterate_samples()
    ]
    return {"nearer_to_daily": round(np.mean(voxel_fractions), 4), "minimum": round(min(voxel_fractions), 4)}


def compute_shown_fraction(sample: TrainingSample, sct_hu: np.ndarray) -> float:
    daily_hu = sample.get_hu("truth")
    planning_hu = sample.get_hu("planning")
    either_body = sample.get_mask("true_body") | sample.get_mask("stale_body")
    changed_mask = (np.abs(daily_hu - planning_hu) > 600) & sample.get_mask("fov") & either_body
    return float((np.abs(sct_hu - daily_hu) < np.abs(sct_hu - planning_hu))[changed_mask].mean())


def measure_paper_protocol(work_directory: Path, small: bool) -> Figures:
    """Score the paper's protocol and the starter's design on the test patients, after equally many steps."""
    models_directory = work_directory if small else work_directory.parent
    test_set = prepare_test_set(work_directory, small)
    return {
        design: designs.score_bundle(designs.train_design(design, models_directory / design, small), test_set)
        for design in ("papers-protocol", "chosen")
    }


def measure_second_simulator(work_directory: Path, small: bool, dataset_name: str = "head-neck") -> Figures:
    """Score the test patients' CTs with CBCTs from the image-space simulator, on which the model was not trained."""
    scan_scores = []
    dataset = open_dataset(prepare_test_set(work_directory, small, dataset_name))
    for seed, (_, sample) in enumerate(dataset.iterate_samples()):
        true_ct = sitk.GetImageFromArray(sample.get_hu("truth").astype("f4"))
        planning_ct = sitk.GetImageFromArray(sample.get_hu("planning").astype("f4"))
        for image in (true_ct, planning_ct):
            image.SetSpacing(sample.spacing_mm[::-1].tolist())
        field_mm = sample.metadata.description.settings["field_mm"]
        cbct = simulate_image_space_cbct(remove_ct_noise(true_ct), np.random.default_rng(seed), field_mm=field_mm)
        scan_scores.append(_score_scan(cbct, planning_ct, true_ct, sample.metadata.description.site))
    return _average_scores(scan_scores)


def measure_fine_pixels(ct_name: str, binning: int, work_directory: Path, small: bool) -> Figures:
    """Score five simulated days of a CT with clinical pixels. Neither the patient nor the pixel size was trained on."""
    dataset_name, _, relative_path = ct_name.partition("/")
    ct = read_scan(public_data.unpack_dataset(dataset_name) / relative_path).image
    slice_count = 8 if small else 20
    scan_scores = []
    for seed in range(1 if small else 5):
        rng = np.random.default_rng(seed)
        start = int(rng.integers(ct.GetDepth() // 4, ct.GetDepth() * 3 // 4 - slice_count))
        slab = sitk.BinShrink(ct[:, :, start : start + slice_count], [binning, binning, 1])
        images = simulate_day(slab, rng).images
        scan_scores.append(_score_scan(images["cbct"], images["pct"], images["ct"]))
    return {"pixel_mm": round(slab.GetSpacing()[0], 2)} | _average_scores(scan_scores)


def _score_scan(
    cbct: sitk.Image, planning_ct: sitk.Image, true_ct: sitk.Image, body_site: str | None = None
) -> dict[str, float]:
    """Score the sCT of one scan. `edge` is its gradient across the true bone edges, relative to the true CT's."""
    bundle = load_bundle("starter").select_site(body_site)
    spacing_mm = get_spacing_zyx(true_ct)
    estimate, fov = synthesize_aligned(bundle, cbct, planning_ct)
    sct = SegmentedCt.from_hu(estimate.hu, spacing_mm)
    truth = SegmentedCt.from_hu(get_array_view(true_ct), spacing_mm)
    scored_mask = truth.body & fov
    true_gradient = np.array(np.gradient(truth.hu, axis=(1, 2)))
    gradient_norm = np.linalg.norm(true_gradient, axis=0) * (scored_mask & truth.bone)
    edge_mask = gradient_norm > np.percentile(gradient_norm[gradient_norm > 0], 80)

    def compute_edge_ratio(hu: np.ndarray) -> float:
        gradient = np.array(np.gradient(hu, axis=(1, 2)))
        return (gradient * true_gradient).sum(axis=0)[edge_mask].sum() / (gradient_norm[edge_mask] ** 2).sum()

    interval_scores = compute_interval_scores(*estimate.compute_bounds_hu(bundle), truth.hu, scored_mask)
    return {
        "raw_mae_hu": np.abs(get_array_view(cbct) - truth.hu)[scored_mask].mean(),
        "mae_hu": compute_mae_scores(sct, truth, scored_mask)["mae_hu"],
        **compute_wet_error(sct, truth, fov, spacing_mm),
        **{name: interval_scores[name] for name in ("coverage", "coverage_bone", "interval_hu")},
        "raw_edge": compute_edge_ratio(get_array_view(cbct)),
        "edge": compute_edge_ratio(sct.hu),
    }


def _average_scores(scan_scores: list[dict[str, float]]) -> Figures:
    return {name: round(float(np.nanmean([scores[name] for scores in scan_scores])), 3) for name in scan_scores[0]}


_CASES_BY_PREFIX = {"test": measure_test_patients, "changes": measure_large_changes, "drawn": measure_second_simulator}

if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {
            **{
                f"{prefix}-{dataset_name}": partial(measure, dataset_name=dataset_name)
                for prefix, measure in _CASES_BY_PREFIX.items()
                for dataset_name in starter_data.BODY_SITES
            },
            "stale-paper": measure_paper_protocol,
            "abdomen-1mm": partial(measure_fine_pixels, "pancreas/planning-ct", 1),
            "head-1mm": partial(measure_fine_pixels, "proton-head", 2),
            "head-half-mm": partial(measure_fine_pixels, "proton-head", 1),
        },
    )
