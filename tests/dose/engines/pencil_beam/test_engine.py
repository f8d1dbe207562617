"""The fast engine against physics and MCsquare."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import find_peaks

from opentps_stfrue.dose.engines.base import DoseScenario, EngineOptions
from opentps_stfrue.dose.engines.pencil_beam.engine import PencilBeamEngine
from opentps_stfrue.dose.engines.registry import create_engine
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.opentps_adapter.machine_reader import load_machine
from opentps_stfrue.runtime.progress import ignore_progress
from opentps_stfrue.treatment.plan import RBE
from tests.builders.engine_doses import (
    X_MM,
    Y_MM,
    calculate_fast_doses,
    create_shifted_plan,
    create_water_block,
    simulate_mcsquare_doses,
)
from tests.builders.images import create_centred_image, create_painted_image, get_voxel_coordinates
from tests.builders.plans import create_spot_plan
from tests.public_data import BEAM_MODEL


@pytest.fixture
def clinical_machine(shared_data):
    """A published beam model, which has the range shifter RS_5CM."""
    return load_machine(BEAM_MODEL, "generic")


def calculate_fast_dose(machine, ct, plan):
    return calculate_fast_doses(machine, [(ct, plan)])[0]


def test_commission_reuses_cached_kernels_unless_water_material_differs(generic):
    def interrupt_simulation(*arguments):
        raise InterruptedError

    scenario = DoseScenario(create_water_block(), create_spot_plan())
    expected = calculate_fast_dose(generic, *scenario)
    (dose,) = PencilBeamEngine(generic, interrupt_simulation).calculate_doses([scenario], ignore_progress)
    np.testing.assert_array_equal(dose.batches[0], expected)

    calibration = generic.ct_calibration
    renamed_materials = tuple(replace(material, name=f"{material.name}_2") for material in calibration.materials)
    other_machine = replace(generic, ct_calibration=replace(calibration, materials=renamed_materials))
    with pytest.raises(InterruptedError):
        PencilBeamEngine(other_machine, interrupt_simulation).commission(scenario.plan, ignore_progress)


@settings(max_examples=8)
@given(st.floats(60, 135), st.floats(0, 360), st.floats(-90, 90), st.sampled_from([0, 900]))
def test_dose_in_ball_conserves_energy(generic, energy_mev, gantry_deg, couch_deg, insert_hu):
    """Neutrons, binding energy and the halo that escapes take a few percent. Dose to water counts by stopping power."""
    grid = create_centred_image(np.zeros((64, 64, 64)), (2.5, 2.5, 2.5))
    x, y, z = get_voxel_coordinates(grid)
    ball = create_painted_image(grid, (x**2 + y**2 + z**2 < 76**2, 0), ((x - 5) ** 2 + y**2 + z**2 < 10**2, insert_hu))
    dose_gy = calculate_fast_dose(generic, ball, create_spot_plan(energy_mev, gantry_deg, couch_deg)) / RBE
    table = generic.get_hu_table()
    absorbed_j = (dose_gy * table.look_up(table.rsp, get_array_view(ball))).sum() * 2.5**3 * 1e-6
    incident_j = generic.beam_model.compute_protons_per_mu(energy_mev) * energy_mev * 1.602e-13
    assert 0.9 < absorbed_j / incident_j < 1.01


def test_dose_is_linear_in_mu_and_fractions_and_independent_of_other_cts(generic):
    cts = [create_water_block(), create_water_block(((X_MM > 0) & (np.abs(Y_MM + 40) < 10), 800))]
    separate_doses = [calculate_fast_dose(generic, ct, create_spot_plan()) for ct in cts]
    sixfold_plan = create_spot_plan(spots=[(0, 0)] * 2, fractions=3)
    joint_doses = calculate_fast_doses(generic, [(ct, sixfold_plan) for ct in cts])
    for separate_dose, joint_dose in zip(separate_doses, joint_doses, strict=True):
        np.testing.assert_allclose(joint_dose, 6 * separate_dose, atol=0.006 * separate_dose.max())
    assert np.abs(separate_doses[0] - separate_doses[1]).max() > 0.3 * separate_doses[0].max()


def test_calculate_doses_different_plans_in_one_call_equal_separate_calls(generic):
    scenarios = [(create_water_block(), create_spot_plan(isocentre=(x_mm, 0, 0))) for x_mm in (-10, 10)]
    expected = [calculate_fast_dose(generic, *scenario) for scenario in scenarios]
    np.testing.assert_array_equal(calculate_fast_doses(generic, scenarios), expected)


def test_spot_split_by_bone_edge_has_both_peaks_of_mcsquare(generic):
    scenario = (create_water_block(((X_MM > 1) & (np.abs(Y_MM + 50) < 20), 1000)), create_spot_plan())
    expected = simulate_mcsquare_doses(generic, [scenario], 30_000)[0].sum(axis=(0, 2))
    actual = calculate_fast_dose(generic, *scenario).sum(axis=(0, 2))
    peaks, expected_peaks = (find_peaks(dose, prominence=0.2 * dose.max())[0].tolist() for dose in (actual, expected))
    assert len(expected_peaks) == 2
    assert peaks == expected_peaks
    np.testing.assert_allclose(actual[peaks], expected[peaks], rtol=0.06)


@pytest.mark.parametrize("distance_mm", [100, 350])
def test_spot_widens_across_air_gap_as_in_mcsquare(clinical_machine, distance_mm):
    scenario = (create_water_block(), create_shifted_plan(140, "RS_5CM", distance_mm, 57))
    expected = simulate_mcsquare_doses(clinical_machine, [scenario], 72_000)[0][:, 5:].sum(axis=(0, 1))
    actual = calculate_fast_dose(clinical_machine, *scenario)[:, 5:].sum(axis=(0, 1))
    np.testing.assert_allclose(actual, expected, atol=0.04 * expected.max())


def test_layer_that_stops_in_range_shifter_gives_no_dose(clinical_machine):
    plan = create_shifted_plan(70, "RS_5CM", 200, 57)
    assert not calculate_fast_dose(clinical_machine, create_water_block(), plan).any()


def test_dose_influence_column_equals_dose_of_its_spot(generic):
    ct = create_water_block()
    spots = [(-15, 5), (12, -10)]
    region = (np.abs(Y_MM) < 70) & (X_MM < 35)
    engine = create_engine("fast", generic, EngineOptions())
    matrix = engine.calculate_dose_influence(ct, create_spot_plan(spots=spots), region, ignore_progress).toarray()
    for column, spot in zip(matrix.T, spots, strict=True):
        expected = calculate_fast_dose(generic, ct, create_spot_plan(spots=[spot]))[region]
        np.testing.assert_allclose(column, expected, atol=0.03 * expected.max())
