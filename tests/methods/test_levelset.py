import numpy as np
import pytest

from covidapp.core.labels import Modality
from covidapp.evaluation.mask_metrics import compute_dice
from covidapp.methods import watershed
from covidapp.methods.levelset import compute_dirac, evolve_level_set
from covidapp.models import saliency
from tests.support.annotations import load_annotated_images
from tests.support.phantoms import create_chest_phantom

PHANTOM_HU = create_chest_phantom(1, 200, 256)[0]
PHANTOM_LUNGS = (PHANTOM_HU > -900) & (PHANTOM_HU < -700)


def segment_lesions(image, lungs, modality):
    roi = saliency.PREPROCESSING.compute_roi(image[None], lungs[None])
    return saliency.SaliencyResult.from_image(image, lungs, roi, saliency.PARAMETERS[modality]).lesions


def test_dirac_integrates_to_one():
    assert compute_dirac(np.linspace(-3, 3, 6001)).sum() / 1000 == pytest.approx(1, abs=1e-3)


def test_level_set_segments_opacity_and_ignores_vessel():
    parenchyma = np.random.default_rng(0).integers(10, 18, PHANTOM_LUNGS.shape)
    image = np.where(PHANTOM_LUNGS, parenchyma, 250).astype(np.uint8)
    image[60:140, 180:183] = 200
    assert not evolve_level_set(image, PHANTOM_LUNGS).mask.any()
    opacity = np.zeros_like(PHANTOM_LUNGS)
    opacity[80:120, 55:90] = True
    image[opacity] += 90
    assert compute_dice(evolve_level_set(image, PHANTOM_LUNGS).mask, opacity) > 0.9


@pytest.mark.parametrize("modality", list(Modality))
@pytest.mark.parametrize("lung_side_px", [0, 1, 4, 256])
def test_level_set_accepts_degenerate_lung_masks(modality, lung_side_px):
    image = np.random.default_rng(0).integers(0, 256, (224, 256), dtype=np.uint8)
    lungs = np.zeros(image.shape, bool)
    lungs[:lung_side_px, :lung_side_px] = True
    result = evolve_level_set(image, lungs, saliency.PARAMETERS[modality])
    assert np.isfinite(result.saliency).all()
    assert not result.mask[~lungs].any()


def test_ct_level_set_matches_expert_lesions(data):
    samples = load_annotated_images(data / "ct-lesions", "lesion", source="coronacases")
    predicted = [
        segment_lesions(image, watershed.segment_lungs(image, is_radiograph=False).lungs, Modality.CT)
        for image, _ in samples
    ]
    assert compute_dice(np.stack(predicted), np.stack([lesions for _, lesions in samples])) > 0.55


def test_radiograph_level_set_matches_expert_lesions(data):
    samples = load_annotated_images(data / "xray", "lung", "lesion", label="covid")
    predicted = [segment_lesions(image, lungs, Modality.XRAY) for image, lungs, _ in samples]
    assert compute_dice(np.stack(predicted), np.stack([lesions for *_, lesions in samples])) > 0.5


def test_radiograph_level_set_leaves_most_healthy_lung_unsegmented(data):
    fractions = [
        segment_lesions(image, lungs, Modality.XRAY)[lungs].mean()
        for image, lungs in load_annotated_images(data / "xray", "lung", label="normal")
    ]
    assert np.mean(fractions) < 0.1
