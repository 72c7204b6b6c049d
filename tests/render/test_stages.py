import numpy as np
import pytest

import covidapp
from covidapp.core.box import Box
from covidapp.core.resample import get_image_size, resize_image, resize_labels
from covidapp.evaluation.mask_metrics import compute_dice
from covidapp.models.weights import load_weights
from covidapp.pipeline.baseline_methods import BaselineMethodOutputs
from covidapp.pipeline.comparison import MethodComparison
from covidapp.render.change import match_plane
from covidapp.render.overlays import draw_heatmap, draw_overlay
from covidapp.render.palette import SKY_BLUE
from covidapp.render.stages import draw_lesion_overlay


def find_colored_pixels(image):
    return np.ptp(image, axis=2) > 20


def find_orange_pixels(image):
    return image[..., 0].astype(int) - image[..., 2] > 40


def test_ct_stage_images_match_analysis(covid_slice):
    watershed, level_set, two_path = (row.pictures for row in covidapp.draw_stages(covid_slice))
    assert list(two_path) == ["Z-score", "Lungs", "Fuzzy clusters", "Kirsch edges", "LDN", "Probability", "Mask"]
    grayscale, lungs, lesions = (
        covid_slice.scan.get_windowed_slice(0),
        covid_slice.lungs[0] > 0,
        covid_slice.lesions[0] > 0,
    )
    size = get_image_size(watershed["Grey"][..., 0])
    np.testing.assert_array_equal(watershed["Grey"][..., 0], resize_image(grayscale, size))
    assert compute_dice(watershed["Filled region"][..., 0] > 127, resize_labels(lungs, size)) > 0.8
    assert compute_dice(find_colored_pixels(watershed["Basins"]), resize_labels(lungs, size)) > 0.7
    assert find_orange_pixels(watershed["Dense lung"]).any()
    assert compute_dice(find_colored_pixels(watershed["Dense lung"]), resize_labels(lungs, size)) > 0.8
    assert level_set["Without vessels"].any()
    assert (watershed["Class probabilities"] == SKY_BLUE).all(axis=2).any()
    # Five clusters and the black background.
    assert len(np.unique(two_path["Fuzzy clusters"].reshape(-1, 3), axis=0)) == 6
    assert not two_path["LDN"][~two_path["Fuzzy clusters"].any(axis=2)].any()
    cropped_lesions = Box.from_mask(lungs).expand(0.06, Box.from_shape(lungs.shape), min_fraction=0.45).crop(lesions)
    for mask in (level_set["Mask"], two_path["Mask"]):
        assert (
            compute_dice(find_orange_pixels(mask), resize_labels(cropped_lesions, get_image_size(mask[..., 0]))) > 0.5
        )
    assert not find_orange_pixels(level_set["Lungs"]).any()


def test_radiograph_stages_include_prior_and_atlas(scans):
    analysis = covidapp.analyze(scans / "examples/cxr-covid-01.png")
    watershed, level_set = (row.pictures for row in covidapp.draw_stages(analysis))
    assert "Dense lung" not in watershed
    is_lung = watershed["Filled region"][..., 0] > 127
    assert watershed["Lung prior"][is_lung, 0].mean() > watershed["Lung prior"][~is_lung, 0].mean()
    assert level_set["Above healthy lung"].any()
    assert find_orange_pixels(level_set["Mask"]).any()


def test_slice_without_lung_has_empty_mask_stages(covid_study):
    last_index = covid_study.slices - 1
    assert not covid_study.lungs[last_index].any()
    watershed, level_set, two_path = (row.pictures for row in covidapp.draw_stages(covid_study, last_index))
    assert (
        np.corrcoef(watershed["Grey"][..., 0].ravel(), covid_study.scan.get_windowed_slice(last_index).ravel())[0, 1]
        > 0.99
    )
    assert not find_colored_pixels(level_set["Mask"]).any()
    assert not find_colored_pixels(two_path["Mask"]).any()
    assert not two_path["Fuzzy clusters"].any()


def test_heatmap_tints_only_lung_pixels(covid_slice):
    comparison = MethodComparison(covid_slice, 0, load_weights())
    _, activation_map = comparison.compute_activation_map(comparison.run_classifiers()["default"])
    is_tinted = np.ptp(draw_heatmap(covid_slice.scan.get_windowed_slice(0), activation_map), axis=2) > 0
    assert is_tinted.any()
    assert not is_tinted[covid_slice.lungs[0] == 0].any()


def test_last_stages_equal_masks_of_selected_methods(covid_slice):
    chain = covidapp.analyze(covid_slice.scan, lungs="watershed", segmenter="two-path")
    watershed, _, two_path = (row.pictures for row in covidapp.draw_stages(chain))
    outputs = BaselineMethodOutputs.from_analysis(chain, load_weights())
    assert list(watershed)[5:8] == ["Dense lung", "Without fat", "Contours"]
    np.testing.assert_array_equal(watershed["Contours"], draw_overlay(outputs.image, {"lungs": chain.lungs[0] > 0}))
    np.testing.assert_array_equal(two_path["Confirmed"], draw_lesion_overlay(outputs, chain.lesions[0]))


def test_planes_of_two_scans_are_matched_by_lung_level(covid_study, subsampled_covid_study):
    for index in (20, 30, 40):
        assert match_plane(covid_study, subsampled_covid_study, 0, index) == pytest.approx(index / 2, abs=1)
    assert match_plane(covid_study, subsampled_covid_study, 1, 260) == pytest.approx(260, abs=3)
