import numpy as np
from hypothesis import example, given, seed
from hypothesis import strategies as st

from covidapp.core.sampling import subsample_evenly


@seed(0)
@given(st.integers(0, 500), st.integers(1, 100))
@example(8, 8)
@example(9, 8)
def test_subsample_evenly_returns_exact_count_at_even_intervals(item_count, max_count):
    sample = subsample_evenly(range(item_count), max_count)
    assert len(sample) == min(item_count, max_count)
    if len(sample) > 1:
        intervals = np.diff(sample)
        assert sample[0] == 0
        assert sample[-1] == item_count - 1
        assert intervals.min() >= 1
        assert np.ptp(intervals) <= 1


def test_subsample_evenly_samples_first_axis_of_array():
    volume = np.arange(5 * 2 * 3, dtype=np.int16).reshape(5, 2, 3)
    np.testing.assert_array_equal(subsample_evenly(volume, 3), volume[::2], strict=True)
