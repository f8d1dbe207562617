import shutil
from dataclasses import replace

import pytest

from opentps_stfrue.errors import InputError
from opentps_stfrue.workflow.course.discovery import CourseSelection, find_patient, find_patient_directories
from tests.builders.dicom_export import edit_dicom_file, write_export
from tests.builders.dicom_files import OTHER_FRAME, write_series
from tests.builders.images import create_centred_image

DEFAULT_SELECTION = CourseSelection(alignment_roles=frozenset({"reg"}))
IMAGE = create_centred_image([[[0] * 5] * 4] * 3)


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "Müller_Jo"


@pytest.fixture
def plan_path(directory):
    """The plan, of 10 January, of an export in `directory` with CBCTs of 20 January and 3 February."""
    paths = write_export(directory, IMAGE, IMAGE)
    write_series(IMAGE, directory / "later", OTHER_FRAME, SeriesDescription="CBCT", SeriesDate="20260203")
    return edit_dicom_file(paths["plan"], RTPlanDate="20260110")


def list_plan_sources(patient):
    return [scan.inputs.plan.source for scan in patient.scans]


def test_find_patient_gives_each_scan_the_plan_in_force(directory, plan_path):
    replan_path = edit_dicom_file(plan_path, directory / "replan.dcm", RTPlanDate="20260128")
    assert list_plan_sources(find_patient(directory, DEFAULT_SELECTION)) == [str(plan_path), str(replan_path)]
    assert find_patient_directories(directory) == []


def test_find_patient_in_identifying_directory_is_named_by_patient_id(directory, plan_path):
    assert find_patient(directory, DEFAULT_SELECTION).name == "1"


def test_find_patient_includes_later_series_not_marked_as_cbct(directory, plan_path):
    write_series(IMAGE, directory / "unmarked", OTHER_FRAME, SeriesDate="20260210")
    assert len(find_patient(directory, DEFAULT_SELECTION).scans) == 3


def test_find_patient_with_boost_planned_ahead_needs_start_dates(directory, plan_path):
    first_day, second_day = (scan.day for scan in find_patient(directory, DEFAULT_SELECTION).scans)
    boost_path = edit_dicom_file(plan_path, directory / "boost.dcm", RTPlanDate="20260111")
    with pytest.raises(InputError, match="not clear which was treated when"):
        find_patient(directory, DEFAULT_SELECTION)
    selection = replace(DEFAULT_SELECTION, plans={first_day: boost_path, second_day: plan_path})
    assert list_plan_sources(find_patient(directory, selection)) == [str(boost_path), str(plan_path)]


@pytest.mark.filterwarnings("ignore:Invalid value")
@pytest.mark.parametrize("review_time", ["141000", "14:10:00"])
def test_find_patient_applies_plan_from_the_minute_of_approval(directory, plan_path, review_time):
    replan_path = edit_dicom_file(plan_path, directory / "replan.dcm", ReviewDate="20260210", ReviewTime=review_time)
    for series_time in ("140000", "142000"):
        write_series(IMAGE, directory / series_time, OTHER_FRAME, SeriesDate="20260210", SeriesTime=series_time)
    assert list_plan_sources(find_patient(directory, DEFAULT_SELECTION))[-2:] == [str(plan_path), str(replan_path)]


def test_find_patient_refuses_foreign_undated_and_damaged_files_by_path(directory, plan_path):
    write_series(IMAGE, directory / "foreign", SeriesDescription="CBCT", SeriesDate="20260204", PatientID="2")
    write_series(IMAGE, directory / "undated", SeriesDescription="CBCT")
    (directory / "cut.dcm").write_bytes(plan_path.read_bytes()[:400])
    refusals = [scan.refusal.removeprefix(f"{directory}/") for scan in find_patient(directory, DEFAULT_SELECTION).scans]
    assert [refusal[:7] for refusal in refusals] == ["", "", "foreign", "undated", "cut.dcm"]
    assert "Patient ID" in refusals[2]
    assert "no date" in refusals[3]


def test_find_patient_directories_with_one_patient_id_finds_no_cohort(directory, plan_path):
    shutil.copytree(directory, directory.with_name("copy"))
    assert find_patient_directories(directory.parent) == []
