"""`stfrue simulate`."""

import tomllib

import pytest
import SimpleITK as sitk

import opentps_stfrue as stfrue
from opentps_stfrue.datasets.dataset import open_dataset
from opentps_stfrue.simulation.phantom import create_neck_phantom
from tests.builders.cohort import create_short_neck
from tests.builders.dicom_files import write_series
from tests.programs import run_cli


def measure_neck_width_mm(path):
    """Return the width of the body in the central slice, above the couch."""
    image = sitk.ReadImage(path)
    hu = sitk.GetArrayFromImage(image)
    body = hu[len(hu) // 2, :-7] > -500
    return image.GetSpacing()[0] * body.sum(axis=1).max()


def write_ct_pair(directory, patient_id):
    """Write two different CTs that have the same Patient ID."""
    return [
        write_series(create_short_neck(fat_loss_mm), directory / f"{patient_id}-{index}", PatientID=patient_id)
        for index, fat_loss_mm in enumerate((0, 5))
    ]


def load_fingerprints(dataset):
    return [set(sample.metadata.fingerprints) for _, sample in open_dataset(dataset).iterate_samples()]


def test_simulate_command_records_scanner_and_weight_loss_of_each_scan(tmp_path):
    sitk.WriteImage(create_neck_phantom(4.0, fat_loss_mm=3)[0][:, :, 12:20], tmp_path / "p05.nii.gz")
    process = run_cli("simulate", tmp_path / "p05.nii.gz", "--scans", 3, "--out", tmp_path / "out")
    assert process.returncode == 0, process.stderr
    assert open_dataset(tmp_path / "out").patients == ["p05"]
    scan_directories = sorted((tmp_path / "out" / "p05").iterdir())
    assert len(scan_directories) == 3
    for directory in scan_directories:
        sidecar = tomllib.loads((directory / "scan.toml").read_text())
        assert "simulator" in sidecar["scanner"]
        assert sidecar["simulated"]
        width_loss_mm = measure_neck_width_mm(directory / "pct.nii.gz") - measure_neck_width_mm(directory / "ct.nii.gz")
        assert width_loss_mm / 2 == pytest.approx(sidecar["settings"]["lost_mm"], abs=4.5)


def test_simulate_repeated_patient_id_raises(tmp_path):
    with pytest.raises(stfrue.InputError, match=r"A7-1: .*Patient ID"):
        stfrue.simulate(write_ct_pair(tmp_path, "A7"), out=tmp_path / "out")


def test_simulate_placeholder_patient_id_gives_separate_patients(tmp_path):
    dataset = stfrue.simulate(write_ct_pair(tmp_path, "ANONYMOUS"), out=tmp_path / "out").folder
    assert len(load_fingerprints(dataset)) == 2


def test_simulate_keeps_fingerprint_of_patient_id(tmp_path):
    datasets = [stfrue.simulate([ct], out=f"{ct}-out").folder for ct in write_ct_pair(tmp_path, "A7")]
    (first_fingerprints,), (second_fingerprints,) = map(load_fingerprints, datasets)
    assert first_fingerprints & second_fingerprints
