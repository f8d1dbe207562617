"""The Monte Carlo engine as a `DoseEngine`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np
import SimpleITK as sitk
from scipy import sparse

from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.engines.base import ApplicabilityIssue, DoseScenario, EngineOptions
from opentps_stfrue.dose.engines.monte_carlo.control_variate import apply_control_variate
from opentps_stfrue.dose.engines.monte_carlo.dose_influence import simulate_dose_influence
from opentps_stfrue.dose.engines.monte_carlo.problem import create_problem
from opentps_stfrue.dose.engines.monte_carlo.simulation import HistorySet, Simulation
from opentps_stfrue.dose.engines.monte_carlo.stopping_rule import StoppingRule
from opentps_stfrue.dose.engines.pencil_beam.applicability import find_metal_issues
from opentps_stfrue.dose.engines.planning_dose import calculate_planning_dose
from opentps_stfrue.imaging.grid import get_spacing_zyx
from opentps_stfrue.runtime.progress import ProgressCallback, scale_progress
from opentps_stfrue.treatment.machine import Machine
from opentps_stfrue.treatment.plan import Plan

_PLANNING_SET_NUMBER = 0
_STAGE_FRACTIONS = (0.03, 0.08, 0.15, 0.23, 0.5, 1.0)
"""The fractions of the planning dose's primaries at which a changed dose can stop.

They are fixed, so that a dose does not depend on the other scenarios. An uncorrelated dose typically needs 0.21.
"""

_EXTRAPOLATION_FACTOR = 0.8
"""The variance ratio is an estimate, so a stage is also tested if it is expected to fall a little short."""

_CHANGED_DOSE_COST = 0.2
"""For the progress: the typical time of a changed dose, relative to that of the planning dose."""


@dataclass(frozen=True)
class MonteCarloEngine:
    """Simulates the planning dose precisely, and every other dose as a correlated change from it."""

    machine: Machine
    options: EngineOptions

    def calculate_doses(
        self, scenarios: Sequence[DoseScenario], report_progress: ProgressCallback
    ) -> list[DoseDistribution]:
        """Return the dose of each scenario. The first is the reference for the others."""
        planning, *others = scenarios
        planning_share = 1 / (1 + len(others) * (1 if self.options.primaries else _CHANGED_DOSE_COST))
        report_planning_progress = scale_progress(report_progress, 0, planning_share)
        dose = calculate_planning_dose(planning, self.options, self._simulate_directly, report_planning_progress)
        report_change_progress = scale_progress(report_progress, planning_share, 1)
        return [dose, *self.iterate_changed_doses(dose, planning.plan, others, report_change_progress)]

    def iterate_changed_doses(
        self,
        reference: DoseDistribution,
        plan: Plan,
        scenarios: Sequence[DoseScenario],
        report_progress: ProgressCallback,
    ) -> Iterator[DoseDistribution]:
        """Yield the dose of each scenario, correlated with `reference`, which is this engine's dose of `plan`."""
        correlator = None
        if scenarios and self.options.primaries is None:
            correlator = _Correlator(reference, plan, self.machine, self.options)
        for index, scenario in enumerate(scenarios):
            report_dose_progress = scale_progress(report_progress, index / len(scenarios), (index + 1) / len(scenarios))
            if correlator:
                batches = correlator.simulate_batches(scenario, report_dose_progress)
            else:
                batches = self._simulate_directly(scenario, reference.primaries, report_dose_progress).batches
            yield DoseDistribution(batches, scenario.ct, reference.primaries, is_correlated=True)

    def calculate_dose_influence(
        self, ct: sitk.Image, plan: Plan, region: np.ndarray, report_progress: ProgressCallback
    ) -> sparse.csc_array:
        """Return Gy(RBE) per MU as [voxel of `region`, spot], from a fixed number of histories for each spot."""
        problem = create_problem(DoseScenario(ct, plan), self.machine)
        return simulate_dose_influence(problem, region, self.options.seed, report_progress)

    def check_applicability(self, cts: Sequence[sitk.Image], plan: Plan) -> list[ApplicabilityIssue]:
        """Return a warning for each beam that crosses metal."""
        return find_metal_issues(cts, plan, self.machine)

    def _simulate_directly(
        self, scenario: DoseScenario, primaries: int, report_progress: ProgressCallback
    ) -> DoseDistribution:
        simulation = Simulation(scenario, self.machine)
        simulation.add_histories(HistorySet(self.options.seed, _PLANNING_SET_NUMBER, primaries), report_progress)
        return DoseDistribution(simulation.compute_batches(), scenario.ct, primaries)


class _Correlator:
    """Simulates each scenario with the history sets of one baseline, until it is precise enough."""

    def __init__(self, reference: DoseDistribution, plan: Plan, machine: Machine, options: EngineOptions) -> None:
        self._reference = reference
        self._plan = plan
        self._machine = machine
        self._stopping_rule = StoppingRule(reference, options.monitored_regions)
        self._baseline = Simulation(DoseScenario(reference.ct, plan), machine)
        self._baseline_batches: list[np.ndarray] = []  # After each stage that has been simulated.
        self._history_sets = [
            HistorySet(options.seed, _PLANNING_SET_NUMBER + 1 + stage, ceil(fraction * reference.primaries))
            for stage, fraction in enumerate(np.diff(_STAGE_FRACTIONS, prepend=0))
        ]

    def simulate_batches(self, scenario: DoseScenario, report_progress: ProgressCallback) -> np.ndarray:
        """Return the dose of `scenario` as [batch, z, y, x]."""
        simulation = Simulation(scenario, self._machine)
        shift_mm = np.subtract(scenario.plan.beams[0].isocentre_mm, self._plan.beams[0].isocentre_mm)
        shift_voxels = shift_mm[::-1] / get_spacing_zyx(scenario.ct)
        required_fraction = 0.0
        for stage, (fraction, history_set) in enumerate(zip(_STAGE_FRACTIONS, self._history_sets, strict=True)):
            # Each stage takes a third of the remaining progress, since another may follow.
            report_stage_progress = scale_progress(report_progress, 1 - (2 / 3) ** stage, 1 - (2 / 3) ** (stage + 1))
            if stage == len(self._baseline_batches):
                self._baseline.add_histories(history_set, scale_progress(report_stage_progress, 0, 0.5))
                self._baseline_batches.append(self._baseline.compute_batches())
            simulation.add_histories(history_set, scale_progress(report_stage_progress, 0.5, 1))
            if fraction < min(required_fraction, 1):
                continue
            batches = simulation.compute_batches()
            baseline_batches = self._baseline_batches[stage]
            own_variance = apply_control_variate(batches, baseline_batches, self._reference.batches, shift_voxels)
            report_stage_progress(1)
            variance_ratio = self._stopping_rule.compute_variance_ratio(batches, own_variance)
            if variance_ratio <= 1:
                break
            required_fraction = _EXTRAPOLATION_FACTOR * fraction * variance_ratio
        report_progress(1)
        return batches
