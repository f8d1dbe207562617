"""The commands that work on one patient, and `gui` and `doctor`.

A command first validates its paths and options, then reads the DICOM headers, and only then imports its workflow,
which takes seconds. So a typing error is reported at once. A command's docstring is its help text.
"""

from collections.abc import Collection
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from opentps_stfrue.cli import options
from opentps_stfrue.cli.console import (
    format_message,
    open_progress_bar,
    print_check_result,
    print_selected_inputs,
    print_summary,
    print_warnings,
)
from opentps_stfrue.cli.options import IMAGE_HELP, STRUCTURES_HELP, validate_paths
from opentps_stfrue.dose.engines.registry import get_engine_spec
from opentps_stfrue.errors import InputError
from opentps_stfrue.settings.choices import InputRole, SegmentationMethod
from opentps_stfrue.settings.options import CheckRequest
from opentps_stfrue.settings.paths import is_none_keyword, parse_overrides
from opentps_stfrue.settings.request import build_check_request, build_synthesis_request
from opentps_stfrue.settings.site_file import Site, load_site

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(version("opentps-stfrue"))
        raise typer.Exit


@app.callback()
def stfrue(_: Annotated[bool, Option("--version", callback=_print_version, help="Show the version.")] = False) -> None:
    """Is this proton plan still right for today's anatomy, and how sure are we? Research software."""


@app.command()
def demo(out: options.OutputDirectory = Path("stfrue-demo")) -> None:
    """Run a whole check on a phantom that has lost weight."""
    validate_paths(out)
    with open_progress_bar() as progress:
        from opentps_stfrue.workflow.demo import demo

        result = demo(out=out, progress=progress)
    print_check_result(result, out)


@app.command()
def check(
    out: options.OutputDirectory,
    folder: options.ExportDirectory = None,
    cbct: options.Cbct = None,
    pct: options.Pct = None,
    plan: options.PlanFile = None,
    structures: options.Structures = None,
    planned_dose: options.PlannedDose = None,
    physical_dose_includes_rbe: options.PhysicalDoseIncludesRbe = None,
    goals: options.Goals = None,
    contours: options.Contours = None,
    deform_targets: options.DeformTargets = None,
    cbct_structures: options.CbctStructures = None,
    reg: options.Reg = None,
    aligned: options.Aligned = False,
    couch_shift: options.CouchShift = None,
    match_on: options.MatchOn = None,
    override: options.Overrides = None,
    site: options.SiteFile = None,
    beam_model: options.BeamModel = None,
    scanner: options.Scanner = None,
    model: options.Model = None,
    segmentation: options.Segmentation = None,
    engine: options.Engine = None,
    anchor: options.Anchor = None,
    primaries: options.Primaries = None,
    seed: options.Seed = None,
    dicom: options.Dicom = None,
    show_patient: options.ShowPatient = None,
) -> None:
    """Report how the plan's dose has changed with today's anatomy."""
    input_paths = [folder] if folder else [cbct, pct, plan, structures]  # With an export, an option can be a UID.
    validate_paths(out, goals, cbct_structures, *input_paths)
    request = build_check_request(
        site,
        folder=folder,
        cbct=cbct,
        pct=pct,
        plan=plan,
        structures=structures,
        planned_dose=planned_dose,
        physical_dose_includes_rbe=physical_dose_includes_rbe,
        goals=goals,
        contours=contours,
        deform_targets=deform_targets,
        cbct_structures=cbct_structures,
        reg=reg,
        aligned=aligned,
        couch_shift=couch_shift,
        match_on=match_on,
        overrides=parse_overrides(override or []),
        beam_model=beam_model,
        scanner=scanner,
        model=model,
        segmentation=segmentation,
        engine=engine,
        anchor=anchor,
        primaries=primaries,
        seed=seed,
        dicom=dicom,
        show_patient=show_patient,
    )
    request.machine.require_machine()
    get_engine_spec(request.dose.engine, request.site_file)
    with open_progress_bar() as progress:
        from opentps_stfrue.pipeline.inputs.discovery import DOSE_ROLES

        request = _select_inputs(request, DOSE_ROLES)
        from opentps_stfrue.workflow.check import run_check

        result = run_check(request, out, progress)
    print_check_result(result, out)


@app.command()
def find(
    folder: Annotated[Path, Argument(help="A patient's DICOM export.")],
    cbct: options.Cbct = None,
    pct: options.Pct = None,
    plan: options.PlanFile = None,
    structures: options.Structures = None,
    planned_dose: options.PlannedDose = None,
    reg: options.Reg = None,
) -> None:
    """Show what a check would take from a patient's export."""
    from opentps_stfrue.workflow.find_inputs import find_inputs

    inputs = find_inputs(
        folder, cbct=cbct, pct=pct, plan=plan, structures=structures, reg=reg, planned_dose=planned_dose
    )
    print_selected_inputs(inputs.chosen)
    print_warnings(inputs.warnings)


@app.command()
def segment(
    image: Annotated[Path, Argument(help=f"A CT: {IMAGE_HELP}")],
    out: options.OutputDirectory,
    segmentation: options.Segmentation = None,
) -> None:
    """Find the body and the bones in a CT."""
    validate_paths(out, image)
    with open_progress_bar() as progress:
        from opentps_stfrue.pipeline.inputs.discovery import resolve_image

        validated_ct = resolve_image(image)
        from opentps_stfrue.workflow.segment import segment

        method = segmentation or SegmentationMethod.STFRUE
        result = segment(validated_ct, segmentation=method, out=out, progress=progress)
    print_summary(result.record, out)


@app.command()
def synthesize(
    out: options.OutputDirectory,
    folder: options.ExportDirectory = None,
    cbct: options.Cbct = None,
    pct: options.Pct = None,
    reg: options.Reg = None,
    aligned: options.Aligned = False,
    couch_shift: options.CouchShift = None,
    match_on: options.MatchOn = None,
    plan: Annotated[Path | None, Option(metavar="FILE", help="The RT Ion Plan, for a --couch-shift.")] = None,
    structures: Annotated[Path | None, Option(metavar="S", help="The structures, for --match-on.")] = None,
    site: options.SiteFile = None,
    model: options.Model = None,
    segmentation: options.Segmentation = None,
    dicom: options.Dicom = None,
    show_patient: options.ShowPatient = None,
) -> None:
    """Make a synthetic CT and its bounds from a CBCT."""
    input_paths = [folder] if folder else [cbct, pct, plan, structures]  # With an export, an option can be a UID.
    validate_paths(out, *input_paths)
    request = build_synthesis_request(
        site,
        folder=folder,
        cbct=cbct,
        pct=pct,
        reg=reg,
        aligned=aligned,
        couch_shift=couch_shift,
        match_on=match_on,
        plan=plan,
        structures=structures,
        model=model,
        segmentation=segmentation,
        dicom=dicom,
        show_patient=show_patient,
    )
    with open_progress_bar() as progress:
        from opentps_stfrue.pipeline.inputs.discovery import SYNTHESIS_ROLES

        request = _select_inputs(request, SYNTHESIS_ROLES)
        from opentps_stfrue.workflow.synthesize import run_synthesis

        result = run_synthesis(request, out, progress)
    print(f"Alignment: {result.alignment.source}; residual {result.alignment.residual}")
    print_summary(result.record, out)


@app.command()
def plan(
    ct: options.Ct,
    structures: Annotated[Path, Option(metavar="S", help=STRUCTURES_HELP)],
    target: Annotated[str, Option(metavar="NAME", help="The structure to treat.")],
    gantry: Annotated[str, Option(metavar="DEG[,DEG…]", help="The beams' gantry angles.")],
    dose: Annotated[float, Option(metavar="GY", help="The target's dose in Gy(RBE), over all fractions.")],
    out: options.OutputDirectory,
    site: options.SiteFile = None,
    beam_model: options.BeamModel = None,
    scanner: options.Scanner = None,
    fractions: Annotated[int, Option(metavar="N", help="The number of fractions.")] = 1,
    range_shifter: Annotated[str | None, Option(metavar="ID", help="One of the beam model's, for all beams.")] = None,
    override: options.Overrides = None,
    engine: options.Engine = None,
) -> None:
    """Make a research plan, for data that comes without one."""
    validate_paths(out, ct, structures)
    settings = _load_dose_settings(site, beam_model=beam_model, scanner=scanner, engine=engine)
    overrides = parse_overrides(override or [])
    gantry_deg = _parse_gantry_angles(gantry)
    with open_progress_bar() as progress:
        from opentps_stfrue.pipeline.inputs.discovery import resolve_image

        validated_ct = resolve_image(ct)
        from opentps_stfrue.workflow.make_plan import make_plan

        result = make_plan(
            validated_ct,
            structures,
            target=target,
            gantry_deg=gantry_deg,
            dose_gy=dose,
            site=settings,
            fractions=fractions,
            range_shifter=range_shifter,
            overrides=overrides,
            out=out,
            progress=progress,
        )
    print_summary(result.record, out / "plan.dcm")


@app.command()
def dose(
    ct: options.Ct,
    plan: Annotated[Path, Option(metavar="FILE", help="An RT Ion Plan.")],
    out: options.OutputDirectory,
    site: options.SiteFile = None,
    beam_model: options.BeamModel = None,
    scanner: options.Scanner = None,
    structures: Annotated[Path | None, Option(metavar="S", help="The RTSTRUCT, for its overrides, or none.")] = None,
    override: options.Overrides = None,
    engine: options.Engine = None,
    primaries: options.Primaries = None,
    planned_dose: options.PlannedDose = None,
    physical_dose_includes_rbe: options.PhysicalDoseIncludesRbe = None,
    cross_check: Annotated[
        bool, Option(help="Refuse a dose over 10% off the planned one. Turn off for a CT other than the planning CT.")
    ] = True,
    seed: options.Seed = None,
    show_patient: options.ShowPatient = None,
) -> None:
    """Calculate a plan's dose on one CT."""
    validate_paths(out, ct, plan, None if is_none_keyword(structures) else structures)
    settings = _load_dose_settings(
        site, beam_model=beam_model, scanner=scanner, engine=engine, primaries=primaries, seed=seed
    )
    overrides = parse_overrides(override or [])
    with open_progress_bar() as progress:
        from opentps_stfrue.pipeline.inputs.discovery import gather_inputs

        specified = {InputRole.PCT: ct, InputRole.PLAN: plan, InputRole.PLANNED_DOSE: planned_dose}
        inputs = gather_inputs(None, specified, ())
        from opentps_stfrue.workflow.calculate_dose import calculate_dose

        result = calculate_dose(
            inputs.pct,
            inputs.plan,
            site=settings,
            structures=structures,
            overrides=overrides,
            planned_dose=planned_dose,
            physical_dose_includes_rbe=physical_dose_includes_rbe,
            cross_check=cross_check,
            show_patient=show_patient,
            out=out,
            progress=progress,
        )
    if result.noise:
        print(f"Noise in the high-dose region: {result.noise:.1%}")
    print_summary(result.record, out / "dose.nii.gz")


@app.command()
def gui() -> None:
    """Start OpenTPS with the Dose check panel."""
    from opentps_stfrue.gui.launcher import launch_gui

    launch_gui()


@app.command()
def doctor(site: options.SiteFile = None, model: options.Model = None) -> None:
    """Test this installation, and give a remedy for each fault."""
    from opentps_stfrue.workflow.doctor import doctor

    findings = doctor(site=site, model=model)
    for finding in findings:
        print(f"{'ok' if finding.ok else 'FAULT':6}{finding.part:10}{format_message(finding.text)}")
    raise typer.Exit(0 if all(finding.ok for finding in findings) else 1)


def _load_dose_settings(site_file: Path | None, **settings: object) -> Site:
    """Apply `settings` to the site file, and validate the machine and the engine."""
    site = load_site(site_file).override_settings(**settings)
    site.get_machine_options().require_machine()
    get_engine_spec(site.engine, site.source)
    return site


def _parse_gantry_angles(text: str) -> list[float]:
    try:
        return [float(angle) for angle in text.replace(",", " ").split()]
    except ValueError:
        raise InputError(f'`gantry_deg` is "{text}". Expected angles in degrees, such as 0,90.', "gantry_deg") from None


def _select_inputs(request: CheckRequest, roles: Collection[InputRole]) -> CheckRequest:
    """Find and print the inputs of `request`, and return a request that holds them."""
    from opentps_stfrue.pipeline.inputs.discovery import gather_request_inputs, replace_request_inputs

    inputs = gather_request_inputs(request, roles)
    print_selected_inputs(inputs.chosen)
    return replace_request_inputs(request, inputs)
