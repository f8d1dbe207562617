"""`stfrue doctor`: testing each part of the installation.

A probe returns a description of its part, or raises an exception. It imports what it tests, so that a broken part
becomes a finding instead of a crash.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec

from packaging.specifiers import SpecifierSet

from opentps_stfrue.dose.engines.registry import ENGINES, get_engine_spec
from opentps_stfrue.errors import InputError
from opentps_stfrue.settings.options import DEFAULT_ENGINE
from opentps_stfrue.settings.paths import GENERIC_MACHINE, PathLike
from opentps_stfrue.settings.plugin_manifest import read_manifest
from opentps_stfrue.settings.request import build_check_request
from opentps_stfrue.settings.site_file import Site, SiteInput, load_site

_REINSTALL_REMEDY = "Install opentps-stfrue again, in a new Python 3.12 environment."
_MCSQUARE_REMEDY = (
    "MCsquare needs an x86-64 processor, and a cache directory from which programs may run: delete opentps-stfrue "
    "from your cache directory, or point XDG_CACHE_HOME at another."
)
_DEVICE_REMEDY = "Repair the GPU's driver, or set CUDA_VISIBLE_DEVICES= to use the CPU."


@dataclass(frozen=True)
class DoctorFinding:
    """The state of one part of the installation."""

    part: str
    ok: bool
    text: str
    """What was found and, for a fault, the remedy."""


def doctor(*, site: SiteInput = None, model: PathLike | None = None) -> list[DoctorFinding]:
    """Test the installation. A fault is returned as a finding, and raises nothing.

    Args:
        site: The site file to test. The default is the file in STFRUE_SITE, or else the user's own.
        model: The model bundle to test. The default is that of the site file.

    Returns:
        One finding each for OpenTPS, the manifest, the dose engines, MCsquare, the site file, the model and the device.
    """
    findings = [
        _run_probe("host", _probe_host, _REINSTALL_REMEDY),
        _run_probe("manifest", _probe_manifest, _REINSTALL_REMEDY),
        _run_probe("engines", _probe_engines, _REINSTALL_REMEDY),
        _run_probe("MCsquare", _probe_mcsquare, _MCSQUARE_REMEDY),
    ]
    site_finding = _run_probe("site", lambda: _probe_site(site), "Correct the site file.")
    usable_site = site if site_finding.ok else Site()  # Report a fault of the site file only once.
    return [
        *findings,
        site_finding,
        _run_probe("model", lambda: _probe_model(usable_site, model), _REINSTALL_REMEDY),
        _run_probe("device", _probe_device, _DEVICE_REMEDY),
    ]


def _run_probe(part: str, probe: Callable[[], str], remedy: str) -> DoctorFinding:
    """Run `probe`. `remedy` is added to any error but an `InputError`, which has its own."""
    try:
        return DoctorFinding(part, True, probe())
    except InputError as error:
        return DoctorFinding(part, False, str(error))
    except Exception as error:
        return DoctorFinding(part, False, f"{type(error).__name__}: {str(error).rstrip('.')}. {remedy}")


def _probe_host() -> str:
    host = read_manifest().host
    installed_version = version(host.distribution)
    if installed_version not in SpecifierSet(host.versions):
        raise InputError(
            f"{host.distribution} {installed_version} is not supported. "
            f"Run: pip install '{host.distribution}{host.versions}'"
        )
    return f"{host.distribution} {installed_version}, within {host.versions}"


def _probe_manifest() -> str:
    manifest = read_manifest()
    entry_points = manifest.processing_steps | manifest.dose_engines
    for import_path in entry_points.values():
        pkgutil.resolve_name(import_path)
    for import_path in manifest.panels.values():  # Importing a panel would need a display.
        if not find_spec(import_path.partition(":")[0]):
            raise ModuleNotFoundError(import_path)
    return f"loaded {', '.join(entry_points)}; found the panel {', '.join(manifest.panels)}"


def _probe_engines() -> str:
    from opentps_stfrue.opentps_adapter.self_test import check_range_in_water

    for spec in ENGINES.values():
        pkgutil.resolve_name(spec.import_path)
    return f"loaded {', '.join(ENGINES)}; with {DEFAULT_ENGINE}, {check_range_in_water(DEFAULT_ENGINE)}"


def _probe_mcsquare() -> str:
    from opentps_stfrue.opentps_adapter.mcsquare.executable import select_executable
    from opentps_stfrue.opentps_adapter.self_test import check_range_in_water

    return f"{select_executable().name} runs, and {check_range_in_water('mcsquare')}"


def _probe_site(site: SiteInput) -> str:
    from opentps_stfrue.opentps_adapter.machine_reader import load_machine

    request = build_check_request(site)
    get_engine_spec(request.dose.engine, request.site_file)
    if request.site_file is None:
        return "there is no site file, so each command needs `beam_model` and `scanner`"
    beam_models = request.machine.list_beam_models()
    scanner = request.machine.scanner
    for beam_model in beam_models or [GENERIC_MACHINE]:
        load_machine(beam_model, scanner or GENERIC_MACHINE)
    return f"{request.site_file}: beam model {', '.join(beam_models) or 'not named'}, scanner {scanner or 'not named'}"


def _probe_model(site: SiteInput, model: PathLike | None) -> str:
    from opentps_stfrue.pipeline.inputs.model import load_model
    from opentps_stfrue.results.model_section import create_model_section

    card = load_model(load_site(site).override_settings(model=model).model).card
    description = "{name}, {method} bounds at α = {alpha} from {calibration_patients} patients"
    return description.format_map(create_model_section(card).to_dict())


def _probe_device() -> str:
    import torch

    from opentps_stfrue.synthesis.networks.base import select_device

    device = select_device()
    torch.nn.Conv2d(1, 1, 3).to(device)(torch.zeros(1, 1, 8, 8, device=device)).cpu()
    if device.type == "cuda":
        return f"the network runs on {torch.cuda.get_device_name()}"
    return f"the network runs on the CPU, with {torch.get_num_threads()} threads"
