import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from covidapp.models.inference_slices import INFERENCE_INTERVAL_MM, group_adjacent_slices


@given(st.lists(st.tuples(st.floats(0.3, 6), st.booleans()), min_size=1, max_size=60))
def test_groups_partition_indices_into_adjacent_slices_within_interval(slices):
    spacing_mm, is_selected = map(np.array, zip(*slices, strict=True))
    indices = np.flatnonzero(is_selected).tolist()
    groups = group_adjacent_slices(indices, spacing_mm)
    assert [index for group in groups for index in group] == indices
    for group in groups:
        assert group == list(range(group[0], group[-1] + 1))
        assert len(group) == 1 or spacing_mm[group].sum() < INFERENCE_INTERVAL_MM + 0.02


def test_one_millimeter_slices_are_grouped_in_threes():
    assert group_adjacent_slices(range(7), np.ones(7)) == [[0, 1, 2], [3, 4, 5], [6]]
