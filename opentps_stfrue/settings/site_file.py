"""The site file: a TOML file with a clinic's beam models, CT scanner tables, model bundle and default options."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from platformdirs import user_config_path
from pydantic import ConfigDict, Field

from opentps_stfrue.errors import InputError, translate_read_errors
from opentps_stfrue.runtime.serialization import FrozenModel
from opentps_stfrue.runtime.text_files import read_text
from opentps_stfrue.settings.choices import ContourMode, OverrideScope, SegmentationMethod
from opentps_stfrue.settings.options import (
    DEFAULT_ENGINE,
    ContourOptions,
    DoseOptions,
    LowercaseName,
    MachineOptions,
    OptionGroup,
    OutputOptions,
    OverrideOptions,
    SynthesisOptions,
)
from opentps_stfrue.settings.paths import GENERIC_MACHINE, STARTER_MODEL, PathLike, require_readable_path

_BUILT_IN_NAMES = {"beam_model": GENERIC_MACHINE, "scanner": GENERIC_MACHINE, "model": STARTER_MODEL}
"""The settings that are paths, each with the one value that selects built-in data instead."""

_INTERNAL_FIELDS = ("source", "beam_model_option")

_SYNTAX_REMEDY = "Write one setting a line, with text in single quotes: beam_model = 'machines/room1.txt'."


class Site(FrozenModel):
    """The settings of a site file. Each is the default of the option of its name in `settings.options`.

    Only types are validated here. Ranges and choices are validated when an option group is created, so that an option
    can replace an invalid setting, and a command is not stopped by a setting that it does not use.
    """

    model_config = ConfigDict(defer_build=True)  # Build the validator on first use, which `--help` never reaches.

    beam_model: str | None = None
    beam_models: dict[str, str] = Field(default_factory=dict)
    scanner: str | None = None
    model: str = STARTER_MODEL
    segmentation: LowercaseName = SegmentationMethod.STFRUE.value
    contours: LowercaseName = ContourMode.RIGID.value
    deform_targets: bool = False
    engine: LowercaseName = DEFAULT_ENGINE
    anchor: bool | None = None
    primaries: float | None = None
    seed: int = 0
    dicom: bool = False
    show_patient: bool = False
    overrides: dict[str, str] = Field(default_factory=dict)
    physical_dose_includes_rbe: bool | None = None
    source: str | None = None
    """The path of the site file, or None if there is none."""
    beam_model_option: str | None = None
    """The `beam_model` of the caller, if it replaced that of the file."""

    def override_settings(self, **options: object) -> Self:
        """Return a copy in which each of `options` that is not None replaces the setting of its name."""
        unknown_names = options.keys() - type(self).model_fields.keys()
        if unknown_names:
            raise TypeError(f"There is no setting {min(unknown_names)}.")
        changes = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in options.items()
            if value is not None
        }
        if changes.get("beam_model") == "":  # An empty field of the GUI.
            del changes["beam_model"]
        if changes.get("beam_model", self.beam_model) != self.beam_model:
            changes["beam_model_option"] = changes["beam_model"]
        return self.copy_with_changes(**changes)

    def make_paths_absolute(self) -> Self:
        """Return a copy with absolute paths, for a process that has another working directory."""
        absolute_paths = {}
        for name, built_in_name in (_BUILT_IN_NAMES | {"beam_model_option": GENERIC_MACHINE}).items():
            path = getattr(self, name)
            if path not in (None, built_in_name):
                absolute_paths[name] = str(require_readable_path(path).absolute())
        return self.copy_with_changes(**absolute_paths)

    def get_synthesis_options(self) -> SynthesisOptions:
        return self._create_group(SynthesisOptions)

    def get_machine_options(self) -> MachineOptions:
        return self._create_group(MachineOptions, site_file=self.source)

    def get_dose_options(self) -> DoseOptions:
        return self._create_group(DoseOptions)

    def get_contour_options(self) -> ContourOptions:
        return self._create_group(ContourOptions)

    def get_output_options(self) -> OutputOptions:
        return self._create_group(OutputOptions)

    def get_override_options(self, overrides: Mapping[str, str] | None = None) -> OverrideOptions:
        """Combine the caller's density `overrides` with those of the site file."""
        return OverrideOptions(overrides=dict(overrides or {}), site_overrides=self.overrides)

    def _create_group[T: OptionGroup](self, group_type: type[T], **other_fields: object) -> T:
        """Create a group from the settings that have the names of its fields. An error names the site file."""
        settings = {name: value for name, value in self if name in group_type.model_fields}
        try:
            return group_type(**settings, **other_fields)
        except InputError as error:
            if self.source is None:
                raise
            raise InputError(f"{error} Check the option and the site file {self.source}.", error.option) from None


type SiteInput = PathLike | Site | None


def load_site(site: SiteInput = None) -> Site:
    """Read a site file, or return the defaults if there is none.

    Args:
        site: The path of the file. The default is the environment variable STFRUE_SITE, where an empty value means no
            file, and otherwise site.toml in the user's configuration directory. A `Site` is returned unchanged.
    """
    if isinstance(site, Site):
        return site
    user_file = user_config_path("opentps-stfrue") / "site.toml"
    path = site or os.environ.get("STFRUE_SITE", user_file if user_file.exists() else None)
    return _read_site_file(require_readable_path(path)) if path else Site()


def _read_site_file(path: Path) -> Site:
    with translate_read_errors(path, "a site file (TOML)", _SYNTAX_REMEDY):
        document = tomllib.loads(read_text(path).replace("\xa0", " "))
        settings = _flatten_settings(document, path)
        for name in _BUILT_IN_NAMES.keys() & settings.keys():
            settings[name] = _resolve_path_setting(name, settings[name], path)
        if isinstance(settings.get("beam_models"), dict):
            settings["beam_models"] = _parse_beam_models(settings["beam_models"], path)
        site = Site.parse(settings | {"source": str(path)})
    for structure_name, scope in site.overrides.items():
        if scope.strip().lower() not in OverrideScope:
            raise InputError(
                f'{path}: the override of "{structure_name}" is "{scope}". Expected planning, all or none. '
                "Put other settings above the heading [overrides]."
            )
    return site


def _flatten_settings(table: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Collect the settings of a TOML `table`. Any heading but [overrides] and [beam_models] only groups lines."""
    setting_names = [name for name in Site.model_fields if name not in _INTERNAL_FIELDS]
    settings: dict[str, Any] = {}
    for key, value in table.items():
        name = _normalise_key(key)
        if name in setting_names:
            new_settings = {name: value}
        elif isinstance(value, dict):
            new_settings = _flatten_settings(value, path)
        else:
            suggestions = difflib.get_close_matches(name, setting_names, 1) or setting_names
            raise InputError(f'{path}: there is no setting "{key}". Use {", ".join(suggestions)}.')
        duplicate_names = settings.keys() & new_settings.keys()
        if duplicate_names:
            raise InputError(f"{path}: {min(duplicate_names)} is set twice. Remove one of the lines.")
        settings |= new_settings
    return settings


def _parse_beam_models(table: Mapping[str, Any], path: Path) -> dict[str, str]:
    """Return the beam model of each machine in the [beam_models] `table`. Machine names ignore letter case."""
    machine_names = [key.strip().casefold() for key in table]
    for machine_name, key in zip(machine_names, table, strict=True):
        if machine_names.count(machine_name) > 1:
            raise InputError(f'{path}: the machine "{key}" is under [beam_models] twice. Remove one of the lines.')
        if _normalise_key(machine_name) in Site.model_fields:
            raise InputError(f'{path}: the setting "{key}" is under [beam_models]. Move it above that heading.')
    return {key.strip(): _resolve_path_setting("beam_model", value, path) for key, value in table.items()}


def _normalise_key(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def _resolve_path_setting(name: str, value: object, site_path: Path) -> str:
    """Return the absolute path or the built-in name in `value`. A relative path starts at the site file's directory."""
    if not isinstance(value, str) or not value.strip() or not value.strip().isprintable():
        raise InputError(f"{site_path}: {name} is {value!r}, which is not a path. {_SYNTAX_REMEDY}")
    if value.strip().lower() == _BUILT_IN_NAMES[name]:
        return _BUILT_IN_NAMES[name]
    path = site_path.parent / Path(value.strip().replace("\\", "/")).expanduser()
    if not path.exists():
        raise InputError(f"{site_path}: {name} is {path}, and there is no such file or directory. Correct the path.")
    return str(path.absolute())
