"""`stfrue plan`: a research plan for a CT with structures, so that a patient without a clinical plan can be checked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from threading import Event
from typing import TYPE_CHECKING

from opentps_stfrue.dicom.writers.rt_ion_plan import write_plan
from opentps_stfrue.dose.engines.registry import get_engine_spec
from opentps_stfrue.opentps_adapter.machine_conversion import to_range_shifter
from opentps_stfrue.opentps_adapter.plans import to_proton_plan
from opentps_stfrue.pipeline.density_overrides import resolve_overrides
from opentps_stfrue.pipeline.inputs.input_types import ImageInput, StructuresInput
from opentps_stfrue.pipeline.inputs.loading import format_scan_warnings, load_ct, load_structures
from opentps_stfrue.pipeline.inputs.machine_selection import load_default_machine
from opentps_stfrue.pipeline.plan_design import PLANNING_SEED, Prescription, design_plan
from opentps_stfrue.results.directory import create_result_directory
from opentps_stfrue.results.record import Record, create_record
from opentps_stfrue.results.redaction import list_labels, redact_record
from opentps_stfrue.results.schema import PlanSection
from opentps_stfrue.results.sections import DOSE_MEANING
from opentps_stfrue.runtime.progress import ProgressListener, RunContext, Step
from opentps_stfrue.settings.paths import PathLike, validate_output_directory
from opentps_stfrue.settings.site_file import SiteInput, load_site

if TYPE_CHECKING:
    from opentps.core.data.plan import ProtonPlan


@dataclass(frozen=True)
class PlanResult:
    """The result of `make_plan`.

    Attributes:
        plan: The optimised plan, which `check` and `calculate_dose` accept.
        record: The content of result.json.
    """

    plan: ProtonPlan
    record: Record


def make_plan(
    ct: ImageInput,
    structures: StructuresInput,
    *,
    target: str,
    gantry_deg: Sequence[float],
    dose_gy: float,
    site: SiteInput = None,
    beam_model: PathLike | None = None,
    scanner: PathLike | None = None,
    fractions: int = 1,
    range_shifter: str | None = None,
    overrides: Mapping[str, str] | None = None,
    engine: str | None = None,
    out: PathLike | None = None,
    progress: ProgressListener | None = None,
    cancel: Event | None = None,
) -> PlanResult:
    """Make a research plan that gives a target a uniform dose. The plan is not for treatment.

    Args:
        ct: The planning CT: a DICOM directory, an image file or a `CTImage`.
        structures: An RTSTRUCT file, a directory of masks, an `RTStruct` or a list of `ROIMask`.
        target: The name of the target structure.
        gantry_deg: The gantry angle of each beam.
        dose_gy: The target's mean dose, in Gy(RBE) over all fractions.
        site: The site file, which supplies each of `beam_model`, `scanner` and `engine` that is None.
        beam_model: An MCsquare beam model file, or "generic".
        scanner: An MCsquare scanner directory, or "generic".
        fractions: The number of fractions.
        range_shifter: The ID of a range shifter in the beam model, which all beams then use.
        overrides: For each structure name, the CTs that get its density override: "planning", "all" or "none".
        engine: The name of the dose engine that calculates the dose of each spot.
        out: A new or empty directory for plan.dcm and result.json. With None, nothing is written.
        progress: Called with the name of a step and its completed fraction, from 0 to 1.
        cancel: An event that stops the calculation when it is set.

    Returns:
        The plan and its record.

    Raises:
        InputError: An input or option is invalid, or no energy of the beam model stops in the target.
        EngineError: The dose engine failed.
        Cancelled: `cancel` was set.
    """
    run = RunContext(progress, cancel)
    validate_output_directory(out)
    prescription = Prescription(target, gantry_deg, dose_gy, fractions, range_shifter)
    site = load_site(site).override_settings(beam_model=beam_model, scanner=scanner, engine=engine)
    engine_spec = get_engine_spec(site.engine, site.source)
    with run.track_step(Step.READ):
        machine = load_default_machine(site.get_machine_options())
        scan = load_ct(ct)
        structure_set = load_structures(structures, scan)
        density_overrides = resolve_overrides(structure_set, None, scan, machine, site.get_override_options(overrides))
    run.warnings += [*format_scan_warnings(CT=scan), *structure_set.warnings]

    design = design_plan(scan, structure_set, density_overrides, prescription, machine, engine_spec, run)

    plan = design.plan
    record = create_record(
        "plan",
        run,
        design.overridden_cts.sections,
        inputs={
            "ct": scan.source,
            "structures": structure_set.source,
            "beam_model": machine.beam_model_source,
            "scanner": machine.scanner_source,
            "site": site.source,
        },
        settings={
            "target": target,
            "gantry_deg": prescription.normalised_gantry_deg,
            "dose_gy": dose_gy,
            "fractions": fractions,
            "range_shifter": range_shifter,
            "engine": engine_spec.name,
        },
        seed=PLANNING_SEED,
        plan=PlanSection(meaning=DOSE_MEANING, spot_count=plan.spot_count, target_metrics_gy=design.target_metrics_gy),
    )
    record = redact_record(record, site.show_patient, scan.tags, labels=[target, *list_labels(structure_set, None)])
    if out is not None:
        with create_result_directory(out, record) as directory, run.track_step(Step.WRITE):
            write_plan(
                plan,
                directory / "plan.dcm",
                scan.tags,
                structure_set.uid,
                machine.source_axis_distances_mm,
                machine.beam_model.nozzle_distance_mm,
            )
    return PlanResult(to_proton_plan(plan, lambda name: to_range_shifter(machine.get_range_shifter(name))), record)
