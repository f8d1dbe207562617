"""How the verdicts of a check depend on the model's calibration and on the description of the scan."""

import csv
import json
import shutil

import numpy as np
import SimpleITK as sitk

import opentps_stfrue as stfrue
from tests.command_outputs import STORED
from tests.programs import format_cli_options, run_cli

GOALS = """CTV, D95 >= 30%
CTV, Dmean <= 40 Gy
CTV, D95 >= 30%, worst-case
CTV, D95 >= 30%, worst-case 0 mm 3%
SpinalCord, V20Gy <= 100%
"""


def read_metric_rows(directory):
    with (directory / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def test_check_command_scan_in_domain_gets_verdicts(check_arguments, tmp_path):
    (tmp_path / "goals.txt").write_text(GOALS)
    output_directory = tmp_path / "out"
    options = check_arguments | {"goals": tmp_path / "goals.txt", "contours": "deformed", "out": output_directory}

    process = run_cli("check", *format_cli_options(options), "--aligned", "--no-anchor")

    assert process.stdout.startswith("Answer: not met\n"), process.stdout + process.stderr
    assert "\nCTV, D95 >= 30% of 60 Gy: met" in process.stdout
    record = json.loads((output_directory / "result.json").read_text())
    assert [goal["verdict"] for goal in record["goals"]] == ["met", "not met", "met", "uncalibrated", "met"]
    nominal_d95, _, worst_case_d95, range_error_d95, _ = (goal["sct"] for goal in record["goals"])
    assert worst_case_d95 < range_error_d95 <= nominal_d95
    assert [record["structures"][name]["contour"] for name in ("CTV", "SpinalCord")] == ["rigid", "deformed"]
    rows = read_metric_rows(output_directory)
    mean_dose_outcomes = {(row["estimate_passes"], row["verdict"]) for row in rows if row["goal"] == "Dmean <= 40 Gy"}
    assert mean_dose_outcomes == {("false", "not met")}
    for row in rows:
        assert row["goal"] or float(row["interval_low"]) <= float(row["sct"]) <= float(row["interval_high"])
    hu = {
        name: sitk.GetArrayFromImage(sitk.ReadImage(output_directory / f"{name}.nii.gz"))
        for name in ("lower", "range_lower", "sct", "range_upper", "upper")
    }
    assert np.all(np.diff(list(hu.values()), axis=0) >= 0)
    assert (hu["range_upper"] - hu["range_lower"]).max() > 0


def test_check_undescribed_scan_is_uncalibrated_and_uses_cbct_structures(check_arguments, tmp_path):
    (tmp_path / "goals.txt").write_text(GOALS.splitlines()[0])
    cbct_structures = tmp_path / "cbct-structures"
    cbct_structures.mkdir()
    shutil.copy(check_arguments["structures"] / "RightParotid.nii.gz", cbct_structures / "spinalcord_CBCT.nii.gz")
    sitk.WriteImage(sitk.ReadImage(check_arguments["cbct"]) > 30_000, cbct_structures / "CTV.nii.gz")
    cbct_without_sidecar = shutil.copy(check_arguments["cbct"], tmp_path)
    arguments = check_arguments | {"cbct": cbct_without_sidecar, "cbct_structures": cbct_structures}

    result = stfrue.check(**arguments, aligned=True, anchor=False, goals=tmp_path / "goals.txt")

    assert [(goal.verdict, goal.estimate_passes) for goal in result.answer.goals] == [("uncalibrated", True)]
    structures = result.record["structures"]
    assert structures["SpinalCord"]["contour"] == "drawn on the CBCT"
    assert structures["SpinalCord"]["volume_cc"] == structures["RightParotid"]["volume_cc"]
    assert "Of the structures drawn on the CBCT, these are empty: CTV." in result.record["warnings"]


def test_check_bundle_without_dose_and_range_calibration_leaves_intervals_empty(check_arguments, tmp_path):
    output_directory = tmp_path / "out"
    result = stfrue.check(
        **check_arguments, aligned=True, anchor=False, model=STORED / "bundle-3", out=output_directory
    )
    assert "no dose metric has a calibrated interval" in result.answer.uncalibrated_reasons
    assert {row["interval_low"] + row["interval_high"] for row in read_metric_rows(output_directory)} == {""}
    assert result.synthesis.range_lower is None
    assert not list(output_directory.glob("range_*"))
