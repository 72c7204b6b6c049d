import numpy as np
import pytest

from covidapp.core.probability import sigmoid
from covidapp.errors import DataError
from covidapp.methods.features import compute_logits
from covidapp.methods.parameters import FITTED_PARAMETERS, PARAMETERS_PATH, load_parameters
from covidapp.models.weights import load_weights
from train import classical
from train.classical.regression import PixelTargets, fit_coefficients
from train.data.dataset import load_records


def test_fit_coefficients_recovers_product_term():
    generator = np.random.default_rng(0)
    features = {name: generator.standard_normal((200, 200), np.float32) for name in "abc"}
    expected = {"intercept": -1, "a": 2, "b": 0, "c": -1, "a*c": 1.5}
    targets = generator.random((200, 200)) < sigmoid(compute_logits(features, expected))
    assert fit_coefficients([PixelTargets(features, targets, 0.5)], product_count=1) == pytest.approx(expected, abs=0.1)


def test_parameter_file_is_in_canonical_format():
    assert classical.format_parameters(FITTED_PARAMETERS) == PARAMETERS_PATH.read_text(encoding="utf-8")


def test_fit_classical_methods_rejects_empty_dataset(tmp_path):
    with pytest.raises(DataError, match="train split has no usable"):
        classical.fit_classical_methods([], load_weights(), tmp_path / "parameters.json")


@pytest.mark.slow
def test_fit_classical_methods_writes_loadable_parameters(data, tmp_path, monkeypatch):
    monkeypatch.setattr(classical, "SAMPLE_COUNTS", {"train": 3, "val": 3})
    monkeypatch.setattr(classical, "LESION_SAMPLE_COUNTS", {"train": 4, "val": 2})
    monkeypatch.setattr(classical, "LUNG_SAMPLE_COUNTS", {"train": 12, "val": 2})
    records = [
        record
        for record in load_records(data, cache_directory=tmp_path)
        if (record.source, record.label) in {("coronacases", "covid"), ("iq-oth", "normal")}
        or (record.source, record.label) in {("covid-qu-ex", "covid"), ("indiana", "normal")}
    ]
    output_path = tmp_path / "parameters.json"
    parameters = classical.fit_classical_methods(records, load_weights(), output_path)
    assert load_parameters(output_path) == parameters
    assert parameters.ct_saliency.coefficients != FITTED_PARAMETERS.ct_saliency.coefficients
