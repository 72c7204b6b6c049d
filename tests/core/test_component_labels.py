import numpy as np
import pytest
from skimage.filters import apply_hysteresis_threshold

from covidapp.core.morphology import (
    label_components,
    label_foreground_voxels,
    remove_small_components,
    select_overlapping_components,
)


@pytest.mark.parametrize("slab_slices", [1, 2, 5, 20])
@pytest.mark.parametrize("density", [0, 0.01, 0.08, 0.5])
def test_labels_by_slab_equal_labels_of_whole_volume(slab_slices, density):
    mask = np.random.default_rng(slab_slices).random((13, 9, 11)) < density
    np.testing.assert_array_equal(label_foreground_voxels(mask, slab_slices), label_components(mask)[mask])


def test_remove_small_components_keeps_those_of_two_percent():
    expected = np.zeros((3, 30, 30), bool)
    expected[0, 2:12, 2:12] = expected[2, 20, 20:22] = True
    mask = expected.copy()
    mask[1, 25, 5] = True
    np.testing.assert_array_equal(remove_small_components(mask), expected)


def test_remove_small_components_accepts_empty_mask():
    assert not remove_small_components(np.zeros((2, 4, 4), bool)).any()


@pytest.mark.parametrize("slice_count", [1, 5])
def test_overlapping_components_without_diagonals_equal_hysteresis_threshold(slice_count):
    values = np.random.default_rng(0).random((slice_count, 30, 30))
    selected = select_overlapping_components(values > 0.7, values > 0.95, diagonal=False)
    np.testing.assert_array_equal(selected, apply_hysteresis_threshold(values, 0.7, 0.95))
