import numpy as np
import pytest

from covidapp.core.box import Box
from covidapp.core.morphology import create_ellipse_mask
from covidapp.core.scan import Scan, Units
from covidapp.evaluation.mask_metrics import compute_dice
from covidapp.methods import lung_prior, watershed
from covidapp.methods.parameters import FITTED_PARAMETERS
from tests.support.annotations import load_annotated_images
from tests.support.phantoms import create_chest_phantom

PHANTOM_HU = create_chest_phantom(1, 200, 256)
PHANTOM_LUNGS = (PHANTOM_HU[0] > -900) & (PHANTOM_HU[0] < -700)
PHANTOM = Scan(PHANTOM_HU, Units.HU).get_windowed_slice(0)
Y, X = np.indices(PHANTOM.shape)


@pytest.mark.parametrize("is_cropped", [False, True])
def test_ct_watershed_segments_phantom_lungs(is_cropped):
    box = Box.from_mask(PHANTOM_LUNGS) if is_cropped else Box.from_shape(PHANTOM.shape)
    predicted = watershed.segment_lungs(box.crop(PHANTOM), is_radiograph=False).lungs
    assert compute_dice(predicted, box.crop(PHANTOM_LUNGS)) > 0.95


def test_ct_watershed_includes_subpleural_lesion_and_excludes_dome():
    lesion, dome = PHANTOM_LUNGS & (np.hypot(Y - 158, X - 70) < 30), np.hypot(Y - 90, X - 70) < 17
    texture = np.random.default_rng(0).integers(150, 236, PHANTOM.shape)
    image = np.where(lesion, texture, np.where(dome, 232, PHANTOM)).astype(np.uint8)
    predicted = watershed.segment_lungs(image, is_radiograph=False).lungs
    assert predicted[lesion].mean() > 0.8
    assert predicted[dome].mean() < 0.2


def test_ct_watershed_ignores_padding_far_below_air():
    image = np.where(create_ellipse_mask(PHANTOM.shape, 1), 210 + PHANTOM // 6, 0).astype(np.uint8)
    assert compute_dice(watershed.segment_lungs(image, is_radiograph=False).lungs, PHANTOM_LUNGS) > 0.9


def test_ct_watershed_excludes_bowel_gas():
    abdomen = np.where(np.hypot(Y - 60, X - 150) < 20, PHANTOM[0, 0], np.where(PHANTOM_LUNGS, 234, PHANTOM))
    assert not watershed.segment_lungs(abdomen.astype(np.uint8), is_radiograph=False).lungs.any()


def test_ct_watershed_excludes_abdominal_fat():
    abdomen = np.where(np.hypot(Y - 100, X - 128) < 45, 212, 236)
    abdomen[:20] = abdomen[-20:] = 60
    assert not watershed.segment_lungs(abdomen.astype(np.uint8), is_radiograph=False).lungs.any()


@pytest.mark.parametrize("is_radiograph", [False, True])
@pytest.mark.parametrize("intensity", [0, 128, 255])
def test_watershed_returns_empty_mask_for_uniform_image(is_radiograph, intensity):
    result = watershed.segment_lungs(np.full((40, 50), intensity, np.uint8), is_radiograph=is_radiograph)
    assert not result.lungs.any()
    assert result.crop_box == Box.from_shape((40, 50))


def test_compute_poses_recovers_pose_of_warped_prior():
    parameters = FITTED_PARAMETERS.radiograph_watershed
    expected = np.array(parameters.mean_poses) + np.array([2, -3, 0, -1, 0.5])
    lungs = lung_prior.warp_prior(parameters.lung_prior, expected) > 0.5
    np.testing.assert_allclose(lung_prior.compute_poses(lungs, parameters.mean_poses), expected, atol=0.6)


def test_ct_watershed_matches_expert_lungs(data):
    samples = load_annotated_images(data / "ct-lesions", "lung", source="radiopaedia")
    predicted = [watershed.segment_lungs(image, is_radiograph=False).lungs for image, _ in samples]
    assert compute_dice(np.stack(predicted), np.stack([lungs for _, lungs in samples])) > 0.94


def test_ct_watershed_includes_expert_lesions(data):
    samples = load_annotated_images(data / "ct-lesions", "lesion", source="coronacases")
    included = [watershed.segment_lungs(image, is_radiograph=False).lungs[lesions] for image, lesions in samples]
    assert np.concatenate(included).mean() > 0.82


@pytest.mark.parametrize("padding", [0, 30])
def test_radiograph_watershed_matches_expert_lungs(data, padding):
    scores = [
        compute_dice(watershed.segment_lungs(np.pad(image, padding), is_radiograph=True).lungs, np.pad(lungs, padding))
        for image, lungs in load_annotated_images(data / "xray", "lung")
    ]
    assert np.mean(scores) > 0.87
