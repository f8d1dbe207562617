"""The commands that create, calibrate and evaluate a model.

"The paper" is the publication that the plugin implements (docs/paper.md). The priors are the body and bone masks that
the network receives: "stale" ones come from an earlier CT, and "truth" ones from the true CT. "starter" is the model
bundle in the package.
"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import opentps_stfrue as stfrue
from opentps_stfrue.cli.console import open_progress_bar, print_scores, print_summary, print_time_estimate
from opentps_stfrue.cli.options import ENGINE_METAVAR, OutputDirectory, SiteFile, validate_paths
from opentps_stfrue.settings.options import DEFAULT_ENGINE

app = typer.Typer()

Dataset = Annotated[
    Path,
    Argument(help="A directory of patients or DICOM exports, SynthRAD, Pancreatic-CT-CBCT-SEG, or a prepared dataset."),
]
Model = Annotated[str, Argument(help="A model bundle's directory, or 'starter'.")]
Deform = Annotated[
    bool,
    Option("--deform", help="For pairs of different days: deform the CT to the CBCT, and leave mismatched gas out."),
]
Preset = Annotated[str, Option(metavar="small|paper|gpu", help="For a CPU, the paper's, or a longer one for guided.")]
Steps = Annotated[int | None, Option(metavar="N", help="Training steps.  [default: the preset's]")]
Batch = Annotated[
    int | None, Option(metavar="N", help="Slices in a step, over all processes.  [default: the preset's]")
]
Crop = Annotated[
    int | None, Option(metavar="N", help="Train and evaluate on the central N × N pixels.  [default: the preset's]")
]
Slices = Annotated[int | None, Option(metavar="N", help="Take N evenly spread slices of each scan.  [default: all]")]
Alpha = Annotated[float, Option(metavar="A", help="The fraction of voxels, rays and metrics that the bounds may miss.")]
Seed = Annotated[int, Option(metavar="N", help="The seed of every random choice.")]
Dose = Annotated[bool, Option(help="Calculate dose for the patients who have structures.")]
BeamModel = Annotated[str | None, Option(metavar="B", help="The plans' MCsquare beam data library, or 'generic'.")]
Scanner = Annotated[str | None, Option(metavar="T", help="The CTs' MCsquare scanner directory, or 'generic'.")]
Engine = Annotated[str, Option(metavar=ENGINE_METAVAR, help="The dose engine.")]


@app.command()
def simulate(
    images: Annotated[list[Path], Argument(help="One CT for each patient.")],
    out: OutputDirectory,
    scans: Annotated[int, Option(metavar="N", help="Treatment days for each patient.")] = 1,
    site: Annotated[str | None, Option(metavar="TEXT", help="The body site, to record.")] = None,
    seed: Seed = 0,
) -> None:
    """Make a dataset of simulated treatment days from plain CTs."""
    validate_paths(out, *images)
    with open_progress_bar() as progress:
        result = stfrue.simulate(images, out=out, scans=scans, site=site, seed=seed, progress=progress)
    print_summary(result.record, out)


@app.command()
def prepare(dataset: Dataset, out: OutputDirectory, deform: Deform = False) -> None:
    """Align a dataset's scans and cache them as arrays."""
    validate_paths(out, dataset)
    with open_progress_bar() as progress:
        result = stfrue.prepare(dataset, out=out, deform=deform, progress=progress)
    print_summary(result.record, out)


@app.command()
def train(
    dataset: Dataset,
    out: OutputDirectory,
    network: Annotated[str | None, Option(metavar="unetpp|guided|fast-ddpm", help="[default: unetpp]")] = None,
    inputs: Annotated[str | None, Option(metavar="cbct|seg|cbct+seg", help="[default: cbct+seg]")] = None,
    preset: Preset = "small",
    steps: Steps = None,
    batch: Batch = None,
    crop: Crop = None,
    priors: Annotated[str, Option(metavar="stale|truth", help="'truth' is the paper's protocol.")] = "stale",
    deform: Deform = False,
    fine_tune: Annotated[str | None, Option(metavar="MODEL", help="Start from this bundle, or 'starter'.")] = None,
    precision: Annotated[str, Option(metavar="auto|bf16|fp16|fp32", help="'auto' is the device's fastest.")] = "auto",
    alpha: Annotated[float, Option(metavar="A", help="Keep enough calibration patients for this α.")] = 0.1,
    seed: Seed = 0,
) -> None:
    """Train a network. After an interruption, the same command continues."""
    validate_paths(out, dataset)
    with open_progress_bar() as progress:
        result = stfrue.train(
            dataset,
            out=out,
            network=network,
            inputs=inputs,
            preset=preset,
            steps=steps,
            batch=batch,
            crop=crop,
            priors=priors,
            deform=deform,
            fine_tune=fine_tune,
            precision=precision,
            alpha=alpha,
            seed=seed,
            progress=progress,
        )
    if result.record["model"]:  # Of several processes, only the first writes the bundle.
        print_summary(result.record, out)
        print("The model has no bounds until you run stfrue calibrate on it.")


@app.command()
def calibrate(
    model: Model,
    dataset: Dataset,
    out: OutputDirectory,
    method: Annotated[
        str, Option(metavar="M", help="adaptive, patient-weighted-margin, pw-scp, pw-scp-adj, pw-crc or pw-crc-adj.")
    ] = "adaptive",
    alpha: Alpha = 0.1,
    slices: Slices = None,
    deform: Deform = False,
    dose: Dose = True,
    site: SiteFile = None,
    beam_model: BeamModel = None,
    scanner: Scanner = None,
    engine: Engine = DEFAULT_ENGINE,
) -> None:
    """Write a copy of a model with calibrated conformal bounds."""
    validate_paths(out, dataset)
    with open_progress_bar() as progress:
        result = stfrue.calibrate(
            model,
            dataset,
            out=out,
            method=method,
            alpha=alpha,
            slices=slices,
            deform=deform,
            dose=dose,
            site=site,
            beam_model=beam_model,
            scanner=scanner,
            engine=engine,
            progress=progress,
        )
    print_summary(result.record, out)


@app.command()
def evaluate(
    model: Model,
    dataset: Dataset,
    out: OutputDirectory,
    slices: Slices = None,
    deform: Deform = False,
    dose: Dose = True,
    site: SiteFile = None,
    beam_model: BeamModel = None,
    scanner: Scanner = None,
    engine: Engine = DEFAULT_ENGINE,
) -> None:
    """Score a model and the baselines on test patients."""
    validate_paths(out, dataset)
    with open_progress_bar() as progress:
        result = stfrue.evaluate(
            model,
            dataset,
            out=out,
            slices=slices,
            deform=deform,
            dose=dose,
            site=site,
            beam_model=beam_model,
            scanner=scanner,
            engine=engine,
            progress=progress,
        )
    print_scores(result)
    print_summary(result.record, out)


@app.command()
def paper(
    dataset: Dataset,
    out: OutputDirectory,
    preset: Preset = "small",
    priors: Annotated[str, Option(metavar="truth|stale|both", help="'truth' is the paper's protocol.")] = "both",
    steps: Steps = None,
    batch: Batch = None,
    crop: Crop = None,
    slices: Slices = None,
    samples: Annotated[int | None, Option(metavar="N", help="Diffusion samples.  [default: the preset's]")] = None,
    deform: Deform = False,
    alpha: Alpha = 0.1,
    seed: Seed = 0,
) -> None:
    """Make the paper's Table 1 and Figures 3 and 4 for a dataset."""
    validate_paths(out, dataset)
    with open_progress_bar() as progress:
        result = stfrue.reproduce_paper(
            dataset,
            out=out,
            preset=preset,
            priors=priors,
            steps=steps,
            batch=batch,
            crop=crop,
            slices=slices,
            samples=samples,
            deform=deform,
            alpha=alpha,
            seed=seed,
            announce=print_time_estimate,
            progress=progress,
        )
    print((out / "table1.md").read_text(encoding="utf-8"))
    print_summary(result.record, out)
