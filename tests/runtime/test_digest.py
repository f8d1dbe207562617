import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opentps_stfrue.runtime.hashing import compute_digest

NESTED_VALUES = st.recursive(st.integers(0, 11) | st.text("ab1", max_size=2) | st.none(), st.lists, max_leaves=5)


@given(NESTED_VALUES, NESTED_VALUES)
def test_digest_nested_values_is_equal_only_for_equal_values(first, second):
    assert (compute_digest(first) == compute_digest(second)) == (first == second)


def test_digest_array_depends_on_values_shape_and_dtype_but_not_memory_order():
    array = np.arange(12, dtype="i4").reshape(3, 4)
    distinct_arrays = [array, array + np.eye(3, 4, dtype="i4"), array.reshape(4, 3), array.view("f4"), array.T]
    assert len(set(map(compute_digest, distinct_arrays))) == len(distinct_arrays)
    assert compute_digest(np.asfortranarray(array)) == compute_digest(array)


def test_digest_unsupported_type_raises():
    with pytest.raises(TypeError):
        compute_digest(object())
