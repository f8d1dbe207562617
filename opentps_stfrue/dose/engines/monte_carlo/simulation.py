"""The dose of one scenario in independent batches, to which more histories can be added."""

from typing import NamedTuple

import numpy as np

from opentps_stfrue.dose.distribution import replace_gas_dose
from opentps_stfrue.dose.engines.base import DoseScenario
from opentps_stfrue.dose.engines.monte_carlo.devices import select_simulator
from opentps_stfrue.dose.engines.monte_carlo.problem import create_problem
from opentps_stfrue.dose.statistical_uncertainty import DEFAULT_BATCH_COUNT
from opentps_stfrue.runtime.progress import ProgressCallback
from opentps_stfrue.treatment.machine import Machine


class HistorySet(NamedTuple):
    """Histories that sample the whole plan. Equal sets have the same random numbers in every scenario.

    Attributes:
        seed: The user's seed.
        number: Sets with different numbers are independent.
        primaries: The number of histories in all batches together. It is rounded up to fill the batches evenly.
    """

    seed: int
    number: int
    primaries: int

    def create_streams(self) -> np.ndarray:
        """Return the key of each batch's random stream."""
        return np.random.SeedSequence([self.seed, self.number]).generate_state(DEFAULT_BATCH_COUNT, np.uint64)


class Simulation:
    """Accumulates the scores of `scenario` over sets of histories."""

    def __init__(self, scenario: DoseScenario, machine: Machine) -> None:
        self._ct = scenario.ct
        self._problem = create_problem(scenario, machine)
        self._scores = self._problem.create_scores(DEFAULT_BATCH_COUNT)
        self._batch_history_count = 0

    def add_histories(self, history_set: HistorySet, report_progress: ProgressCallback) -> None:
        """Simulate `history_set` on the CPU or the GPU."""
        history_count = -(-history_set.primaries // DEFAULT_BATCH_COUNT)
        simulate = select_simulator(self._problem)
        simulate(self._problem, history_set.create_streams(), history_count, self._scores, report_progress)
        self._batch_history_count += history_count

    def compute_batches(self) -> np.ndarray:
        """Return each batch's estimate of the whole dose in Gy(RBE), as a new array [batch, z, y, x]."""
        problem = self._problem
        gy_per_score = problem.gy_per_score * problem.proton_count / self._batch_history_count
        batches = problem.get_ct_view(self._scores) * np.float32(gy_per_score)
        replace_gas_dose(batches, self._ct)
        return batches
