from dataclasses import replace

import numpy as np
import pytest

import covidapp
from covidapp.core.box import Box
from covidapp.core.labels import Modality
from covidapp.core.morphology import select_overlapping_components
from covidapp.models.unet import UNet
from covidapp.models.weights import ModelRegistry, get_bundled_weights_directory


@pytest.fixture
def model():
    return ModelRegistry(get_bundled_weights_directory()).get_model(UNet, "unet", Modality.XRAY)


@pytest.fixture(scope="module")
def xray(scans):
    return covidapp.analyze(scans / "examples/cxr-child-bacterial.jpeg").prepared


def segment_xray(model, xray, box=None):
    roi = model.preprocessing.compute_roi(xray.images, xray.coarse_lung_mask, box)
    return model.segment(xray.images, roi, range(1), np.ones(1)).label_maps


def test_hysteresis_thresholds_enlarge_lesions_and_add_none(model, xray):
    model.entry = replace(model.entry, logit_thresholds={})
    cores = segment_xray(model, xray)["lesions"] > 0
    model.entry = replace(model.entry, logit_thresholds={"lesion": (-1.2, 0)})
    enlarged = segment_xray(model, xray)["lesions"] > 0
    assert enlarged.sum() > cores.sum()
    assert enlarged[cores].all()
    assert select_overlapping_components(enlarged, cores).sum() > 0.995 * enlarged.sum()


def test_inaccurate_xray_roi_is_refined(model, xray):
    expected = segment_xray(model, xray)["lungs"]
    box = Box.from_mask(expected)
    refined = segment_xray(model, xray, replace(box, bottom=box.bottom - box.height // 15))["lungs"]
    assert (expected & refined).sum() > 0.93 * (expected | refined).sum()
