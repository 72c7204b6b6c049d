import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from covidapp.core.morphology import select_overlapping_components


@given(st.integers(0, 1000), st.sampled_from([(20, 30), (1, 20, 30), (4, 10, 15)]), st.sampled_from([0, 0.1, 0.35, 1]))
def test_select_overlapping_components_equals_binary_propagation(seed, shape, density):
    rng = np.random.default_rng(seed)
    mask, other = rng.random(shape) < density, rng.random(shape) < 0.05
    expected = ndimage.binary_propagation(mask & other, np.ones((3,) * len(shape)), mask)
    np.testing.assert_array_equal(select_overlapping_components(mask, other), expected)
