import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opentps_stfrue.runtime.jit import jit_compile

FACTOR = 3


def scale_value(value):
    return FACTOR * value


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    return tmp_path / "opentps-stfrue" / "compiled"


def call_new_dispatcher(value):
    """Return the result of a new dispatcher, as in a new process, and whether its code came from the cache."""
    dispatcher = jit_compile(scale_value)
    return dispatcher(value), bool(dispatcher.stats.cache_hits)


@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
@settings(max_examples=6)
@given(position=st.floats(0, 0.99), is_truncated=st.booleans())
def test_jit_cache_damaged_entry_is_recompiled_and_cached_again(cache_directory, suffix, position, is_truncated):
    call_new_dispatcher(2)
    for path in cache_directory.rglob(f"*{suffix}"):
        content = bytearray(path.read_bytes())
        index = int(position * len(content))
        content[index] ^= 0xFF
        path.write_bytes(content[:index] if is_truncated else content)
    assert call_new_dispatcher(2)[0] == 6
    assert call_new_dispatcher(2) == (6, True)


def test_jit_cache_entry_of_other_signature_is_not_used(cache_directory):
    call_new_dispatcher(2)
    call_new_dispatcher(0.5)
    integer_entry, float_entry = sorted(cache_directory.rglob("*.nbc"))
    float_entry.write_bytes(integer_entry.read_bytes())
    assert call_new_dispatcher(0.5) == (1.5, False)


def test_jit_cache_changed_global_constant_recompiles(cache_directory, monkeypatch):
    call_new_dispatcher(2)
    monkeypatch.setitem(globals(), "FACTOR", 4)
    assert call_new_dispatcher(2) == (8, False)
