"""Reading plugin_manifest.yaml, which declares the supported OpenTPS versions and the entry points of the plugin.

OpenTPS has no plugin loader, so only this package reads the file. `stfrue gui` adds the declared panels to OpenTPS's
window, and `stfrue doctor` tests the installed OpenTPS version and the entry points.
"""

from pathlib import Path

import yaml
from pydantic import BaseModel

from opentps_stfrue.errors import translate_read_errors

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_FILE_NAME = "plugin_manifest.yaml"


class HostRequirement(BaseModel):
    """The name of the OpenTPS distribution, and its supported versions as a PEP 440 specifier."""

    distribution: str
    versions: str


class PluginManifest(BaseModel):
    """The manifest. `panels`, `processing_steps` and `dose_engines` each map a name to "module:attribute"."""

    name: str
    host: HostRequirement
    panels: dict[str, str]
    processing_steps: dict[str, str]
    dose_engines: dict[str, str]


def read_manifest() -> PluginManifest:
    """Read the manifest, which is inside the package in a wheel, and at the repository root in a checkout."""
    path = _PACKAGE_DIRECTORY / _FILE_NAME
    if not path.exists():
        path = _PACKAGE_DIRECTORY.parent / _FILE_NAME
    with translate_read_errors(path, "the plugin's manifest", "Install opentps-stfrue again."):
        return PluginManifest.model_validate(yaml.safe_load(path.read_bytes()))
