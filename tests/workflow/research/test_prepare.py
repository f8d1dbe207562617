"""`stfrue prepare`."""

import shutil
import tracemalloc

import numpy as np
import pytest
import SimpleITK as sitk

import opentps_stfrue as stfrue
from opentps_stfrue.datasets.dataset import open_dataset
from opentps_stfrue.datasets.split import read_split
from opentps_stfrue.imaging.grid import create_image_like, get_array_view, resample_image
from opentps_stfrue.workflow.research.prepare import write_split
from tests.builders.cohort import PATIENTS, copy_patients
from tests.builders.images import get_voxel_coordinates


def transform_file(path, transform):
    sitk.WriteImage(transform(sitk.ReadImage(path, sitk.sitkFloat32)), path)


def insert_nan(image):
    return create_image_like(np.where(get_voxel_coordinates(image)[0] > 50, np.nan, get_array_view(image)), image)


def rotate_image(image):
    return resample_image(image, image, -1000, sitk.Euler3DTransform((0, 0, 0), 0, 0, 2.0))


def copy_true_ct_to_planning_ct(directory):
    shutil.copy(directory / "ct.nii.gz", directory / "pct.nii.gz")
    (directory / "scan.toml").unlink()


def test_prepare_stores_the_arrays_that_the_image_files_give(cohort, prepared_cohort):
    image_dataset = open_dataset(cohort)
    prepared_dataset = open_dataset(prepared_cohort)
    assert prepared_dataset.entries == image_dataset.entries
    np.testing.assert_array_equal(
        prepared_dataset.load_sample(prepared_dataset.entries[3]).stack,
        image_dataset.load_sample(image_dataset.entries[3], with_guide=True).stack,
    )


def test_prepare_peak_memory_does_not_grow_with_patient_count(cohort, tmp_path):
    peak_bytes = {}
    for count in (2, 8):
        dataset = copy_patients(cohort, PATIENTS[:count], tmp_path / f"dataset-{count}", excluded_files=["pct.*"])
        tracemalloc.start()
        try:
            stfrue.prepare(dataset, out=tmp_path / f"prepared-{count}")
            peak_bytes[count] = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak_bytes[8] < 1.25 * peak_bytes[2]


@pytest.mark.parametrize(
    ("corrupt_patient", "expected_message"),
    [
        (lambda path: (path / "ct.nii.gz").unlink(), "p00: the scan has no ct"),
        (lambda path: (path / "cbct.nii.gz").unlink(), "p00: the scan has no cbct"),
        (lambda path: shutil.copy(path / "ct.nii.gz", path / "CT.nii"), "p00: both"),
        (lambda path: transform_file(path / "cbct.nii.gz", insert_nan), "p00/cbct.nii.gz: some voxels are NaN"),
        (lambda path: transform_file(path / "cbct.nii.gz", rotate_image), "p00/cbct.nii.gz: .*not show the anatomy"),
        (lambda path: transform_file(path / "ct.nii.gz", lambda ct: ct + 1000), "p00/ct.nii.gz: .*not HU"),
        (lambda path: sitk.WriteImage(sitk.Image(9, 9, 9, sitk.sitkUInt8), path / "mask.mha"), "p00/mask.mha: .*grid"),
        (lambda path: (path / "mask.mha").symlink_to("missing"), "p00/mask.mha: cannot be read"),
        (copy_true_ct_to_planning_ct, "p00/pct.nii.gz: .*would leak"),
    ],
)
def test_prepare_invalid_patient_raises_and_leaves_no_output(cohort, tmp_path, corrupt_patient, expected_message):
    dataset = copy_patients(cohort, ["p00"], tmp_path / "dataset")
    corrupt_patient(dataset / "p00")
    with pytest.raises(stfrue.InputError, match=expected_message):
        stfrue.prepare(dataset, out=tmp_path / "out")
    assert list(tmp_path.iterdir()) == [dataset]


def test_prepare_patient_under_two_names_raises_and_removes_cached_scans(cohort, tmp_path):
    dataset = copy_patients(cohort, ["p00"], tmp_path / "dataset")
    shutil.copytree(dataset / "p00", dataset / "twin")
    with pytest.raises(stfrue.InputError, match="p00 and twin have the same CT"):
        stfrue.prepare(dataset, out=tmp_path / "out")
    assert list(tmp_path.iterdir()) == [dataset]


def test_write_split_formula_name_is_escaped_and_reads_back(tmp_path):
    path = tmp_path / "split.csv"
    write_split({"=1+1": "train"}, path)
    assert "'=1+1" in path.read_text()
    assert read_split(path, ["=1+1"]) == {"=1+1": "train"}
