import json
import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import covidapp
from covidapp.models.weights import get_bundled_weights_directory


@pytest.mark.slow
def test_analysis_from_another_process_can_be_written(scans, tmp_path):
    archive = scans / "studies/ct-tumour-two-series.zip"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        actual = pool.submit(covidapp.analyze, archive).result()
    expected = covidapp.analyze(archive)
    assert actual.measurements == expected.measurements
    assert actual.classification == expected.classification
    assert actual.flags == expected.flags
    np.testing.assert_array_equal(actual.lesions, expected.lesions)
    record = covidapp.write_case(actual, tmp_path, seg=True, stages=True)
    # The other process has deleted the extracted DICOM files.
    assert record["flags"][-1]["code"] == "no_seg"
    assert (tmp_path / "stages/two-path-cnn/5-ldn.png").exists()


def test_pickled_analysis_contains_no_model_or_installation_path(covid_slice):
    pickled = pickle.dumps(covid_slice)
    assert b"onnxruntime" not in pickled
    assert pickle.loads(pickled).provenance.weights_directory is None


def test_draw_stages_rejects_changed_weights(covid_slice, tmp_path):
    directory = shutil.copytree(get_bundled_weights_directory(), tmp_path / "weights")
    analysis = covidapp.analyze(covid_slice.scan, weights=directory)
    manifest = json.loads((directory / "manifest.json").read_text())
    manifest["models"][0]["sha256"] = "0"
    (directory / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(covidapp.WeightsError, match="have changed"):
        covidapp.draw_stages(analysis)
