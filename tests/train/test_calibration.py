from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit

from covidapp.core.labels import CLASSES, Modality
from covidapp.pipeline.verdict import CalibrationFeatures, apply_calibration
from train.calibration import fit
from train.calibration.samples import CalibrationSample
from train.data.dataset import DatasetRecord


def simulate_samples(counts, seed=0, *, split="val", separation=3.0, type_separation=2.0, modality=Modality.XRAY):
    """Both logits are unit Gaussians, so their true log likelihood ratio is the separation times the logit."""
    rng, samples = np.random.default_rng(seed), []
    for label, count in zip(CLASSES, counts, strict=True):
        for index in range(count):
            pneumonia_logit = rng.normal(separation * ((label != "normal") - 0.5))
            covid_logit = rng.normal(type_separation * ((label == "covid") - 0.5))
            record = DatasetRecord(Path(f"{label}{index}"), split, modality, label, source=split)
            samples.append(CalibrationSample(record, CalibrationFeatures(1, pneumonia_logit, covid_logit)))
    return samples


def compute_verdict_rate(samples, calibration, label, verdicts):
    members = [sample.features for sample in samples if sample.record.label == label]
    return np.mean(
        [apply_calibration(features, calibration, is_volume=False).verdict in verdicts for features in members]
    )


@pytest.mark.parametrize("counts", [(200, 900, 900), (1800, 100, 100)])
def test_probabilities_are_for_equal_prevalence_whatever_the_class_counts(counts):
    calibration = fit.fit_calibration(simulate_samples(counts))
    for logit in (-1, 0, 1):
        probabilities = apply_calibration(CalibrationFeatures(1, logit, 0), calibration, is_volume=False).probabilities
        assert 1 - probabilities["normal"] == pytest.approx(expit(3 * logit), abs=0.06)


@pytest.mark.parametrize(("modality", "separation", "miss_rate"), [(Modality.XRAY, 2.5, 0.1), (Modality.CT, 3.4, 0.02)])
def test_thresholds_meet_their_operating_points_on_new_cases(modality, separation, miss_rate):
    options = {"modality": modality, "separation": separation}
    calibration = fit.fit_calibration(simulate_samples((900, 450, 450), **options))
    samples = simulate_samples((2000,) * 3, seed=1, **options)
    assert compute_verdict_rate(samples, calibration, "covid", ["normal"]) == pytest.approx(miss_rate, abs=0.02)
    assert compute_verdict_rate(samples, calibration, "normal", ["normal"]) > 0.85
    assert compute_verdict_rate(samples, calibration, "pneumonia", ["covid"]) < 0.08
    assert compute_verdict_rate(samples, calibration, "covid", ["covid"]) > 0.4


def test_type_that_fails_on_external_cases_is_never_named():
    internal, external = (
        simulate_samples((300,) * 3),
        simulate_samples((300,) * 3, 1, split="outside", type_separation=0),
    )
    assert set(fit.fit_calibration(internal).image.class_thresholds) == {"pneumonia", "covid"}
    assert fit.fit_calibration(internal + external).image.class_thresholds == {}
