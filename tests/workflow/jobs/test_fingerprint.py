import shutil

import pytest

import opentps_stfrue as stfrue
from opentps_stfrue.settings.request import build_check_request
from opentps_stfrue.workflow.jobs.fingerprint import compute_job_fingerprint, list_input_files
from tests.command_outputs import INPUTS


def compute_export_fingerprint(directory, **options):
    export = directory / "export"
    inputs = stfrue.find_inputs(
        export, cbct=export / "cbct-2027-03-01.nii.gz", pct=export / "pct.nii.gz", structures=export / "structures"
    )
    request = build_check_request(folder=inputs, goals=directory / "goals.txt", **options)
    return compute_job_fingerprint(request)


@pytest.fixture
def input_directory(tmp_path):
    return shutil.copytree(INPUTS, tmp_path / "inputs")


def test_fingerprint_ignores_the_location_of_the_inputs(input_directory):
    assert compute_export_fingerprint(input_directory) == compute_export_fingerprint(INPUTS)


@pytest.mark.parametrize(
    "options", [{"seed": 1}, {"aligned": True}, {"contours": "fixed"}, {"overrides": {"Gas": "all"}}, {"dicom": True}]
)
def test_fingerprint_with_other_option_keeps_only_the_scan_digest(options):
    scan_digest, request_digest = compute_export_fingerprint(INPUTS).split("-")
    new_scan_digest, new_request_digest = compute_export_fingerprint(INPUTS, **options).split("-")
    assert new_scan_digest == scan_digest
    assert new_request_digest != request_digest


def test_fingerprint_follows_goal_content_mask_names_and_beam_model_content(input_directory):
    beam_model = input_directory / "beam_model.txt"
    structures = input_directory / "export" / "structures"
    fingerprints = set()
    for edit_input in (
        beam_model.touch,
        lambda: beam_model.write_text("Another machine."),
        lambda: (input_directory / "goals.txt").write_text("CTV, D95 >= 50 Gy"),
        lambda: (structures / "CTV.nii.gz").rename(structures / "CTV2.nii.gz"),
    ):
        edit_input()
        fingerprints.add(compute_export_fingerprint(input_directory, beam_model=beam_model))
    assert len(fingerprints) == 4


def test_list_input_files_includes_the_data_file_of_a_detached_header(tmp_path):
    header_path = tmp_path / "cbct.mhd"
    header_path.write_text("NDims = 3\nElementDataFile = other name.bin\n")
    data_path = tmp_path / "other name.bin"
    data_path.touch()
    assert list(list_input_files(header_path)) == [header_path, data_path]
