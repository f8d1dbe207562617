"""Running the real MCsquare: range shifters, the dose's scale, failures and interrupts."""

import _thread
import signal
import subprocess
import time
from dataclasses import replace

import numpy as np
import pytest
from opentps.core.processing.doseCalculation.protons.mcsquareDoseCalculator import MCsquareDoseCalculator

import opentps_stfrue as stfrue
from opentps_stfrue.errors import EngineError
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.opentps_adapter.images import to_ct_image, to_sitk_image
from opentps_stfrue.opentps_adapter.machine_conversion import to_bdl, to_mcsquare_calibration
from opentps_stfrue.opentps_adapter.mcsquare import runner
from opentps_stfrue.opentps_adapter.plans import to_proton_plan
from opentps_stfrue.treatment.plan import RangeShifterSetting
from tests.builders.engine_doses import (
    calculate_dose_image,
    create_tank,
    find_distal_r80_mm,
    simulate_mcsquare_doses,
)
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates
from tests.builders.plans import create_spot_plan

TANK = create_tank(-70)


def simulate_ranges_mm(machine, *plans):
    doses = simulate_mcsquare_doses(machine, [(TANK, plan) for plan in plans], 4000)
    return [find_distal_r80_mm(dose, TANK) for dose in doses]


def simulate_tank_dose(machine, plan, primaries=1200):
    return runner.simulate_dose(TANK, plan, machine, primaries, np.random.default_rng(0))


@pytest.mark.parametrize(("stated_mm", "expected_mm"), [(40, 40), (None, 74.1)], ids=["plan", "beam model"])
def test_mcsquare_range_shifter_shortens_range_by_its_wet(generic, stated_mm, expected_mm):
    shifted_plan = create_spot_plan(140, shifter=RangeShifterSetting(200, stated_mm))
    open_range_mm, shifted_range_mm = simulate_ranges_mm(generic, create_spot_plan(140), shifted_plan)
    assert open_range_mm - shifted_range_mm == pytest.approx(expected_mm, rel=0.04)


def test_mcsquare_layer_with_retracted_shifter_keeps_open_range(generic):
    open_plan = create_spot_plan(140)
    shifted_plan = create_spot_plan(140, shifter=RangeShifterSetting(200, 40))
    layers = (*shifted_plan.layers, replace(open_plan.layers[0], mu=np.array([3.0])))
    mixed_plan = replace(shifted_plan, beams=(replace(shifted_plan.beams[0], layers=layers),))
    open_range_mm, mixed_range_mm = simulate_ranges_mm(generic, open_plan, mixed_plan)
    assert mixed_range_mm == pytest.approx(open_range_mm, abs=0.5)


def test_calculate_dose_equals_stock_calculator_times_rbe(generic):
    grid = create_centred_image(np.zeros((24, 34, 44)), (2.5, 2.5, 2.5))
    x_mm, y_mm, _ = get_voxel_coordinates(grid)
    ct = create_painted_image(grid, (np.hypot(x_mm / 52, y_mm / 40) < 1, 40), (np.hypot(x_mm - 25, y_mm + 8) < 8, 700))
    plan = create_spot_plan(80, 60, 20, spots=[(0, 0), (10, 5)], isocentre=(10, 0, 0), fractions=5)
    primaries = 300_000  # The stock calculator has no seed. Noise alone makes the doses differ by 2.2% on average.
    stfrue.enable_stock_mcsquare()
    stock_calculator = MCsquareDoseCalculator()
    stock_calculator.nbPrimaries = primaries
    stock_calculator.beamModel = to_bdl(generic.beam_model)
    stock_calculator.ctCalibration = to_mcsquare_calibration(generic.ct_calibration)
    stock_dose = to_sitk_image(stock_calculator.computeDose(to_ct_image(ct, "ct"), to_proton_plan(plan)))
    expected = 1.1 * get_array_view(stock_dose)
    actual = get_array_view(calculate_dose_image(ct, plan, engine="mcsquare", primaries=primaries))
    is_high_dose = (get_array_view(ct) > -500) & (actual + expected > actual.max())
    assert actual[is_high_dose].mean() == pytest.approx(expected[is_high_dose].mean(), rel=0.01)
    assert np.abs(actual - expected)[is_high_dose].mean() < 0.04 * actual[is_high_dose].mean()


def test_simulate_dose_error_with_exit_status_zero_raises(generic):
    with pytest.raises(EngineError, match=r"status 0.*IsocenterToRangeShifterDistance"):
        simulate_tank_dose(generic, create_spot_plan(150, shifter=RangeShifterSetting(-61.5, 40)))


def test_simulate_dose_failure_raises_with_log_tail(generic, monkeypatch):
    monkeypatch.setattr(runner.mcsquareIO, "writeCT", lambda *arguments: None)
    with pytest.raises(EngineError, match=r"CT0\.mhd"):
        simulate_tank_dose(generic, create_spot_plan())


def test_simulate_dose_interrupt_during_process_start_kills_all_processes(generic, monkeypatch):
    processes = []
    start_process = subprocess.Popen.__init__

    def start_and_interrupt(process, *arguments, **options):
        start_process(process, *arguments, **options)
        processes.append(process)
        if process is processes[0]:
            _thread.interrupt_main(signal.SIGUSR1)
            time.sleep(0.1)

    monkeypatch.setattr(subprocess.Popen, "__init__", start_and_interrupt)
    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            simulate_tank_dose(generic, create_spot_plan(), 12_000_000)
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert all(process.wait(5) != 0 for process in processes)  # A batch that was not ended would run for a minute.
