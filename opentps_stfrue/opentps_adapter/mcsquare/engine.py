"""The two engines that need MCsquare: MCsquare itself, and the fast engine, which is commissioned with it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from scipy import sparse

from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.dose.engines.base import ApplicabilityIssue, DoseScenario, EngineOptions
from opentps_stfrue.dose.engines.pencil_beam.applicability import find_metal_issues
from opentps_stfrue.dose.engines.pencil_beam.engine import PencilBeamEngine
from opentps_stfrue.dose.engines.planning_dose import calculate_planning_dose
from opentps_stfrue.opentps_adapter.mcsquare.runner import simulate_beamlets, simulate_dose, simulate_scenarios
from opentps_stfrue.runtime.progress import ProgressCallback, scale_progress
from opentps_stfrue.treatment.machine import Machine
from opentps_stfrue.treatment.plan import Plan

_PRIMARIES_PER_SPOT = 3000


def create_fast_engine(machine: Machine, options: EngineOptions) -> PencilBeamEngine:
    """Create the pencil-beam engine, with MCsquare as the reference for its kernels. It needs none of `options`."""
    return PencilBeamEngine(machine, simulate_scenarios)


@dataclass(frozen=True)
class MCsquareEngine:
    """MCsquare as a `DoseEngine`. Each scenario is an independent simulation."""

    machine: Machine
    options: EngineOptions

    def calculate_doses(
        self, scenarios: Sequence[DoseScenario], report_progress: ProgressCallback
    ) -> list[DoseDistribution]:
        """Return the dose of each scenario. All have as many primaries as the first."""
        count = len(scenarios)
        report_planning_progress = scale_progress(report_progress, 0, 1 / count)
        doses = [
            calculate_planning_dose(scenarios[0], self.options, self._simulate_planning_dose, report_planning_progress)
        ]
        for index, (ct, plan) in enumerate(scenarios[1:], start=1):
            rng = np.random.default_rng([self.options.seed, index])
            report_dose_progress = scale_progress(report_progress, index / count, (index + 1) / count)
            doses.append(simulate_dose(ct, plan, self.machine, doses[0].primaries, rng, report_dose_progress))
        return doses

    def calculate_dose_influence(
        self, ct: sitk.Image, plan: Plan, region: np.ndarray, report_progress: ProgressCallback
    ) -> sparse.csc_array:
        """Return Gy(RBE) per MU as [voxel of `region`, spot], from a fixed number of primaries for each spot."""
        rng = np.random.default_rng(self.options.seed)
        return simulate_beamlets(ct, plan, self.machine, region, _PRIMARIES_PER_SPOT, rng, report_progress)

    def check_applicability(self, cts: Sequence[sitk.Image], plan: Plan) -> list[ApplicabilityIssue]:
        """Return a warning for each beam that crosses metal."""
        return find_metal_issues(cts, plan, self.machine)

    def _simulate_planning_dose(
        self, scenario: DoseScenario, primaries: int, report_progress: ProgressCallback
    ) -> DoseDistribution:
        rng = np.random.default_rng([self.options.seed, 0, primaries])
        return simulate_dose(scenario.ct, scenario.plan, self.machine, primaries, rng, report_progress)
