"""The declarations of the options that several commands share.

An option that defaults to None is taken from the patient's export or from the site file.
"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from opentps_stfrue.dose.engines.registry import ENGINES
from opentps_stfrue.settings.choices import ContourMode, OverrideScope, SegmentationMethod
from opentps_stfrue.settings.options import DEFAULT_ENGINE
from opentps_stfrue.settings.paths import require_readable_path, validate_output_directory

IMAGE_HELP = "a DICOM directory or one of its slices, or a NIfTI, MetaImage or NRRD file."
STRUCTURES_HELP = "An RTSTRUCT file, or a directory of masks named after their structures."
ENGINE_METAVAR = "|".join(ENGINES)
ENGINE_HELP = " ".join(["The dose engine.", *(f"{name}: {spec.description}" for name, spec in ENGINES.items())])

# Inputs
ExportDirectory = Annotated[
    Path | None,
    Argument(help="A patient's DICOM export, in which the inputs are found. An option selects one by its path or UID."),
]
Cbct = Annotated[Path | None, Option(metavar="IMAGE", help=f"The CBCT of the treatment day: {IMAGE_HELP}")]
Pct = Annotated[Path | None, Option(metavar="IMAGE", help=f"The planning CT: {IMAGE_HELP}")]
Ct = Annotated[Path, Option(metavar="IMAGE", help=f"The CT: {IMAGE_HELP}")]
PlanFile = Annotated[Path | None, Option(metavar="FILE", help="An RT Ion Plan.")]
Structures = Annotated[Path | None, Option(metavar="S", help=STRUCTURES_HELP)]
PlannedDose = Annotated[
    Path | None,
    Option(
        metavar="FILE", help="The planning system's RT Dose or a directory of beam doses, as a cross-check; or 'none'."
    ),
]
PhysicalDoseIncludesRbe = Annotated[
    bool | None,
    Option(
        "--physical-dose-includes-rbe/--physical-dose-excludes-rbe",
        help="How to read a PHYSICAL planned dose, if the plan's own doses do not decide it.",
        show_default=False,
    ),
]
Goals = Annotated[Path | None, Option(metavar="FILE", help="Clinical goals, such as: CTV, D95 >= 95% of 70 Gy")]

# Alignment
Reg = Annotated[
    Path | None, Option(metavar="FILE", help="The treatment match: a DICOM REG or ITK .tfm file; or 'none'.")
]
Aligned = Annotated[bool, Option("--aligned", help="The CBCT shows the treatment position, so it is not moved.")]
CouchShift = Annotated[
    str | None,
    Option(
        metavar="LAT,LONG,VERT[,ROT[,PITCH,ROLL]]",
        help="How the couch was moved after the scan: mm and degrees, by IEC 61217.",
    ),
]
MatchOn = Annotated[str | None, Option(metavar="NAME", help="Register on this structure, or on a mask image.")]

# Structures
Overrides = Annotated[
    list[str] | None,
    Option(
        metavar=f"NAME={'|'.join(OverrideScope)}",
        help="The CTs that receive a structure's density override. Repeat the option for more structures.",
    ),
]
Contours = Annotated[
    str | None,
    Option(
        metavar="|".join(ContourMode),
        help="Move the structures with the patient, deform the organs too, or move none.  [default: rigid]",
    ),
]
DeformTargets = Annotated[bool | None, Option("--deform-targets/--rigid-targets", help="Deform the targets too.")]
CbctStructures = Annotated[
    Path | None, Option(metavar="S", help="Structures drawn on the CBCT, which replace those of the same name.")
]

# Settings of the site file
SiteFile = Annotated[
    Path | None, Option(metavar="FILE", help="The site file, with defaults for the options below.  [default: yours]")
]
BeamModel = Annotated[str | None, Option(metavar="B", help="An MCsquare beam data library, or 'generic'.  [required]")]
Scanner = Annotated[str | None, Option(metavar="T", help="An MCsquare scanner directory, or 'generic'.  [required]")]
Model = Annotated[str | None, Option(metavar="DIR", help="The directory of a model bundle.  [default: starter]")]
Segmentation = Annotated[
    str | None,
    Option(metavar="|".join(SegmentationMethod), help="Our body and bone masks, or OpenTPS's.  [default: stfrue]"),
]
Engine = Annotated[str | None, Option(metavar=ENGINE_METAVAR, help=f"{ENGINE_HELP}  [default: {DEFAULT_ENGINE}]")]
Anchor = Annotated[
    bool | None,
    Option(
        "--anchor/--no-anchor",
        help="Add the fast engine's changes to a Monte Carlo planning dose.  [default: where that is more accurate]",
    ),
]
Primaries = Annotated[float | None, Option(metavar="N", help="Protons per dose.  [default: chosen by the noise]")]
Seed = Annotated[int | None, Option(metavar="N", help="The Monte Carlo seed.  [default: 0]")]

# Output
OutputDirectory = Annotated[Path, Option(metavar="DIR", help="A new or empty directory for the results.")]
Dicom = Annotated[bool | None, Option("--dicom/--no-dicom", help="Also write the CTs and doses as DICOM.")]
ShowPatient = Annotated[
    bool | None, Option("--show-patient/--hide-patient", help="Name the patient in the report and in result.json.")
]


def validate_paths(output_directory: Path, *input_paths: Path | None) -> None:
    """Raise an `InputError` unless each of `input_paths` is None or readable, and `output_directory` can be used."""
    for path in filter(None, input_paths):
        require_readable_path(path)
    validate_output_directory(output_directory)
