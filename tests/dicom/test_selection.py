"""Selecting the inputs of a check from an export with other objects in it."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from pydicom import uid

from opentps_stfrue.errors import InputError
from opentps_stfrue.pipeline.inputs.alignment_source import get_alignment_roles
from opentps_stfrue.pipeline.inputs.discovery import gather_inputs
from opentps_stfrue.settings.options import AlignmentOptions
from opentps_stfrue.workflow.find_inputs import find_inputs
from tests.builders.dicom_export import (
    PATIENT_ATTRIBUTES,
    create_references,
    edit_dicom_file,
    read_first_dataset,
    set_referenced_series,
    write_export,
)
from tests.builders.dicom_files import (
    FRAME,
    OTHER_FRAME,
    create_circle,
    create_dataset,
    write_dataset,
    write_reg,
    write_rtstruct,
    write_series,
)
from tests.builders.images import create_centred_image

IMAGE = create_centred_image(np.random.default_rng(0).integers(-1000, 1000, (4, 6, 6)))


@pytest.fixture
def export_paths(tmp_path):
    return write_export(tmp_path, IMAGE, IMAGE)


def find_input_paths(directory, **options):
    inputs = find_inputs(directory, **options)
    scans = {role: getattr(inputs, role).planes[0][0].path.parent for role in ("pct", "cbct")}
    dose = inputs.planned_dose and inputs.planned_dose.paths[0]
    return scans | {
        "plan": Path(inputs.plan.source),
        "structures": inputs.structures,
        "dose": dose,
        "reg": inputs.reg,
    }


def list_offered_options(directory, **options):
    """Return the options that the error of an ambiguous selection lists, as keyword arguments."""
    with pytest.raises(InputError) as error_info:
        find_inputs(directory, **options)
    assert "Müller" not in str(error_info.value)
    return [{name: value} for name, value in re.findall(r"\n  `(\w+)=(\S+)`", str(error_info.value))]


@pytest.mark.parametrize("image_attributes", [{}, {"Rows": 0, "Columns": 0}, {"Rows": 4, "NumberOfFrames": 3}])
def test_find_inputs_dose_without_grid_is_skipped_unless_specified(tmp_path, image_attributes):
    paths = write_export(tmp_path, IMAGE, IMAGE)
    dvh_path = write_dataset(
        tmp_path / "dvh.dcm",
        uid.RTDoseStorage,
        FrameOfReferenceUID=FRAME,
        DoseUnits="GY",
        DoseType="EFFECTIVE",
        DoseSummationType="PLAN",
        DVHSequence=[create_dataset(DVHType="CUMULATIVE")],
        ReferencedRTPlanSequence=create_references(paths["plan"]),
        PatientID=read_first_dataset(paths["plan"]).PatientID,
        **image_attributes,
    )
    assert find_inputs(tmp_path).planned_dose.paths == (paths["dose"],)
    paths["dose"].unlink()
    assert find_inputs(tmp_path).planned_dose is None
    with pytest.raises(InputError, match=r"dvh\.dcm: .*no 3D dose grid"):
        find_inputs(tmp_path, planned_dose=dvh_path)


def test_find_inputs_references_select_among_other_objects(export_paths, tmp_path):
    write_series(IMAGE, tmp_path / "contrast", SeriesDate="20260105")
    write_series(IMAGE, tmp_path / "diagnostic", "1.2.3.7", SeriesDate="20251101")
    write_reg(tmp_path / "diagnostic" / "reg", FRAME, "1.2.3.7", np.eye(4))
    write_series(IMAGE, tmp_path / "other patient", "1.2.3.8", PatientID="2", SeriesDescription="CBCT")
    write_series(
        IMAGE,
        tmp_path / "plugin output",
        Manufacturer="opentps-stfrue",
        SeriesDescription="SYNTHETIC from a CBCT",
    )
    edit_dicom_file(export_paths["dose"], tmp_path / "plugin output" / "dose", Manufacturer="opentps-stfrue")
    edit_dicom_file(export_paths["structures"], tmp_path / "older structures")
    verification_plan = edit_dicom_file(export_paths["plan"], tmp_path / "qa", PlanIntent="VERIFICATION")
    edit_dicom_file(
        export_paths["dose"], tmp_path / "qa dose", ReferencedRTPlanSequence=create_references(verification_plan)
    )
    edit_dicom_file(export_paths["dose"], tmp_path / "physical", DoseType="PHYSICAL")
    write_dataset(tmp_path / "photons", uid.RTPlanStorage)
    write_dataset(tmp_path / "private", "1.2.840.113619.4.26")
    (tmp_path / "projections.raw").write_bytes(b"\2\0" * 99)
    write_series(IMAGE, tmp_path / "last course", "1.2.3.6", SeriesDescription="CBCT", SeriesDate="2025.03.01")
    shutil.copy(export_paths["plan"], tmp_path / "z copy")
    assert find_input_paths(tmp_path) == export_paths
    inputs = find_inputs(tmp_path)
    assert (inputs.chosen["cbct"], inputs.warnings) == ('"kV CBCT", 4 slices, 2026-01-20', ())


@pytest.mark.parametrize("role", ["plan", "dose", "reg", "cbct"])
def test_find_inputs_ambiguous_role_lists_option_for_each_candidate(export_paths, tmp_path, role):
    shift_matrix = np.eye(4) + np.eye(4, k=3)
    second_candidate = {
        "cbct": lambda: write_series(
            IMAGE, tmp_path / "x", OTHER_FRAME, SeriesDescription="CBCT Müller", **PATIENT_ATTRIBUTES
        ),
        "reg": lambda: write_reg(tmp_path / "x", FRAME, OTHER_FRAME, shift_matrix),
    }.get(role, lambda: edit_dicom_file(export_paths[role], tmp_path / "x"))()
    offered_options = list_offered_options(tmp_path)
    assert {find_input_paths(tmp_path, **option)[role] for option in offered_options} == {
        export_paths[role],
        second_candidate,
    }
    assert find_input_paths(tmp_path, **dict.fromkeys(offered_options[0], second_candidate))[role] == second_candidate


def test_find_inputs_reused_frame_selects_registration_by_images(export_paths, tmp_path):
    second_cbct = write_series(IMAGE, tmp_path / "day 2", OTHER_FRAME, SeriesDescription="CBCT")
    registration_by_scan = {
        export_paths["cbct"]: export_paths["reg"],
        second_cbct: write_reg(tmp_path / "x", FRAME, OTHER_FRAME, np.eye(4)),
    }
    for scan, registration in registration_by_scan.items():
        items = read_first_dataset(registration).RegistrationSequence
        items[1].ReferencedImageSequence = create_references(scan)
        edit_dicom_file(registration, RegistrationSequence=items)
    assert {scan: find_input_paths(tmp_path, cbct=scan)["reg"] for scan in registration_by_scan} == registration_by_scan
    assert find_input_paths(tmp_path, cbct=second_cbct, reg="none", planned_dose="None")["reg"] is None


def test_find_inputs_planning_session_scan_is_not_selected_as_cbct(export_paths, tmp_path):
    shutil.rmtree(export_paths["cbct"])
    with pytest.raises(InputError, match="holds no CBCT"):
        find_inputs(tmp_path)
    phase = write_series(IMAGE, tmp_path / "phase", SeriesDate="20260105")
    assert list_offered_options(tmp_path) == [{"cbct": read_first_dataset(phase).SeriesInstanceUID}]
    later_scan = write_series(IMAGE, tmp_path / "later", SeriesDate="20260201")
    assert find_input_paths(tmp_path)["cbct"] == later_scan
    assert "Nothing marks" in find_inputs(tmp_path).warnings[0]


def test_find_inputs_later_unmarked_scan_is_offered_with_cbct(export_paths, tmp_path):
    write_series(IMAGE, tmp_path / "later", "1.2.3.6", SeriesDate="20260201")
    assert len(list_offered_options(tmp_path)) == 2


def test_gather_inputs_found_inputs_with_option_raises(export_paths, tmp_path):
    inputs = find_inputs(tmp_path)
    with pytest.raises(InputError, match="`cbct` is specified, but"):
        gather_inputs(inputs, {"cbct": export_paths["pct"]}, ["cbct"])
    assert inputs.reg == export_paths["reg"]
    couch_shift_roles = get_alignment_roles(AlignmentOptions(couch_shift="1,2,3"))
    assert gather_inputs(inputs, {}, couch_shift_roles).reg is None


def test_find_inputs_missing_planning_ct_is_not_substituted(export_paths, tmp_path):
    shutil.rmtree(export_paths["pct"])
    phase = write_series(IMAGE, tmp_path / "phase")
    assert list_offered_options(tmp_path) == [{"pct": read_first_dataset(phase).SeriesInstanceUID}]


def test_find_inputs_differing_files_with_one_uid_requires_path(export_paths, tmp_path):
    edit_dicom_file(shutil.copy(export_paths["plan"], tmp_path / "x"), RTPlanLabel="boost")
    with pytest.raises(InputError, match="has the same UID, and differs"):
        find_inputs(tmp_path)
    assert find_input_paths(tmp_path, plan=tmp_path / "x")["plan"] == tmp_path / "x"


def test_find_inputs_cbct_structure_set_is_not_selected(export_paths, tmp_path):
    edit_dicom_file(export_paths["plan"], ReferencedStructureSetSequence=[])
    set_referenced_series(
        write_rtstruct(tmp_path / "daily structures", {"a": [create_circle(5, 0)]}), export_paths["cbct"]
    )
    assert find_input_paths(tmp_path) == export_paths


def test_find_inputs_eclipse_export_with_external_cbct_selects_inputs(shared_data, tmp_path):
    directory = shared_data("proton-head")
    inputs = find_inputs(directory, cbct=write_series(IMAGE, tmp_path))
    assert (len(inputs.pct.planes), inputs.plan.spot_count) == (177, 1907)
    assert [inputs.structures] == list(directory.glob("RS*"))
    assert "not the structures that the plan refers to" in inputs.warnings[0]


def test_find_inputs_real_cbct_in_planning_frame_is_distinguished(shared_data, export_paths):
    directory = shared_data("pancreas")
    plan = edit_dicom_file(
        export_paths["plan"], FrameOfReferenceUID=read_first_dataset(directory / "cbct").FrameOfReferenceUID
    )
    selected_paths = find_input_paths(directory, plan=plan)
    assert [selected_paths[role].name for role in ("pct", "cbct", "structures")] == [
        "planning-ct",
        "cbct",
        "planning-ct-structures.dcm",
    ]
