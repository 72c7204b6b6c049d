"""The published methods as one chain."""

import numpy as np
import pytest

import covidapp
from covidapp.evaluation.mask_metrics import compute_dice
from covidapp.models.weights import load_weights
from covidapp.pipeline.baseline_methods import BaselineMethodOutputs
from covidapp.pipeline.comparison import MethodComparison
from covidapp.render.overlays import draw_probability_bars
from covidapp.render.stages import BAR_CHART_SIDE, draw_chain, draw_methods

CHAIN_OPTIONS = {"segmenter": "two-path", "lungs": "watershed", "classifier": "four-block"}


def test_chain_slice_masks_match_volume_analysis(pneumonia_study):
    chain = covidapp.analyze(pneumonia_study.scan, **CHAIN_OPTIONS)
    assert chain.verdict in ("abnormal", "uncertain")
    for index in (chain.most_affected_slice, 10, 27):
        view = BaselineMethodOutputs.from_analysis(pneumonia_study, load_weights(), index).use_watershed_lungs()
        np.testing.assert_array_equal(view.lungs, chain.lungs[index] > 0)
        np.testing.assert_array_equal(view.confirmed_lesions, chain.lesions[index] > 0)


def test_chain_last_stage_reports_verdict_and_involvement(covid_study):
    view = BaselineMethodOutputs.from_analysis(covid_study, load_weights())
    *_, last_stage_name = draw_chain(view).pictures
    title, involvement = last_stage_name.removeprefix("Result: ").split(", ")
    assert title in ("Abnormal", "COVID-19")
    lesions, lungs = (np.count_nonzero(mask[view.index]) for mask in (covid_study.lesions, covid_study.lungs))
    assert float(involvement.partition("%")[0]) == pytest.approx(100 * lesions / lungs, rel=0.35)


def test_chain_segments_healthy_lungs_without_bowel_or_lesions(healthy_study):
    chain = covidapp.analyze(healthy_study.scan, **CHAIN_OPTIONS)
    assert chain.involvement_pct < 0.5
    assert compute_dice(chain.lungs, healthy_study.lungs) > 0.96
    assert not chain.lungs[~healthy_study.lungs.any(axis=(1, 2))].any()


def test_chain_skips_slice_without_lung(healthy_study):
    assert not healthy_study.lungs[0].any()
    assert list(draw_chain(BaselineMethodOutputs.from_analysis(healthy_study, load_weights(), 0)).pictures)[1:] == [
        "The watershed finds no lung here, so the chain ends"
    ]


@pytest.mark.parametrize("lungs", ["unet", "watershed"])
def test_level_set_has_low_involvement_on_healthy_pediatric_xray(scans, lungs):
    analysis = covidapp.analyze(scans / "examples/cxr-child-normal.jpeg", segmenter="saliency", lungs=lungs)
    assert analysis.involvement_pct < 1
    assert "not made for X-ray" not in analysis.message


def test_level_set_area_decreases_over_iterations(covid_slice):
    areas = [
        int(step.sum())
        for step in BaselineMethodOutputs.from_analysis(covid_slice, load_weights()).saliency.evolution.iterations
    ]
    assert areas[0] > 1.1 * areas[len(areas) // 4] > 1.1 * areas[-1]


@pytest.mark.parametrize("name", ["ct-slices/covid-patient1-date2.dcm", "examples/cxr-covid.png"])
def test_classifier_result_is_identical_in_stages_comparison_and_api(scans, name):
    analysis = covidapp.analyze(scans / name)
    outputs = BaselineMethodOutputs.from_analysis(analysis, load_weights())
    classifications = MethodComparison(analysis, 0, load_weights()).run_classifiers()
    for classifier, classification in classifications.items():
        assert outputs.classify_slice(classifier) == classification
        assert covidapp.analyze(analysis.scan, classifier=classifier).classification == classification
    light_stage = draw_methods(outputs)[0].stages[-1]
    expected_image = draw_probability_bars(classifications["light"].probabilities, BAR_CHART_SIDE)
    np.testing.assert_array_equal(light_stage.image, expected_image)
    assert light_stage.explanation.endswith(f": {covidapp.analyze(analysis.scan, classifier='light').title}.")


@pytest.mark.parametrize("segmenter", ["saliency", "two-path"])
def test_lesion_mask_is_identical_in_stages_comparison_and_api(subsampled_covid_study, segmenter):
    index = subsampled_covid_study.most_affected_slice
    expected = covidapp.analyze(subsampled_covid_study.scan, segmenter=segmenter).lesions[index] > 0
    assert expected.any()
    outputs = BaselineMethodOutputs.from_analysis(subsampled_covid_study, load_weights(), index)
    np.testing.assert_array_equal((outputs.saliency if segmenter == "saliency" else outputs.two_path).lesions, expected)
    masks = MethodComparison(subsampled_covid_study, index, load_weights()).run_segmenters()
    np.testing.assert_array_equal(masks[segmenter] > 0, expected)
