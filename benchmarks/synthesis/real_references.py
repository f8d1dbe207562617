"""The starter model on the two real CBCTs that have a CT of the same anatomy: `real-thorax` and `real-phantom`.

That CT is the reference. The planning CT is a changed copy of it, so the priors are stale. Each reference has its own
registration error, which counts as an error of the sCT.
"""

from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from matplotlib.figure import Figure
from scipy import ndimage

from benchmarks.measure import Figures, run_benchmarks
from opentps_stfrue.datasets.dataset import open_dataset
from opentps_stfrue.datasets.sample import TrainingSample
from opentps_stfrue.imaging.arrays import AIR_HU
from opentps_stfrue.imaging.grid import resample_image
from opentps_stfrue.imaging.image_io import read_image, write_image
from opentps_stfrue.imaging.morphology import erode, get_in_plane_spacing
from opentps_stfrue.simulation.deformation import AnatomicalVariation
from opentps_stfrue.synthesis.bundle.storage import load_bundle
from opentps_stfrue.training.evaluation import score_scan
from opentps_stfrue.training.metrics.image import SegmentedCt, compute_interval_scores
from opentps_stfrue.training.metrics.range_rays import RangeRays
from opentps_stfrue.training.prediction import predict_sample, select_sample_site
from tests import public_data

_PLANNING_CHANGES = {
    "real-thorax": AnatomicalVariation(4, deformation_mm=1, bend_mm=3),
    "real-phantom": AnatomicalVariation(0, deformation_mm=0.5, shift_mm=1),
}
_MIN_INSERT_CONTRAST_HU = 60


def read_images(name: str, small: bool) -> dict[str, sitk.Image]:
    """Return the `cbct`, the reference `ct` and the planning CT `pct`, on one grid. If `small`, the middle slices."""
    cbct, ct = (read_image(public_data.unpack_dataset(name) / f"{stem}.nii").image for stem in ("cbct", "ct"))
    if small:
        ct = sitk.BinShrink(ct[:, :, ct.GetDepth() // 2 - 6 : ct.GetDepth() // 2 + 6], [2, 2, 1])
    planning_ct = _PLANNING_CHANGES[name].create_planning_ct(ct, np.random.default_rng(0))
    return {"cbct": resample_image(cbct, ct, AIR_HU), "ct": ct, "pct": planning_ct}


def measure_reference(name: str, work_directory: Path, small: bool) -> Figures:
    """Score the sCT and its bounds, and draw some slices into the work directory."""
    patient_directory = work_directory / "dataset" / name
    if not patient_directory.exists():
        patient_directory.mkdir(parents=True)
        for stem, image in read_images(name, small).items():
            write_image(image, patient_directory / f"{stem}.nii.gz")
    dataset = open_dataset(patient_directory.parent).cache_samples(work_directory / "arrays", with_guide=True)
    sample = dataset.load_sample(dataset.entries[0])
    bundle = select_sample_site(load_bundle("starter"), sample)
    estimate = predict_sample(bundle, bundle.card.input_config, sample)
    true_hu = sample.get_hu("truth")
    scored = sample.get_mask("scored")
    scores = score_scan(estimate.hu, SegmentedCt.from_hu(true_hu, sample.spacing_mm), sample)
    figures = {key: scores[key] for key in ("mae_hu", "wet_error_mm")}
    figures["raw_mae_hu"] = np.abs(sample.get_hu("cbct") - true_hu)[scored].mean()
    bounds_hu = estimate.compute_bounds_hu(bundle)
    figures["coverage"] = compute_interval_scores(*bounds_hu, true_hu, scored)["coverage"]
    rays = RangeRays.from_sample(sample, estimate)
    figures |= rays.compute_scores(bundle.card.calibration.range_factor, *bounds_hu)
    tissue = erode(scored & (true_hu > -300), 3.0, sample.spacing_mm)
    figures["lost_tissue_cc"] = (estimate.hu[tissue] < -500).sum() * sample.spacing_mm.prod() / 1000
    if name == "real-thorax":
        figures["lung_error_hu"] = (estimate.hu - true_hu)[scored & (true_hu < -500)].mean()
    figures = {key: round(float(value), 3) for key, value in figures.items()}
    _draw_slices([sample.get_hu("cbct"), estimate.hu, true_hu], work_directory / "slices.png")
    return figures | ({"inserts": _measure_inserts(sample, estimate.hu)} if name == "real-phantom" else {})


def _measure_inserts(sample: TrainingSample, sct_hu: np.ndarray) -> list[list[int]]:
    """Return the mean HU of the reference and of the sCT in the core of each insert, in ascending order."""
    true_hu = sample.get_hu("truth")
    smoothed_hu = ndimage.gaussian_filter(true_hu.astype("f4"), 0.7)
    interior = erode(sample.get_mask("scored"), 15.0, get_in_plane_spacing(sample.spacing_mm))
    contrast_hu = smoothed_hu - np.median(true_hu[interior])
    means_hu = []
    for sign in (-1, 1):
        cores = erode(interior & (sign * contrast_hu > _MIN_INSERT_CONTRAST_HU), 3.5, sample.spacing_mm)
        labels, label_count = ndimage.label(cores)
        indices = 1 + np.flatnonzero(np.bincount(labels.ravel(), minlength=label_count + 1)[1:] > 30)
        means_hu += np.transpose([ndimage.mean(hu, labels, indices) for hu in (true_hu, sct_hu)]).round().tolist()
    return sorted(np.array(means_hu, int).tolist())


def _draw_slices(volumes_hu: list[np.ndarray], path: Path) -> None:
    figure = Figure((13, 16), layout="constrained")
    for axes, z in zip(figure.subplots(4), np.linspace(1, len(volumes_hu[0]) - 2, 4).astype(int), strict=True):
        axes.set_axis_off()
        axes.imshow(np.hstack([hu[z] for hu in volumes_hu]), "gray", vmin=-1000, vmax=500)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    run_benchmarks(__doc__, {name: partial(measure_reference, name) for name in _PLANNING_CHANGES})
