"""The written RT Ion Plan, checked by the validator of dicom3tools."""

import pytest

from opentps_stfrue.dicom.writers.rt_ion_plan import write_plan
from opentps_stfrue.treatment.plan import RangeShifterSetting, StatedDose
from tests.builders.dicom_files import FRAME
from tests.builders.plans import create_spot_plan
from tests.programs import run_dciodvfy

PLAN = create_spot_plan(
    gantry_deg=70,
    couch_deg=300,
    spots=[(0, 5), (-8, 2)],
    shifter=RangeShifterSetting(250, 74),
    fractions=3,
    frame_of_reference_uid=FRAME,
    stated_dose=StatedDose(6, (1, 2, 3)),
)


@pytest.fixture
def plan_file(tmp_path):
    write_plan(PLAN, tmp_path / "plan.dcm", {"PatientName": "Müller^Ø", "PatientID": "1"}, "1.2.3.4", (2000, 2500), 400)
    return tmp_path / "plan.dcm"


def test_write_plan_output_is_valid_dicom(plan_file):
    output, errors = run_dciodvfy(plan_file)
    assert "RTIonPlan" in output
    assert errors == []
