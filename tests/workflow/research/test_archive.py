"""The research commands on a clinic's DICOM archive, and calibration by body site."""

import csv

import numpy as np
import pytest
import SimpleITK as sitk

import opentps_stfrue as stfrue
from opentps_stfrue.datasets.dataset import open_dataset
from opentps_stfrue.simulation.phantom import create_neck_phantom
from opentps_stfrue.synthesis.bundle.storage import load_bundle
from tests.builders.cohort import PATIENTS, VOXEL_MM, copy_patients
from tests.builders.dicom_archive import CBCT_ATTRIBUTES, write_planning, write_scan
from tests.builders.image_space_cbct import simulate_image_space_cbct


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Two patients who lost 6 mm of fat. The repeat CT lies 30 mm away, and the CBCT of Weber shows only air."""
    directory = tmp_path_factory.mktemp("archive")
    for index, name in enumerate(("Schmidt", "Weber")):
        planning_ct, daily_ct = (sitk.Round(create_neck_phantom(VOXEL_MM, index + loss_mm)[0]) for loss_mm in (0, 6))
        cbct = simulate_image_space_cbct(daily_ct, np.random.default_rng(0), 0.5) if index == 0 else daily_ct * 0 - 1000
        frame = write_planning(directory / name, planning_ct, "20270104")
        write_scan(cbct, directory / name / "daily", "20270201", frame=frame, **CBCT_ATTRIBUTES)
        write_scan(daily_ct, directory / name / "repeat", "20270202", offset_mm=(18, -24, 0))
    return directory


def read_pairs(directory):
    with (directory / "pairs.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_prepare_archive_aligns_the_repeat_ct_and_lists_the_unusable_scan(archive, tmp_path):
    result = stfrue.prepare(archive, out=tmp_path / "prepared")
    paired, omitted = read_pairs(result.folder)
    assert (paired["patient"], paired["outcome"], paired["days_apart"]) == ("Schmidt", "paired", "1")
    assert omitted["patient"] == "Weber"
    assert "cannot be read or aligned" in omitted["outcome"]
    ((_, sample),) = open_dataset(result.folder).iterate_samples()
    corrected_error_hu, planning_error_hu = (
        np.abs(sample.get_hu(name) - sample.get_hu("truth"))[sample.get_mask("in_loss")].mean()
        for name in ("harmonised", "planning")
    )
    assert sample.metadata.deformed
    assert corrected_error_hu < planning_error_hu


def test_calibrate_archive_takes_the_domain_from_dicom_and_names_no_patient(archive, tmp_path):
    model = stfrue.calibrate("starter", archive, out=tmp_path / "model", alpha=0.5, dose=False).folder
    assert [(row["patient"], row["days_apart"]) for row in read_pairs(model)] == [("1", "1"), ("2", "1")]
    assert not any(name in path.read_bytes() for path in model.iterdir() for name in (b"Schmidt", b"Weber"))
    record = stfrue.synthesize(folder=archive / "Schmidt", cbct=archive / "Schmidt" / "daily", model=model).record
    assert record["model"]["outside_domain"] == []
    assert not (tmp_path / "model.unfinished").exists()


@pytest.mark.usefixtures("skip_preprocessing")
def test_calibrate_two_body_sites_gives_each_its_own_patients(cohort, tmp_path):
    dataset = copy_patients(cohort, PATIENTS[:6], tmp_path / "dataset")
    for patient, site in zip(PATIENTS, ["chest"] * 3 + ["neck"] * 2 + ["knee"], strict=False):
        (dataset / patient / "scan.toml").write_text(f'site = "{site}"')
    result = stfrue.calibrate("starter", dataset, out=tmp_path / "model", alpha=0.4)
    assert [len(calibration.patient_hashes) for calibration in load_bundle(result.folder).card.calibrations] == [3, 2]
    assert any("knee was left out" in warning for warning in result.record["warnings"])
