"""`MCsquareEngine`: its pilot run, its dose influence and its warnings."""

import numpy as np
import pytest

from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.engines.base import EngineOptions, create_scenarios
from opentps_stfrue.opentps_adapter.mcsquare import engine as mcsquare_engine
from opentps_stfrue.opentps_adapter.mcsquare.engine import MCsquareEngine
from opentps_stfrue.runtime.progress import ignore_progress
from tests.builders.engine_doses import X_MM, Y_MM, Z_MM, calculate_fast_doses, create_water_block
from tests.builders.images import create_centred_image
from tests.builders.plans import create_spot_plan

RELATIVE_NOISE = 0.02


def create_noisy_dose(ct, plan, machine, primaries, rng, report_progress):
    """Replace `simulate_dose`. The standard error of the mean of two batches is half their difference."""
    batches = np.multiply.outer([1 - RELATIVE_NOISE, 1 + RELATIVE_NOISE], np.ones(ct.GetSize()[::-1]))
    return DoseDistribution(batches.astype("f4"), ct, primaries)


@pytest.mark.parametrize(
    ("primaries", "expected_hook_calls"),
    [
        (None, [(240_000, True), (pytest.approx(4 * 240_000, rel=1e-4), False)]),
        (5000, [(5000, False)]),
        (10_000_000, [(240_000, True), (10_000_000, False)]),
    ],
    ids=["for 1% noise", "few", "many"],
)
def test_calculate_doses_runs_pilot_only_before_long_simulation(generic, monkeypatch, primaries, expected_hook_calls):
    hook_calls = []

    def record_call(scenario, primaries, simulate, *, is_pilot):
        hook_calls.append((primaries, is_pilot))
        return simulate()

    monkeypatch.setattr(mcsquare_engine, "simulate_dose", create_noisy_dose)
    engine = MCsquareEngine(generic, EngineOptions(primaries, planning_dose_hook=record_call))
    cts = [create_centred_image(np.zeros((4, 4, 4)))] * 3
    doses = engine.calculate_doses(create_scenarios(cts, create_spot_plan()), ignore_progress)
    assert hook_calls == expected_hook_calls
    assert [dose.primaries for dose in doses] == [hook_calls[-1][0]] * 3


def test_calculate_dose_influence_column_has_integral_and_centroid_of_its_spot(generic):
    ct = create_water_block()
    spots = [(-15, 5), (12, -10)]
    region = (np.abs(Y_MM) < 70) & (X_MM < 35)
    engine = MCsquareEngine(generic, EngineOptions())
    matrix = engine.calculate_dose_influence(ct, create_spot_plan(spots=spots), region, ignore_progress).toarray()
    points_mm = np.column_stack([X_MM[region], Y_MM[region], Z_MM[region]])
    for column, spot in zip(matrix.T, spots, strict=True):
        expected = calculate_fast_doses(generic, [(ct, create_spot_plan(spots=[spot]))])[0][region]
        assert column.sum() == pytest.approx(expected.sum(), rel=0.03)
        np.testing.assert_allclose(column @ points_mm / column.sum(), expected @ points_mm / expected.sum(), atol=1.5)


def test_check_applicability_metal_gives_warning_and_no_limit(generic):
    engine = MCsquareEngine(generic, EngineOptions())
    rod = ((np.abs(X_MM) < 3) & (np.abs(Y_MM + 40) < 3), 7000)
    (issue,) = engine.check_applicability([create_water_block(rod)], create_spot_plan(90))
    assert issue.description.startswith("100% of beam B1 crosses metal")
    assert not issue.exceeds_limit
    assert engine.check_applicability([create_water_block()], create_spot_plan(90)) == []
