import multiprocessing
import stat
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opentps_stfrue.errors import InputError
from opentps_stfrue.runtime.cache import DiskCache, get_or_compute

CONCURRENT_ACCESS_SCRIPT = """
import numpy as np
for iteration in range(200):
    value = iteration % 7
    assert (cache.get_or_compute(str(value), lambda: {"values": np.full(1000, value)})["values"] == value).all()
"""


def create_computation(value, size=1000):
    return lambda: {"values": np.full(size, value)}


def fail_on_cache_miss():
    raise AssertionError("The entry is not in the cache.")


def test_cache_over_limit_evicts_least_recently_used_entry(tmp_path):
    cache = DiskCache(tmp_path / "cache", limit_bytes=20_000)
    for key in "abac":
        cache.get_or_compute(key, create_computation(1))
    assert sorted(path.stem for path in cache.directory.iterdir()) == ["a", "c"]


def test_cache_oversized_entry_is_returned_and_evicts_nothing(tmp_path):
    cache = DiskCache(tmp_path / "cache", limit_bytes=20_000)
    cache.get_or_compute("small", create_computation(3))
    assert len(cache.get_or_compute("large", create_computation(4, size=5000))["values"]) == 5000
    assert cache.get_or_compute("small", fail_on_cache_miss)["values"][0] == 3


def test_cache_new_entry_is_readable_only_by_owner(tmp_path):
    cache = DiskCache(tmp_path / "cache", limit_bytes=20_000)
    cache.get_or_compute("a", create_computation(1))
    for path in (cache.directory, cache.directory / "a.npz"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


@given(st.integers(0, 8200), st.booleans())
def test_cache_damaged_entry_is_recomputed(tmp_path_factory, byte_index, is_truncated):
    cache = DiskCache(tmp_path_factory.mktemp("cache") / "cache", limit_bytes=1e6)
    cache.get_or_compute("a", create_computation(7))
    entry_path = cache.directory / "a.npz"
    content = bytearray(entry_path.read_bytes())
    content[byte_index] ^= 0xFF
    entry_path.write_bytes(content[:byte_index] if is_truncated else content)
    np.testing.assert_array_equal(cache.get_or_compute("a", create_computation(7))["values"], np.full(1000, 7))


def test_cache_unwritable_directory_returns_computed_value(tmp_path):
    (tmp_path / "file").touch()
    cache = DiskCache(tmp_path / "file" / "cache", limit_bytes=1e6)
    assert cache.get_or_compute("a", create_computation(7))["values"][0] == 7


def test_cache_concurrent_processes_get_correct_values_within_limit(tmp_path):
    cache = DiskCache(tmp_path / "cache", limit_bytes=30_000)
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(exec, [CONCURRENT_ACCESS_SCRIPT] * 3, [{"cache": cache}] * 3))
    assert sum(path.stat().st_size for path in cache.directory.iterdir()) <= 30_000


def test_get_or_compute_non_numeric_limit_raises(monkeypatch):
    monkeypatch.setenv("STFRUE_CACHE_GB", "2 GB")
    with pytest.raises(InputError, match="STFRUE_CACHE_GB"):
        get_or_compute("test", 1, create_computation(1))
