"""The options with which `calibrate` and `evaluate` calculate dose. This module imports no SimpleITK or OpenTPS."""

from dataclasses import dataclass

from opentps_stfrue.datasets.dataset import ScanDataset
from opentps_stfrue.dose.engines.registry import get_engine_spec
from opentps_stfrue.runtime.progress import RunContext
from opentps_stfrue.settings.options import DoseOptions, MachineOptions, OverrideOptions
from opentps_stfrue.settings.paths import GENERIC_MACHINE, PathLike
from opentps_stfrue.settings.site_file import SiteInput, load_site


@dataclass(frozen=True)
class DoseValidationOptions:
    machine: MachineOptions
    dose: DoseOptions
    overrides: OverrideOptions
    includes_worst_cases: bool = True
    """Whether the worst-case metrics are calculated, which take most of the time with a Monte Carlo engine."""


def resolve_dose_options(
    dataset: ScanDataset,
    site: SiteInput,
    beam_model: PathLike | None,
    scanner: PathLike | None,
    engine: str,
    run: RunContext,
) -> DoseValidationOptions | None:
    """Combine the arguments with the site file, or return None if no scan of `dataset` has structures.

    A research plan can be made for any machine. So if no scan has a plan of its own, no machine need be named.
    """
    if not dataset.entries_with_structures:
        return None
    settings = load_site(site).override_settings(beam_model=beam_model, scanner=scanner, engine=engine, anchor=False)
    dose_options = settings.get_dose_options()
    get_engine_spec(dose_options.engine, settings.source)
    has_plans = any("plan" in entry.planning_files for entry in dataset.entries_with_structures)
    if not settings.beam_model and not has_plans:
        settings = settings.override_settings(beam_model=GENERIC_MACHINE, scanner=settings.scanner or GENERIC_MACHINE)
        run.warnings.append("No beam model is named, so the research plans are made with OpenTPS's generic one.")
    machine_options = settings.get_machine_options()
    machine_options.require_machine()
    return DoseValidationOptions(machine_options, dose_options, settings.get_override_options(None))
