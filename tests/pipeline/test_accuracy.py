"""The shipped weights against experts' masks of validation images, through the public API.

Each threshold is about 0.1 below the measured Dice: it detects a broken model, and tolerates retraining.
"""

import numpy as np
import pytest

import covidapp
from covidapp.core.sampling import subsample_evenly
from covidapp.evaluation.mask_metrics import compute_dice
from tests.support.annotations import load_annotated_images

pytestmark = pytest.mark.slow

IMAGE_COUNT = 6
# Lesion masks as fractions of the image. On larger ones, marking both whole lungs would score well.
MIN_LESION_FRACTION, MAX_LESION_FRACTION = 0.005, 0.1


def load_lung_samples(directory, **expected_cells):
    return subsample_evenly(load_annotated_images(directory, "lung", **expected_cells), IMAGE_COUNT)


def load_lesion_samples(directory, **expected_cells):
    samples = load_annotated_images(directory, "lesion", max_count=200, **expected_cells)
    return subsample_evenly(
        [(image, mask) for image, mask in samples if MIN_LESION_FRACTION < mask.mean() < MAX_LESION_FRACTION],
        IMAGE_COUNT,
    )


def compute_pooled_dice(samples, map_name, **options):
    """Return the Dice of `map_name` over all (image, mask) `samples`, analyzed with `options`."""
    assert len(samples) == IMAGE_COUNT
    predicted = [covidapp.analyze(image, **options).to_numpy(map_name) > 0 for image, _ in samples]
    return compute_dice(np.stack(predicted), np.stack([mask for _, mask in samples]))


@pytest.mark.parametrize(("method", "min_dice"), [("unet", 0.88), ("watershed", 0.87)])
def test_ct_lungs_match_expert_masks(data, method, min_dice):
    samples = load_lung_samples(data / "ct-lesions", source="radiopaedia")
    assert compute_pooled_dice(samples, "lungs", modality="ct", lungs=method) > min_dice


@pytest.mark.parametrize(("method", "min_dice"), [("unet", 0.74), ("two-path", 0.68), ("saliency", 0.72)])
def test_ct_lesions_match_expert_masks(data, method, min_dice):
    samples = load_lesion_samples(data / "ct-lesions", source="coronacases")
    assert compute_pooled_dice(samples, "lesions", modality="ct", segmenter=method) > min_dice


@pytest.mark.parametrize(("method", "min_dice"), [("unet", 0.88), ("watershed", 0.84)])
def test_xray_lungs_match_expert_masks(data, method, min_dice):
    samples = load_lung_samples(data / "xray", label="covid")
    assert compute_pooled_dice(samples, "lungs", modality="xray", lungs=method) > min_dice


@pytest.mark.parametrize(("method", "min_dice"), [("unet", 0.58), ("saliency", 0.22)])
def test_xray_lesions_match_expert_masks(data, method, min_dice):
    samples = load_lesion_samples(data / "xray", label="covid")
    assert compute_pooled_dice(samples, "lesions", modality="xray", segmenter=method) > min_dice


def test_extensive_bilateral_covid_slice_has_covid_verdict(scans):
    assert covidapp.analyze(scans / "ct-slices/covid-patient4-date1.dcm").verdict == "covid"
