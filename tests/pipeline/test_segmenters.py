import shutil
from dataclasses import replace

import numpy as np
import pytest

import covidapp
from covidapp import OptionError, Scan, ScanError
from covidapp.evaluation.mask_metrics import compute_dice
from covidapp.models.weights import ModelRegistry, get_bundled_weights_directory, load_weights
from covidapp.pipeline.prepare import resize_mask_like
from covidapp.pipeline.segmenters import LevelSetSegmenter, LungMask, list_segmenters


def test_unknown_segmenter_error_lists_choices():
    with pytest.raises(OptionError, match="unet, two-path, saliency"):
        covidapp.analyze("anything", segmenter="magic")


@pytest.mark.parametrize(
    "options",
    [
        {"segmenter": "two-path"},
        {"segmenter": "saliency"},
        {"segmenter": "two-path", "lungs": "watershed", "classifier": "four-block"},
    ],
)
def test_published_segmenters_agree_with_unet(covid_study, options):
    index = covid_study.most_affected_slice
    analysis = covidapp.analyze(Scan(covid_study.scan.get_windowed_slice(index)[None]), **options)
    assert set(np.unique(analysis.lesions)) == {0, 3}
    assert compute_dice(analysis.lesions[0], covid_study.lesions[index]) > 0.6


def test_published_chain_runs_without_unet(covid_slice):
    weights = ModelRegistry(get_bundled_weights_directory())
    del weights.manifest.models["ct-unet"]
    analysis = covidapp.analyze(
        covid_slice.scan, segmenter="two-path", lungs="watershed", classifier="four-block", weights=weights
    )
    assert analysis.verdict in ("abnormal", "covid")
    assert "ct-unet" not in analysis.provenance.used_model_keys


def test_unsupported_modality_error_lists_alternatives(scans):
    with pytest.raises(ScanError, match="These do: unet, saliency"):
        covidapp.analyze(scans / "xrays/plain.dcm", segmenter="two-path")


@pytest.mark.parametrize(
    "segmenter", list_segmenters(load_weights()), ids=lambda segmenter: f"{segmenter.name}-{segmenter.modalities[0]}"
)
def test_segmenter_returns_declared_maps_and_labels(segmenter, scans):
    for modality in segmenter.modalities:
        analysis = covidapp.analyze(
            scans / {"ct": "ct-slices/covid-patient4-date2.dcm", "xray": "xrays/plain.dcm"}[modality]
        )
        prepared = analysis.prepared
        lungs = LungMask(resize_mask_like(analysis.lungs, prepared.images) > 0)
        maps = segmenter.segment(prepared, None if "lungs" in segmenter.label_sets else lungs, None).label_maps
        assert set(maps) == set(segmenter.label_sets)
        for name, mask in maps.items():
            assert mask.shape == prepared.images.shape
            assert set(np.unique(mask)) <= {0, *segmenter.label_sets[name]}
        if "lungs" in maps:
            assert compute_dice(maps["lungs"], lungs.mask) > 0.6
        if "lesions" in maps:
            assert not maps["lesions"][~maps.get("lungs", lungs.mask)].any()


def test_result_is_independent_of_segmenter_name(covid_slice, tmp_path):
    weights = ModelRegistry(shutil.copytree(get_bundled_weights_directory(), tmp_path / "weights"))
    entry = weights.manifest.models["ct-unet"]
    weights.manifest.models["ct-custom"] = replace(entry, spec=replace(entry.spec, name="custom"))
    shutil.copyfile(weights.directory / "ct-unet.onnx", weights.directory / "ct-custom.onnx")
    renamed = covidapp.analyze(covid_slice.scan, segmenter="custom", lungs="custom", weights=weights)
    assert renamed.measurements == covid_slice.measurements
    assert renamed.measurements.both.ground_glass_pct > 0


def test_thin_slices_get_mask_of_their_middle_slice_within_their_own_lungs(covid_study):
    first = covid_study.most_affected_slice - 1
    images = np.stack([covid_study.prepared.images[index] for index in range(first, first + 3)])
    lungs = covid_study.canonical_masks["lungs"][first : first + 3] > 0
    thin, thick = (
        LevelSetSegmenter()
        .segment(replace(covid_study.prepared, images=images, slice_spacing_mm=np.full(3, mm)), LungMask(lungs), None)
        .label_maps["lesions"]
        for mm in (1.0, 4.0)
    )
    assert thick[1].any()
    np.testing.assert_array_equal(thin, thick[1] * lungs)
