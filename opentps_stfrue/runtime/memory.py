"""Garbage collector and allocator settings for the processes that this package starts.

A program that imports the package keeps its own settings.
"""

import atexit
import gc

from opentps_stfrue.runtime.platform import set_allocator_thresholds

_GC_THRESHOLD = 20_000

_MAX_REUSED_BLOCK_BYTES = 128 << 20
"""The volumes of a typical scan are smaller. Larger blocks are still returned to the system when they are freed."""


def tune_memory() -> None:
    """Collect garbage less often, and reuse freed memory.

    By default, the collector repeatedly traverses the objects of torch and OpenTPS, which costs half a second at
    import and as much at exit. glibc maps new pages for every volume, and zeroing them costs a tenth of a check.
    """
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    set_allocator_thresholds(mmap_bytes=_MAX_REUSED_BLOCK_BYTES, trim_bytes=4 * _MAX_REUSED_BLOCK_BYTES)
