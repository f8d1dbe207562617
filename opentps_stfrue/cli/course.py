"""The `course` command, which checks every CBCT of a treatment."""

from datetime import date
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import opentps_stfrue as stfrue
from opentps_stfrue.cli import options
from opentps_stfrue.cli.console import format_message, open_progress_bar, print_error, print_summary
from opentps_stfrue.errors import InputError
from opentps_stfrue.settings.paths import PathLike, parse_overrides, require_readable_path

_INTERNAL_ERROR_STATUS = 1
_INPUT_ERROR_STATUS = 2

app = typer.Typer()


@app.command()
def course(
    folder: Annotated[Path, Argument(help="A patient's folder with all CBCTs and plans, or a folder of such folders.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder, or an earlier result of this course to add to.")],
    goals: options.Goals = None,
    plan: Annotated[
        list[str] | None, Option(metavar="[DAY=]FILE", help="A plan, and its first day. Repeat for more.")
    ] = None,
    pct: options.Pct = None,
    structures: options.Structures = None,
    contours: options.Contours = None,
    deform_targets: options.DeformTargets = None,
    aligned: options.Aligned = False,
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
    physical_dose_includes_rbe: options.PhysicalDoseIncludesRbe = None,
    show_patient: options.ShowPatient = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="A Dask scheduler to run the checks on.")] = None,
    workers: Annotated[int | None, Option(metavar="N", help="Local Dask workers; 0 for none.")] = None,
) -> None:
    """Check every CBCT of a treatment, and report the trend."""
    for path in filter(None, (folder, goals)):
        require_readable_path(path)
    with open_progress_bar() as progress:
        result = stfrue.course(
            folder,
            out=out,
            plan=_parse_plan_options(plan or []) or None,
            pct=pct,
            structures=structures,
            goals=goals,
            aligned=aligned,
            match_on=match_on,
            overrides=parse_overrides(override or []),
            site=site,
            scheduler=scheduler,
            workers=workers,
            progress=progress,
            contours=contours,
            deform_targets=deform_targets,
            beam_model=beam_model,
            scanner=scanner,
            model=model,
            segmentation=segmentation,
            engine=engine,
            anchor=anchor,
            primaries=primaries,
            seed=seed,
            physical_dose_includes_rbe=physical_dose_includes_rbe,
            show_patient=show_patient,
        )
    for patient in result.patients:
        print(f"{patient.name}: {patient.status} ({patient})")
        for line in patient.describe_scans():
            print(f"  {format_message(line)}")
    print_summary(result.record, out / "report.html")
    for scan in result.refused:
        print_error(scan.refusal)
    if any(scan.is_internal_error for scan in result.refused):
        raise typer.Exit(_INTERNAL_ERROR_STATUS)
    if result.refused:
        raise typer.Exit(_INPUT_ERROR_STATUS)


def _parse_plan_options(values: list[str]) -> dict[date | str, PathLike]:
    """Return each plan by its first day, from values of the form DAY=FILE. A bare FILE applies from the beginning."""
    plans: dict[date | str, PathLike] = {}
    for value in values:
        has_day = "=" in value and not Path(value).exists()
        first_day, source = value.split("=", 1) if has_day else (date.min, value)
        if first_day in plans:
            raise InputError(
                f"The plans {plans[first_day]} and {source} start on the same day. Specify the first day of each, "
                "as in `plan=2027-03-01=FILE`.",
                "plan",
            )
        plans[first_day] = str(source)
    return plans
