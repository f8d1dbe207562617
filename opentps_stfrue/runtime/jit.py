"""Just-in-time compilation with numba, with a disk cache that recompiles a damaged entry.

With a damaged entry, numba's own cache raises an error or runs the damaged code. A GPU server need not have numba,
so the training code must not import this module.
"""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from numba.core import caching, serialize, sigutils

from opentps_stfrue.runtime.user_directories import get_cache_directory


def jit_compile[F: Callable[..., object]](function: F) -> F:
    """Compile `function` with numba on its first call, and keep the machine code in the user's cache directory.

    numba invalidates an entry only when the function's own source file changes, so a compiled function must not call
    one in another file. The compiled function releases the GIL.
    """
    dispatcher = numba.njit(nogil=True, fastmath=True, error_model="numpy", forceinline=True)(function)
    _enable_cache(dispatcher, function)
    return dispatcher


def _enable_cache(dispatcher: Any, function: Callable[..., object]) -> None:
    """Cache the machine code of `dispatcher`, which compiles `function`, outside the installation."""
    settings = vars(numba.config)
    configured_directory = settings["CACHE_DIR"]
    settings["CACHE_DIR"] = configured_directory or str(get_cache_directory() / "compiled")
    try:
        dispatcher._cache = _RecoveringCache(function)
    finally:
        settings["CACHE_DIR"] = configured_directory


class _ChecksumSerializer(caching.CompileResultCacheImpl):
    """Stores a checksum of the machine code and of the module's constants.

    numba compiles a constant into the code, and does not notice a change in one that another file defines.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        self._globals = function.__globals__

    def reduce(self, result: Any) -> tuple[bytes, bytes]:
        payload = serialize.dumps(super().reduce(result))
        return self._compute_checksum(payload), payload

    def rebuild(self, target_context: Any, entry: tuple[bytes, bytes]) -> Any:
        checksum, payload = entry
        if checksum != self._compute_checksum(payload):
            raise ValueError("The checksum of the cache entry does not match.")
        return super().rebuild(target_context, pickle.loads(payload))

    def _compute_checksum(self, payload: bytes) -> bytes:
        checksum = hashlib.sha256(payload)
        for name, value in sorted(self._globals.items()):
            if isinstance(value, np.ndarray):
                checksum.update(name.encode() + value.tobytes())
            elif isinstance(value, int | float | np.number):
                checksum.update(f"{name}={value}".encode())
        return checksum.digest()


class _RecoveringCache(caching.FunctionCache):
    """Treats an entry that cannot be loaded as missing, and ignores a failure to save one."""

    _impl_class = _ChecksumSerializer

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return the cached compilation, or None to make numba compile."""
        try:
            result = super().load_overload(signature, target_context)
        except Exception:  # Unpickling damaged bytes can raise any exception.
            with suppress(OSError):
                self.flush()
            return None
        argument_types, _ = sigutils.normalize_signature(signature)
        # Two processes that compile different signatures at once can write to the same data file.
        return result if result is not None and result.signature.args == tuple(argument_types) else None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):  # A full disk, or a damaged index that is read-only, costs only a later compilation.
            super().save_overload(signature, result)
