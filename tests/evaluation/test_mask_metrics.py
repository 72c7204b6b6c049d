import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from sklearn.metrics import f1_score, jaccard_score

from covidapp.evaluation.mask_metrics import compute_dice, match_lesions, score_masks

SEEDS = st.integers(0, 10**6)


def create_random_masks(seed):
    return ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(2, 6, 12, 12)), (0, 1, 1, 1)) > 0


def test_scores_match_hand_computed_values():
    predicted, reference = np.zeros((2, 20, 20), bool)
    predicted[5:15, 5:15], reference[5:15, 5:10] = True, True
    scores = score_masks(predicted, reference, (1, 2))
    expected = {"precision": 0.5, "recall": 1, "dice": 2 / 3, "voe": 0.5, "rvd": 1, "msd": 10}
    assert {name: getattr(scores, name) for name in expected} == pytest.approx(expected)
    assert scores.distance_unit == "mm"


@given(SEEDS, st.tuples(*[st.sampled_from([0.7, 2.5]) | st.floats(0.3, 5)] * 3), st.integers(0, 9))
def test_distances_match_distance_transform(seed, spacing, offset):
    predicted, reference = create_random_masks(seed)
    masks = np.pad(predicted, (0, offset)), np.pad(reference, (offset, 0))
    first, second = (mask & ~ndimage.binary_erosion(mask) for mask in masks)
    expected = np.r_[
        ndimage.distance_transform_edt(~first, spacing)[second], ndimage.distance_transform_edt(~second, spacing)[first]
    ]
    scores = score_masks(*masks, spacing)
    assert scores.asd == pytest.approx(expected.mean())
    assert scores.rmsd == pytest.approx(np.sqrt((expected**2).mean()))
    assert scores.msd == pytest.approx(expected.max())


@given(SEEDS)
def test_overlaps_match_scikit_learn(seed):
    predicted, reference = create_random_masks(seed)
    assert compute_dice(predicted, reference) == pytest.approx(f1_score(reference.ravel(), predicted.ravel()))
    assert 1 - score_masks(predicted, reference).voe == pytest.approx(
        jaccard_score(reference.ravel(), predicted.ravel())
    )


def test_two_empty_masks_agree():
    assert score_masks(np.zeros((1, 4, 4)), np.zeros((1, 4, 4))).dice == 1


def test_empty_prediction_has_no_precision_or_distance():
    scores = score_masks(np.zeros((1, 4, 4)), np.ones((1, 4, 4)))
    assert scores.dice == 0
    assert scores.recall == 0
    assert scores.precision is None
    assert scores.asd is None
    assert scores.distance_unit == "pixels"


def test_lesion_areas_are_scaled_and_any_overlap_is_a_detection():
    predicted, reference = np.zeros((2, 256, 256), np.uint8)
    reference[10:13, 10:13], reference[50:60, 50:55], reference[50:60, 55:60] = 3, 1, 2
    predicted[59:70, 59:70] = 1
    (small_area, is_small_detected), (large_area, is_large_detected) = match_lesions(predicted, reference)
    assert small_area == 36
    assert not is_small_detected
    assert large_area == 400
    assert is_large_detected
