"""The GUI's tasks, run in this process, also on patients that came through OpenTPS's own DICOM import."""

import json
import pickle
from dataclasses import replace
from threading import Event
from unittest import mock

import numpy as np
import pytest
import SimpleITK as sitk
from opentps.core.data import PatientList
from opentps.core.data.images import CTImage
from opentps.core.io import dataLoader
from opentps.core.io.dicomIO import readDicomCT

import opentps_stfrue as stfrue
from opentps_stfrue.dicom.readers.ct_series import read_scan, validate_image_headers
from opentps_stfrue.results.dicom_export import save_result
from opentps_stfrue.results.loading import load_check
from opentps_stfrue.settings.flags import format_flags
from opentps_stfrue.settings.options import AlignmentOptions, InputSources, MachineOptions, SynthesisOptions
from opentps_stfrue.workflow.demo_patient import DemoPatient
from opentps_stfrue.workflow.gui_session import patient_data
from opentps_stfrue.workflow.gui_session.execution import create_task_job
from opentps_stfrue.workflow.gui_session.results import list_structure_metrics
from opentps_stfrue.workflow.gui_session.selection import FormSelection, GuiTask
from tests.builders.dicom_export import PATIENT_ATTRIBUTES, read_first_dataset, write_export
from tests.builders.dicom_files import FRAME, create_circle, create_override_attributes
from tests.builders.images import read_uncompressed_bytes
from tests.builders.opentps_patients import create_scan_pair, write_couch_rotation_export
from tests.builders.plans import create_spot_plan
from tests.command_outputs import STORED
from tests.programs import format_cli_options, run_cli


def run_task(task, selection, output_directory):
    """Run a job in this process, but pickle it and its output as a subprocess does."""
    job = pickle.loads(pickle.dumps(create_task_job(task, selection, output_directory)))
    return pickle.loads(pickle.dumps(job.run()))


@pytest.fixture(autouse=True)
def patch_dicom_readers():
    """Patch OpenTPS's readers as the panel does, for one test."""
    with mock.patch.multiple(dataLoader, readDicomCT=None, readDicomStruct=None, readDicomPlan=None):
        patient_data.patch_opentps_dicom_readers.__wrapped__()  # The function itself runs once in a process.
        yield


def import_patient(*paths):
    """Load DICOM files as OpenTPS's Load data button does."""
    patients = PatientList()
    dataLoader.loadData(patients, list(map(str, paths)))
    (patient,) = patients.patients
    return patient


def test_demo_task_gives_a_complete_selection(small_patient, select_suggested_inputs, tmp_path, monkeypatch):
    paths = DemoPatient(**{role: small_patient[role] for role in ("cbct", "pct", "plan", "structures")})
    monkeypatch.setattr("opentps_stfrue.workflow.demo_patient.write_demo_patient", lambda *_, **__: paths)
    output = run_task(GuiTask.DEMO, FormSelection(), tmp_path)
    inputs = select_suggested_inputs(patient_data.create_opentps_patient("Demo", output.patient_data)).inputs
    assert (inputs.pct.name, inputs.cbct.name, inputs.plan.name) == ("Planning CT", "Simulated CBCT", "Demo plan")
    assert inputs.structures == "All masks"
    assert output.settings == {"aligned": True, "beam_model": "generic", "scanner": "generic"}


def test_generate_task_follows_the_alignment_and_the_model(demo_selection, tmp_path):
    bundle = STORED / "bundle-5"
    selections = {
        "aligned": demo_selection,
        "registered": replace(demo_selection, alignment=AlignmentOptions()),
        "bundle": replace(demo_selection, synthesis=SynthesisOptions(model=bundle)),
    }
    outputs = {name: run_task(GuiTask.GENERATE, selection, tmp_path / name) for name, selection in selections.items()}
    assert len({output.checksum for output in outputs.values()}) == 3
    expected_sha256 = json.loads((bundle / "bundle.json").read_text())["weights_sha256"]
    assert stfrue.load_result(tmp_path / "bundle").summary.model.weights_sha256 == expected_sha256


def test_check_task_with_couch_rotation_gives_the_command_line_results(select_suggested_inputs, tmp_path):
    paths = write_couch_rotation_export(tmp_path)
    selection = select_suggested_inputs(import_patient(*paths.values()))
    gui_directory = tmp_path / "gui"
    cli_directory = tmp_path / "cli"
    run_task(GuiTask.CHECK, selection, gui_directory)
    options = paths | {"beam_model": "generic", "scanner": "generic", "engine": "fast", "out": cli_directory}
    run_cli("check", *format_cli_options(options)).check_returncode()

    names = sorted(path.relative_to(gui_directory) for path in gui_directory.rglob("*.*"))
    assert names == sorted(path.relative_to(cli_directory) for path in cli_directory.rglob("*.*"))
    for name in names:
        if name.suffix in (".gz", ".csv"):
            assert read_uncompressed_bytes(gui_directory / name) == read_uncompressed_bytes(cli_directory / name), name
    assert [target.structure for target in load_check(gui_directory).summary.targets] == ["Boost"]  # By its ROI type.


def test_check_task_with_prone_patient_and_override_is_saved_as_dicom(select_suggested_inputs, tmp_path):
    planning_ct, cbct = create_scan_pair("RAS", weight_loss_mm=0)
    paths = write_export(
        tmp_path / "export",
        planning_ct,
        cbct,
        create_spot_plan(120, 90, 30, frame_of_reference_uid=FRAME, position="HFP"),
        {"Gas": [create_circle(9, z) for z in (-2, 2)]},
        {"Gas": create_override_attributes(REL_MASS_DENSITY=1)},
        PatientPosition="HFP",
    )
    patient = import_patient(*(paths[role] for role in ("pct", "cbct", "plan", "structures")))
    alignment = AlignmentOptions(couch_shift="0, 0, 1")
    selection = select_suggested_inputs(patient, alignment=alignment, overrides_text="gas=planning")
    expected_hu = sitk.GetArrayFromImage(sitk.DICOMOrient(planning_ct, "LPS")).T
    np.testing.assert_array_equal(selection.inputs.pct.imageArray, expected_hu)
    beam = patient.plans[0].beams[0]
    assert (beam.gantryAngle, beam.couchAngle) == (270, 330)  # OpenTPS shows the equivalent supine beam.

    synthesis = run_task(GuiTask.CHECK, selection, tmp_path / "result").synthesis
    saved = tmp_path / "saved"
    save_result(synthesis.result_directory, saved, synthesis.study_context, lambda *_: None, Event())

    record = json.loads((saved / "result.json").read_text())
    assert [(override["structure"], override["applied_to"]) for override in record["overrides"]] == [
        ("Gas", "planning")
    ]
    assert (record["beams"][0]["gantry_deg"], record["alignment"]["applied"]["shift_mm"]) == (90, [0, -1, 0])
    np.testing.assert_array_equal(
        stfrue.read_ct(saved / "dicom" / "sct").imageArray, synthesis.images["sct"].imageArray
    )
    dose = read_first_dataset(saved / "dicom" / "dose_sct.dcm")
    assert {keyword: str(dose[keyword].value) for keyword in PATIENT_ATTRIBUTES} == PATIENT_ATTRIBUTES
    plan_uid = read_first_dataset(paths["plan"]).SOPInstanceUID
    assert dose.ReferencedRTPlanSequence[0].ReferencedSOPInstanceUID == plan_uid


def test_request_of_imported_pancreas_holds_the_command_line_scans(shared_data):
    directories = {"pct": shared_data("pancreas") / "planning-ct", "cbct": shared_data("pancreas") / "cbct"}
    patient = import_patient(*directories.values())
    images = {image.seriesInstanceUID: image for image in patient.getPatientDataOfType(CTImage)}
    inputs = {role: images[read_first_dataset(path).SeriesInstanceUID] for role, path in directories.items()}
    request = FormSelection(patient, InputSources(**inputs)).build_request(GuiTask.GENERATE)
    for role, directory in directories.items():
        scan = getattr(request.inputs, role)
        expected = read_scan(validate_image_headers(directory))
        np.testing.assert_array_equal(
            sitk.GetArrayViewFromImage(scan.image), sitk.GetArrayViewFromImage(expected.image)
        )
        assert scan.image.IsSameImageGeometryAs(expected.image)
        assert (scan.frame_uid, scan.patient_id) == (expected.frame_uid, expected.patient_id)


@pytest.mark.parametrize("orientation", ["RPI", "RAS"], ids=["feet first", "prone"])
def test_task_refuses_mirrored_scan_imported_before_the_panel(select_suggested_inputs, tmp_path, orientation):
    dataLoader.readDicomCT = readDicomCT
    selection = select_suggested_inputs(import_patient(*write_couch_rotation_export(tmp_path, orientation).values()))
    with pytest.raises(stfrue.InputError, match="OpenTPS's reader misplaces"):
        run_task(GuiTask.CHECK, selection, tmp_path / "result")
    copies = InputSources(pct=selection.inputs.pct.copy(), cbct=selection.inputs.cbct.copy())
    selection.patient.appendPatientDataList([copies.pct, copies.cbct])
    with pytest.raises(stfrue.InputError, match="states no orientation"):
        run_task(GuiTask.GENERATE, replace(selection, inputs=copies), tmp_path / "result")


def test_preview_task_refuses_cbct_that_the_import_gave_to_another_patient(select_suggested_inputs, tmp_path):
    patient = import_patient(*write_couch_rotation_export(tmp_path, PatientID="2").values())  # OpenTPS merges the two.
    with pytest.raises(stfrue.InputError, match="Patient ID"):
        run_task(GuiTask.PREVIEW, select_suggested_inputs(patient), tmp_path / "result")


def test_check_task_with_invalid_beam_model_raises_the_command_line_message(demo_selection, small_patient, tmp_path):
    beam_model = tmp_path / "bdl.txt"
    beam_model.write_text("<b>no beam model</b>")
    selection = replace(demo_selection, machine=MachineOptions(beam_model=beam_model, scanner="generic"))
    with pytest.raises(stfrue.InputError) as error_info:
        run_task(GuiTask.CHECK, selection, tmp_path / "result")
    process = run_cli("check", *format_cli_options(small_patient | {"beam_model": beam_model, "out": tmp_path / "out"}))
    assert process.stderr == f"Error: {format_flags(str(error_info.value))}\n"


def test_list_structure_metrics_gives_the_metrics_and_verdicts_of_the_check(check_result, check_directory):
    result = load_check(check_directory)
    rows = [row for name in result.summary.structures for row in list_structure_metrics(result, name)]
    assert [((row.structure, row.metric), row.verdict) for row in rows] == list(
        check_result.answer.metric_verdicts.items()
    )
