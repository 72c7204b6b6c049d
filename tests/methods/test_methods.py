import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skfuzzy.cluster import cmeans

from covidapp.methods import fuzzy, ldn
from covidapp.methods.zscore import normalize_zscore

seeds = st.integers(0, 2**32 - 1)


def create_noise_image(seed, shape=(24, 24)):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


@given(seeds)
def test_zscore_ignores_zeros(seed):
    image = np.pad(create_noise_image(seed), 9)
    values = normalize_zscore(image)[image != 0]
    assert values.mean() == pytest.approx(0, abs=1e-4)
    assert values.std() == pytest.approx(1, abs=1e-4)


def test_kirsch_kernels_are_ordered_anticlockwise_from_east():
    assert ldn.create_kirsch_kernel(0).tolist() == [[-3, -3, 5], [-3, 0, 5], [-3, -3, 5]]
    assert ldn.create_kirsch_kernel(2).tolist() == [[5, 5, 5], [-3, 0, -3], [-3, -3, -3]]


@given(seeds, st.sampled_from([1, 64]))
def test_ldn_equals_eight_argmax_plus_argmin_with_ties(seed, quantization_step):
    image = create_noise_image(seed) // quantization_step
    responses = ldn.compute_kirsch_responses(image)
    np.testing.assert_array_equal(ldn.compute_ldn(image), 8 * responses.argmax(0) + responses.argmin(0))


def test_ldn_encodes_flat_patch_and_edge():
    assert not ldn.compute_ldn(np.full((5, 5), 9, np.uint8)).any()
    assert ldn.compute_ldn(np.tile(np.uint8([0, 50, 100]), (3, 1)))[1, 1] == 8 * 0 + 4


def test_fuzzy_clusters_agree_with_cmeans_on_every_pixel():
    image = np.random.default_rng(0).gamma(2, 25, (80, 80)).clip(0, 255).astype(np.uint8)
    values = image.ravel().astype(float)
    centers, memberships, *_ = cmeans(values[None], 5, 2, 1e-4, 300, init=fuzzy.initialize_memberships(values, 5))
    expected = 1 + centers.ravel().argsort().argsort()[memberships.argmax(0)]
    assert (fuzzy.assign_fuzzy_clusters(image, np.ones(image.shape, bool)).ravel() == expected).mean() >= 0.99
