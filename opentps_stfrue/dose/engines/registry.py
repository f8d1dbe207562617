"""The dose engines by name, with what the front ends and the pipeline must know about each.

To add an engine, implement `base.DoseEngine` and add an `EngineSpec` to `ENGINES`. An engine is imported only when it
is created, so a help text or a form can list the engines without loading numpy or OpenTPS.
"""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING

from opentps_stfrue.errors import InputError

if TYPE_CHECKING:
    from opentps_stfrue.dose.engines.base import DoseEngine, EngineOptions
    from opentps_stfrue.treatment.machine import Machine


@dataclass(frozen=True)
class EngineSpec:
    """The registry entry of a dose engine.

    Attributes:
        name: The value of the option `engine`, which is also stored in a result.
        import_path: `module:attribute` of a class or function that creates the engine from `(machine, options)`.
        label: The name in a list box.
        description: One sentence, for a tooltip or a help text.
        is_stochastic: Whether the engine simulates primaries, so that its doses have statistical noise.
        reference_engine: For an approximate engine, the name of the engine that gives the dose of record. It also
            calculates the planning dose of an anchored check, in which this engine calculates only the changes from
            that dose.
        scenario_engine: For an engine that is too slow for worst cases and sensitivity doses, the name of the engine
            that calculates them. With None, this engine does.
        phrase: The name in running text, where that is not `label`.
    """

    name: str
    import_path: str
    label: str
    description: str = ""
    is_stochastic: bool = False
    reference_engine: str | None = None
    scenario_engine: str | None = None
    phrase: str | None = None

    @property
    def prose_name(self) -> str:
        """The name in running text, such as "MCsquare" or "the fast engine"."""
        return self.phrase or self.label

    @property
    def is_approximate(self) -> bool:
        """Whether the doses have a model error that their statistical noise does not include."""
        return self.reference_engine is not None


ENGINES = {
    spec.name: spec
    for spec in (
        EngineSpec(
            "mc",
            "opentps_stfrue.dose.engines.monte_carlo.engine:MonteCarloEngine",
            label="Monte Carlo",
            description="The plugin's Monte Carlo engine, which gives the dose of record for any anatomy.",
            is_stochastic=True,
            phrase="the Monte Carlo engine",
        ),
        EngineSpec(
            "mcsquare",
            "opentps_stfrue.opentps_adapter.mcsquare.engine:MCsquareEngine",
            label="MCsquare",
            description="The Monte Carlo engine that OpenTPS ships, which is about thirty times slower.",
            is_stochastic=True,
            scenario_engine="fast",
        ),
        EngineSpec(
            "fast",
            "opentps_stfrue.opentps_adapter.mcsquare.engine:create_fast_engine",
            label="Fast",
            description="A pencil-beam engine that takes seconds, and refuses beams through lung or metal.",
            reference_engine="mc",
            phrase="the fast engine",
        ),
    )
}
"""In the order in which the front ends list them."""


def get_engine_spec(name: str, site_file: str | None = None) -> EngineSpec:
    """Return the registry entry `name`. The error for an unknown name mentions `site_file`, which can have set it."""
    if name not in ENGINES:
        location = f", here or in {site_file}" if site_file else ""
        *first_names, last_name = ENGINES
        choices = f"{', '.join(first_names)} or {last_name}"
        raise InputError(f'There is no dose engine "{name}". Use {choices}{location}.', "engine")
    return ENGINES[name]


def create_engine(name: str, machine: Machine, options: EngineOptions) -> DoseEngine:
    """Import the engine `name`, and create it for `machine`."""
    return pkgutil.resolve_name(get_engine_spec(name).import_path)(machine, options)
