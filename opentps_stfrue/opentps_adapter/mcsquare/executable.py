"""MCsquare's executables. The OpenTPS wheel drops their execute permission, so a copy in the user's cache is run."""

import os
import shutil
from importlib.metadata import version
from pathlib import Path

import opentps.core.processing.doseCalculation.protons.MCsquare as mcsquare_package
from filelock import FileLock

from opentps_stfrue.runtime.platform import OperatingSystem, get_operating_system, read_cpu_features
from opentps_stfrue.runtime.user_directories import get_cache_directory

SHIPPED_MCSQUARE_DIRECTORY = Path(mcsquare_package.__file__).resolve().parent
"""The executables, materials, example beam models and example scanners in the OpenTPS installation."""

_EXECUTABLE_NAMES = {OperatingSystem.WINDOWS: "MCsquare_win.exe", OperatingSystem.MACOS: "MCsquare_mac"}
_VECTOR_BUILD_SUFFIXES = {"avx512vl": "_avx512", "avx2": "_avx2", "avx": "_avx", "sse4_2": "_sse4"}
"""The Linux builds by the CPU feature that each needs, fastest first."""


def prepare_runnable_copy() -> Path:
    """Return the directory of the copy, after restoring each file that is missing, truncated or not executable."""
    directory = get_cache_directory() / f"mcsquare-{version('opentps')}"
    with FileLock(directory.with_name("mcsquare.lock")):
        for source in SHIPPED_MCSQUARE_DIRECTORY.rglob("*"):
            if source.is_file() and source.suffix != ".pyc":
                is_program = source.parent == SHIPPED_MCSQUARE_DIRECTORY and source.name.startswith("MCsquare")
                _restore_file(source, directory / source.relative_to(SHIPPED_MCSQUARE_DIRECTORY), is_program)
    return directory


def _restore_file(source: Path, target: Path, is_program: bool) -> None:
    if os.access(target, os.X_OK if is_program else os.R_OK) and target.stat().st_size == source.stat().st_size:
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    partial_path = target.with_name(f"{target.name}.partial")
    shutil.copyfile(source, partial_path)  # Without the source's mode, which may be read-only.
    if is_program:
        partial_path.chmod(0o755)
    partial_path.replace(target)


def enable_stock_mcsquare() -> None:
    """Let OpenTPS's own `MCsquareDoseCalculator` run in this process.

    The OpenTPS wheel installs MCsquare without execute permission. This function points OpenTPS at an executable copy
    in the user's cache directory, and can be called any number of times.
    """
    directory = str(prepare_runnable_copy())
    if mcsquare_package.__path__[0] != directory:
        mcsquare_package.__path__.insert(0, directory)


def select_executable() -> Path:
    """Return the fastest build for this processor. The vectorised builds start only on Intel processors."""
    name = _EXECUTABLE_NAMES.get(get_operating_system(), "MCsquare_linux")
    cpu_features = read_cpu_features()
    if "GenuineIntel" in cpu_features:
        name += next((suffix for feature, suffix in _VECTOR_BUILD_SUFFIXES.items() if feature in cpu_features), "")
    return prepare_runnable_copy() / name
