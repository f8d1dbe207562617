"""Streaks and a bright rim become doubtful regions, and true anatomical changes do not."""

import numpy as np
import pytest

from opentps_stfrue.dicom.readers.ct_series import read_scan
from opentps_stfrue.imaging.grid import create_image_like, get_array_view
from opentps_stfrue.simulation.phantom import create_neck_phantom
from tests.builders.image_space_cbct import simulate_image_space_cbct
from tests.builders.images import get_voxel_coordinates
from tests.builders.synthetic_ct import load_starter, synthesize_arrays

PLANNING_CT = create_neck_phantom()[0][:, :, 16:40]
PLANNING_HU = get_array_view(PLANNING_CT)
X, Y, Z = get_voxel_coordinates(PLANNING_CT)
IS_STREAKED_SLICE = np.isin(np.arange(24), range(9, 13))[:, None, None]
STREAK_PATTERN = np.cos(9 * np.arctan2(Y + 45, X - 20)) * np.exp(-np.hypot(Y + 45, X - 20) / 50) * IS_STREAKED_SLICE


def add_streaks(image, amplitude_hu):
    hu = get_array_view(image) + amplitude_hu * STREAK_PATTERN * (PLANNING_HU > -500)
    return create_image_like(hu.clip(-1000), image)


def simulate_scan(ct):
    return simulate_image_space_cbct(ct, np.random.default_rng(2), 0.7)


@pytest.mark.parametrize("amplitude_hu", [300, 900])
def test_find_streaks_streaked_cbct_names_slices_and_brackets_truth(amplitude_hu):
    estimate = synthesize_arrays(add_streaks(simulate_scan(PLANNING_CT), amplitude_hu), PLANNING_CT).estimate
    (region,) = estimate.doubtful_regions
    assert region.cause == "streaks in slices 9 to 12"
    assert region.mask[(np.abs(amplitude_hu * STREAK_PATTERN) > 150) & (PLANNING_HU > -200)].mean() > 0.95
    true_hu = PLANNING_HU[region.mask]
    bounds_hu = [hu[region.mask] for hu in estimate.compute_bounds_hu(load_starter())]
    for lower_hu, upper_hu in (region.alternatives_hu, bounds_hu):
        assert ((lower_hu <= true_hu) & (true_hu <= upper_hu)).all()


def test_find_streaks_streaks_in_both_scans_finds_no_region():
    planning_ct = add_streaks(PLANNING_CT, 600)
    assert not synthesize_arrays(simulate_scan(planning_ct), planning_ct).estimate.doubtful_regions


def test_find_streaks_weight_loss_new_gas_and_filled_airway_finds_no_region():
    daily_hu = get_array_view(create_neck_phantom(fat_loss_mm=10)[0][:, :, 16:40]).copy()
    daily_hu[np.hypot(X, Y + 28) < 14] = 15
    daily_hu[np.sqrt((X + 35) ** 2 + (Y - 25) ** 2 + Z**2) < 12] = -1000
    result = synthesize_arrays(simulate_scan(create_image_like(daily_hu, PLANNING_CT)), PLANNING_CT)
    assert not result.estimate.doubtful_regions
    assert result.agreement.is_same_anatomy


def test_find_false_bone_bright_rim_of_real_scan_stays_soft_tissue(shared_data):
    cbct, planning_ct = (read_scan(shared_data("pancreas") / name).image for name in ("cbct", "planning-ct"))
    estimate = synthesize_arrays(cbct, planning_ct[:, :, 3:15]).estimate
    lower_hu, _ = estimate.compute_bounds_hu(load_starter())
    rim = np.s_[2:, 339:344, 240:249]  # Muscle, which is about 60 HU.
    assert lower_hu[rim].max() < 100
    assert estimate.hu[rim].max() < 250
