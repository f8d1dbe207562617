"""`make_plan` with the plugin's two engines."""

import numpy as np
import pytest

import opentps_stfrue as stfrue
from opentps_stfrue.opentps_adapter.images import to_ct_image, to_roi_mask
from opentps_stfrue.opentps_adapter.plans import from_proton_plan
from tests.builders.engine_doses import simulate_mcsquare_doses
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates

GRID = create_centred_image(np.zeros((26, 30, 50)), (3, 3, 3))
X_MM, Y_MM, Z_MM = get_voxel_coordinates(GRID)
CT = create_painted_image(GRID, (np.hypot(X_MM / 70, Y_MM / 42) < 1, 40), (np.hypot(X_MM - 40, Y_MM - 9) < 8, 600))
TARGET = np.sqrt(X_MM**2 + Y_MM**2 + Z_MM**2) < 14


def make_plan(**changes):
    structures = [to_roi_mask(create_painted_image(GRID, (TARGET, 1), background=0) > 0, "CTV")]
    options = {"target": "CTV", "gantry_deg": [90], "dose_gy": 60, "engine": "fast"} | changes
    return stfrue.make_plan(to_ct_image(CT, "ct"), structures, beam_model="generic", scanner="generic", **options)


@pytest.mark.parametrize("engine", ["mc", "fast"])
def test_make_plan_dose_is_confirmed_by_mcsquare(generic, engine):
    result = make_plan(fractions=30, engine=engine)
    (dose_gy,) = simulate_mcsquare_doses(generic, [(CT, from_proton_plan(result.plan))], 60_000)
    assert dose_gy[TARGET].mean() == pytest.approx(60, rel=0.015)
    assert result.record["plan"]["target_gy"]["D95"] > 0.93 * 60


@pytest.mark.parametrize(
    ("option", "value"), [("gantry_deg", [0, 360]), ("gantry_deg", []), ("dose_gy", 0), ("fractions", 0)]
)
def test_make_plan_invalid_prescription_raises_with_option(option, value):
    with pytest.raises(stfrue.InputError) as error:
        make_plan(**{option: value})
    assert error.value.option == option
