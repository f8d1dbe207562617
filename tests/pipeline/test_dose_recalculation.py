"""What the pipeline adds to an engine: anchoring, the cross-check and the warnings."""

from dataclasses import replace

import numpy as np
import pytest

from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.engines.monte_carlo.engine import MonteCarloEngine
from opentps_stfrue.errors import InputError
from opentps_stfrue.pipeline.dose_recalculation import DoseCalculationSetup, recalculate_doses
from opentps_stfrue.runtime.progress import RunContext
from opentps_stfrue.settings.options import DoseOptions
from opentps_stfrue.treatment.plan import StatedDose
from tests.builders.engine_doses import X_MM, Y_MM, create_water_block
from tests.builders.plans import create_spot_plan

EDGE_CT = create_water_block(((X_MM > 1) & (Y_MM < -46), -1000))


@pytest.fixture
def simulated_primaries(monkeypatch):
    """Replace the Monte Carlo simulation by a uniform dose of 10 Gy(RBE), and list the primaries of each simulation."""
    calls = []

    def create_uniform_dose(engine, scenario, primaries, report_progress):
        ct = scenario.ct
        calls.append(primaries)
        return DoseDistribution(np.full((2, *ct.GetSize()[::-1]), 10, "f4"), ct, primaries)

    monkeypatch.setattr(MonteCarloEngine, "_simulate_directly", create_uniform_dose)
    return calls


def recalculate(machine, ct, plan, **options):
    run = RunContext()
    setup = DoseCalculationSetup(plan, machine, None, DoseOptions(**options))
    return recalculate_doses({"planning": ct, "sct": ct}, setup, run), run


@pytest.mark.parametrize(
    ("ct", "anchor", "expects_anchor", "expects_edge_warning"),
    [
        (EDGE_CT, None, True, False),
        (EDGE_CT, False, False, True),
        (create_water_block(), None, False, False),
        (create_water_block(), True, True, False),
    ],
    ids=["edge", "edge without anchor", "water", "water with anchor"],
)
def test_recalculate_doses_anchors_beam_along_edge_by_default(
    generic, simulated_primaries, ct, anchor, expects_anchor, expects_edge_warning
):
    result, run = recalculate(generic, ct, create_spot_plan(90), engine="fast", anchor=anchor, primaries=5000)
    assert result.doses["sct"].is_anchored == expects_anchor
    assert simulated_primaries == [5000] * expects_anchor
    assert ("anchor" in run.timings_s) == expects_anchor
    assert any("runs along an edge" in warning for warning in run.warnings) == expects_edge_warning
    assert (
        "The fast engine's own error is not in the noise. The Monte Carlo engine gives the dose of record."
        in run.warnings
    )


@pytest.mark.parametrize(
    ("stated_gy", "expected_primaries"), [(20, [240_000]), (11.5, [240_000, 10_000_000])], ids=["pilot", "full dose"]
)
def test_recalculate_doses_wrong_planning_dose_raises_before_next_simulation(
    generic, simulated_primaries, stated_gy, expected_primaries
):
    plan = replace(create_spot_plan(90), stated_dose=StatedDose(stated_gy, (0, 0, 0)))
    with pytest.raises(InputError, match="beam model"):
        recalculate(generic, create_water_block(), plan, primaries=10_000_000)
    assert simulated_primaries == expected_primaries
