"""The doses that show how much the uncertain parts of a synthetic CT can change its dose.

Each cause of uncertainty has alternatives: the tissue outside the CBCT's field of view is varied, a doubtful region
gets its other plausible CT numbers, and the spots that cross matter beyond the planning CT are left out. Only the
differences from a baseline dose matter, so all come from the scenario engine, which is fast.

A *doubtful region* is a part of the synthetic CT whose HU the CBCT does not determine, with its other plausible values.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from opentps_stfrue.analysis.beam_paths import BeamPath
from opentps_stfrue.analysis.metric_sensitivity import OUTSIDE_FOV_CAUSE, SensitivityDoses
from opentps_stfrue.dose.anatomy_scenarios import create_outside_fov_cts, create_region_cts, select_spots
from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.engines.base import Correlating, DoseScenario, create_scenarios
from opentps_stfrue.dose.scenarios import ScenarioDose, merge_into_halves
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.doubtful_region import DoubtfulRegion
from opentps_stfrue.imaging.structures.rigid_propagation import DailyAnatomy
from opentps_stfrue.pipeline.dose_recalculation import DoseCalculationSetup, commission_engine
from opentps_stfrue.runtime.progress import RunContext, Step
from opentps_stfrue.treatment.plan import Plan

_UNSCANNED_CAUSE = "spots that cross matter beyond the edge of the planning CT"


def calculate_sensitivity_doses(
    dose: DoseDistribution,
    anatomy: DailyAnatomy,
    regions: Sequence[DoubtfulRegion],
    paths: Sequence[BeamPath],
    setup: DoseCalculationSetup,
    run: RunContext,
) -> list[SensitivityDoses]:
    """Calculate the alternatives to `dose`, the dose on the synthetic CT, for each cause that a beam reaches.

    Args:
        paths: The path of each beam of the plan.
    """
    table = setup.machine.get_hu_table()
    cts_by_cause = {OUTSIDE_FOV_CAUSE: create_outside_fov_cts(dose, anatomy.body, anatomy.fov, table)}
    cts_by_cause |= {region.cause: create_region_cts(dose, region, anatomy.sct, table) for region in regions}
    cts_by_cause = {cause: cts for cause, cts in cts_by_cause.items() if cts}
    has_unscanned_spots = any(path.unscanned_spots.any() for path in paths)
    if not (cts_by_cause or has_unscanned_spots):
        return []

    engine = setup.create_scenario_engine()
    try:
        commission_engine(engine, setup.plan, run)
    except InputError:  # The engine cannot calculate this plan, so the whole dose counts as uncertain.
        cause = next(iter(cts_by_cause), _UNSCANNED_CAUSE)
        return [SensitivityDoses(cause, (dose.mean,), ((dose.mean * 0,),), is_symmetric=True)]

    has_baseline = isinstance(engine, Correlating) or setup.is_scenario_baseline(dose)
    scenarios = [] if has_baseline else [DoseScenario(dose.ct, setup.plan)]
    for cts in cts_by_cause.values():
        scenarios += create_scenarios(cts, setup.plan)
    if has_unscanned_spots:
        scenarios.append(DoseScenario(dose.ct, _select_unscanned_spots(setup.plan, paths)))

    def reduce_dose(scenario_dose: DoseDistribution) -> ScenarioDose:
        return merge_into_halves(scenario_dose) if isinstance(engine, Correlating) else (scenario_dose.mean,)

    with run.track_step(Step.SCENARIOS) as report_progress:
        scenario_doses = (
            engine.iterate_changed_doses(dose, setup.plan, scenarios, report_progress)
            if isinstance(engine, Correlating)
            else engine.calculate_doses(scenarios, report_progress)
        )
        doses = deque(map(reduce_dose, scenario_doses))

    baseline = reduce_dose(dose) if has_baseline else doses.popleft()
    measured_causes = {region.cause for region in regions if region.is_measured}
    sensitivities = [
        SensitivityDoses(cause, baseline, tuple(doses.popleft() for _ in cts), is_measured=cause in measured_causes)
        for cause, cts in cts_by_cause.items()
    ]
    if has_unscanned_spots:
        remainder = tuple(whole - part for whole, part in zip(baseline, doses.popleft(), strict=True))
        sensitivities.append(SensitivityDoses(_UNSCANNED_CAUSE, baseline, (remainder,), is_symmetric=True))
    return sensitivities


def _select_unscanned_spots(plan: Plan, paths: Sequence[BeamPath]) -> Plan:
    beams = (select_spots(beam, path.unscanned_spots) for beam, path in zip(plan.beams, paths, strict=True))
    return replace(plan, beams=tuple(beams))
