"""The doses of worst-case goals: one for each combination of a set-up error and a proton range error.

There are twelve for each CT, so they come from the scenario engine, which the registry names for each engine. If the
nominal dose is another engine's or has noise, the scenario engine gives only the changes from it. A stochastic scenario
engine does that itself, by correlated sampling.

Each combination is a *scenario*, and the *nominal* dose is the one without errors. A nominal dose to which the scenario
engine's changes are added is an *anchor*. Its *baseline* is the scenario engine's own dose without errors.
"""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import SimpleITK as sitk

from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.engines.anchored import compute_anchored_dose
from opentps_stfrue.dose.engines.base import Correlating, DoseScenario
from opentps_stfrue.dose.engines.validation import require_applicable
from opentps_stfrue.dose.scenarios import (
    RobustnessSettings,
    ScenarioDose,
    create_density_scaled_cts,
    create_shifted_plans,
    merge_into_halves,
)
from opentps_stfrue.pipeline.dose_recalculation import DoseCalculationSetup, commission_engine
from opentps_stfrue.runtime.progress import RunContext, Step, ignore_progress, scale_progress

type ScenarioDoses = dict[RobustnessSettings, list[ScenarioDose]]
"""The doses of all scenarios on one CT, for each size of the errors."""


def require_scenario_engine(cts: Sequence[sitk.Image], setup: DoseCalculationSetup) -> None:
    """Raise an `EngineNotApplicableError` if a beam exceeds a limit of the scenario engine on any of `cts`."""
    require_applicable(
        setup.create_scenario_engine(),
        cts,
        setup.plan,
        setup.machine,
        engine_phrase=setup.scenario_engine_spec.prose_name,
        remedy="That engine calculates the worst-case goals here. Use `engine=mc`, or make them nominal.",
    )


def calculate_scenario_doses(
    nominal_doses: Mapping[str, DoseDistribution],
    robustness_settings: Collection[RobustnessSettings],
    setup: DoseCalculationSetup,
    run: RunContext,
) -> dict[str, ScenarioDoses]:
    """Calculate the scenarios of each of `robustness_settings` on the CT of each nominal dose, by the dose's name."""
    scenario_doses: dict[str, ScenarioDoses] = {
        name: {settings: [] for settings in robustness_settings} for name in nominal_doses
    }
    if not robustness_settings:
        return scenario_doses
    engine = setup.create_scenario_engine()
    commission_engine(engine, setup.plan, run)
    with run.track_step(Step.SCENARIOS) as report_progress:
        if isinstance(engine, Correlating):
            for index, (name, nominal_dose) in enumerate(nominal_doses.items()):
                keys, scenarios = _list_scenarios({name: nominal_dose}, robustness_settings, setup)
                start, stop = index / len(nominal_doses), (index + 1) / len(nominal_doses)
                doses = engine.iterate_changed_doses(
                    nominal_dose, setup.plan, scenarios, scale_progress(report_progress, start, stop)
                )
                for (_, settings), dose in zip(keys, doses, strict=True):
                    scenario_doses[name][settings].append(merge_into_halves(dose))
            return scenario_doses
        anchors = {
            name: replace(dose, batches=dose.batches.mean(axis=0)[None])  # A scenario needs only the mean dose.
            for name, dose in nominal_doses.items()
            if not setup.is_scenario_baseline(dose)
        }
        baselines = {
            name: engine.calculate_doses([DoseScenario(anchor.ct, setup.plan)], ignore_progress)[0]
            for name, anchor in anchors.items()
        }
        keys, scenarios = _list_scenarios(nominal_doses, robustness_settings, setup)
        pending_doses = deque(engine.calculate_doses(scenarios, report_progress))
        for name, settings in keys:
            dose = pending_doses.popleft()  # Release each dose's batches once its mean is stored.
            if name in anchors:
                dose = compute_anchored_dose(anchors[name], baselines[name], dose)
            scenario_doses[name][settings].append((dose.mean,))
    return scenario_doses


def _list_scenarios(
    nominal_doses: Mapping[str, DoseDistribution],
    robustness_settings: Collection[RobustnessSettings],
    setup: DoseCalculationSetup,
) -> tuple[list[tuple[str, RobustnessSettings]], list[DoseScenario]]:
    """Return the name and the settings of each scenario, and the scenarios, of which those of one plan are adjacent."""
    table = setup.machine.get_hu_table()
    keys = []
    scenarios = []
    for settings in robustness_settings:
        scaled_cts = [
            (name, ct)
            for name, dose in nominal_doses.items()
            for ct in create_density_scaled_cts(dose.ct, table, settings.range_percent)
        ]
        for plan in create_shifted_plans(setup.plan, settings.setup_mm):
            keys += [(name, settings) for name, _ in scaled_cts]
            scenarios += [DoseScenario(ct, plan) for _, ct in scaled_cts]
    return keys, scenarios
