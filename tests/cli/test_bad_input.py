"""Each invalid input exits with status 2 and a one-line message, and leaves no output directory."""

import sys

import pydicom
import pytest
import SimpleITK as sitk

from opentps_stfrue.cli import main
from tests.builders.dicom_files import (
    FRAME,
    OTHER_FRAME,
    create_circle,
    create_dataset,
    write_dataset,
    write_rtdose,
    write_rtstruct,
    write_series,
)
from tests.programs import format_cli_options, run_cli

CONTOURS = {"a": [create_circle(5, 1)]}


@pytest.fixture
def get_error_message(small_patient, tmp_path, monkeypatch, capfd):
    """A function that runs a failing command. It captures file descriptors, so that ITK's own output counts too."""

    def run_failing_command(command="check", arguments=None, **changes):
        arguments = arguments or small_patient | {"engine": "fast"}
        options = format_cli_options(arguments | {"out": tmp_path / "out"} | changes)
        monkeypatch.setattr(sys, "argv", ["stfrue", command, *options])
        monkeypatch.setattr("signal.signal", lambda *arguments: None)
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capfd.readouterr()
        assert (exit_info.value.code, output.out, len(output.err.splitlines())) == (2, "", 1), output
        assert "`" not in output.err
        assert not (tmp_path / "out").exists()
        assert not list(tmp_path.glob(".stfrue*"))
        return output.err

    return run_failing_command


@pytest.fixture
def write_edited_plan(small_patient, tmp_path):
    def write_plan(edit):
        dataset = pydicom.dcmread(small_patient["plan"])
        edit(dataset)
        dataset.save_as(tmp_path / "edited.dcm")
        return tmp_path / "edited.dcm"

    return write_plan


@pytest.fixture(scope="module")
def planning_ct(small_patient):
    return sitk.ReadImage(small_patient["pct"], sitk.sitkFloat32)


@pytest.mark.parametrize(
    "option", ["cbct", "pct", "plan", "structures", "reg", "planned_dose", "beam_model", "scanner", "model"]
)
def test_check_missing_or_corrupt_file_is_named(get_error_message, tmp_path, option):
    assert "absent" in get_error_message(**{option: tmp_path / "absent"})
    (tmp_path / "junk.nii.gz").write_bytes(bytes(range(256)) * 9)
    assert "junk.nii.gz" in get_error_message(**{option: tmp_path / "junk.nii.gz"})


def test_check_wrong_dicom_object_type_is_named(get_error_message, small_patient, tmp_path):
    assert "is RT Structure Set" in get_error_message(plan=write_rtstruct(tmp_path / "rs.dcm", CONTOURS))
    assert "is RT Ion Plan" in get_error_message(structures=small_patient["plan"])
    assert "only RT Ion Plan" in get_error_message(cbct=small_patient["plan"].parent)


def test_check_photon_plan_is_refused(get_error_message, tmp_path):
    assert "photon" in get_error_message(plan=write_dataset(tmp_path / "rp.dcm", pydicom.uid.RTPlanStorage))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"beam_model": None}, "--beam-model generic"),
        ({"scanner": None}, "--scanner generic"),
        ({"cbct": None, "plan": None}, "FOLDER, or --plan and --cbct"),
        ({"override": "Gas"}, '--override is "Gas"'),
        ({"primaries": 5}, "--primaries is 5"),
        ({"couch_shift": "1,2,3", "match_on": "CTV"}, "--couch-shift and --match-on contradict"),
    ],
)
def test_check_invalid_option_is_named_by_flag(get_error_message, changes, expected):
    assert expected in get_error_message(**changes)


def test_check_scans_without_overlap_are_refused(get_error_message, planning_ct, tmp_path):
    distant_scan = sitk.Image(planning_ct)
    distant_scan.SetOrigin((0, 0, 900))
    sitk.WriteImage(distant_scan, tmp_path / "distant.mha")
    assert "does not overlap" in get_error_message(cbct=tmp_path / "distant.mha")
    assert "does not overlap" in get_error_message(
        cbct=write_series(distant_scan, tmp_path / "distant"), pct=write_series(planning_ct, tmp_path / "ct")
    )


def test_check_plan_or_structures_in_other_frame_are_refused(
    get_error_message, write_edited_plan, planning_ct, tmp_path
):
    ct_directory = write_series(planning_ct, tmp_path / "ct", FRAME)
    other_frame_plan = write_edited_plan(lambda plan: plan.update({"FrameOfReferenceUID": OTHER_FRAME}))
    assert "edited.dcm: its frame" in get_error_message(pct=ct_directory, plan=other_frame_plan)
    other_frame_structures = write_rtstruct(tmp_path / "rs.dcm", CONTOURS, OTHER_FRAME)
    assert "rs.dcm: its frame" in get_error_message(pct=ct_directory, structures=other_frame_structures)
    structures = write_rtstruct(tmp_path / "rs.dcm", CONTOURS)
    assert "rs.dcm: its frame" in get_error_message(plan=other_frame_plan, structures=structures)


def test_check_planning_ct_not_in_hu_is_refused(get_error_message, planning_ct, tmp_path):
    sitk.WriteImage(planning_ct + 1024, tmp_path / "raw.mha")
    assert "not HU" in get_error_message(pct=tmp_path / "raw.mha")


def test_check_range_shifter_absent_from_beam_model_is_refused(get_error_message, write_edited_plan):
    def add_range_shifter(plan):
        beam = plan.IonBeamSequence[1]
        beam.RangeShifterSequence = [create_dataset(RangeShifterNumber=1, RangeShifterID="RS_3CM")]
        setting = create_dataset(RangeShifterSetting="IN", IsocenterToRangeShifterDistance=200.0)
        beam.IonControlPointSequence[0].RangeShifterSettingsSequence = [setting]

    message = get_error_message(plan=write_edited_plan(add_range_shifter))
    assert 'beam 2 uses range shifter "RS_3CM"' in message
    assert 'only "RS_Block"' in message


def test_check_energy_absent_from_beam_model_is_refused(get_error_message, write_edited_plan):
    def raise_energy(plan):
        plan.IonBeamSequence[0].IonControlPointSequence[0].NominalBeamEnergy = 240

    assert "240 MeV" in get_error_message(plan=write_edited_plan(raise_energy))


def test_check_dose_far_off_planned_dose_is_refused(get_error_message, write_edited_plan, check_directory, tmp_path):
    def add_fractions(plan):
        plan.FractionGroupSequence[0].NumberOfFractionsPlanned = 36

    assert "over 10% off" in get_error_message(plan=write_edited_plan(add_fractions))
    planned_dose = write_rtdose(tmp_path / "rd.dcm", sitk.ReadImage(check_directory / "dose_planning.nii.gz") * 1.15)
    assert "rd.dcm: the file states" in get_error_message(planned_dose=planned_dose)


def test_dose_generic_beam_model_for_clinical_plan_is_refused(get_error_message, shared_data, tmp_path):
    water = sitk.Image([100] * 3, sitk.sitkInt16)
    water.SetSpacing([2.0] * 3)
    water.SetOrigin([-99.0] * 3)
    sitk.WriteImage(water, tmp_path / "water.mha")
    plan_path = shared_data("proton-water") / "plan03_ramp_full" / "ramped_2Gy_ver2_full.dcm"
    arguments = {"ct": tmp_path / "water.mha", "plan": plan_path, "beam_model": "generic", "scanner": "generic"}
    assert "beam model (generic)" in get_error_message("dose", arguments)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"target": "PTV"}, "Choose one of: CTV"),
        ({"gantry": "left"}, "--gantry"),
        ({"dose": 0}, "--dose"),
        ({"range_shifter": "X"}, '"X"'),
    ],
)
def test_plan_invalid_prescription_is_refused(get_error_message, small_patient, changes, expected):
    arguments = {"ct": small_patient["pct"], "target": "CTV", "gantry": "90", "dose": 2}
    arguments |= {option: small_patient[option] for option in ("structures", "beam_model", "scanner")}
    assert expected in get_error_message("plan", arguments | changes)


def test_demo_non_empty_output_directory_is_left_unchanged(tmp_path):
    (tmp_path / "mine.txt").write_text("keep")
    process = run_cli("demo", "--out", tmp_path)
    assert (process.returncode, len(process.stderr.splitlines())) == (2, 1)
    assert "already holds files" in process.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]
