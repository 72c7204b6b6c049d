from dataclasses import replace

import numpy as np
import pytest

import covidapp
from covidapp.core.labels import PredictedLabel
from covidapp.models.calibration import Calibration, DecisionRule
from covidapp.pipeline.verdict import CalibrationFeatures, apply_calibration, select_top_class

RULE = DecisionRule((0, 3, 0, 0), (0, 1, 0, 0, 0, 0, 0), 0.4, 0.6, {"pneumonia": 0.8, "covid": 0.8})
CALIBRATION = Calibration(RULE, replace(RULE, class_thresholds={}), involvement_offset_pct=0.2)


@pytest.mark.parametrize(
    ("involvement_pct", "covid_logit", "expected"),
    [(0, 9, "normal"), (0.8, 9, "uncertain"), (20, 0.5, "abnormal"), (20, 3, "covid"), (20, -3, "pneumonia")],
)
def test_type_is_named_only_with_an_opacity_and_a_high_probability(involvement_pct, covid_logit, expected):
    result = apply_calibration(CalibrationFeatures(involvement_pct, 0, covid_logit), CALIBRATION, is_volume=False)
    assert result.verdict == expected
    assert sum(result.probabilities.values()) == pytest.approx(1)


def test_type_without_a_threshold_is_never_named():
    result = apply_calibration(CalibrationFeatures(90, 0, 30), CALIBRATION, is_volume=True)
    assert result.probabilities["covid"] > 0.999
    assert result.verdict == "abnormal"


@pytest.mark.parametrize(("pneumonia_logit", "expected"), [(1, "abnormal"), (3, "covid")])
def test_migrated_minimum_pneumonia_logit_gates_the_type(pneumonia_logit, expected):
    calibration = replace(CALIBRATION, min_pneumonia_logit=2.0)
    assert (
        apply_calibration(CalibrationFeatures(20, pneumonia_logit, 9), calibration, is_volume=False).verdict == expected
    )


def test_not_covid_is_not_normal():
    result = select_top_class(np.array([[3.0, 0.0]]), ("non-covid", "covid"))
    assert result.verdict is PredictedLabel.UNCERTAIN
    assert list(result.probabilities) == ["covid"]
    assert result.title == "Not COVID-19"


def test_normal_requires_a_severity_of_zero(scans):
    healthy = covidapp.analyze(scans / "studies/ct-normal")
    edited = healthy.with_lesions(17, np.ones_like(healthy.lesions[0]))
    assert healthy.verdict == "normal"
    assert edited.verdict == "uncertain"
    assert str(edited.measurements.severity) == "CT-1"
    assert "part of the lungs is marked" in edited.wording
