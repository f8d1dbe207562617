"""`stfrue dose`: the dose of a plan on one CT."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from threading import Event
from typing import TYPE_CHECKING

import SimpleITK as sitk

from opentps_stfrue.dose.density_overrides.model import DensityOverride
from opentps_stfrue.dose.distribution import mask_external_air
from opentps_stfrue.dose.engines.registry import get_engine_spec
from opentps_stfrue.errors import InputError
from opentps_stfrue.imaging.ct_role import CtRole
from opentps_stfrue.imaging.scan import Scan
from opentps_stfrue.imaging.structures.model import StructureSet
from opentps_stfrue.opentps_adapter.images import to_dose_image
from opentps_stfrue.pipeline.density_overrides import (
    OverriddenCts,
    apply_overrides,
    resolve_overrides,
    segment_body_image,
)
from opentps_stfrue.pipeline.dose_recalculation import (
    DoseCalculationSetup,
    Recalculation,
    load_dose_setup,
    recalculate_doses,
)
from opentps_stfrue.pipeline.inputs.case import validate_structure_set
from opentps_stfrue.pipeline.inputs.discovery import resolve_planned_dose
from opentps_stfrue.pipeline.inputs.input_types import ImageInput, PlanInput, StructuresInput
from opentps_stfrue.pipeline.inputs.loading import format_scan_warnings, load_ct, load_plan, load_structures
from opentps_stfrue.results.directory import create_result_directory
from opentps_stfrue.results.images import write_images
from opentps_stfrue.results.record import Record, create_record
from opentps_stfrue.results.redaction import list_labels, redact_record
from opentps_stfrue.results.sections import create_dose_section
from opentps_stfrue.runtime.progress import ProgressListener, RunContext, Step
from opentps_stfrue.runtime.serialization import parse_option
from opentps_stfrue.settings.choices import OverrideScope
from opentps_stfrue.settings.paths import PathLike, is_none_keyword, validate_output_directory
from opentps_stfrue.settings.site_file import SiteInput, load_site
from opentps_stfrue.treatment.plan import Plan, get_couch_axes

if TYPE_CHECKING:
    from opentps.core.data.images import DoseImage

_DOSE_KEY = "ct"
"""The name of the one dose in result.json."""


@dataclass(frozen=True)
class DoseResult:
    """The result of `calculate_dose`.

    Attributes:
        dose: The dose in Gy(RBE) over all fractions, on the CT's grid.
        noise: The standard error of one voxel in the high-dose region, as a fraction of the dose there.
        record: The content of result.json.
    """

    dose: DoseImage
    noise: float
    record: Record


def calculate_dose(
    ct: ImageInput,
    plan: PlanInput,
    *,
    site: SiteInput = None,
    beam_model: PathLike | None = None,
    scanner: PathLike | None = None,
    structures: StructuresInput | None = None,
    overrides: Mapping[str, str] | None = None,
    engine: str | None = None,
    primaries: float | None = None,
    planned_dose: PathLike | None = None,
    physical_dose_includes_rbe: bool | None = None,
    cross_check: bool = True,
    seed: int | None = None,
    show_patient: bool | None = None,
    out: PathLike | None = None,
    progress: ProgressListener | None = None,
    cancel: Event | None = None,
) -> DoseResult:
    """Calculate the dose of a plan on one CT.

    Args:
        ct: A DICOM directory, an image file or a `CTImage`.
        plan: An RT Ion Plan file or a `ProtonPlan`.
        site: The site file, which supplies each of its settings that is None here.
        beam_model: An MCsquare beam model file, or "generic".
        scanner: An MCsquare scanner directory, or "generic".
        structures: The structures whose density overrides apply: an RTSTRUCT file, a directory of masks, an `RTStruct`
            or a list of `ROIMask`. A plan that refers to a structure set and has a beam from below needs them for its
            couch. "none" calculates without any.
        overrides: For each structure name, the CTs that get its density override: "planning", "all" or "none".
        engine: The name of the dose engine.
        primaries: The number of simulated protons. The default is enough for 1% noise.
        planned_dose: The planning system's RT Dose file, or a directory of them, for the cross-check. Without it, the
            cross-check uses the dose that the plan states.
        physical_dose_includes_rbe: Whether a planned dose with the DoseType PHYSICAL is in Gy(RBE).
        cross_check: Whether to compare the result with the planned dose. Set it to False for a CT other than the one
            on which the plan was made; overrides for the planning CT alone are then left out.
        seed: The seed of the random numbers.
        show_patient: Whether the record identifies the patient.
        out: A new or empty directory for dose.nii.gz and result.json. With None, nothing is written.
        progress: Called with the name of a step and its completed fraction, from 0 to 1.
        cancel: An event that stops the calculation when it is set.

    Returns:
        The dose, its noise and its record.

    Raises:
        InputError: An input or option is invalid, a beam exceeds the engine's limits, or the cross-check fails.
        EngineError: The dose engine failed.
        Cancelled: `cancel` was set.
    """
    run = RunContext(progress, cancel)
    validate_output_directory(out)
    site = load_site(site).override_settings(
        beam_model=beam_model,
        scanner=scanner,
        engine=engine,
        primaries=primaries,
        seed=seed,
        show_patient=show_patient,
        physical_dose_includes_rbe=physical_dose_includes_rbe,
    )
    options = site.get_dose_options()
    get_engine_spec(options.engine, site.source)
    cross_check = parse_option("cross_check", cross_check, bool)
    with run.track_step(Step.READ):
        scan = load_ct(ct)
        loaded_plan = load_plan(plan, scan)
        run.warnings += format_scan_warnings(CT=scan)
        structure_set = _load_optional_structures(structures, scan, loaded_plan, run)
        planned_dose_files = resolve_planned_dose(planned_dose, loaded_plan)
        setup = load_dose_setup(loaded_plan, scan, site.get_machine_options(), options, planned_dose_files, run)
        override_options = site.get_override_options(overrides)
        density_overrides = resolve_overrides(structure_set, loaded_plan, scan, setup.machine, override_options)
    if structure_set is None and loaded_plan.metadata.structure_set_uids:
        run.warnings.append("Without `structures`, any couch or density override of the plan is left out.")

    dose, recalculation, overridden_cts = _calculate_on_scan(scan, setup, density_overrides, cross_check, run)

    record = create_record(
        "dose",
        run,
        overridden_cts.sections,
        inputs={
            "ct": scan.source,
            "structures": structure_set.source if structure_set else None,
            "site": site.source,
            **setup.get_input_sources(),
        },
        settings=options.get_stored_settings() | {"cross_check": cross_check},
        seed=options.seed,
        dose=create_dose_section(setup.plan, recalculation.engine, recalculation.doses, recalculation.cross_check),
    )
    labels = list_labels(structure_set, loaded_plan)
    record = redact_record(record, site.show_patient, scan.tags, loaded_plan.metadata.tags, labels=labels)
    if out is not None:
        with create_result_directory(out, record) as directory, run.track_step(Step.WRITE):
            write_images(directory, scan, {"dose": dose})
    return DoseResult(to_dose_image(dose, "Dose, Gy(RBE)"), recalculation.doses[_DOSE_KEY].relative_noise, record)


def _load_optional_structures(
    structures: StructuresInput | None, ct: Scan, plan: Plan, run: RunContext
) -> StructureSet | None:
    if structures is None:
        _require_no_couch_in_beams(plan)
        return None
    if isinstance(structures, str | os.PathLike) and is_none_keyword(structures):
        return None
    structure_set = load_structures(structures, ct)
    run.warnings += validate_structure_set(structure_set, plan)
    return structure_set


def _require_no_couch_in_beams(plan: Plan) -> None:
    """Refuse a beam from below in a plan with a structure set, where a planning system keeps the couch."""
    if not plan.metadata.structure_set_uids:
        return
    for beam in plan.beams:
        source_elevation = beam.compute_axes()[2] @ get_couch_axes(beam.position)[2]
        if source_elevation < -0.01:
            raise InputError(
                f"{plan.source}: beam {beam.name} comes from below, at gantry {beam.gantry_deg:g}°, and the plan's "
                "couch is in its structure set. Specify that structure set with `structures`, or `structures=none` if "
                "the CT itself shows all that the beams cross.",
                "structures",
            )


def _calculate_on_scan(
    ct: Scan, setup: DoseCalculationSetup, overrides: Sequence[DensityOverride], is_planning_ct: bool, run: RunContext
) -> tuple[sitk.Image, Recalculation, OverriddenCts]:
    """Return the dose on the grid of `ct`, the engine's result, and the CT with its overrides."""
    role = CtRole.PLANNING.value if is_planning_ct else "other"
    run.warnings += [
        f'The override of "{override.structure.name}" is left out: `cross_check=False` says that this is not the '
        "planning CT."
        for override in overrides
        if override.applied_to == OverrideScope.PLANNING and not is_planning_ct
    ]
    body = segment_body_image(ct)
    overridden_cts = apply_overrides({role: ct.image}, {role: body}, overrides, setup.machine, run)
    recalculation = recalculate_doses({_DOSE_KEY: overridden_cts.coarse[role]}, setup, run, cross_check=is_planning_ct)
    dose = recalculation.doses[_DOSE_KEY].resample_to_grid(ct.image)
    return mask_external_air(dose, overridden_cts.full_resolution[role], body), recalculation, overridden_cts
