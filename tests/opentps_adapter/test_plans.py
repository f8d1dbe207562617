"""Converting the plans that OpenTPS's reader loads."""

import pydicom
import pytest
from opentps.core.io.dicomIO import readDicomPlan

import opentps_stfrue as stfrue
from opentps_stfrue.dicom.writers.rt_ion_plan import write_plan
from opentps_stfrue.opentps_adapter.plans import from_proton_plan
from opentps_stfrue.treatment.plan import Plan
from tests.builders.plans import create_spot_plan


def test_from_proton_plan_beam_dropped_by_opentps_raises(tmp_path):
    path = tmp_path / "plan.dcm"
    spot_plan = create_spot_plan(spots=[(0, 0), (5, 0)])
    write_plan(Plan("", spot_plan.beams * 2, 1), path, {}, "", (2000, 2500), 400)
    dataset = pydicom.dcmread(path)
    dataset.IonBeamSequence[1].TreatmentDeliveryType = "CONTINUATION"
    dataset.save_as(path)
    opentps_plan = readDicomPlan(str(path))
    assert len(opentps_plan.beams) == 1  # A defect of OpenTPS's reader.
    with pytest.raises(stfrue.InputError, match="leaves out a beam"):
        from_proton_plan(opentps_plan)
