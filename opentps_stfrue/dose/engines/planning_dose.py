"""Choosing the number of primaries for the planning dose, which every stochastic engine does in the same way."""

from collections.abc import Callable
from functools import partial

from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.engines.base import DoseScenario, EngineOptions
from opentps_stfrue.runtime.progress import ProgressCallback, scale_progress

_PILOT_PRIMARIES = 240_000
_PILOT_PROGRESS_FRACTION = 0.03


def calculate_planning_dose(
    scenario: DoseScenario,
    options: EngineOptions,
    simulate: Callable[[DoseScenario, int, ProgressCallback], DoseDistribution],
    report_progress: ProgressCallback,
) -> DoseDistribution:
    """Call `simulate` through `options.planning_dose_hook`, after a pilot run unless few primaries are given.

    The pilot's noise gives the required number of primaries, and its dose reveals a gross fault without delay.
    """

    def simulate_through_hook(primaries: int, start: float, stop: float, *, is_pilot: bool) -> DoseDistribution:
        simulate_dose = partial(simulate, scenario, primaries, scale_progress(report_progress, start, stop))
        return options.planning_dose_hook(scenario, primaries, simulate_dose, is_pilot=is_pilot)

    primaries = options.primaries
    if primaries is None or primaries > 10 * _PILOT_PRIMARIES:
        pilot_dose = simulate_through_hook(_PILOT_PRIMARIES, 0, _PILOT_PROGRESS_FRACTION, is_pilot=True)
        primaries = primaries or pilot_dose.estimate_required_primaries()
    return simulate_through_hook(primaries, _PILOT_PROGRESS_FRACTION, 1, is_pilot=False)
