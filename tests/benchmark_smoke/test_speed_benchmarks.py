"""Smoke runs of the speed benchmark, on the demo patient in 6 mm voxels. No time is asserted."""

import json
import sys

import numpy as np
import pytest

from benchmarks.measure import run_benchmarks
from benchmarks.speed import features, growth, stock
from benchmarks.speed.patients import PatientFiles
from opentps_stfrue.dicom.readers.ct_series import read_scan
from opentps_stfrue.dicom.readers.rt_ion_plan import read_plan
from opentps_stfrue.dicom.readers.rt_structure_set import read_structure_set
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.imaging.image_io import read_image
from tests.builders.dicom_files import create_circle, write_rtstruct, write_series
from tests.builders.images import create_centred_image, read_uncompressed_bytes


def test_run_benchmarks_second_run_prints_the_stored_figures(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["speed", "start", "--small", "--work", str(tmp_path)])
    for measure in (features.measure_start, None):
        run_benchmarks("", {"start": measure})
        stored_figures = (tmp_path / "start-small" / "figures.json").read_text()
        assert stored_figures in capsys.readouterr().out
    assert json.loads(stored_figures).keys() == {"help_s", "check_help_s", "missing_file_s"}


def test_features_dose_through_cli_and_python_is_equal(small_patient, tmp_path):
    patient = PatientFiles(**small_patient)
    figures = features.measure_clinical(patient, tmp_path, {"dose": features.create_clinical_calls(patient)["dose"]})
    assert all(cost["peak_gb"] > 0 for cost in figures["dose"].values())
    cli_dose, python_dose = (tmp_path / name / "dose.nii.gz" for name in ("dose-cli", "dose-python"))
    assert read_uncompressed_bytes(cli_dose) == read_uncompressed_bytes(python_dose)


def test_stock_assembly_gives_the_prescription(small_patient, tmp_path):
    figures = stock.measure_steps(PatientFiles(**small_patient), tmp_path, True, 10_000)
    dose_steps = [f"dose_{role}" for role in ("planning", "sct", "lower", "upper")]
    assert list(figures["steps_s"]) == ["masks", "network", *dose_steps, "gamma"]
    assert json.loads((tmp_path / "steps.json").read_text()) == figures["steps_s"]
    target = get_array_view(read_image(small_patient["structures"] / "CTV.nii.gz").image).T > 0
    assert 1.1 * np.load(tmp_path / "planning.npy")[target].mean() == pytest.approx(60, rel=0.05)


def test_growth_inputs_have_ten_times_the_slices_spots_and_structures(small_patient, tmp_path):
    (tmp_path / "long").mkdir()
    series = write_series(create_centred_image(np.zeros((3, 4, 5))), tmp_path / "ct")
    growth.multiply_slices([series], tmp_path / "long", 10)
    assert read_scan(tmp_path / "long").image.GetDepth() == 30

    growth.multiply_spots(small_patient["plan"], tmp_path / "plan.dcm", 10)
    plan = read_plan(small_patient["plan"])
    large_plan = read_plan(tmp_path / "plan.dcm")
    assert large_plan.spot_count == 10 * plan.spot_count
    assert large_plan.mu.sum() == pytest.approx(plan.mu.sum(), rel=1e-5)

    structures = write_rtstruct(tmp_path / "rs.dcm", {"a": [create_circle(5, 1)]})
    growth.multiply_structures(structures, tmp_path / "more.dcm", 10)
    rois = read_structure_set(tmp_path / "more.dcm").rois
    assert len({roi.name for roi in rois}) == sum(len(roi.geometry) for roi in rois) == 10
