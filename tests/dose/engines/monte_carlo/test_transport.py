"""The Monte Carlo engine's physics, against conservation laws, published formulas and MCsquare."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import constants

from opentps_stfrue.dose.engines.base import DoseScenario, EngineOptions
from opentps_stfrue.dose.engines.monte_carlo import cpu
from opentps_stfrue.dose.engines.registry import create_engine
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.grid import get_array_view
from opentps_stfrue.runtime.progress import ignore_progress
from opentps_stfrue.treatment.plan import RBE
from tests.builders.engine_doses import (
    GRID,
    X_MM,
    Y_MM,
    calculate_monte_carlo_doses,
    create_shifted_plan,
    create_water_block,
    find_distal_r80_mm,
    simulate_mcsquare_doses,
)
from tests.builders.images import create_centred_image
from tests.builders.plans import create_spot_plan


def calculate_array(machine, ct, plan, primaries=24_000, seed=0):
    (dose,) = calculate_monte_carlo_doses(machine, [(ct, plan)], primaries=primaries, seed=seed)
    return get_array_view(dose.mean).copy()


@pytest.mark.parametrize("energy_mev", [100, 140])
def test_dose_in_water_holds_the_beam_energy_except_what_neutrons_and_binding_take(generic, energy_mev):
    water = create_centred_image(np.zeros((41, 90, 41)), (4, 2, 4))
    model = generic.beam_model
    proton_count = model.compute_protons_per_mu(np.array([energy_mev])).item()
    beam_j = proton_count * model.interpolate_column(model.mean_energies_mev, energy_mev) * 1e6 * constants.eV
    absorbed_j = calculate_array(generic, water, create_spot_plan(energy_mev)).sum() / RBE * 32e-6
    assert 0.93 < absorbed_j / beam_j < 0.99  # 2 to 5% at these energies (Paganetti, Phys Med Biol 47:747).


@pytest.mark.parametrize("hu", [-740, 1400, 3071], ids=["lung", "bone", "saturated"])
def test_dose_behind_an_edge_agrees_with_mcsquare(generic, hu):
    ct = create_water_block(((X_MM > 0) & (np.abs(Y_MM + 50) < 10), hu))
    plan = create_spot_plan(115)
    (expected_gy,) = simulate_mcsquare_doses(generic, [(ct, plan)], 20_000)
    dose_gy = calculate_array(generic, ct, plan, 120_000)
    for side in (X_MM > 0, X_MM < 0):
        is_water = side & (np.abs(Y_MM) < 76) & (get_array_view(ct) == 0)
        assert dose_gy[is_water].sum() == pytest.approx(expected_gy[is_water].sum(), rel=0.03)
        depth_doses = [(values * is_water).sum(axis=(0, 2)) for values in (dose_gy, expected_gy)]
        assert np.abs(np.subtract(*depth_doses)).max() < 0.05 * depth_doses[1].max()


def test_range_shifter_shortens_the_range_by_its_wet_and_widens_the_spot_with_its_air_gap(generic):
    ct = create_water_block()
    open_gy, near_gy, far_gy = (
        calculate_array(generic, ct, plan)
        for plan in (create_spot_plan(140), *(create_shifted_plan(140, "RS_Block", mm, 40) for mm in (100, 300)))
    )
    table = generic.get_hu_table()
    shortening_mm = find_distal_r80_mm(open_gy, GRID) - find_distal_r80_mm(near_gy, GRID)
    assert shortening_mm * table.look_up(table.rsp, np.zeros(1)).item() == pytest.approx(40, abs=0.5)
    assert near_gy[:, 5].max() > 1.3 * far_gy[:, 5].max()


@given(gantry_deg=st.floats(0, 360), couch_deg=st.floats(0, 360), seed=st.integers(0, 1000))
def test_dose_in_random_anatomy_is_finite_and_not_negative(generic, gantry_deg, couch_deg, seed):
    ct = create_centred_image(np.random.default_rng(seed).choice([-1024, -700, 0, 1500, 30_000], (9, 9, 9)))
    dose_gy = calculate_array(generic, ct, create_spot_plan(120, gantry_deg, couch_deg), 1200, seed)
    assert dose_gy.min() >= 0
    assert 0 < dose_gy.max() < np.inf


def test_seed_gives_the_same_dose_on_any_number_of_threads(generic, monkeypatch):
    arguments = (generic, create_water_block(), create_spot_plan())
    expected_gy = calculate_array(*arguments, seed=3)
    monkeypatch.setattr(cpu, "CORE_COUNT", 5)
    np.testing.assert_array_equal(calculate_array(*arguments, seed=3), expected_gy)
    assert (calculate_array(*arguments, seed=4) != expected_gy).any()


def test_energy_beyond_the_tables_is_refused_by_name(generic):
    model = replace(generic.beam_model, mean_energies_mev=generic.beam_model.mean_energies_mev + 100)
    with pytest.raises(InputError, match=r"test plan: .*mean energy of 3\d\d.* end at 250 MeV"):
        calculate_array(replace(generic, beam_model=model), create_water_block(), create_spot_plan(210))


def test_material_without_nuclear_data_is_refused_by_name(generic):
    calibration = generic.ct_calibration
    exotic = replace(calibration.materials[-1], name="Exotic", components=(), mass_percentages=(), nuclear_data=None)
    machine = replace(generic, ct_calibration=replace(calibration, materials=(*calibration.materials[:-1], exotic)))
    with pytest.raises(InputError, match='"Exotic" has no nuclear cross sections'):
        calculate_array(machine, create_water_block(), create_spot_plan())


def test_exception_in_progress_callback_stops_a_long_simulation(generic):
    class StopError(Exception):
        pass

    def stop(fraction):
        raise StopError

    engine = create_engine("mc", generic, EngineOptions(primaries=2_000_000_000))
    with pytest.raises(StopError):
        engine.calculate_doses([DoseScenario(create_water_block(), create_spot_plan())], stop)


def test_dose_influence_times_mu_gives_the_dose(generic):
    ct = create_water_block()
    plan = create_spot_plan(110, spots=[(-15, 0), (15, 0)])
    region = np.abs(Y_MM) < 76
    influence = create_engine("mc", generic, EngineOptions()).calculate_dose_influence(
        ct, plan, region, ignore_progress
    )
    expected_gy = calculate_array(generic, ct, plan)
    left_gy, right_gy = influence.toarray().T
    assert left_gy.sum() + right_gy.sum() == pytest.approx(expected_gy[region].sum(), rel=0.01)
    assert np.average(X_MM[region], weights=left_gy) == pytest.approx(-15, abs=1)
