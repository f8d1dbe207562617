"""Calculating a plan's doses on the planning CT and the daily CTs, with any registered engine.

This stage does what an engine does not. It refuses beams beyond the engine's limits, caches the planning dose,
anchors an approximate engine to its reference engine, and cross-checks the planning dose: a comparison with the dose
of the planning system, which reveals a wrong beam model.

To *anchor* is to calculate the planning dose with the accurate reference engine, and only the changes from that dose
with the approximate engine. To *commission* an engine is to fit it to the beam model before its first dose.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import SimpleITK as sitk

from opentps_stfrue.analysis.planned_dose_check import (
    MAX_PLANNED_DOSE_DEVIATION,
    PlannedDoseCheck,
    compare_with_planned_dose,
    compare_with_stated_dose,
)
from opentps_stfrue.dicom.readers.rt_dose import DoseFiles, read_planned_dose
from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.engines.anchored import AnchoredEngine
from opentps_stfrue.dose.engines.base import (
    Commissionable,
    DoseCalculator,
    DoseEngine,
    DoseScenario,
    EngineOptions,
    MonitoredRegion,
    create_scenarios,
)
from opentps_stfrue.dose.engines.registry import EngineSpec, create_engine, get_engine_spec
from opentps_stfrue.dose.engines.validation import require_applicable
from opentps_stfrue.dose.grid import crop_to_beams
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.grid import get_image_content
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.pipeline.inputs.machine_selection import select_machine
from opentps_stfrue.runtime.cache import get_or_compute
from opentps_stfrue.runtime.progress import ProgressCallback, RunContext, Step, ignore_progress
from opentps_stfrue.settings.options import DoseOptions, MachineOptions
from opentps_stfrue.treatment.machine import Machine
from opentps_stfrue.treatment.plan import Plan


class PlannedDose(NamedTuple):
    """The planning system's dose, and the file that it was read from."""

    image: sitk.Image
    source: str


@dataclass(frozen=True)
class DoseCalculationSetup:
    """All that a dose calculation needs besides the CTs."""

    plan: Plan
    """Resolved for `machine`."""
    machine: Machine
    planned_dose: PlannedDose | None
    options: DoseOptions
    monitored_regions: Sequence[MonitoredRegion] = ()

    @property
    def engine_spec(self) -> EngineSpec:
        """The engine of the nominal doses."""
        return get_engine_spec(self.options.engine)

    @property
    def scenario_engine_spec(self) -> EngineSpec:
        """The engine of the worst cases and the sensitivity doses."""
        return get_engine_spec(self.engine_spec.scenario_engine or self.options.engine)

    @property
    def engine_options(self) -> EngineOptions:
        primaries = self.options.primaries
        return EngineOptions(
            None if primaries is None else int(primaries), self.options.seed, monitored_regions=self.monitored_regions
        )

    def create_scenario_engine(self) -> DoseEngine:
        """Create the engine of `scenario_engine_spec`."""
        return create_engine(self.scenario_engine_spec.name, self.machine, self.engine_options)

    def is_scenario_baseline(self, dose: DoseDistribution) -> bool:
        """Return whether the scenario engine would calculate exactly the nominal `dose` on its CT."""
        return self.scenario_engine_spec == self.engine_spec and not dose.is_stochastic

    def get_input_sources(self) -> dict[str, str | None]:
        """Return this setup's entries of `inputs` in result.json."""
        return {
            "plan": self.plan.source,
            "beam_model": self.machine.beam_model_source,
            "scanner": self.machine.scanner_source,
            "planned_dose": self.planned_dose.source if self.planned_dose else None,
        }


@dataclass(frozen=True)
class Recalculation:
    """The doses by the names of their CTs, and the cross-check of the first, if one was possible."""

    engine: str
    doses: dict[str, DoseDistribution]
    cross_check: PlannedDoseCheck | None


def load_dose_setup(
    plan: Plan,
    ct: Scan,
    machine_options: MachineOptions,
    dose_options: DoseOptions,
    planned_dose_files: DoseFiles | None,
    run: RunContext,
) -> DoseCalculationSetup:
    """Load the machine of `plan` and its planned dose, and resolve the plan. `ct` is the planning CT."""
    machine = select_machine(plan, machine_options)
    resolved_plan = machine.resolve_plan(plan)
    run.warnings += plan.metadata.warnings
    planned_dose = None
    if planned_dose_files:
        includes_rbe = dose_options.physical_dose_includes_rbe
        image = read_planned_dose(planned_dose_files, ct, plan.metadata, includes_rbe, run.warnings)
        planned_dose = PlannedDose(image, planned_dose_files.source)
    scan_position = ct.tags.get("PatientPosition")
    beam_positions = sorted({beam.position for beam in plan.beams})
    if scan_position and beam_positions != [scan_position]:
        run.warnings.append(
            f"The patient was scanned {scan_position}, and the plan treats {' and '.join(beam_positions)}."
        )
    return DoseCalculationSetup(resolved_plan, machine, planned_dose, dose_options)


def commission_engine(engine: DoseCalculator, plan: Plan, run: RunContext) -> None:
    """Run the commissioning of `engine`, if it has one, as a step of its own."""
    if isinstance(engine, Commissionable):
        with run.track_step(Step.COMMISSION) as report_progress:
            engine.commission(plan, report_progress)


def recalculate_doses(
    cts: Mapping[str, sitk.Image], setup: DoseCalculationSetup, run: RunContext, cross_check: bool = True
) -> Recalculation:
    """Calculate the dose on each of `cts`, in one call of the engine.

    Args:
        cts: Coarse CTs on one grid. The first is the planning CT. The engine's limits are checked on the first two,
            because the bound CTs that follow the synthetic CT only blur its edges.
        cross_check: Whether to compare the first dose with the planned one.

    Raises:
        EngineNotApplicableError: A beam exceeds a limit of the engine.
        InputError: The first dose is zero in tissue, or disagrees with the planned dose.
    """
    spec = setup.engine_spec
    monitor = _PlanningDoseMonitor(setup, cross_check)
    engine = monitor.create_engine(spec.name)
    with run.track_step(Step.DOSE):
        cropped_cts = crop_to_beams(list(cts.values()), setup.plan, setup.machine.source_axis_distances_mm)
        remedy = f"Use `engine={spec.reference_engine}`." if spec.reference_engine else "Use another `engine`."
        engine_warnings = require_applicable(
            engine, cropped_cts[:2], setup.plan, setup.machine, engine_phrase=spec.prose_name, remedy=remedy
        )

    calculator: DoseCalculator = _MonitoredEngine(engine, Step.DOSE, monitor, run)
    # Where the engine warns about a beam, its change on the reference engine's planning dose is more accurate.
    prefers_anchor = bool(engine_warnings) if setup.options.anchor is None else setup.options.anchor
    if spec.reference_engine and prefers_anchor and len(cts) > 1:
        reference_engine = monitor.create_engine(spec.reference_engine)
        calculator = AnchoredEngine(calculator, _MonitoredEngine(reference_engine, Step.ANCHOR, monitor, run))
    else:
        run.warnings += engine_warnings
    doses = calculator.calculate_doses(create_scenarios(cropped_cts, setup.plan), ignore_progress)

    run.warnings += _list_accuracy_warnings(setup, monitor.cross_check)
    return Recalculation(spec.name, dict(zip(cts, doses, strict=True)), monitor.cross_check)


@dataclass
class _PlanningDoseMonitor:
    """Caches the planning doses that engines simulate, and validates each as soon as it exists."""

    setup: DoseCalculationSetup
    should_cross_check: bool
    cross_check: PlannedDoseCheck | None = field(default=None, init=False)
    """That of the dose that was validated last."""
    _validated_dose: DoseDistribution | None = field(default=None, init=False)

    def create_engine(self, name: str) -> DoseEngine:
        """Create the engine `name`, with this monitor as its `PlanningDoseHook`."""
        options = replace(self.setup.engine_options, planning_dose_hook=partial(self._get_or_simulate, name))
        return create_engine(name, self.setup.machine, options)

    def validate(self, dose: DoseDistribution, *, is_pilot: bool = False) -> None:
        """Raise an `InputError` for an implausible planning dose. A pilot dose may deviate twice as much."""
        if dose is self._validated_dose:
            return
        plan = self.setup.plan
        if not dose.find_high_dose_region().any():
            raise InputError(
                f"{plan.source}: its beams give no dose to tissue. Specify the CT on which the plan was made."
            )
        if self.should_cross_check:
            planned_dose = self.setup.planned_dose
            self.cross_check = (
                compare_with_planned_dose(dose, *planned_dose) if planned_dose else compare_with_stated_dose(dose, plan)
            )
        if self.cross_check:
            max_deviation = (2 if is_pilot else 1) * MAX_PLANNED_DOSE_DEVIATION
            self.cross_check.require_agreement(max_deviation, self.setup.machine.beam_model_source)
        self._validated_dose = None if is_pilot else dose

    def _get_or_simulate(
        self,
        engine_name: str,
        scenario: DoseScenario,
        primaries: int,
        simulate: Callable[[], DoseDistribution],
        *,
        is_pilot: bool,
    ) -> DoseDistribution:
        cache_key = (
            engine_name,
            get_image_content(scenario.ct),
            scenario.plan.beams,
            scenario.plan.fraction_count,
            self.setup.machine.get_cache_key(),
            primaries,
            self.setup.options.seed,
        )
        arrays = get_or_compute("dose", cache_key, lambda: {"batches": simulate().batches})
        dose = DoseDistribution(arrays["batches"], scenario.ct, primaries)
        self.validate(dose, is_pilot=is_pilot)
        return dose


@dataclass(frozen=True)
class _MonitoredEngine:
    """Runs an engine as a step of `run`, which receives its progress, and validates the engine's first dose."""

    engine: DoseEngine
    step: Step
    monitor: _PlanningDoseMonitor
    run: RunContext

    def calculate_doses(
        self, scenarios: Sequence[DoseScenario], report_progress: ProgressCallback
    ) -> list[DoseDistribution]:
        commission_engine(self.engine, scenarios[0].plan, self.run)
        with self.run.track_step(self.step) as report_step_progress:
            doses = self.engine.calculate_doses(scenarios, report_step_progress)
            self.monitor.validate(doses[0])
        return doses


def _list_accuracy_warnings(setup: DoseCalculationSetup, cross_check: PlannedDoseCheck | None) -> list[str]:
    """Return the reasons why the doses can be wrong by more than their noise."""
    spec = setup.engine_spec
    warnings = []
    if spec.reference_engine:
        reference_name = get_engine_spec(spec.reference_engine).prose_name
        warnings += [
            f"{_capitalise(spec.prose_name)}'s own error is not in the noise. "
            f"{_capitalise(reference_name)} gives the dose of record."
        ]
    if cross_check is None:
        warnings.append("The dose was not compared with a planned dose, so a wrong beam model would go unnoticed.")
    elif abs(cross_check.deviation) > MAX_PLANNED_DOSE_DEVIATION:
        warnings.append(
            f"The dose is {cross_check.deviation:+.0%} off the planned one, but too noisy to tell a wrong beam model "
            "from chance. Increase `primaries`."
        )
    warnings += [f"The {part} is OpenTPS's generic one, not your clinic's." for part in setup.machine.generic_parts]
    return warnings


def _capitalise(text: str) -> str:
    """Return `text` with a capital first letter. `str.capitalize` would also change "MCsquare"."""
    return text[:1].upper() + text[1:]
