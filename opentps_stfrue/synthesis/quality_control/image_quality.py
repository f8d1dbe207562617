"""Image-quality metrics, which show whether a CBCT is worse than the scans on which the bounds were calibrated.

Each metric is in HU, and a larger value is worse. The metrics' names are keys of `bundle.json` and `result.json`.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import ndimage

from opentps_stfrue.synthesis.network_input import NetworkInput
from opentps_stfrue.synthesis.quality_control.self_check import average_soft_tissue_cells

QUALITY_METRIC_LABELS = {
    "shading_hu": "shading",
    "noise_hu": "noise",
    "artefacts_hu": "artefacts in the worst slices",
    "correction_hu": "correction by the network",
    "doubt_hu": "expected error",
}

type QualityMetrics = dict[str, float]
"""A value for each key of `QUALITY_METRIC_LABELS`."""

UNUSABLE_LIMITS_HU = {"artefacts_hu": 100.0, "noise_hu": 200.0}
"""At either limit, the synthetic CT has an error of about 100 HU."""

_SLAB_THICKNESS_MM = 10.0
_MAX_NOISE_SLICE_COUNT = 16
_TOLERANCE_FACTOR = 1.25
"""A scan may exceed the worst of n calibration scans by this factor, since 1 in n + 1 similar scans exceeds it."""


def compute_quality_metrics(
    network_input: NetworkInput, reference_hu: np.ndarray, outputs_hu: Sequence[np.ndarray], is_corrected: bool
) -> QualityMetrics:
    """Compute every metric inside the patient. All arrays are [z, y, x], cropped to `network_input.box`.

    Args:
        network_input: The CBCT and its masks.
        reference_hu: The planning CT, deformed to the CBCT if the model does that.
        outputs_hu: The network's synthetic CT, and its lower and upper heuristic radii.
        is_corrected: The CBCT is shading-corrected. Otherwise the network has to correct the shading, so artefacts are
            measured in its output.
    """
    sct_hu, lower_radius_hu, upper_radius_hu = outputs_hu
    cbct_hu = network_input.cbct_hu
    patient = (network_input.body & network_input.fov)[network_input.box] & (sct_hu > -500)
    daily_hu = cbct_hu if is_corrected else sct_hu
    metrics = {
        "shading_hu": np.abs(network_input.raw_hu[patient] - cbct_hu[patient]).mean(),
        "noise_hu": _estimate_noise_hu(cbct_hu, patient),
        "artefacts_hu": _measure_artefacts_hu(daily_hu, reference_hu, patient, network_input.spacing_mm),
        "correction_hu": np.abs(sct_hu[patient] - cbct_hu[patient]).mean(),
        "doubt_hu": (lower_radius_hu[patient].mean() + upper_radius_hu[patient].mean()) / 2,
    }
    return {name: round(float(value), 1) for name, value in metrics.items()}


def get_worst_quality_metrics(metrics_by_scan: Sequence[QualityMetrics]) -> QualityMetrics:
    """Return the largest value of each metric."""
    return {name: max(metrics[name] for metrics in metrics_by_scan) for name in metrics_by_scan[0]}


def get_quality_warnings(metrics: Mapping[str, float], worst_calibrated: Mapping[str, float]) -> list[str]:
    """Return a reason for each of `metrics` that clearly exceeds its worst value in the calibration scans."""
    if not worst_calibrated:
        return ["the bounds were calibrated by a release without the self-check, so calibrate them again"]
    return [
        f"the self-check finds {metrics[name]:.0f} HU of {label}, and at most {worst_calibrated[name]:.0f} HU in "
        "calibration"
        for name, label in QUALITY_METRIC_LABELS.items()
        if metrics[name] > _TOLERANCE_FACTOR * worst_calibrated.get(name, np.inf) + 1
    ]


def _estimate_noise_hu(hu: np.ndarray, patient: np.ndarray) -> float:
    """Estimate the standard deviation of white noise from the in-plane Laplacian of a few slices."""
    slices = np.s_[:: math.ceil(len(hu) / _MAX_NOISE_SLICE_COUNT)]
    # The Laplacian multiplies the variance by 20, and a normal distribution's SD is 1.48 × its median absolute value.
    noise_hu = ndimage.laplace(hu[slices], axes=(1, 2))[patient[slices]] / 20**0.5
    return 1.48 * np.median(np.abs(noise_hu)) if noise_hu.size else 0


def _measure_artefacts_hu(
    daily_hu: np.ndarray, planning_hu: np.ndarray, patient: np.ndarray, spacing_mm: np.ndarray
) -> float:
    """Return the median absolute difference of the images in soft tissue, in the axial slab where it is largest.

    A slab with little soft tissue, such as the top of the head, is ignored.
    """
    daily_cells, planning_cells, soft_tissue = average_soft_tissue_cells(daily_hu, planning_hu, patient, spacing_mm)
    slab_depth = max(round(_SLAB_THICKNESS_MM * len(soft_tissue) / (len(patient) * spacing_mm[0])), 1)
    difference_hu = np.abs(daily_cells - planning_cells)
    slabs = [
        difference_hu[z : z + slab_depth][soft_tissue[z : z + slab_depth]]
        for z in range(max(len(soft_tissue) - slab_depth, 0) + 1)
    ]
    min_cell_count = max(map(len, slabs)) / 5
    return max(float(np.median(slab)) for slab in slabs if len(slab) >= min_cell_count)
