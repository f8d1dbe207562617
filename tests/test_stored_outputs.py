"""Result, course and prepared directories of format 1 stay usable. `stored/README.md` describes them."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import opentps_stfrue as stfrue
from opentps_stfrue.analysis.dvh import DvhMetric, WorstCaseSpec
from opentps_stfrue.analysis.dvh_intervals import format_factor_kind
from opentps_stfrue.datasets.dataset import open_dataset
from opentps_stfrue.dose.scenarios import RobustnessSettings
from opentps_stfrue.imaging.image_io import read_image
from opentps_stfrue.runtime.hashing import compute_code_digest
from opentps_stfrue.synthesis.bundle.storage import load_bundle
from opentps_stfrue.training.presets import PRESETS
from tests.command_outputs import (
    INPUTS,
    STORED,
    list_key_paths,
    list_stored_keys,
    write_clinical_outputs,
    write_research_outputs,
)

RESULT = STORED / "result-1"
COURSE = STORED / "course-1"
PREPARED = STORED / "prepared-1"
COURSE_SUMMARY_FILES = {Path("result.json"), Path("trend.csv"), Path("report.html")}


def read_record(directory):
    return json.loads((directory / "result.json").read_bytes())


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def list_files(directory):
    return {path.relative_to(directory) for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def clinical_outputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clinical") / "outputs"
    write_clinical_outputs(directory)
    return directory


@pytest.fixture(scope="module")
def extended_course(clinical_outputs):
    """A copy of the stored course, after a run that adds the scan of the stored check."""
    return clinical_outputs / "course"


@pytest.fixture(scope="module")
def repeated_check(extended_course):
    """The current code's result for the inputs of the stored check."""
    return extended_course / read_record(extended_course)["patients"][0]["scans"][1]["folder"]


def test_stored_result_images_open_on_the_planning_grid():
    planning_ct = read_image(INPUTS / "export" / "pct.nii.gz").image
    paths = sorted(RESULT.rglob("*.nii.gz"))
    assert len(paths) == 13
    for path in paths:
        image = read_image(path).image
        assert image.GetSize() == planning_ct.GetSize()
        assert image.GetOrigin() == pytest.approx(planning_ct.GetOrigin())
        assert image.GetSpacing() == pytest.approx(planning_ct.GetSpacing())
        assert np.isfinite(sitk.GetArrayFromImage(image)).all()


def test_stored_result_dose_and_mask_reproduce_the_stored_mean_dose():
    dose_gy, mask = (
        sitk.GetArrayFromImage(read_image(RESULT / name).image) for name in ("dose_sct.nii.gz", "structures/CTV.nii.gz")
    )
    rows = {(row["structure"], row["metric"]): row for row in read_rows(RESULT / "metrics.csv")}
    assert dose_gy[mask > 0].mean() == pytest.approx(float(rows["CTV", "Dmean"]["sct"]), abs=1e-3)


def test_check_still_writes_every_stored_file_key_and_column(repeated_check):
    assert list_files(RESULT) - list_files(repeated_check) == set()
    assert list_key_paths(read_record(RESULT)) - list_key_paths(read_record(repeated_check)) == set()
    for name in ("metrics.csv", "dvh.csv"):
        assert read_rows(RESULT / name)[0].keys() <= read_rows(repeated_check / name)[0].keys()


def test_course_still_writes_every_stored_key_and_column(extended_course):
    stored_keys = {key for key in list_key_paths(read_record(COURSE)) if ".findings." not in key}  # These are data.
    assert stored_keys - list_key_paths(read_record(extended_course)) == set()
    assert read_rows(COURSE / "trend.csv")[0].keys() <= read_rows(extended_course / "trend.csv")[0].keys()


def test_course_keeps_the_stored_scan_and_adds_the_new_one(extended_course):
    for path in list_files(COURSE) - COURSE_SUMMARY_FILES:
        assert (extended_course / path).read_bytes() == (COURSE / path).read_bytes()
    (stored_scan,) = read_record(COURSE)["patients"][0]["scans"]
    scans = read_record(extended_course)["patients"][0]["scans"]
    assert [scan["date"] for scan in scans] == ["2027-03-01", "2027-03-15"]
    assert all((extended_course / scan["folder"] / "report.html").is_file() for scan in scans)
    # The last part of the name is the digest of the settings and the code. The rest identifies the scan.
    assert scans[0]["folder"].rpartition("-")[0] == stored_scan["folder"].rpartition("-")[0]


def test_stored_prepared_dataset_loads_every_array_and_key():
    dataset = open_dataset(PREPARED)
    assert dataset.split == {"p0": "train", "p1": "test"}
    for entry, case in dataset.iterate_samples():
        stack = np.load(entry.files["arrays"])
        for index, name in enumerate(("masks", "truth", "cbct", "harmonised", "planning", "deformed")):
            assert np.array_equal(case.get_hu(name), stack[:, index])
        for bit, name in enumerate(("stale_body", "stale_bone", "true_body", "true_bone", "fov", "in_loss", "scored")):
            assert np.array_equal(case.get_mask(name), stack[:, 0] >> bit & 1)
        stored_metadata = json.loads(entry.files["arrays"].with_suffix(".json").read_bytes())
        assert list_key_paths(stored_metadata) <= list_key_paths(case.metadata.model_dump())


def test_stored_prepared_dataset_evaluates():
    summary = stfrue.evaluate("starter", PREPARED).summary
    mae_hu = {row["image"]: row["mean"] for row in summary if row["metric"] == "mae_hu"}
    assert 0 < mae_hu["sCT"] < mae_hu["raw CBCT"]


def assert_keys_are_stored(directory):
    expected = json.loads((STORED / "keys.json").read_bytes())
    actual = list_stored_keys(directory)
    for file in expected:
        if (directory / file).parent.exists():
            assert set(expected[file]) - actual[file] == set(), file


def test_clinical_commands_write_every_pinned_key(clinical_outputs):
    assert_keys_are_stored(clinical_outputs)


def test_research_commands_write_every_pinned_key(tmp_path):
    write_research_outputs(tmp_path / "outputs")
    assert_keys_are_stored(tmp_path / "outputs")


@pytest.mark.parametrize("network", PRESETS)
def test_network_parameters_keep_their_stored_names(network):
    expected = json.loads((STORED / "parameter_names.json").read_bytes())[network]
    assert sorted(PRESETS[network]["small"].network_config.build_network("cbct+seg").state_dict()) == expected


def test_format_factor_kind_matches_every_key_of_the_starter():
    worst_cases = (None, WorstCaseSpec("lowest", RobustnessSettings()), WorstCaseSpec("highest", RobustnessSettings()))
    kinds = {
        "each " + format_factor_kind(role, DvhMetric(kind, 0.0, worst_case))
        for role in ("target", "organ")
        for kind in ("Dmean", "D%", "Dcc", "V%", "Vcc")
        for worst_case in worst_cases
    }
    assert kinds == set(load_bundle("starter").card.dose_factors)


def test_code_digest_refuses_pattern_without_match():
    with pytest.raises(FileNotFoundError, match="moved"):
        compute_code_digest("errors.py", "moved/*.py")
