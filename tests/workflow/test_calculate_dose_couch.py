"""A beam that crosses the couch needs the structures, which hold the couch's density."""

import numpy as np
import pytest

import opentps_stfrue as stfrue
from opentps_stfrue.dicom.writers.rt_ion_plan import write_plan
from opentps_stfrue.errors import InputError
from opentps_stfrue.opentps_adapter.images import to_ct_image
from opentps_stfrue.treatment.plan import RangeShifterSetting
from tests.builders.images import create_centred_image
from tests.builders.machines import write_beam_model
from tests.builders.plans import create_spot_plan


def test_calculate_dose_posterior_beam_without_structures_raises(tmp_path):
    plan = create_spot_plan(150, gantry_deg=150, spots=[(0, 0), (5, 0)], shifter=RangeShifterSetting(250, 40))
    plan_path = tmp_path / "posterior.dcm"
    write_plan(plan, plan_path, {}, "1.2.3.4", (2000, 2500), 400)
    ct = to_ct_image(create_centred_image(np.zeros((9, 9, 9)), (5, 5, 5)), "ct")
    options = {"beam_model": write_beam_model(tmp_path / "model.txt"), "scanner": "generic", "primaries": 1200}
    with pytest.raises(InputError, match="comes from below, at gantry 150"):
        stfrue.calculate_dose(ct, plan_path, **options)
    assert stfrue.calculate_dose(ct, plan_path, structures="none", **options).dose.imageArray.any()
