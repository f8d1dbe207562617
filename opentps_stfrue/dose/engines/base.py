"""The interface of a dose engine.

An engine is created from a `Machine` and `EngineOptions`, by its entry in `registry.ENGINES`. It only calculates: its
callers optimise, cache, compare with the planned dose, and turn applicability issues into warnings or errors.

Every plan that an engine receives has passed through `Machine.resolve_plan`, and the axes of every CT are parallel to
the patient's x, y and z.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import SimpleITK as sitk
from scipy import sparse

from opentps_stfrue.dose.distribution import DoseDistribution
from opentps_stfrue.runtime.progress import ProgressCallback
from opentps_stfrue.treatment.plan import Plan


class DoseScenario(NamedTuple):
    """The input of one dose: a plan on a CT. A set-up error is a plan with shifted isocentres."""

    ct: sitk.Image
    plan: Plan


def create_scenarios(cts: Iterable[sitk.Image], plan: Plan) -> list[DoseScenario]:
    """Return one scenario for each of `cts`, all with the same `plan`."""
    return [DoseScenario(ct, plan) for ct in cts]


@dataclass(frozen=True)
class ApplicabilityIssue:
    """A reason why an engine's dose can be wrong for one beam."""

    description: str
    """Full sentences for a warning. If `exceeds_limit`, a clause such as "beam 1 crosses 40 mm of lung"."""
    exceeds_limit: bool = False
    """Whether the dose would be so wrong that it must not be calculated."""


class PlanningDoseHook(Protocol):
    """The function through which an engine passes a slow simulation of the first scenario, the planning dose.

    The caller of the engine supplies it, and can so return a cached dose without calling `simulate`, or raise an error
    for an implausible dose before the other scenarios are started. `simulate` must depend only on the machine, the
    seed, `scenario` and `primaries`. `is_pilot` marks a short run that precedes the real one.
    """

    def __call__(
        self, scenario: DoseScenario, primaries: int, simulate: Callable[[], DoseDistribution], *, is_pilot: bool
    ) -> DoseDistribution: ...


def _simulate_directly(
    scenario: DoseScenario, primaries: int, simulate: Callable[[], DoseDistribution], *, is_pilot: bool
) -> DoseDistribution:
    return simulate()


class MonitoredRegion(NamedTuple):
    """A structure whose change in dose must be precise: in D95 for a target, and else in Dmean."""

    mask: sitk.Image
    """On any grid."""
    is_target: bool


@dataclass(frozen=True)
class EngineOptions:
    """The settings of an engine. A deterministic engine ignores them."""

    primaries: int | None = None
    """The number of simulated protons for each dose. With None, the engine chooses enough for its target noise."""
    seed: int = 0
    planning_dose_hook: PlanningDoseHook = _simulate_directly
    monitored_regions: Sequence[MonitoredRegion] = ()
    """For an engine that chooses the primaries of each changed dose by its noise."""


class DoseCalculator(Protocol):
    """The part of an engine that calculates doses."""

    def calculate_doses(
        self, scenarios: Sequence[DoseScenario], report_progress: ProgressCallback
    ) -> list[DoseDistribution]:
        """Return the dose to water of each scenario, in Gy(RBE) over all fractions, on the grid of its CT.

        The CTs share one grid. Callers pass together the scenarios whose doses they will subtract, so that an engine
        can share work or random numbers among them. Scenarios with the same plan are adjacent, and hold one object.
        """
        ...


class DoseEngine(DoseCalculator, Protocol):
    """What every registered engine implements."""

    def calculate_dose_influence(
        self, ct: sitk.Image, plan: Plan, region: np.ndarray, report_progress: ProgressCallback
    ) -> sparse.csc_array:
        """Return the dose of each spot in Gy(RBE) per MU, as [voxel of the boolean mask `region`, spot]."""
        ...

    def check_applicability(self, cts: Sequence[sitk.Image], plan: Plan) -> list[ApplicabilityIssue]:
        """Return the reasons why this engine's dose of `plan` can be wrong on any of `cts`, without calculating it."""
        ...


@runtime_checkable
class Correlating(Protocol):
    """A stochastic engine that calculates a change from one of its own doses with far less noise than a new dose."""

    def iterate_changed_doses(
        self,
        reference: DoseDistribution,
        plan: Plan,
        scenarios: Sequence[DoseScenario],
        report_progress: ProgressCallback,
    ) -> Iterator[DoseDistribution]:
        """Yield the dose of each scenario, correlated with `reference`, which is this engine's dose of `plan`."""
        ...


@runtime_checkable
class Commissionable(Protocol):
    """An engine with a slow preparation for a new machine, which callers can show as a step of its own."""

    def commission(self, plan: Plan, report_progress: ProgressCallback) -> None:
        """Prepare to calculate `plan`. The other methods do that themselves if this one was not called."""
        ...
