"""The metrics of one synthetic CT (sCT) against the true CT, from the paper's section 3.

Arrays are [z, y, x]. A metric whose region is empty is NaN. The metrics' names are columns of the stored tables.

"The paper" is STF-RUE, the publication that this package implements (see docs/paper.md).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from opentps_stfrue.conformal.intervals import TISSUE_LOWER_LIMITS_HU, classify_tissue
from opentps_stfrue.imaging.morphology import dilate
from opentps_stfrue.synthesis.networks.base import WINDOW_HU
from opentps_stfrue.synthesis.segmentation import segment_body, segment_bone
from opentps_stfrue.training.metrics.similarity import compute_ms_ssim, compute_psnr_db
from opentps_stfrue.training.metrics.wet import compute_midplane_wet_mm

type Scores = dict[str, float]
"""The values of metrics, by name."""


@dataclass(frozen=True)
class SegmentedCt:
    """A CT with its body and bone masks."""

    hu: np.ndarray
    body: np.ndarray
    bone: np.ndarray

    @classmethod
    def from_hu(cls, hu: np.ndarray, spacing_mm: np.ndarray) -> Self:
        """Segment `hu` in the same way as the priors."""
        hu = hu.astype("f4")
        body = segment_body(hu, spacing_mm)
        return cls(hu, body, segment_bone(hu, spacing_mm, body))


def compute_mae_scores(sct: SegmentedCt, truth: SegmentedCt, scored: np.ndarray) -> Scores:
    """Compute the mean absolute error in the mask `scored`, and in its part that is soft tissue in both images."""
    error_hu = np.abs(sct.hu - truth.hu)
    soft_tissue = truth.body & sct.body & ~(truth.bone | sct.bone)
    return {"mae_hu": _compute_mean(error_hu[scored]), "soft_mae_hu": _compute_mean(error_hu[scored & soft_tissue])}


def compute_image_scores(sct: SegmentedCt, truth: SegmentedCt, scored: np.ndarray, dice_region: np.ndarray) -> Scores:
    """Compute the intensity metrics in the mask `scored`, and the Dice coefficients in the mask `dice_region`.

    `dice_region` must extend outside the true body, or a body that is too large would not be penalised.
    """
    return compute_mae_scores(sct, truth, scored) | {
        "dice_body": compute_dice(sct.body[dice_region], truth.body[dice_region]),
        "dice_bone": compute_dice(sct.bone[dice_region], truth.bone[dice_region]),
        "psnr_db": compute_psnr_db(sct.hu, truth.hu, scored),
        "ms_ssim": compute_ms_ssim(sct.hu, truth.hu, scored),
    }


def compute_wet_error(sct: SegmentedCt, truth: SegmentedCt, fov: np.ndarray, spacing_mm: np.ndarray) -> Scores:
    """Compute the mean absolute error of the water-equivalent thickness (WET) to the body's mid-plane, inside `fov`.

    Only voxels within 10 mm of either body count, because a check takes the couch and the mask from the planning CT.
    """
    if not (truth.body & fov).any():
        return {"wet_error_mm": float("nan")}
    region = fov & dilate(truth.body | sct.body, 10.0, spacing_mm)
    sct_wet_mm, true_wet_mm = (compute_midplane_wet_mm(ct.hu, truth.body, region, spacing_mm) for ct in (sct, truth))
    return {"wet_error_mm": _compute_mean(np.abs(sct_wet_mm - true_wet_mm))}


def compute_interval_scores(
    lower_hu: np.ndarray, upper_hu: np.ndarray, truth_hu: np.ndarray, coverage_mask: np.ndarray
) -> Scores:
    """Compute the bounds' coverage in `coverage_mask`, overall and by true tissue class, and their mean width."""
    lower, upper, truth = (hu[coverage_mask].clip(*WINDOW_HU) for hu in (lower_hu, upper_hu, truth_hu))
    is_covered = (lower <= truth) & (truth <= upper)
    tissue_classes = classify_tissue(truth)
    tissue_coverages = {
        f"coverage_{tissue}": _compute_mean(is_covered[tissue_classes == index])
        for index, tissue in enumerate(TISSUE_LOWER_LIMITS_HU)
    }
    return {"coverage": _compute_mean(is_covered), **tissue_coverages, "interval_hu": _compute_mean(upper - lower)}


def compute_stratified_error(coverages: np.ndarray, alpha: float) -> float:
    """Return the mean of |(1 − α) − coverage| over the tissue classes whose entry in `coverages` is not NaN."""
    return _compute_mean(np.abs(1 - alpha - coverages[~np.isnan(coverages)]))


def compute_dice(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Dice coefficient of two masks, or NaN if both are empty."""
    voxel_count = int(first.sum()) + int(second.sum())
    return 2 * int((first & second).sum()) / voxel_count if voxel_count else float("nan")


def _compute_mean(values: np.ndarray) -> float:
    """Return the mean in double precision, or NaN if `values` is empty."""
    return float(values.mean(dtype=float)) if values.size else float("nan")
