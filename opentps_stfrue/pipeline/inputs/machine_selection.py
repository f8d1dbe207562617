"""Selecting the beam model of a plan's treatment machine."""

from opentps_stfrue.errors import InputError
from opentps_stfrue.opentps_adapter.machine_reader import load_machine
from opentps_stfrue.runtime.hashing import compute_digest
from opentps_stfrue.settings.options import MachineOptions
from opentps_stfrue.settings.paths import require_machine_paths
from opentps_stfrue.treatment.machine import Machine
from opentps_stfrue.treatment.plan import RESEARCH_MACHINE, Plan


def load_default_machine(options: MachineOptions) -> Machine:
    """Load the machine of the option `beam_model`, which serves a plan that is not mapped by its machine's name."""
    return _load_with_scanner(options.beam_model, options)


def select_machine(plan: Plan, options: MachineOptions) -> Machine:
    """Load the one beam model that `options` assign to all beams of `plan`, with the scanner tables.

    Raises:
        InputError: A machine has no beam model, the machines have different ones, or an option contradicts them.
    """
    names = sorted({name.casefold(): name for name in plan.metadata.machine_names}.values())
    paths_by_name = {name.casefold(): path for name, path in options.beam_models.items()}
    is_research_plan = names == [RESEARCH_MACHINE] and RESEARCH_MACHINE.casefold() not in paths_by_name
    if not names or is_research_plan or (len(names) == 1 and not paths_by_name):
        return load_default_machine(options)

    quoted_names = " and ".join(f'"{name}"' for name in names)
    for name in names:
        if name.casefold() not in paths_by_name:
            raise InputError(
                f"{plan.source}: TreatmentMachineName is {quoted_names}, and {options.site_file or 'the site file'} "
                f"gives \"{name}\" no beam model. Add '{name}' = 'FILE' under [beam_models] there."
            )
    paths = dict.fromkeys(paths_by_name[name.casefold()] for name in names)
    machine, *other_machines = (_load_with_scanner(path, options) for path in paths)
    if not all(_are_equivalent(machine, other_machine) for other_machine in other_machines):
        raise InputError(
            f"{plan.source}: its beams are on the machines {quoted_names}, which have different beam models, and a "
            "dose is calculated with one. Export the beams of each machine as their own plan."
        )
    explicit_path = options.beam_model_option
    if explicit_path and not _are_equivalent(machine, _load_with_scanner(explicit_path, options)):
        raise InputError(
            f"{plan.source}: the beam model of its machine {quoted_names} is {machine.beam_model_source}, but "
            f"{explicit_path} was given. Leave `beam_model` out, or change [beam_models] in the site file.",
            "beam_model",
        )
    return machine


def _load_with_scanner(beam_model: str | None, options: MachineOptions) -> Machine:
    return load_machine(*require_machine_paths(beam_model, options.scanner))


def _are_equivalent(machine: Machine, other_machine: Machine) -> bool:
    """Return whether both give the same doses, whatever their files are called."""
    return compute_digest(machine.get_cache_key()) == compute_digest(other_machine.get_cache_key())
