"""Loading stored results. `tests/stored/README.md` describes the older ones."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import opentps_stfrue as stfrue
from opentps_stfrue.imaging.grid import get_array_view, get_mask_array
from opentps_stfrue.results.loading import load_check
from opentps_stfrue.results.record import read_record, write_record
from opentps_stfrue.runtime.csv_writer import write_csv
from tests.command_outputs import STORED

STRUCTURE_NAMES = ["CTV", "RightParotid", "SpinalCord"]


@pytest.fixture
def directory(tmp_path):
    """A copy of the stored check, to damage."""
    return shutil.copytree(STORED / "result-1", tmp_path / "result")


def assert_check_is_consistent(result):
    """Assert that the record, both tables, the doses and the masks open and agree on the CTV's dose."""
    assert list(result.masks) == list(result.dvhs) == STRUCTURE_NAMES
    assert list(result.doses) == ["planning", "sct", "lower", "upper"]
    assert len({image.GetSize() for image in (*result.images.values(), *result.masks.values())}) == 1
    metrics = {row.metric: row for row in result.metrics if row.structure == "CTV"}
    assert metrics["D95"].sct == pytest.approx(result.summary.targets[0].sct, abs=1e-5)
    dvh = result.dvhs["CTV"]
    mean_gy = np.trapezoid(dvh.volume_percent["sct"], dvh.dose_gy) / 100
    assert mean_gy == pytest.approx(metrics["Dmean"].sct, abs=dvh.dose_gy[1])


def test_load_result_opens_older_check():
    result = stfrue.load_result(STORED / "result-1")
    assert isinstance(result, stfrue.StoredCheck)
    assert result.record == json.loads((STORED / "result-1" / "result.json").read_bytes())
    assert_check_is_consistent(result)
    dose_gy = get_array_view(result.doses["sct"])[get_mask_array(result.masks["CTV"])]
    assert dose_gy.mean() == pytest.approx(result.metrics[0].sct, abs=1e-3)
    goal_row = result.metrics[2]
    assert (goal_row.goal, goal_row.estimate_passes) == ("D95 >= 95% of 60 Gy", False)
    assert result.summary.dose.planned_dose_check.calculated_gy == result.record["dose"]["cross_check"]["ours_gy"]
    assert (result.summary.hot_spot, result.figure_data, result.deformation_field) == (None, None, None)
    assert not result.dose_variances


def test_load_result_opens_older_course_and_its_scans():
    course = stfrue.load_result(STORED / "course-1")
    assert isinstance(course, stfrue.StoredCourse)
    assert course.summary.patients[0].first_failure_date == "2027-03-01"
    assert course.read_table("trend")[0]["date"] == "2027-03-01"
    assert list(course.scans) == ["scans/2027-03-01-12137109-f2e4aa4f"]
    for result in course.scans.values():
        assert_check_is_consistent(result)


def test_load_result_gives_the_record_and_values_of_a_new_check(check_result, check_directory):
    result = stfrue.load_result(check_directory)
    assert result.record == result.summary.to_dict() == check_result.record
    assert_check_is_consistent(result)
    np.testing.assert_array_equal(get_array_view(result.doses["sct"]).sum(), check_result.doses["sct"].imageArray.sum())
    assert str(result.summary.hot_spot) == str(check_result.comparison.hot_spot)


def test_load_result_opens_research_result():
    assert stfrue.load_result(str(STORED / "prepared-1")).summary.patient_count == 2


def test_load_result_opens_unknown_command_with_the_common_keys(directory):
    write_record(read_record(directory) | {"command": "accumulate"}, directory)
    result = stfrue.load_result(directory)
    assert type(result) is stfrue.StoredResult
    assert result.summary.settings.engine == "fast"
    assert "sct" in result.images


def test_load_result_imports_neither_torch_nor_opentps():
    script = (
        "import sys, opentps_stfrue as stfrue\n"
        "result, = stfrue.load_result(sys.argv[1]).scans.values()\n"
        "result.metrics, result.dvhs, result.doses['sct'], result.masks['CTV'], str(result.summary.hot_spot)\n"
        "print(*{'torch', 'opentps'} & sys.modules.keys())"
    )
    process = subprocess.run([sys.executable, "-c", script, STORED / "course-1"], capture_output=True, check=True)
    assert process.stdout.strip() == b""


def test_load_check_refuses_other_command():
    with pytest.raises(stfrue.InputError, match="from the command course, and a check was expected"):
        load_check(STORED / "course-1")


def test_load_result_names_missing_record(tmp_path):
    with pytest.raises(stfrue.InputError, match=r"absent.result\.json: the file does not exist\. Specify a directory"):
        stfrue.load_result(tmp_path / "absent")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"format_version": 1, "comm', "Unterminated string.*Restore the result"),
        ("[]", "format_version is None.*Restore the result"),
        ('{"format_version": "1"}', "format_version is '1'.*Restore the result"),
        ('{"format_version": 1}', "the key command is missing.*Restore the result"),
        ('{"format_version": 2}', "has format 2.*up to 1. Upgrade opentps-stfrue"),
    ],
)
def test_load_result_names_cause_and_remedy_of_unreadable_record(tmp_path, content, expected):
    (tmp_path / "result.json").write_text(content)
    with pytest.raises(stfrue.InputError, match=rf"result\.json: .*{expected}"):
        stfrue.load_result(tmp_path)


def test_load_result_names_invalid_key_as_stored(directory):
    record = read_record(directory)
    record["beams"][1]["filled_share"] = "much"
    write_record(record, directory)
    with pytest.raises(stfrue.InputError, match=r"the key beams\.1\.filled_share is missing or invalid"):
        stfrue.load_result(directory)


@pytest.mark.parametrize("is_missing", [True, False], ids=["missing", "truncated"])
@pytest.mark.parametrize(
    ("file_name", "access"),
    [
        ("metrics.csv", lambda result: result.metrics),
        ("dvh.csv", lambda result: result.dvhs),
        ("dose_sct.nii.gz", lambda result: result.doses["sct"]),
        ("structures/CTV.nii.gz", lambda result: result.masks["CTV"]),
    ],
)
def test_damaged_file_raises_on_access_and_not_on_loading(directory, file_name, access, is_missing):
    path = directory / file_name
    if is_missing:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    result = stfrue.load_result(directory)
    with pytest.raises(stfrue.InputError, match=f"{path.name}: .*Restore the result"):
        access(result)


def test_damaged_figure_data_raises_on_access(directory):
    (directory / "figure_data.npz").write_bytes(b"PK\x03\x04")
    with pytest.raises(stfrue.InputError, match=r"figure_data\.npz: .*Restore the result"):
        _ = stfrue.load_result(directory).figure_data


@pytest.mark.parametrize(
    "path",
    ["../x.nii.gz", "a/../../x.nii.gz", r"..\x.nii.gz", "/x.nii.gz", "C:x.nii.gz", "\0.nii.gz", "x.mhd"],
)
def test_load_result_refuses_mask_outside_the_directory(directory, path):
    record = read_record(directory)
    record["structures"]["CTV"]["file"] = path
    write_record(record, directory)
    with pytest.raises(stfrue.InputError, match="inside the result directory"):
        stfrue.load_result(directory)


def test_load_result_refuses_symbolic_link_out_of_the_directory(directory, tmp_path):
    (directory / "structures").symlink_to((directory / "structures").rename(tmp_path / "elsewhere"))
    with pytest.raises(stfrue.InputError, match="inside the result directory"):
        stfrue.load_result(directory)


@pytest.mark.parametrize(("patient_path", "scan_path"), [("..", "result"), (".", "../result"), (".", "/result")])
def test_load_result_refuses_scan_outside_the_course(tmp_path, patient_path, scan_path):
    record = read_record(STORED / "course-1")
    record["patients"][0]["folder"] = patient_path
    record["patients"][0]["scans"][0]["folder"] = scan_path
    write_record(record, tmp_path)
    with pytest.raises(stfrue.InputError, match="inside the result directory"):
        stfrue.load_result(tmp_path)


def test_read_table_undoes_the_spreadsheet_escape(directory):
    names = ["=1+1", " -x", "@a", "+b", "'quoted", 'a,\n"b"', "l'œil"]
    write_csv(directory / "names.csv", "name", [[name] for name in names])
    assert [row["name"] for row in stfrue.load_result(directory).read_table("names")] == names


def test_metrics_keep_name_that_looks_escaped(directory):
    for name in ("result.json", "metrics.csv"):
        path = directory / name
        path.write_text(path.read_text().replace('"CTV"', '"\'=CTV"').replace("\nCTV,", "\n'=CTV,"))
    assert stfrue.load_result(directory).metrics[0].structure == "'=CTV"
