"""Changes from a planning dose, and the number of histories that they get."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.engines.base import DoseScenario, EngineOptions, MonitoredRegion
from opentps_stfrue.dose.engines.monte_carlo.control_variate import apply_control_variate
from opentps_stfrue.dose.engines.monte_carlo.stopping_rule import StoppingRule
from opentps_stfrue.dose.engines.registry import create_engine
from opentps_stfrue.imaging.grid import create_image_like, get_array_view
from opentps_stfrue.runtime.progress import ignore_progress
from tests.builders.engine_doses import (
    GRID,
    X_MM,
    Y_MM,
    Z_MM,
    calculate_monte_carlo_doses,
    create_water_block,
    find_distal_r80_mm,
)
from tests.builders.plans import create_spot_plan

PLAN = create_spot_plan(100)
WATER = create_water_block()
THINNER_WATER = create_water_block((Y_MM < -72, -1000))
SHIFTED_PLAN = replace(PLAN, beams=(replace(PLAN.beams[0], isocentre_mm=(3.0, 0.0, 0.0)),))
SCENARIOS = {
    "planning": (WATER, PLAN),
    "unchanged": (WATER, PLAN),
    "thinner": (THINNER_WATER, PLAN),
    "shifted": (WATER, SHIFTED_PLAN),
}


@pytest.fixture(scope="module")
def doses(generic):
    return dict(zip(SCENARIOS, calculate_monte_carlo_doses(generic, SCENARIOS.values()), strict=True))


def compute_standard_error(batch_values):
    return batch_values.std(axis=0, ddof=1) / np.sqrt(len(batch_values))


def test_default_planning_dose_has_at_most_one_percent_noise(doses):
    assert 0.005 < doses["planning"].relative_noise < 0.011


def test_unchanged_anatomy_gives_the_planning_dose(doses):
    planning_gy = doses["planning"].batches
    np.testing.assert_allclose(doses["unchanged"].batches, planning_gy, atol=1e-5 * planning_gy.max())


def test_change_moves_the_distal_edge_by_the_lost_water(doses):
    planning_mm, thinner_mm = (find_distal_r80_mm(doses[name].mean) for name in ("planning", "thinner"))
    assert thinner_mm - planning_mm == pytest.approx(4, abs=0.15)


@pytest.mark.parametrize("name", ["thinner", "shifted"])
def test_changed_dose_differs_from_an_independent_one_by_the_stated_noise(generic, doses, name):
    (independent,) = calculate_monte_carlo_doses(generic, [SCENARIOS[name]], primaries=480_000, seed=1)
    region = independent.find_high_dose_region(0.3)
    differences_gy = (get_array_view(doses[name].mean) - get_array_view(independent.mean))[region]
    errors_gy = np.hypot(*(compute_standard_error(dose.batches[:, region]) for dose in (doses[name], independent)))
    assert np.sqrt(np.mean(differences_gy**2) / np.mean(errors_gy**2)) == pytest.approx(1, abs=0.2)
    assert abs(differences_gy.mean()) < 0.005 * get_array_view(independent.mean)[region].mean()


def test_changed_dose_does_not_depend_on_the_other_scenarios(generic, doses):
    (alone,) = create_engine("mc", generic, EngineOptions()).iterate_changed_doses(
        doses["planning"], PLAN, [DoseScenario(*SCENARIOS["shifted"])], ignore_progress
    )
    np.testing.assert_array_equal(alone.batches, doses["shifted"].batches)


def test_given_primaries_share_their_noise_between_cts(generic):
    planning, thinner = calculate_monte_carlo_doses(generic, [(WATER, PLAN), (THINNER_WATER, PLAN)], primaries=24_000)
    entrance = (np.hypot(X_MM, Z_MM) < 5) & (np.abs(Y_MM + 60) < 8)
    change_error_gy = compute_standard_error((thinner.batches - planning.batches)[:, entrance]).mean()
    assert thinner.is_correlated
    independent_error_gy = np.sqrt(2) * compute_standard_error(planning.batches[:, entrance]).mean()
    assert change_error_gy < 0.5 * independent_error_gy


@pytest.mark.parametrize("is_target", [False, True])
def test_stopping_rule_asks_for_the_variance_of_a_monitored_change(is_target):
    reference = DoseDistribution(np.full((12, *X_MM.shape), 100, "f4"), WATER, 1000)
    structure = np.sqrt(X_MM**2 + Y_MM**2 + Z_MM**2) < 4
    batch_errors_gy = 0.6 * np.sqrt(11) * np.resize([1, -1], 12)  # Their mean has a standard error of 0.6 Gy.
    batches = reference.batches + batch_errors_gy[:, None, None, None] * structure
    rule = StoppingRule(reference, [MonitoredRegion(create_image_like(structure, GRID), is_target)])
    assert rule.compute_variance_ratio(batches, np.zeros(X_MM.shape)) == pytest.approx((0.6 / 0.3) ** 2)
    assert StoppingRule(reference, []).compute_variance_ratio(batches, np.zeros(X_MM.shape)) == 0


@given(seed=st.integers(0, 1000), shift=st.sampled_from([0, 1, -2]))
def test_control_variate_removes_the_noise_shared_with_the_shifted_baseline(seed, shift):
    noise = np.random.default_rng(seed).normal(size=(12, 8, 8, 8)).astype("f4")
    batches = 20 + np.roll(noise, shift, axis=3)
    own_variance = apply_control_variate(batches, 10 + noise, np.full_like(noise, 10), np.array([0, 0, shift]))
    np.testing.assert_allclose(batches, 20, atol=1e-3)
    np.testing.assert_allclose(own_variance, 0, atol=1e-5)
