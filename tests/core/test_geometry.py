import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from covidapp.core.areas import compute_lung_areas
from covidapp.core.box import Box
from covidapp.core.histogram import compute_percentile
from covidapp.core.labels import Lung

ranges = st.lists(st.integers(0, 20), min_size=2, max_size=2, unique=True).map(sorted)
boxes = st.builds(lambda rows, columns: Box(*rows, *columns), ranges, ranges)


@given(boxes, boxes)
def test_compute_iou_matches_pixel_counts(first, second):
    coverage = np.zeros((20, 20), int)
    first.crop(coverage)[:] += 1
    second.crop(coverage)[:] += 1
    assert first.compute_iou(second) == (coverage == 2).sum() / (coverage > 0).sum()


@given(st.integers(0, 1000), st.integers(1, 100))
def test_compute_percentile_matches_numpy(seed, percent):
    pixels = np.random.default_rng(seed).integers(0, 256, (3, 7, 11), np.uint8)
    assert compute_percentile(pixels, percent) == np.percentile(pixels, percent, method="inverted_cdf")


def test_compute_lung_areas_counts_each_lung_per_slice():
    lungs = np.random.default_rng(0).integers(0, 3, (4, 9, 9), np.uint8)
    for side in Lung:
        np.testing.assert_array_equal(compute_lung_areas(lungs)[side], (lungs == side).sum(axis=(1, 2)))
