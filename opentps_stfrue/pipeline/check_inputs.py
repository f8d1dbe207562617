"""Loading and validating everything that a check needs, before its first slow step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from opentps_stfrue.analysis.goals.model import Goal
from opentps_stfrue.analysis.goals.parser import read_goals
from opentps_stfrue.dose.density_overrides.model import DensityOverride
from opentps_stfrue.imaging.structures.model import RoiObservation, Structure, StructureSet
from opentps_stfrue.pipeline.density_overrides import resolve_overrides
from opentps_stfrue.pipeline.dose_recalculation import DoseCalculationSetup, load_dose_setup
from opentps_stfrue.pipeline.inputs.case import PatientCase, read_case
from opentps_stfrue.pipeline.inputs.cbct_structures import describe_structures_source, load_cbct_structures
from opentps_stfrue.pipeline.inputs.discovery import DOSE_ROLES
from opentps_stfrue.pipeline.inputs.model import load_model
from opentps_stfrue.results.redaction import make_aliases
from opentps_stfrue.runtime.progress import RunContext, Step
from opentps_stfrue.settings.options import CheckRequest
from opentps_stfrue.settings.paths import require_readable_path
from opentps_stfrue.synthesis.bundle.storage import ModelBundle


@dataclass(frozen=True)
class CheckInputs:
    """The loaded inputs of a check.

    Unless the patient may be shown, a structure or beam whose name identifies the patient has an alias everywhere but
    in `case`.
    """

    case: PatientCase
    bundle: ModelBundle
    dose_setup: DoseCalculationSetup
    structure_set: StructureSet
    cbct_structures: dict[str, Structure]
    """The structures that were drawn on the CBCT, by the name of the planning structure that each replaces."""
    goals: tuple[Goal, ...]
    overrides: list[DensityOverride]
    sources: dict[str, str | None]
    """The paths of the inputs that are not in `case`, by their keys in result.json."""


def load_check_inputs(request: CheckRequest, run: RunContext) -> CheckInputs:
    """Load the inputs of `request`, and resolve the names in its goals, overrides and CBCT structures."""
    sources = request.inputs
    goal_file = None if sources.goals is None else read_goals(require_readable_path(sources.goals))
    with run.track_step(Step.READ) as report_progress:
        case = read_case(request, DOSE_ROLES, run, report_progress)
        plan = case.plan
        structure_set = case.structure_set
        assert plan is not None and structure_set is not None
        setup = load_dose_setup(plan, case.planning_ct, request.machine, request.dose, case.inputs.planned_dose, run)
        other_sources = {
            "goals": goal_file.source if goal_file else None,
            "cbct_structures": describe_structures_source(sources.cbct_structures),
        }
        inputs = CheckInputs(
            case=case,
            bundle=load_model(request.synthesis.model),
            dose_setup=setup,
            structure_set=structure_set,
            goals=goal_file.resolve_goals(structure_set, plan) if goal_file else (),
            cbct_structures=load_cbct_structures(sources.cbct_structures, case.cbct, structure_set, run),
            overrides=resolve_overrides(structure_set, plan, case.planning_ct, setup.machine, request.overrides),
            sources=setup.get_input_sources() | other_sources,
        )
        if request.output.show_patient:
            return inputs
        return _apply_aliases(inputs, make_aliases(case.labels, case.patient_tags))


def _apply_aliases(inputs: CheckInputs, aliases: Mapping[str, str]) -> CheckInputs:
    """Replace structure and beam names by their `aliases`. The user's files and options must be resolved first."""

    def get_alias(name: str) -> str:
        return aliases.get(name, name)

    def rename_structure(structure: Structure) -> Structure:
        if structure.name not in aliases:
            return structure
        return replace(structure, name=aliases[structure.name], observation=_preserve_target_type(structure))

    plan = inputs.dose_setup.plan
    beams = tuple(replace(beam, name=get_alias(beam.name)) for beam in plan.beams)
    structures = tuple(map(rename_structure, inputs.structure_set.structures))
    return replace(
        inputs,
        dose_setup=replace(inputs.dose_setup, plan=replace(plan, beams=beams)),
        structure_set=replace(inputs.structure_set, structures=structures),
        cbct_structures={get_alias(name): structure for name, structure in inputs.cbct_structures.items()},
        goals=tuple(replace(goal, structure=get_alias(goal.structure)) for goal in inputs.goals),
        overrides=[replace(override, structure=rename_structure(override.structure)) for override in inputs.overrides],
    )


def _preserve_target_type(structure: Structure) -> RoiObservation:
    """Return the observation of `structure`, with a target type if only its name marks it as a target."""
    if not structure.is_target or structure.observation.interpreted_type.endswith("TV"):
        return structure.observation
    return replace(structure.observation, interpreted_type="PTV" if "PTV" in structure.name.upper() else "CTV")
