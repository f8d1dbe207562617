"""From a clinic's export, with the manual's site file and command, back to DICOM. The patient lies feet first."""

import contextlib
import hashlib
import json
import re
import shlex
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from opentps.core.io.dicomIO import readDicomCT, readDicomDose

import opentps_stfrue as stfrue
from opentps_stfrue.dicom.readers.rt_ion_plan import read_plan
from opentps_stfrue.dicom.writers.study_context import DicomStudyContext
from opentps_stfrue.imaging.grid import get_array_view, reorient_image
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.opentps_adapter.images import to_sitk_image
from opentps_stfrue.results.dicom_series import write_result_ct, write_result_dose
from tests.builders.dicom_export import create_references, read_first_dataset, write_export
from tests.builders.dicom_files import FRAME, create_circle, create_override_attributes, create_rectangle, write_rtdose
from tests.builders.images import create_centred_image, read_uncompressed_bytes
from tests.manual import read_snippets, write_site
from tests.programs import run_cli, run_dciodvfy
from tests.public_data import ROOT

UNSAFE_NAMES = ["<script>x</script>", "=1+1", "../x"]
CT_NAMES = ("sct", "lower", "upper")
SLICE_POSITIONS_MM = range(-53, 56, 6)


def hash_files(directory):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in directory.rglob("*") if path.is_file()}


def write_feet_first_export(directory, patient, planning_dose):
    """Write `patient` as DICOM, with a displaced CBCT, its registration, a couch and further density overrides."""
    planning_ct = sitk.DICOMOrient(sitk.ReadImage(patient["pct"], sitk.sitkFloat32), "RPI")
    cbct = sitk.Maximum(sitk.DICOMOrient(sitk.ReadImage(patient["cbct"], sitk.sitkFloat32), "RPI"), -1024)
    cbct.SetOrigin(np.add(cbct.GetOrigin(), (0, 30, 400)).tolist())
    cbct_to_planning = np.array([[1, 0, 0, 0], [0, 1, 0, -30], [0, 0, 1, -400], [0, 0, 0, 1]])
    plan = read_plan(patient["plan"])
    plan = replace(
        plan, beams=tuple(beam.convert_to_position("FFS") for beam in plan.beams), frame_of_reference_uid=FRAME
    )
    structures = {
        name: [create_circle(4, z, (-30, 10 * index)) for z in (1, 7)]
        for index, name in enumerate([*UNSAFE_NAMES, "Bowel gas"])
    }
    structures["Couch"] = [create_rectangle((-150, 150), (95, 115), z) for z in SLICE_POSITIONS_MM]
    observations = {name: create_override_attributes(REL_MASS_DENSITY=4.5) for name in UNSAFE_NAMES}
    observations["Bowel gas"] = create_override_attributes(REL_ELEC_DENSITY=1)
    observations["Couch"] = create_override_attributes("SUPPORT", REL_ELEC_DENSITY=0.2)
    paths = write_export(
        directory, planning_ct, cbct, plan, structures, observations, cbct_to_planning, PatientPosition="FFS"
    )
    write_rtdose(paths["dose"], planning_dose, ReferencedRTPlanSequence=create_references(paths["plan"]))
    return paths


@pytest.fixture(scope="module")
def clinic_check(small_patient, check_directory, tmp_path_factory):
    """The output `directory`, the `input_paths` and the terminal `output` of the manual's command."""
    patient_directory = tmp_path_factory.mktemp("clinic") / "MUELLER_Jo_31.12.1960"
    export_directory = patient_directory / "export"
    planning_dose = sitk.ReadImage(check_directory / "dose_planning.nii.gz")
    input_paths = write_feet_first_export(export_directory, small_patient, planning_dose)
    (site_text,) = read_snippets("docs/clinic.md", "toml")
    (command,) = read_snippets("docs/clinic.md", "sh")
    write_site(patient_directory, site_text.replace("5e6", "2.4e4"))
    assert command in (ROOT / "README.md").read_text().replace(".venv/bin/", "")
    arguments = [export_directory if word == "export" else word for word in shlex.split(command)[1:]]
    original_hashes = hash_files(export_directory)
    with contextlib.chdir(patient_directory):
        process = run_cli(*arguments)
    assert process.returncode == 0, process.stderr
    assert hash_files(export_directory) == original_hashes
    return SimpleNamespace(
        directory=patient_directory / "result", input_paths=input_paths, output=process.stdout + process.stderr
    )


def read_with_both_readers(path):
    """Return a CT series or an RT Dose as read by SimpleITK and by OpenTPS."""
    if path.is_dir():
        file_names = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path))
        return sitk.ReadImage(file_names), to_sitk_image(readDicomCT(list(file_names)))
    unscaled_dose = sitk.ReadImage(path, sitk.sitkFloat32)  # SimpleITK does not apply DoseGridScaling.
    return unscaled_dose * float(read_first_dataset(path).DoseGridScaling), to_sitk_image(readDicomDose(str(path)))


def test_check_export_prints_selection_and_matches_head_first_check(clinic_check, check_result):
    record = json.loads((clinic_check.directory / "result.json").read_text())
    assert re.search(r'Planning CT +"Neck 2 mm", 19 slices, 2026-01-05\n', clinic_check.output)
    assert list(record["chosen"]) == ["pct", "structures", "plan", "planned_dose", "cbct", "reg"]
    assert (record["alignment"]["source"], record["dose"]["positions"]) == ("treatment match", ["FFS"])
    assert record["dose"]["cross_check"]["deviation"] == pytest.approx(0, abs=0.03)
    expected_changes_mm = [beam.wet_change_mm for beam in check_result.beams]
    np.testing.assert_allclose([beam["wet_change_mm"] for beam in record["beams"]], expected_changes_mm, atol=0.5)
    scopes = {override["structure"]: override["applied_to"] for override in record["overrides"]}
    assert scopes == dict.fromkeys([*UNSAFE_NAMES, "Couch"], "all") | {"Bowel gas": "planning"}


def test_find_inputs_ignores_dicom_written_by_check(clinic_check):
    record = json.loads((clinic_check.directory / "result.json").read_text())
    assert stfrue.find_inputs(clinic_check.directory.parent).chosen == record["chosen"]


def test_check_export_report_escapes_overrides_and_omits_patient_identity(clinic_check):
    page = (clinic_check.directory / "report.html").read_text()
    override_table = page[page.index('id="overrides"') : page.index('id="table"')]
    assert all(text in override_table for text in ("&lt;script&gt;", "=1+1", "Couch", "the planning CT only"))
    assert "<script" not in page
    assert "The scanner table ends at 1565 HU" in page
    text = clinic_check.output + re.sub(r"base64,\S+", "", page) + (clinic_check.directory / "result.json").read_text()
    assert not re.search(r"(?i)m(ü|ue|\\u00fc)ller|31\.12\.1960|19601231", text)


def test_check_export_dicom_is_valid_and_in_planning_study(clinic_check):
    dicom_directory = clinic_check.directory / "dicom"
    paths = sorted(dicom_directory.rglob("*.dcm"))
    datasets = [pydicom.dcmread(path, stop_before_pixels=True) for path in paths]
    planning_dataset = read_first_dataset(clinic_check.input_paths["pct"])
    assert len(paths) == len({dataset.SOPInstanceUID for dataset in datasets}) == 3 * len(SLICE_POSITIONS_MM) + 4
    assert len({dataset.SeriesInstanceUID for dataset in [planning_dataset, *datasets]}) == 1 + 3 + 4
    for keyword in ("PatientName", "PatientID", "PatientBirthDate", "StudyInstanceUID", "FrameOfReferenceUID"):
        assert {str(dataset[keyword].value) for dataset in datasets} == {str(planning_dataset[keyword].value)}
    assert all(dataset.SeriesDescription.endswith("NOT FOR TREATMENT") for dataset in datasets)
    prefixes = {name: read_first_dataset(dicom_directory / name).SeriesDescription[:11] for name in CT_NAMES}
    assert prefixes == {"sct": "SYNTHETIC C", "lower": "LOWER BOUND", "upper": "UPPER BOUND"}
    plan_uid = read_first_dataset(clinic_check.input_paths["plan"]).SOPInstanceUID
    assert datasets[0].ReferencedRTPlanSequence[0].ReferencedSOPInstanceUID == plan_uid
    for path in [*paths[:4], *paths[4::10]]:
        output, errors = run_dciodvfy(path)
        assert errors == []
        assert ("RTDose" if "dose" in path.name else "CTImage") in output


@pytest.mark.parametrize("name", [*CT_NAMES, "dose_planning", "dose_sct", "dose_lower", "dose_upper"])
def test_check_export_dicom_equals_nifti_in_simpleitk_and_opentps(clinic_check, name):
    is_ct = name in CT_NAMES
    expected = reorient_image(sitk.ReadImage(clinic_check.directory / f"{name}.nii.gz"))
    for image in read_with_both_readers(clinic_check.directory / "dicom" / (name if is_ct else f"{name}.dcm")):
        assert image.IsSameImageGeometryAs(expected, 1e-4)
        np.testing.assert_allclose(get_array_view(image), get_array_view(expected), atol=0 if is_ct else 1e-3)


@pytest.mark.parametrize(
    "tags",
    [{}, {"StudyInstanceUID": "1.2.3", "StudyDate": "2026.01.05", "PatientBirthDate": "unknown", "PatientSex": "male"}],
    ids=["missing", "invalid"],
)
def test_write_result_missing_or_invalid_ct_attributes_give_valid_dicom(tmp_path, tags):
    source_image = create_centred_image(np.random.default_rng(0).integers(0, 9000, (3, 4, 5)), (0.9765625, 1 / 3, 2.5))
    context = DicomStudyContext.from_planning_ct(Scan(source_image, "ct", tags=tags))
    write_result_ct("sct", source_image - 1000, context, tmp_path / "ct")
    write_result_dose("sct", source_image, context, tmp_path / "dose", engine="mcsquare")
    for path, expected in ((tmp_path / "ct", source_image - 1000), (tmp_path / "dose", source_image)):
        assert run_dciodvfy(min(path.iterdir()) if path.is_dir() else path)[1] == []
        for image in read_with_both_readers(path):
            assert image.IsSameImageGeometryAs(source_image, 1e-4)
            np.testing.assert_allclose(get_array_view(image), get_array_view(expected), atol=0.1)


def test_synthesize_export_with_show_patient_records_identity(clinic_check, tmp_path):
    export_directory = clinic_check.input_paths["plan"].parent
    output_directory = tmp_path / "out"
    process = run_cli("synthesize", export_directory, "--dicom", "--show-patient", "--out", output_directory)
    assert process.returncode == 0, process.stderr
    record = json.loads((output_directory / "result.json").read_text())
    assert record["patient"] == {"name": "Müller^Jo", "id": "1", "birth_date": "19601231"}
    assert record["inputs"]["pct"].startswith(str(export_directory))
    assert sorted(path.name for path in (output_directory / "dicom").iterdir()) == sorted(CT_NAMES)
    expected_sct = read_uncompressed_bytes(clinic_check.directory / "sct.nii.gz")
    assert read_uncompressed_bytes(output_directory / "sct.nii.gz") == expected_sct
