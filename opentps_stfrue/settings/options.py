"""The options of a check, in frozen groups that are validated on construction and on every copy.

A field has the name of its keyword in the public functions. A pipeline stage receives only its own group. This module
imports no numerical library, so that the command line can reject an invalid option at once.
"""

import os
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from opentps_stfrue.errors import InputError, parse_choice, require_at_least
from opentps_stfrue.runtime.serialization import FrozenModel
from opentps_stfrue.settings.choices import ContourMode, SegmentationMethod
from opentps_stfrue.settings.paths import STARTER_MODEL, is_none_keyword, require_machine_paths

MIN_PRIMARIES = 1000
MAX_PRIMARIES = 2_000_000_000
DEFAULT_ENGINE = "mc"


def _convert_path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _normalise_name(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _create_choice_validator(option: str, choices: type[StrEnum]) -> BeforeValidator:
    return BeforeValidator(lambda value: parse_choice(option, str(value).strip(), choices))


PathText = Annotated[str, BeforeValidator(_convert_path)]
LowercaseName = Annotated[str, BeforeValidator(_normalise_name)]


class OptionGroup(FrozenModel):
    """The base of all groups. An invalid value raises an `InputError`, and an unknown keyword a `TypeError`."""

    model_config = ConfigDict(defer_build=True)  # Build the validator on first use, which `--help` never reaches.

    def __init__(self, **options: Any) -> None:
        unknown_names = options.keys() - type(self).model_fields.keys()
        if unknown_names:
            raise TypeError(f"{type(self).__name__} has no option {min(unknown_names)}.")
        try:
            super().__init__(**options)
        except ValidationError as error:
            raise _convert_validation_error(error) from None

    def copy_with_changes(self, **changes: object) -> Self:
        """Return a validated copy in which the options in `changes` are replaced."""
        return type(self)(**dict(self) | changes)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a validated copy. Pydantic's own method would not validate `update`."""
        return super().model_copy(deep=deep).copy_with_changes(**update or {})


def _convert_validation_error(error: ValidationError) -> InputError:
    """Return the `InputError` that a validator raised, or else one that describes pydantic's first complaint."""
    details = error.errors()[0]
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        return cause
    option = str(details["loc"][0])
    return InputError(f"`{option}` is {details['input']!r}. {details['msg']}.", option)


class InputSources(OptionGroup):
    """Where a patient's data comes from.

    Each field is a path, a DICOM UID in `patient_export`, a loaded object, or None. Values are not copied, and are
    validated when they are read.
    """

    patient_export: Any = None
    """The keyword `folder`: a directory in which to find the other inputs, or the result of `find_inputs`."""
    cbct: Any = None
    pct: Any = None
    """The planning CT."""
    plan: Any = None
    structures: Any = None
    planned_dose: Any = None
    goals: Any = None
    cbct_structures: Any = None


class AlignmentOptions(OptionGroup):
    """How the CBCT is aligned with the planning CT.

    At most one option is set. With none, the frames of reference of the two scans decide.
    """

    reg: PathText | None = None
    """A registration file, or "none" to ignore the one in the patient's export."""
    aligned: bool = False
    """Whether the user confirms that the CBCT shows the treatment position."""
    couch_shift: str | None = None
    """The couch movement after the scan, as text. A sequence of numbers is converted to text."""
    match_on: PathText | None = None
    """The name of a structure, or the path of a mask image, on which to register."""

    @field_validator("couch_shift", mode="before")
    @classmethod
    def _join_numbers(cls, value: object) -> object:
        return " ".join(map(str, value)) if isinstance(value, Iterable) and not isinstance(value, str) else value

    @model_validator(mode="after")
    def _require_single_method(self) -> Self:
        is_set = {
            "reg": self.reg is not None and not is_none_keyword(self.reg),
            "aligned": self.aligned,
            "couch_shift": self.couch_shift is not None,
            "match_on": self.match_on is not None,
        }
        references = [f"`{option}`" for option in is_set if is_set[option]]
        if len(references) > 1:
            raise InputError(f"{' and '.join(references)} contradict each other. Specify only one of them.")
        return self


class SynthesisOptions(OptionGroup):
    """How the synthetic CT is made."""

    model: PathText = STARTER_MODEL
    """The directory of a model bundle, or "starter" for the one in the package."""
    segmentation: Annotated[SegmentationMethod, _create_choice_validator("segmentation", SegmentationMethod)] = (
        SegmentationMethod.STFRUE
    )
    """The method that segments the planning CT's body and bone masks for the network."""


class MachineOptions(OptionGroup):
    """The files that describe the treatment machines and the CT scanner. "generic" selects those of OpenTPS."""

    beam_model: PathText | None = None
    beam_models: dict[str, PathText] = Field(default_factory=dict)
    """The beam model of each TreatmentMachineName. With these, `beam_model` serves only plans without a machine."""
    scanner: PathText | None = None
    """The directory of the planning CT scanner's tables, which convert HU to density and material."""
    beam_model_option: PathText | None = None
    """The `beam_model` of the caller, if it replaced that of the site file."""
    site_file: PathText | None = None
    """The path of the site file, for messages."""

    def list_beam_models(self) -> list[str]:
        """Return every beam model that is named."""
        return [path for path in (self.beam_model, *self.beam_models.values()) if path]

    def require_machine(self) -> None:
        """Raise an `InputError` unless a scanner and at least one beam model are named, and all exist."""
        for beam_model in self.list_beam_models() or [""]:
            require_machine_paths(beam_model, self.scanner)


class DoseOptions(OptionGroup):
    """How doses are calculated, and how the planned dose is read."""

    engine: LowercaseName = DEFAULT_ENGINE
    """A name in `dose.engines.registry`, which validates it, so that any registered engine is accepted."""
    anchor: bool | None = None
    """Whether to add an approximate engine's dose changes to its reference engine's planning dose. None: if needed."""
    primaries: float | None = None
    """The number of simulated protons for each dose. None selects enough for 1% noise."""
    seed: int = 0
    physical_dose_includes_rbe: bool | None = None
    """How to read a planned dose with the DoseType PHYSICAL, where the plan's own doses do not decide it."""

    @model_validator(mode="after")
    def _require_valid_ranges(self) -> Self:
        if self.primaries is not None and not MIN_PRIMARIES <= self.primaries <= MAX_PRIMARIES:
            raise InputError(
                f"`primaries` is {self.primaries:g}. Expected {MIN_PRIMARIES:,} to {MAX_PRIMARIES:,}, or no value.",
                "primaries",
            )
        require_at_least(0, seed=self.seed)
        return self

    def get_stored_settings(self) -> dict[str, object]:
        """Return this group's entries of `settings` in result.json."""
        primaries = None if self.primaries is None else int(self.primaries)
        return {"engine": self.engine, "anchor": self.anchor, "primaries": primaries}


class OverrideOptions(OptionGroup):
    """The CTs that receive each structure's density override: a name or pattern maps to planning, all or none."""

    overrides: dict[str, str] = Field(default_factory=dict)
    """The choices of the caller, which take precedence."""
    site_overrides: dict[str, str] = Field(default_factory=dict)
    """The defaults of the site file."""


class ContourOptions(OptionGroup):
    """How the planning structures are propagated to the anatomy of the treatment day."""

    contours: Annotated[ContourMode, _create_choice_validator("contours", ContourMode)] = ContourMode.RIGID
    deform_targets: bool = False
    """Whether targets are deformed like organs, instead of being moved rigidly."""

    @model_validator(mode="after")
    def _require_deformation_for_targets(self) -> Self:
        if self.deform_targets and self.contours != ContourMode.DEFORMED:
            raise InputError(
                f"`deform_targets` needs a deformation, but `contours` is {self.contours}. "
                "Specify `contours=deformed` too.",
                "deform_targets",
            )
        return self

    def get_stored_settings(self) -> dict[str, object]:
        """Return this group's entries of `settings` in result.json."""
        return {"contours": self.contours.value, "deform_targets": self.deform_targets}


class OutputOptions(OptionGroup):
    """What the output directory contains."""

    dicom: bool = False
    """Whether the CTs and doses are also written as DICOM."""
    show_patient: bool = False
    """Whether the report and result.json identify the patient."""


class CheckRequest(OptionGroup):
    """The inputs and options of one check. The site file is already applied, so no process needs to read it again."""

    inputs: InputSources = Field(default_factory=InputSources)
    alignment: AlignmentOptions = Field(default_factory=AlignmentOptions)
    synthesis: SynthesisOptions = Field(default_factory=SynthesisOptions)
    machine: MachineOptions = Field(default_factory=MachineOptions)
    dose: DoseOptions = Field(default_factory=DoseOptions)
    overrides: OverrideOptions = Field(default_factory=OverrideOptions)
    contours: ContourOptions = Field(default_factory=ContourOptions)
    output: OutputOptions = Field(default_factory=OutputOptions)
    site_file: PathText | None = None
    """The path of the site file that supplied the defaults, for result.json and for messages."""
