"""A disk cache for the results that all checks of one plan share, such as its rasterised structures.

An entry is a set of named arrays. Its key is a digest of all inputs of the computation and of the calculating code.
"""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from opentps_stfrue.errors import InputError
from opentps_stfrue.runtime.hashing import compute_digest, get_calculation_digest
from opentps_stfrue.runtime.user_directories import get_cache_directory

type NamedArrays = dict[str, np.ndarray]

_LIMIT_VARIABLE = "STFRUE_CACHE_GB"
_DEFAULT_LIMIT_GB = "2"
_ENTRY_SUFFIX = ".npz"
_HEADER_BYTES_PER_ARRAY = 500


@dataclass(frozen=True)
class DiskCache:
    """A least-recently-used cache in `directory`, which several processes can share.

    Entries may hold patient data, so only their owner can read them. A failure to read or write an entry raises no
    error: the value is computed instead.
    """

    directory: Path
    limit_bytes: float

    def get_or_compute(self, key: str, compute: Callable[[], NamedArrays]) -> NamedArrays:
        """Return the entry of `key`. If it is missing or damaged, call `compute` and store the result."""
        path = self.directory / f"{key}{_ENTRY_SUFFIX}"
        with suppress(Exception):  # zipfile and numpy raise many kinds of exception for a damaged entry.
            with path.open("rb") as file, np.load(file) as entry:
                arrays = dict(entry)
            with suppress(OSError):
                os.utime(path)  # Record the use. Windows does not accept a file descriptor here.
            return arrays
        arrays = compute()
        with suppress(OSError):
            self._store_entry(path, arrays)
        return arrays

    def _store_entry(self, path: Path, arrays: NamedArrays) -> None:
        """Write `arrays` to `path` atomically, unless they alone exceed `limit_bytes`."""
        entry_bytes = sum(array.nbytes + _HEADER_BYTES_PER_ARRAY for array in arrays.values())
        self.directory.mkdir(mode=0o700, exist_ok=True)
        with FileLock(self.directory.with_suffix(".lock")):
            if entry_bytes > self.limit_bytes:
                self._evict_entries(self.limit_bytes)
                return
            self._evict_entries(self.limit_bytes - entry_bytes)
            with tempfile.NamedTemporaryFile(dir=self.directory, delete_on_close=False) as partial_file:
                np.savez(partial_file, allow_pickle=False, **arrays)
                partial_file.close()
                Path(partial_file.name).replace(path)

    def _evict_entries(self, max_total_bytes: float) -> None:
        """Delete the least recently used entries beyond `max_total_bytes`, and the partial files of killed runs."""
        total_bytes = 0
        for path in sorted(self.directory.iterdir(), key=lambda path: -path.stat().st_mtime_ns):
            is_entry = path.suffix == _ENTRY_SUFFIX
            if is_entry:
                total_bytes += path.stat().st_size
            if not is_entry or total_bytes > max_total_bytes:
                path.unlink()


def get_or_compute(name: str, inputs: object, compute: Callable[[], NamedArrays]) -> NamedArrays:
    """Return the result of `compute`, from the user's cache if possible.

    The environment variable STFRUE_CACHE_GB limits the size of the cache, and 0 disables it.

    Args:
        name: The name of the computation, which separates its entries from those of others.
        inputs: Everything that the result of `compute` depends on, in types that `compute_digest` accepts.
        compute: The computation.
    """
    limit_gb = _read_limit_gb()
    if limit_gb == 0:
        return compute()
    cache = DiskCache(get_cache_directory() / "plans", limit_gb * 1e9)
    return cache.get_or_compute(compute_digest(name, get_calculation_digest(), inputs), compute)


def _read_limit_gb() -> float:
    text = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT_GB
    if not text.replace(".", "", 1).isdecimal():
        raise InputError(
            f'The environment variable {_LIMIT_VARIABLE} is "{text}". '
            "Expected a number of gigabytes, such as 2 or 0.5, or 0 to disable the cache."
        )
    return float(text)
