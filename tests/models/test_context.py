import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covidapp.models.context import find_adjacent_slices, stack_context_channels


@pytest.mark.parametrize(
    ("index", "slice_count", "step_mm", "expected"),
    [
        (50, 100, 1, [45, 55]),
        (50, 100, 2.5, [48, 52]),
        (5, 30, 8, [4, 6]),
        (0, 100, 1, [0, 5]),
        (5, 15, 20, []),
        (0, 1, 1, []),
    ],
)
def test_find_adjacent_slices_converts_distance_to_indices(index, slice_count, step_mm, expected):
    assert find_adjacent_slices(index, np.full(slice_count, step_mm), 5) == expected


@given(st.integers(0, 10**6))
def test_context_channels_are_order_invariant_and_constant_for_single_slice(seed):
    center, before, after = np.random.default_rng(seed).random((3, 4, 5), np.float32)
    np.testing.assert_array_equal(
        stack_context_channels(center, [before, after]), stack_context_channels(center, [after, before])
    )
    assert (stack_context_channels(center, [])[1:] == 0.5).all()
