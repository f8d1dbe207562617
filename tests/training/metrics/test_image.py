import numpy as np
import pytest

from opentps_stfrue.imaging.grid import get_array_view, get_spacing_zyx
from opentps_stfrue.training.metrics.image import (
    SegmentedCt,
    compute_dice,
    compute_interval_scores,
    compute_mae_scores,
    compute_stratified_error,
)


def create_segmented_ct(hu, body, bone):
    return SegmentedCt(np.array(hu), np.array(body, bool), np.array(bone, bool))


def test_mae_scores_soft_tissue_excludes_bone_and_air_of_either_image():
    truth = create_segmented_ct([0, 0, 900, 0, 0, -1000], [1, 1, 1, 1, 1, 0], [0, 0, 1, 0, 0, 0])
    sct = create_segmented_ct([10, -30, 0, 500, -1000, 0], [1, 1, 1, 1, 0, 1], [0, 0, 0, 1, 0, 0])
    assert compute_mae_scores(sct, truth, truth.body) == {"mae_hu": 2440 / 5, "soft_mae_hu": 20}


def test_dice_shifted_ellipse_matches_analytic_overlap(neck):
    body = SegmentedCt.from_hu(get_array_view(neck), get_spacing_zyx(neck)).body[18]
    shifted_body = np.roll(body, 5, axis=1)  # 10 mm, along the ellipse's axis of 168 mm
    assert compute_dice(body, shifted_body) == pytest.approx(1 - 4 * 10 / (np.pi * 168), abs=0.005)


def test_dice_empty_masks_is_nan():
    assert np.isnan(compute_dice(np.zeros(4, bool), np.zeros(4, bool)))


def test_interval_scores_give_coverage_overall_and_by_tissue():
    truth_hu = np.array([-1000, -100, 40, 40, 40, 40, 800, 800, 0])
    sct_hu = truth_hu + np.array([0, 5, 10, -10, 0, 11, 50, -50, 999])
    scores = compute_interval_scores(sct_hu - 10, sct_hu + 10, truth_hu, np.arange(9) < 8)
    assert list(scores.values()) == [5 / 8, 1, 1, 0.75, 0, 20]


def test_stratified_error_ignores_tissue_without_voxels():
    assert compute_stratified_error(np.array([1, np.nan, 0.75, 0]), 0.1) == pytest.approx((0.1 + 0.15 + 0.9) / 3)
