"""The per-user directories that are written to, and their substitutes under a read-only home directory."""

import atexit
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path, user_config_path

from opentps_stfrue.runtime.temporary_directory import create_temporary_directory


def get_cache_directory() -> Path:
    """Return the user's cache directory or, if that is not writable, a private one that is deleted at exit."""
    directory = user_cache_path("opentps-stfrue")
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        if _is_writable(directory):
            return directory
    return _create_temporary_cache()


@contextmanager
def redirect_read_only_home() -> Iterator[None]:
    """Point HOME and XDG_CONFIG_HOME into the cache if OpenTPS could not complete its first import otherwise.

    That import creates a settings file and a workspace under them, and OpenTPS has no option for either path.
    """
    settings_directory = user_config_path("openTPS", appauthor=False, roaming=True)
    has_settings = os.access(settings_directory / "mainConfig.cfg", os.R_OK)
    if has_settings or (_is_writable(Path.home()) and _is_writable(settings_directory)):
        yield
        return
    original_values = {name: os.environ.get(name) for name in ("HOME", "XDG_CONFIG_HOME")}
    os.environ.update(dict.fromkeys(original_values, str(get_cache_directory() / "opentps-home")))
    try:
        yield
    finally:
        for name, value in original_values.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _is_writable(directory: Path) -> bool:
    """Return whether files can be created in `directory`, after creating it if it is missing."""
    candidates = (directory, *directory.parents)
    nearest_existing = next((path for path in candidates if os.access(path, os.F_OK)), directory)
    return nearest_existing.is_dir() and os.access(nearest_existing, os.W_OK | os.X_OK)


@cache
def _create_temporary_cache() -> Path:
    cleanup = ExitStack()
    atexit.register(cleanup.close)
    return cleanup.enter_context(create_temporary_directory())
