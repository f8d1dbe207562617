"""Matter outside the patient, on a neck phantom whose treatment-day CT is known."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

from opentps_stfrue.imaging.grid import create_image_like, get_array_view
from opentps_stfrue.imaging.morphology import dilate
from opentps_stfrue.simulation.cbct import simulate_cbct
from opentps_stfrue.simulation.phantom import create_neck_phantom
from opentps_stfrue.simulation.scanner import CbctScanner
from tests.builders.image_space_cbct import simulate_image_space_cbct
from tests.builders.images import get_voxel_coordinates
from tests.builders.synthetic_ct import load_starter, synthesize_arrays

GRID = sitk.ConstantPad(create_neck_phantom()[0][:, :, 20:36], (36, 4, 0), (4, 16, 0), -1000)
X, Y, Z = get_voxel_coordinates(GRID)
PATIENT_HU = np.where(Y < 80, get_array_view(GRID), -1000)
PATIENT = (X / 84) ** 2 + (Y / 78) ** 2 < 1
SKIN_DISTANCE_MM = (np.hypot(X / 84, Y / 78) - 1) * 81
VOXEL_MM = 2.0
VOXEL_CC = 0.008


def create_couch(top_mm, thickness_mm=6):
    return (top_mm < Y) & (top_mm + thickness_mm > Y) & (np.abs(X) < 104), 150


def create_immobilisation_mask(shift_mm=0):
    return (np.abs(np.hypot(X / 84, (Y + shift_mm) / 78) * 81 - 88.5) < 1.5) & (Y < 0), 100


OBJECTS = {
    "arm": (np.hypot(X + 140, Y) < 32, 30),
    "arm on the skin": (np.hypot(X + 113, Y) < 32, 30),
    "bolus": ((SKIN_DISTANCE_MM > -2) & (SKIN_DISTANCE_MM < 15) & (X < -55), 0),
    "mask": create_immobilisation_mask(),
    "cushion": ((Y > 60) & (Y < 115) & (np.abs(X) < 70), -820),
    "couch": create_couch(96),
    "solid couch on the skin": create_couch(76, 30),
}
"""The mask and the HU of each object."""


def build_ct(*objects):
    hu = PATIENT_HU.copy()
    for mask, object_hu in objects:
        hu[mask] = np.maximum(hu[mask], object_hu)
    return create_image_like(hu, GRID)


def simulate_scan(ct, rng, severity, fov_diameter_mm=None):
    """Return a scan with all its views. An undersampled scan has a test of its own."""
    scanner = replace(CbctScanner.sample_randomly(rng, severity, fov_diameter_mm), missing_view_fraction=0)
    return simulate_cbct(ct, scanner, rng)


def synthesize_day(planning_ct, daily_ct, fov_diameter_mm=460):
    cbct = simulate_scan(daily_ct, np.random.default_rng(3), 0.8, fov_diameter_mm)
    return synthesize_arrays(cbct, planning_ct)


def compute_thickness_mm(hu, region):
    """Return the mean water-equivalent thickness of `region`, along the axis in which it is thinnest."""
    ray_count = max(region.any(axis=axis).sum() for axis in (1, 2))
    return float((hu[region] + 1000).sum() / 1000 * VOXEL_MM / ray_count)


def apply_alternatives(estimate):
    """Return the synthetic CT with each alternative of its only doubtful region, from the lightest."""
    (region,) = estimate.doubtful_regions
    images_hu = [estimate.hu.copy() for _ in region.alternatives_hu]
    for hu, alternative_hu in zip(images_hu, region.alternatives_hu, strict=True):
        hu[region.mask] = alternative_hu
    return images_hu


@pytest.mark.parametrize("name", OBJECTS)
def test_update_matter_added_object_is_in_sct_and_within_bounds(name):
    daily_ct = build_ct(OBJECTS[name])
    true_hu = get_array_view(daily_ct)
    matter = OBJECTS[name][0] & ~PATIENT
    estimate, daily_body, _, _ = synthesize_day(build_ct(), daily_ct)
    region = dilate(matter, 4, np.full(3, VOXEL_MM)) & (SKIN_DISTANCE_MM > 1)
    expected_mm = compute_thickness_mm(true_hu, region)
    assert compute_thickness_mm(estimate.hu, region) == pytest.approx(expected_mm, rel=0.12, abs=0.8)
    lower_hu, upper_hu = estimate.compute_bounds_hu(load_starter())
    assert ((lower_hu <= true_hu) & (true_hu <= upper_hu))[matter].mean() > 0.85
    assert estimate.matter_change_cc["added"] > 0.5 * matter.sum() * VOXEL_CC
    if name not in ("bolus", "arm on the skin"):  # No scan can distinguish these from swelling.
        assert daily_body[matter].mean() < 0.15


@pytest.mark.parametrize("name", OBJECTS)
def test_update_matter_removed_object_becomes_air(name):
    matter = OBJECTS[name][0] & (SKIN_DISTANCE_MM > 2)
    estimate = synthesize_day(build_ct(OBJECTS[name]), build_ct()).estimate
    assert compute_thickness_mm(estimate.hu, matter) < 0.6
    assert estimate.matter_change_cc["removed"] > 0.5 * matter.sum() * VOXEL_CC
    assert not estimate.doubtful_regions


def test_update_matter_moved_couch_keeps_its_mass():
    estimate = synthesize_day(build_ct(create_couch(84)), build_ct(create_couch(100))).estimate
    central_columns = np.abs(X) < 90
    assert compute_thickness_mm(estimate.hu, central_columns & (Y > 83) & (Y < 93)) < 0.3
    assert compute_thickness_mm(estimate.hu, central_columns & (Y > 93)) == pytest.approx(6 * 1.15, abs=0.7)
    assert not estimate.doubtful_regions


@pytest.mark.parametrize("objects", [(), (OBJECTS["mask"],)], ids=["nothing", "mask"])
def test_update_matter_undersampled_scan_invents_nothing_and_bounds_the_truth(objects):
    rng = np.random.default_rng(3)
    daily_ct = build_ct(*objects)
    scanner = replace(CbctScanner.sample_randomly(rng, 0.8, 460), missing_view_fraction=0.5)
    estimate = synthesize_arrays(simulate_cbct(daily_ct, scanner, rng), build_ct()).estimate
    true_hu = get_array_view(daily_ct)
    is_air = ~dilate(true_hu > -950, 8, np.full(3, VOXEL_MM))
    assert (estimate.hu[is_air] > -950).mean() < 0.002
    lower_mm, true_mm, upper_mm = (
        compute_thickness_mm(hu, SKIN_DISTANCE_MM > 2)
        for hu in np.insert(estimate.compute_bounds_hu(load_starter()), 1, true_hu, axis=0)
    )
    assert lower_mm <= true_mm <= upper_mm


def test_update_matter_thicker_couch_gets_its_new_thickness():
    estimate = synthesize_day(build_ct(create_couch(84)), build_ct(create_couch(84, 16))).estimate
    assert compute_thickness_mm(estimate.hu, (np.abs(X) < 90) & (Y > 82)) == pytest.approx(16 * 1.15, rel=0.12)


@pytest.mark.parametrize("simulator", ["projection", "image space"])
def test_update_matter_haze_and_devices_shifted_by_2_mm_change_nothing(simulator):
    planning_ct = build_ct(create_immobilisation_mask(), create_couch(84))
    daily_ct = build_ct(create_immobilisation_mask(2), create_couch(86))
    rng = np.random.default_rng(5)
    if simulator == "image space":
        cbct = simulate_image_space_cbct(daily_ct, rng, 1.2)
    else:
        cbct = simulate_scan(daily_ct, rng, 1.3)
    estimate = synthesize_arrays(cbct, planning_ct).estimate
    surroundings = SKIN_DISTANCE_MM > 5
    np.testing.assert_array_equal(estimate.hu[surroundings], get_array_view(planning_ct)[surroundings])
    assert estimate.matter_change_cc == {"added": 0, "removed": 0}
    assert not estimate.doubtful_regions


def test_update_matter_arm_truncated_by_fov_is_bracketed_by_alternatives():
    arm, _ = OBJECTS["arm"]
    daily_ct = build_ct(OBJECTS["arm"])
    estimate, _, _, fov = synthesize_day(build_ct(), daily_ct, fov_diameter_mm=200)
    assert 0.1 < fov[arm].mean() < 0.9
    assert estimate.doubtful_regions[0].cause.endswith("slices 0 to 15")
    lighter_mm, denser_mm = (compute_thickness_mm(hu, arm) for hu in apply_alternatives(estimate))
    assert lighter_mm < compute_thickness_mm(get_array_view(daily_ct), arm) < denser_mm


def test_update_matter_removed_couch_outside_fov_is_doubtful():
    couch, couch_hu = OBJECTS["couch"]
    estimate, _, _, fov = synthesize_day(build_ct(OBJECTS["couch"]), build_ct(), fov_diameter_mm=250)
    lighter_hu, _ = apply_alternatives(estimate)
    assert 0.2 < fov[couch].mean() < 0.9
    assert (lighter_hu[couch & ~fov] == -1000).mean() > 0.9
    assert estimate.hu[couch & ~fov].min() == couch_hu
