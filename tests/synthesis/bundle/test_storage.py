"""Every bundle that users may have on disk loads with all its keys, saves again, and predicts."""

import json
import shutil

import numpy as np
import pytest

from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.runtime.serialization import compute_short_hash
from opentps_stfrue.simulation.phantom import create_neck_phantom
from opentps_stfrue.synthesis.bundle.model_card import FORMAT_VERSION, STARTER_DIRECTORY
from opentps_stfrue.synthesis.bundle.storage import load_bundle, save_bundle
from tests import public_data
from tests.builders.synthetic_ct import load_starter, synthesize_arrays

STORED_DIRECTORY = public_data.ROOT / "tests" / "stored"
FORMAT_1_DIRECTORY = STORED_DIRECTORY / "bundle-1"
LATER_FORMAT_DIRECTORIES = [STORED_DIRECTORY / f"bundle-{version}" for version in range(2, FORMAT_VERSION + 1)]


def read_card_document(directory):
    return json.loads((directory / "bundle.json").read_text(encoding="utf-8"))


def assert_contains(actual, expected):
    """Assert that every key of `expected`, at any depth, is in `actual` with the same value."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    else:
        assert actual == expected


@pytest.mark.parametrize("directory", [*LATER_FORMAT_DIRECTORIES, STARTER_DIRECTORY], ids=lambda path: path.name)
def test_save_bundle_stored_bundle_keeps_every_key(directory, tmp_path):
    bundle = load_bundle(directory)
    assert save_bundle(bundle, tmp_path) == bundle.card  # The card has the checksums of the other files.
    assert_contains(read_card_document(tmp_path), read_card_document(directory) | {"format_version": FORMAT_VERSION})


def test_save_bundle_format_1_keeps_every_key(tmp_path):
    stored = read_card_document(FORMAT_1_DIRECTORY)
    assert save_bundle(load_bundle(FORMAT_1_DIRECTORY), tmp_path) == load_bundle(tmp_path).card
    saved = read_card_document(tmp_path)
    network_config = {key: stored.pop(key) for key in ("network", "decoder_channels")}
    assert_contains(saved, stored | {"format_version": FORMAT_VERSION, "shape": network_config})
    added_domain_keys = {"whole_scans": True, "pixels": None, "signs": {}, "unnamed_protocol": False}
    assert saved["calibration"]["domain"] == stored["calibration"]["domain"] | added_domain_keys


def test_load_bundle_format_1_predicts_with_constant_margin_and_asks_for_calibration(neck):
    ct = neck[:, :, 20:36]
    bundle = load_bundle(FORMAT_1_DIRECTORY)
    estimate, daily_body, _, fov = synthesize_arrays(ct, ct, bundle)
    body = daily_body & fov
    _, upper_hu = estimate.compute_bounds_hu(bundle)
    assert np.abs(estimate.hu - get_array_view(ct))[body].mean() < 30
    assert set(np.unique((upper_hu - estimate.hu)[body])) == {96}
    reasons = bundle.card.get_out_of_domain_reasons({}, 2.0, estimate.quality_metrics)
    assert any("calibrate them again" in reason for reason in reasons)


@pytest.mark.parametrize("directory", LATER_FORMAT_DIRECTORIES, ids=lambda path: path.name)
def test_load_bundle_stored_bundle_predicts_bounds_that_cover_truth(directory):
    ct = create_neck_phantom(4.0)[0]
    bundle = load_bundle(directory)
    estimate, daily_body, _, fov = synthesize_arrays(ct, ct, bundle)
    lower_hu, upper_hu = estimate.compute_bounds_hu(bundle)
    is_covered = (lower_hu <= get_array_view(ct)) & (get_array_view(ct) <= upper_hu)
    assert is_covered[daily_body & fov].mean() > 0.8


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"format_version": FORMAT_VERSION + 1}, "newer format"),
        ({"weights_sha256": "0"}, "weights.safetensors: the file is damaged"),
        ({"calibration": 1}, "calibration"),
        ({"decoder_channels": [1]}, "decoder_channels"),
    ],
)
def test_load_bundle_damaged_or_newer_bundle_raises(tmp_path, changes, expected_message):
    directory = shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "bundle")
    (directory / "bundle.json").write_text(json.dumps(read_card_document(directory) | changes))
    with pytest.raises(InputError, match=expected_message):
        load_bundle(directory)


def test_starter_files_are_under_15_mb():
    assert sum(path.stat().st_size for path in STARTER_DIRECTORY.iterdir()) < 15e6


@pytest.mark.usefixtures("shared_data")
def test_starter_patients_follow_the_public_split():
    card = load_starter().card

    def list_patients(split, *dataset_names):
        return {patient for name in dataset_names for patient in public_data.list_cts(name, split)}

    dataset_names = ("head-neck", "neck", "thorax")
    training_patients = {*list_patients("train", *dataset_names), *public_data.list_trunk_cts()}
    all_patients = training_patients.union(*(list_patients(split, *dataset_names) for split in ("calibration", "test")))

    def find_patients(hashes):
        return {patient for patient in all_patients if compute_short_hash(patient) in hashes}

    assert find_patients(card.training_hashes) == training_patients
    for site, site_datasets in {"head and neck": ("head-neck", "neck"), "thorax": ("thorax",)}.items():
        calibration = card.select_site(site).calibration
        assert find_patients(calibration.alias_hashes) == list_patients("calibration", *site_datasets)


def test_select_site_prefers_the_stated_site_and_takes_the_widest_for_an_unknown_one():
    card = load_starter().card
    assert card.select_site("THORAX", "head and neck").calibration.domain.site == "thorax"
    assert card.select_site("HEADNECK", "head and neck").calibration.domain.site == "head and neck"
    range_factor = card.select_site(None, "abdomen and pelvis").calibration.range_factor
    assert range_factor == max(calibration.range_factor for calibration in card.calibrations)
