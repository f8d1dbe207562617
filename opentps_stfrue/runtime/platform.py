"""Every call that depends on the operating system or the C library.

The rest of the package uses only what Linux, macOS and Windows all provide.
"""

import ctypes
import os
import platform
import signal
import sys
from enum import StrEnum
from pathlib import Path

# Parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


class OperatingSystem(StrEnum):
    """An operating system, by the name that `platform.system` returns."""

    LINUX = "Linux"
    MACOS = "Darwin"
    WINDOWS = "Windows"


def get_operating_system() -> OperatingSystem:
    """Return the operating system of this process. Any other Unix counts as Linux."""
    try:
        return OperatingSystem(platform.system())
    except ValueError:
        return OperatingSystem.LINUX


def count_available_cores() -> int:
    """Return the number of CPU cores that this process may use. Only Linux reports a restricted affinity."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def read_cpu_features() -> frozenset[str]:
    """Return the words of /proc/cpuinfo, such as "GenuineIntel" and "avx2", or an empty set outside Linux."""
    if platform.system() != OperatingSystem.LINUX:
        return frozenset()
    return frozenset(Path("/proc/cpuinfo").read_text().split())


def has_display() -> bool:
    """Return whether a window can be opened. On Linux, that needs an X11 or Wayland display."""
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def treat_termination_as_interrupt() -> None:
    """Make SIGTERM and SIGHUP raise `KeyboardInterrupt`, so that the process cleans up as it does after Ctrl-C.

    A signal that the parent process ignores, as `nohup` does, stays ignored. Windows has no SIGHUP.
    """
    for name in ("SIGTERM", "SIGHUP"):
        signal_number = getattr(signal, name, None)
        if signal_number is not None and signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, signal.default_int_handler)


def set_allocator_thresholds(mmap_bytes: int, trim_bytes: int) -> None:
    """Make glibc reuse freed memory instead of returning it to the kernel. Do nothing with another C library.

    Args:
        mmap_bytes: Blocks below this size come from the heap, and not from newly mapped pages.
        trim_bytes: The heap shrinks only when it has this much free memory at its top.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    if libc.mallopt(_M_MMAP_THRESHOLD, mmap_bytes):
        libc.mallopt(_M_TRIM_THRESHOLD, trim_bytes)
