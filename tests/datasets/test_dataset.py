"""Opening a dataset in each layout, and loading its scans."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

from opentps_stfrue.datasets.dataset import open_dataset
from opentps_stfrue.dicom.readers.ct_series import read_scan
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.grid import create_image_like, get_array_view
from tests.builders.cohort import copy_patients
from tests.builders.dicom_files import write_series
from tests.builders.image_space_cbct import change_weight, simulate_image_space_cbct
from tests.builders.images import get_voxel_coordinates
from tests.command_outputs import STORED


def load_samples(directory, deform=False):
    return [sample for _, sample in open_dataset(directory, deform).iterate_samples()]


def compute_cbct_mae_hu(sample):
    return np.abs(sample.get_hu("cbct") - sample.get_hu("truth"))[sample.get_mask("scored")].mean()


@pytest.mark.parametrize(
    ("region", "suffix", "preview_directory", "expected_site"),
    [("pelvis", ".nii.gz", "overview", "PELVIS"), ("HN", ".mha", "overviews", "HEADNECK")],
)
def test_open_dataset_synthrad_download_is_read_from_any_level(
    two_patients, tmp_path, region, suffix, preview_directory, expected_site
):
    region_directory = tmp_path / "download" / "train" / "Task2" / region
    (region_directory / preview_directory).mkdir(parents=True)
    for patient, source, offset_hu in (("2A001", "p00", 0), ("2B001", "p01", 1000)):
        (region_directory / patient).mkdir()
        ct = sitk.ReadImage(two_patients / source / "ct.nii.gz", sitk.sitkFloat32)
        cbct_hu = sitk.GetArrayFromImage(sitk.ReadImage(two_patients / source / "cbct.nii.gz")) + offset_hu
        cbct_hu[:, :2] = -1000  # Resampling leaves blank voxels, which have no offset.
        for role, image in (("ct", ct), ("cbct", create_image_like(cbct_hu, ct)), ("mask", ct > -200)):
            sitk.WriteImage(image, region_directory / patient / f"{role}{suffix}")

    for directory in (region_directory, *region_directory.parents[:3]):
        assert open_dataset(directory).patients == ["2A001", "2B001"]
    for sample in load_samples(region_directory):
        assert sample.metadata.description.site == expected_site
        assert not sample.metadata.has_planning
        assert compute_cbct_mae_hu(sample) < 300
        assert sample.get_mask("scored").sum() == (sample.get_hu("truth") > -200).sum()
        assert 0 < (sample.get_mask("stale_body") != sample.get_mask("true_body")).mean() < 0.2
    (region_directory / "dataset.toml").write_text('site = "NECK"')
    assert {entry.description.site for entry in open_dataset(region_directory).entries} == {"NECK"}


def test_open_dataset_pancreatic_download_pairs_aligned_cbct_with_planning_ct(shared_data, neck, tmp_path, monkeypatch):
    """The collection's one public patient is only read here, and is never used for training."""

    def read_coarse_scan(path):
        scan = read_scan(path)
        return replace(scan, image=sitk.BinShrink(scan.image, (4, 4, 1)))

    monkeypatch.setattr("opentps_stfrue.datasets.preprocessing.read_scan", read_coarse_scan)
    study = tmp_path / "manifest-1" / "Pancreatic-CT-CBCT-SEG" / "Pancreas-CT-CB_001" / "07-06-2012-NA-PANCREAS-1"
    for series, directory_name in (("planning-ct", "201-PANCREAS DI"), ("cbct", "3-Aligned resampled CB02")):
        shutil.copytree(shared_data("pancreas") / series, study / directory_name)
    write_series(neck[:, :, :2], study / "5-NA", PatientID="Pancreas-CT-CB_001", SeriesDescription="")
    (study / "4-structures").mkdir()
    shutil.copy(shared_data("pancreas") / "cbct-structures.dcm", study / "4-structures" / "1-1.dcm")

    (sample,) = load_samples(tmp_path, deform=True)

    description = sample.metadata.description
    assert (sample.metadata.patient, description.kvp, description.site) == ("Pancreas-CT-CB_001", 125, "ABDOMEN")
    assert 40 <= len(sample.stack) <= 44  # The two series overlap in 44 slices.
    assert compute_cbct_mae_hu(sample) > 150  # The CBCT is stored without correction.
    visible_body = sample.get_mask("true_body") & sample.get_mask("fov")
    assert 0.01 < 1 - sample.get_mask("scored").sum() / visible_body.sum() < 0.15


def test_load_sample_deform_follows_cbct_and_excludes_mismatched_gas(neck, tmp_path):
    rng = np.random.default_rng(0)
    ct = neck[:, :, 14:42]
    daily_ct = change_weight(ct, 6, rng, deform_mm=2)
    daily_hu = get_array_view(daily_ct)
    x_mm, y_mm, _ = get_voxel_coordinates(daily_ct)
    daily_hu_with_gas = np.where(np.hypot(x_mm + 30, y_mm) < 8, -1000, daily_hu)
    (tmp_path / "p").mkdir()
    sitk.WriteImage(ct, tmp_path / "p" / "ct.mha")
    cbct = simulate_image_space_cbct(create_image_like(daily_hu_with_gas, daily_ct), rng)
    sitk.WriteImage(cbct, tmp_path / "p" / "cbct.mha")

    (rigid,) = load_samples(tmp_path)
    (deformed,) = load_samples(tmp_path, deform=True)

    assert rigid.get_hu("truth").shape == deformed.get_hu("truth").shape == daily_hu.shape
    rigid_mae_hu, deformed_mae_hu = (
        np.abs(sample.get_hu("truth") - daily_hu)[rigid.get_mask("scored")].mean() for sample in (rigid, deformed)
    )
    assert deformed_mae_hu < rigid_mae_hu / 2.5
    gas = daily_hu - daily_hu_with_gas > 900
    assert gas.sum() > 100
    assert rigid.get_mask("scored")[gas].all()
    assert not (deformed.get_mask("scored") | deformed.get_mask("in_loss"))[gas].any()


def test_load_sample_dicom_cbct_in_other_frame_is_registered_and_describes_scanner(two_patients, tmp_path):
    dataset = copy_patients(two_patients, ["p01"], tmp_path, excluded_files=["scan.toml"])
    (aligned,) = load_samples(dataset)
    cbct_path = dataset / "p01" / "cbct.nii.gz"
    cbct = sitk.ReadImage(cbct_path, sitk.sitkFloat32)
    cbct.SetOrigin(np.add(cbct.GetOrigin(), (30, -20, 200)).tolist())
    cbct_path.unlink()
    write_series(cbct, dataset / "p01" / "CBCT", ManufacturerModelName="Ring", KVP=100)
    (dataset / "Dataset.toml").write_text('protocol = "Head"')

    (registered,) = load_samples(dataset)

    assert compute_cbct_mae_hu(registered) < compute_cbct_mae_hu(aligned) + 10
    description = registered.metadata.description.model_dump(exclude_none=True)
    assert description == {"scanner": "Ring", "kvp": 100, "protocol": "Head", "site": "head and neck"}


@pytest.mark.parametrize(
    ("pattern", "content", "expected_message"),
    [("*.npy", b"\x93NUMPY", "the arrays of p"), ("prepared.json", b'{"format_version": 2}', "newer format")],
)
def test_open_dataset_damaged_or_newer_prepared_dataset_raises(tmp_path, pattern, content, expected_message):
    dataset = shutil.copytree(STORED / "prepared-1", tmp_path / "dataset")
    next(dataset.glob(pattern)).write_bytes(content)
    with pytest.raises(InputError, match=expected_message):
        open_dataset(dataset)


def test_compute_fingerprint_changes_with_description_and_files_but_not_location(two_patients, tmp_path):
    dataset = shutil.copytree(two_patients, tmp_path / "dataset")
    fingerprints = [open_dataset(dataset).compute_fingerprint()]
    assert fingerprints == [open_dataset(two_patients).compute_fingerprint()]
    (dataset / "dataset.toml").write_text("kvp = 100")
    fingerprints.append(open_dataset(dataset).compute_fingerprint())
    os.utime(dataset / "p01" / "cbct.nii.gz", (0, 0))
    fingerprints.append(open_dataset(dataset).compute_fingerprint())
    assert len(set(fingerprints)) == 3
