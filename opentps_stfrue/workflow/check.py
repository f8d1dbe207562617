"""`stfrue check`: recalculating a plan's dose on the anatomy of a treatment day, and assessing the change."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING

from opentps_stfrue.analysis.beam_paths import BeamPath
from opentps_stfrue.analysis.comparison import DoseComparison, find_target_names
from opentps_stfrue.analysis.goals.assessment import PlanAssessment
from opentps_stfrue.dose.engines.registry import get_engine_spec
from opentps_stfrue.imaging.ct_role import CT_NAMES, CtRole
from opentps_stfrue.imaging.grid import fill_outside_mask
from opentps_stfrue.opentps_adapter.images import to_dose_image
from opentps_stfrue.pipeline.check_inputs import CheckInputs, load_check_inputs
from opentps_stfrue.pipeline.contour_propagation import PropagatedStructures, propagate_structures
from opentps_stfrue.pipeline.daily_doses import DailyDoses, calculate_daily_doses, collect_daily_images, pop_dose_images
from opentps_stfrue.pipeline.dose_assessment import DoseAssessment, assess_daily_doses
from opentps_stfrue.pipeline.inputs.discovery import Inputs
from opentps_stfrue.pipeline.inputs.input_types import CouchShiftInput, ImageInput, PlanInput, StructuresInput
from opentps_stfrue.pipeline.synthesis_record import create_synthesis_record
from opentps_stfrue.pipeline.synthetic_ct import SynthesisOutput, synthesize_cts
from opentps_stfrue.report.check_report import write_check_report
from opentps_stfrue.results.check_files import (
    CheckFiles,
    compute_dose_variances,
    create_deformation_field,
    write_check_files,
)
from opentps_stfrue.results.dicom_export import write_dicom_directory
from opentps_stfrue.results.directory import create_result_directory
from opentps_stfrue.results.record import Record
from opentps_stfrue.results.sections import create_assessment_sections, create_dose_section
from opentps_stfrue.runtime.progress import ProgressCallback, ProgressListener, RunContext, Step, ignore_progress
from opentps_stfrue.settings.options import CheckRequest
from opentps_stfrue.settings.paths import PathLike, validate_output_directory
from opentps_stfrue.settings.request import build_check_request
from opentps_stfrue.settings.site_file import SiteInput
from opentps_stfrue.workflow.synthesize import SynthesisResult

if TYPE_CHECKING:
    from opentps.core.data.images import DoseImage


@dataclass(frozen=True)
class CheckResult:
    """The result of `check`.

    Attributes:
        answer: The verdict on the plan, with its reasons and the verdict on each goal.
        comparison: The DVH metrics of each structure on the planning CT and on the synthetic CT.
        beams: The change of each beam's water-equivalent path.
        record: The content of result.json.
    """

    answer: PlanAssessment
    comparison: DoseComparison
    beams: tuple[BeamPath, ...]
    record: Record
    _synthesis: SynthesisOutput = field(repr=False)
    _files: CheckFiles = field(repr=False)

    @cached_property
    def synthesis(self) -> SynthesisResult:
        """The synthetic CT and its bounds."""
        return SynthesisResult(self.record, self._synthesis)

    @cached_property
    def doses(self) -> dict[str, DoseImage]:
        """The doses "planning", "sct", "lower" and "upper" on the planning CT's grid, in Gy(RBE) for all fractions."""
        return {
            role: to_dose_image(dose, f"Dose on the {CT_NAMES[role]}, Gy(RBE)")
            for role, dose in self._files.doses.items()
        }

    @cached_property
    def difference(self) -> DoseImage:
        """The dose on the synthetic CT minus that on the planning CT, and zero outside the synthetic CT's body."""
        doses = self._files.doses
        difference = fill_outside_mask(doses[CtRole.SCT] - doses[CtRole.PLANNING], self._synthesis.body, 0)
        return to_dose_image(difference, "Dose on the sCT − planning, Gy(RBE)")

    def write_files(
        self, directory: Path, dicom: bool = False, report_progress: ProgressCallback = ignore_progress
    ) -> None:
        """Write every file of the result except result.json into the existing `directory`."""
        stored_check = write_check_files(self._files, self.record, directory)
        write_check_report(stored_check)
        if dicom:
            write_dicom_directory(
                directory,
                stored_check.images.__getitem__,
                self._synthesis.study_context,
                report_progress,
                engine=self.record["dose"]["engine"],
            )


def check(
    cbct: ImageInput | None = None,
    pct: ImageInput | None = None,
    plan: PlanInput | None = None,
    structures: StructuresInput | None = None,
    *,
    folder: PathLike | Inputs | None = None,
    site: SiteInput = None,
    beam_model: PathLike | None = None,
    scanner: PathLike | None = None,
    model: PathLike | None = None,
    reg: PathLike | None = None,
    aligned: bool = False,
    couch_shift: CouchShiftInput | None = None,
    match_on: PathLike | None = None,
    segmentation: str | None = None,
    overrides: Mapping[str, str] | None = None,
    planned_dose: PathLike | None = None,
    physical_dose_includes_rbe: bool | None = None,
    goals: PathLike | None = None,
    contours: str | None = None,
    deform_targets: bool | None = None,
    cbct_structures: StructuresInput | None = None,
    engine: str | None = None,
    anchor: bool | None = None,
    primaries: float | None = None,
    seed: int | None = None,
    dicom: bool | None = None,
    show_patient: bool | None = None,
    out: PathLike | None = None,
    progress: ProgressListener | None = None,
    cancel: Event | None = None,
) -> CheckResult:
    """Recalculate a plan's dose on the anatomy that a CBCT shows, and assess the change.

    An input that is None is searched for in `folder`, and an option that is None comes from the site file. At most one
    of `reg`, `aligned`, `couch_shift` and `match_on` may be set.

    Args:
        cbct: The CBCT of the treatment day: a path or a `CTImage`.
        pct: The planning CT: a path or a `CTImage`.
        plan: The plan: the path of an RT Ion Plan, or a `ProtonPlan`.
        structures: The planning structures: an RTSTRUCT file, a directory of masks, or OpenTPS structures.
        folder: A patient's DICOM export, or the result of `find_inputs`. An input can then also be a UID in it.
        site: The site file. The default is the file in STFRUE_SITE, or else the user's own.
        beam_model: The machine's MCsquare beam data library, or "generic" for OpenTPS's.
        scanner: The CT's MCsquare scanner directory, or "generic" for OpenTPS's.
        model: The directory of a calibrated model bundle. The default is "starter", the one in the package.
        reg: The treatment match, as a DICOM REG or ITK .tfm file. "none" ignores the one in `folder`.
        aligned: Whether the CBCT already shows the treatment position.
        couch_shift: The couch movement after the scan, by IEC 61217: lateral, longitudinal and vertical in mm, then
            optionally the rotation, or rotation, pitch and roll, in degrees. It may be text or numbers.
        match_on: The name of a structure, or the path of a mask image, on which to register.
        segmentation: "stfrue" (the default) or "stock" for OpenTPS's body and bone masks.
        overrides: The CTs that receive a structure's density override, by its name: "planning", "all" or "none".
        planned_dose: The planning system's RT Dose, or a directory of beam doses, as a cross-check. "none" ignores the
            one in `folder`.
        physical_dose_includes_rbe: How to read a PHYSICAL planned dose if the plan's own doses do not decide it.
        goals: A file of clinical goals.
        contours: How structures follow the anatomy: "rigid" (the default), "deformed" or "fixed".
        deform_targets: Whether `contours="deformed"` also deforms the targets.
        cbct_structures: Structures drawn on the CBCT, which replace the planning structures of the same names.
        engine: The name of a dose engine: "mc" (the default), "mcsquare" or "fast".
        anchor: Whether the fast engine's changes are added to a Monte Carlo planning dose. By default they are where
            that is more accurate.
        primaries: The number of simulated protons for each dose. By default they are chosen by the noise.
        seed: The Monte Carlo seed. The default is 0.
        dicom: Whether `out` also receives the CTs and doses as DICOM.
        show_patient: Whether the report and the record identify the patient.
        out: A new or empty output directory. By default nothing is written.
        progress: Called with the name of a step and its completed fraction, from 0 to 1.
        cancel: An event that stops the call when it is set.

    Returns:
        The verdicts, the DVH metrics, the doses and the synthetic CT.

    Raises:
        InputError: An input or an option cannot be used.
        EngineError: The dose engine failed.
        Cancelled: `cancel` was set.
    """
    request = build_check_request(
        site,
        cbct=cbct,
        pct=pct,
        plan=plan,
        structures=structures,
        folder=folder,
        beam_model=beam_model,
        scanner=scanner,
        model=model,
        reg=reg,
        aligned=aligned,
        couch_shift=couch_shift,
        match_on=match_on,
        segmentation=segmentation,
        overrides=overrides,
        planned_dose=planned_dose,
        physical_dose_includes_rbe=physical_dose_includes_rbe,
        goals=goals,
        contours=contours,
        deform_targets=deform_targets,
        cbct_structures=cbct_structures,
        engine=engine,
        anchor=anchor,
        primaries=primaries,
        seed=seed,
        dicom=dicom,
        show_patient=show_patient,
    )
    return run_check(request, out, progress, cancel)


def run_check(
    request: CheckRequest,
    output_directory: PathLike | None = None,
    progress: ProgressListener | None = None,
    cancel: Event | None = None,
) -> CheckResult:
    """Run the check that `request` describes, and write its result to `output_directory` unless that is None."""
    run = RunContext(progress, cancel)
    validate_output_directory(output_directory)
    get_engine_spec(request.dose.engine, request.site_file)  # Reject an unknown engine before reading anything.
    inputs = load_check_inputs(request, run)
    structures = inputs.structure_set.structures
    goal_metrics = [goal.metric for goal in inputs.goals]

    synthesis = synthesize_cts(inputs.case, inputs.bundle, request.synthesis.segmentation, run)
    daily_images = collect_daily_images(synthesis)
    daily_doses = calculate_daily_doses(
        daily_images, inputs.dose_setup, inputs.overrides, goal_metrics, run, structures=structures
    )
    target_names = find_target_names(structures, daily_doses.doses[CtRole.PLANNING])
    propagated = propagate_structures(
        inputs.structure_set, inputs.cbct_structures, target_names, synthesis, request.contours, run
    )
    assessment = assess_daily_doses(daily_doses, structures, propagated.structures, inputs.goals, synthesis, run)

    files = _collect_files(synthesis, daily_doses, propagated, assessment, run)
    record = _create_record(request, inputs, synthesis, daily_doses, assessment, run)
    result = CheckResult(
        assessment.plan_assessment, assessment.comparison, assessment.beam_paths, record, synthesis, files
    )
    if output_directory is not None:
        with create_result_directory(output_directory, record) as directory, run.track_step(Step.WRITE) as report:
            result.write_files(directory, request.output.dicom, report)
    return result


def _collect_files(
    synthesis: SynthesisOutput,
    daily_doses: DailyDoses,
    propagated: PropagatedStructures,
    assessment: DoseAssessment,
    run: RunContext,
) -> CheckFiles:
    """Collect the images and tables of the result. This takes the full-resolution doses out of `daily_doses`."""
    with run.track_step(Step.COMPARE):
        deformation_field = None
        if propagated.deformation is not None:
            deformation_field = create_deformation_field(propagated.deformation, synthesis.reference.matrix)
        return CheckFiles(
            planning_ct=synthesis.planning_ct,
            images=synthesis.images,
            doses=pop_dose_images(daily_doses),
            overridden_cts=daily_doses.overridden_cts.full_resolution,
            cbct=synthesis.cbct,
            daily_body=synthesis.body,
            changes=synthesis.anatomical_changes,
            comparison=assessment.comparison,
            assessment=assessment.plan_assessment,
            beam_paths=assessment.beam_paths,
            dose_variances=compute_dose_variances(daily_doses.recalculation.doses),
            deformation_field=deformation_field,
        )


def _create_record(
    request: CheckRequest,
    inputs: CheckInputs,
    synthesis: SynthesisOutput,
    daily_doses: DailyDoses,
    assessment: DoseAssessment,
    run: RunContext,
) -> Record:
    recalculation = daily_doses.recalculation
    plan = inputs.dose_setup.plan
    return create_synthesis_record(
        "check",
        request,
        inputs.case,
        synthesis,
        run,
        create_assessment_sections(assessment.plan_assessment, assessment.comparison, assessment.beam_paths),
        daily_doses.overridden_cts.sections,
        sources=inputs.sources,
        settings=request.dose.get_stored_settings() | request.contours.get_stored_settings(),
        seed=request.dose.seed,
        dose=create_dose_section(plan, request.dose.engine, recalculation.doses, recalculation.cross_check),
    )
