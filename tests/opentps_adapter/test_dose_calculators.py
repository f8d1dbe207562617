"""The fast engine as an OpenTPS dose calculator."""

import pytest
from opentps.core.io.mcsquareIO import readBDL
from opentps.core.processing.doseCalculation.abstractDoseCalculator import AbstractDoseCalculator

import opentps_stfrue as stfrue
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.opentps_adapter.dose_calculators import _restore_shifter_ids
from opentps_stfrue.opentps_adapter.images import to_ct_image
from opentps_stfrue.opentps_adapter.machine_conversion import from_bdl, to_bdl, to_mcsquare_calibration
from opentps_stfrue.opentps_adapter.plans import to_proton_plan
from opentps_stfrue.treatment.plan import RangeShifterSetting
from tests.builders.engine_doses import create_shifted_plan, create_water_block, simulate_mcsquare_doses
from tests.builders.machines import write_beam_model
from tests.builders.plans import create_spot_plan


@pytest.fixture
def calculator(generic):
    calculator = stfrue.FastDoseCalculator()
    calculator.beamModel = to_bdl(generic.beam_model)
    calculator.ctCalibration = to_mcsquare_calibration(generic.ct_calibration)
    return calculator


def test_compute_dose_returns_physical_dose_on_ct_grid(calculator, generic, neck):
    ct = to_ct_image(neck, "ct")
    plan = create_spot_plan(110, 60, 20, isocentre=(20, 0, 0), fractions=5)
    dose = calculator.computeDose(ct, to_proton_plan(plan))
    assert isinstance(calculator, AbstractDoseCalculator)
    assert dose.hasSameGrid(ct)
    dose_gy = dose.imageArray.T
    (expected_gy_rbe,) = simulate_mcsquare_doses(generic, [(neck, plan)], 30_000)
    is_high_dose = (get_array_view(neck) > -500) & (dose_gy > 0.3 * dose_gy.max())
    assert 1.1 * dose_gy[is_high_dose].mean() == pytest.approx(expected_gy_rbe[is_high_dose].mean(), rel=0.02)


def test_compute_dose_without_machine_raises():
    with pytest.raises(stfrue.InputError, match="beamModel"):
        stfrue.FastDoseCalculator().computeDose(
            to_ct_image(create_water_block(), "ct"), to_proton_plan(create_spot_plan())
        )


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (create_spot_plan(140, shifter=RangeShifterSetting(0, None)), "lies inside the patient"),
        (create_spot_plan(260), "goes up to 250"),
    ],
)
def test_compute_dose_shifter_in_patient_or_excessive_energy_raises(calculator, plan, message):
    calculator.beamModel.nominalEnergy[-1] = 270
    with pytest.raises(stfrue.InputError, match=message):
        calculator.computeDose(to_ct_image(create_water_block(), "ct"), to_proton_plan(plan))


@pytest.mark.parametrize(("plan_name", "wet_mm", "expected"), [("RS=4cm", 40, "RS=4cm"), ("RS=7cm", 70, "RS")])
def test_restore_shifter_ids_truncated_id_is_restored_only_if_wet_matches(tmp_path, plan_name, wet_mm, expected):
    bdl = readBDL(write_beam_model(tmp_path / "model.txt", shifter_id="RS=4cm"))
    assert bdl.rangeShifters[0].ID == "RS"
    plan = create_shifted_plan(150, plan_name, 200, wet_mm)
    assert _restore_shifter_ids(from_bdl(bdl), plan).range_shifters[0].name == expected
