"""The adapter to OpenTPS: all code that imports `opentps.core`.

Importing OpenTPS prints to the console and reconfigures the root logger. The first import also writes its settings
non-atomically, which races with other processes. So it is imported here, once, and the caller's logging is restored.
"""

import logging
import sys

from filelock import FileLock

from opentps_stfrue.runtime.user_directories import get_cache_directory, redirect_read_only_home


def _import_opentps() -> None:
    root = logging.getLogger()
    handlers, level, disabled = root.handlers[:], root.level, root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with FileLock(get_cache_directory() / "import.lock"), redirect_read_only_home():
            import opentps.core  # noqa: F401
    finally:
        root.handlers[:] = handlers
        root.setLevel(level)
        logging.disable(disabled)
    logging.getLogger("opentps").addHandler(logging.NullHandler())


if "opentps.core" not in sys.modules:
    _import_opentps()
