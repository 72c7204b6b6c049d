"""From features to probabilities, and from probabilities and flags to the verdict.

Whether there is an opacity, and whether it is COVID-19, are two separate logistic regressions.
"""

from collections.abc import Set
from dataclasses import dataclass, replace

import numpy as np

from covidapp.core.arrays import FloatArray
from covidapp.core.flags import INCOMPLETE_COVERAGE_CODES, FlagCode
from covidapp.core.labels import CLASS_DISPLAY_NAMES, CLASSES, PredictedLabel
from covidapp.core.probability import sigmoid, softmax
from covidapp.measure.measurements import Measurements
from covidapp.measure.pattern import LesionPattern
from covidapp.measure.severity import MIN_INVOLVEMENT_PCT
from covidapp.models.calibration import Calibration

# The calibration has weighed a predicted mask already, so only a large one overrules the verdict `normal` of a slice.
MIN_PREDICTED_SLICE_INVOLVEMENT_PCT = 5
VERDICT_TITLES = {**CLASS_DISPLAY_NAMES, PredictedLabel.ABNORMAL: "Abnormal", PredictedLabel.UNCERTAIN: "Uncertain"}
VERDICT_DESCRIPTIONS = {
    PredictedLabel.NORMAL: "No opacity found. Other disease is not ruled out.",
    PredictedLabel.ABNORMAL: "An opacity whose cause cannot be told.",
    PredictedLabel.COVID: "An opacity that looks like COVID-19.",
    PredictedLabel.PNEUMONIA: "An opacity that looks like another pneumonia. COVID-19 is not ruled out.",
    PredictedLabel.UNCERTAIN: "It cannot be told whether there is an opacity.",
}


@dataclass(frozen=True)
class ClassificationResult:
    """`probabilities` has the classes that the classifier distinguishes. `override_reason` explains an `uncertain`."""

    verdict: PredictedLabel
    probabilities: dict[str, float]
    override_reason: str = ""

    @property
    def is_binary_negative(self) -> bool:
        """Whether a COVID-19-or-not classifier said no. That does not mean normal, so the verdict is `uncertain`."""
        is_uncertain = self.verdict is PredictedLabel.UNCERTAIN and not self.override_reason
        return is_uncertain and list(self.probabilities) == ["covid"]

    @property
    def title(self) -> str:
        return "Not COVID-19" if self.is_binary_negative else VERDICT_TITLES[self.verdict]

    @property
    def description(self) -> str:
        if self.is_binary_negative:
            return "It does not look like COVID-19. This classifier cannot tell normal from other disease."
        return self.override_reason or VERDICT_DESCRIPTIONS[self.verdict]


@dataclass(frozen=True)
class CalibrationFeatures:
    """The inputs of a calibration.

    Attributes
    ----------
    pneumonia_logit, covid_logit
        The classifier's log odds of either pneumonia against normal, and of COVID-19 against other pneumonia.
    pattern
        That of the lesions in the classified slices.
    opacity_logit
        The segmenter's log odds that there is any lesion.
    """

    involvement_pct: float
    pneumonia_logit: float
    covid_logit: float
    pattern: LesionPattern = LesionPattern()
    opacity_logit: float = 0.0

    @classmethod
    def from_logits(
        cls,
        involvement_pct: float,
        logits: FloatArray,
        pattern: LesionPattern = LesionPattern(),
        opacity_logit: float = 0.0,
    ) -> "CalibrationFeatures":
        """`logits` has one row per slice, in the order of `CLASSES`, or else as (not COVID-19, COVID-19)."""
        *normal, other, covid = logits.mean(axis=0).tolist()
        pneumonia_logit = float(np.logaddexp(other, covid) - normal[0]) if normal else 0.0
        return cls(involvement_pct, pneumonia_logit, covid - other, pattern, opacity_logit)

    def to_opacity_vector(self, involvement_offset_pct: float) -> FloatArray:
        return np.array(
            [1.0, np.log(self.involvement_pct + involvement_offset_pct), self.pneumonia_logit, self.opacity_logit]
        )

    def to_etiology_vector(self) -> FloatArray:
        return np.array([1.0, self.covid_logit, *self.pattern])


def apply_calibration(
    features: CalibrationFeatures, calibration: Calibration, *, is_volume: bool
) -> ClassificationResult:
    """Return the calibrated probabilities of one image or one volume, and the verdict that its thresholds give."""
    rule = calibration.volume if is_volume else calibration.image
    covid = float(sigmoid(features.to_etiology_vector() @ np.array(rule.etiology_coefficients)))
    if not rule.opacity_coefficients:
        is_covid = covid >= rule.class_thresholds["covid"]
        return ClassificationResult(PredictedLabel.COVID if is_covid else PredictedLabel.UNCERTAIN, {"covid": covid})
    opacity_vector = features.to_opacity_vector(calibration.involvement_offset_pct)
    opacity = float(sigmoid(opacity_vector @ np.array(rule.opacity_coefficients)))
    probabilities = dict(zip(CLASSES, (1 - opacity, opacity * (1 - covid), opacity * covid), strict=True))
    if opacity < rule.normal_threshold:
        return ClassificationResult(PredictedLabel.NORMAL, probabilities)
    if opacity < rule.opacity_threshold:
        return ClassificationResult(PredictedLabel.UNCERTAIN, probabilities)
    names = [name for name, threshold in rule.class_thresholds.items() if probabilities[name] >= threshold]
    min_logit = calibration.min_pneumonia_logit
    is_named = names and (min_logit is None or features.pneumonia_logit >= min_logit)
    return ClassificationResult(PredictedLabel(names[0]) if is_named else PredictedLabel.ABNORMAL, probabilities)


def apply_overrides(
    result: ClassificationResult, flag_codes: Set[FlagCode], measurements: Measurements, *, is_user_mask: bool
) -> ClassificationResult:
    """Return `result`, or `uncertain` if a flag or the lesion mask's `measurements` contradict its verdict."""
    # One CT slice has no severity score, so its involvement is compared with a threshold.
    threshold_pct = MIN_INVOLVEMENT_PCT if is_user_mask else MIN_PREDICTED_SLICE_INVOLVEMENT_PCT
    has_lesions = measurements.has_severity or (measurements.both.involvement_pct or 0) >= threshold_pct
    is_normal = result.verdict is PredictedLabel.NORMAL
    if FlagCode.SOFT_TISSUE_WINDOW in flag_codes:
        reason = "The picture's window hides the lungs, so nothing can be told."
    elif is_normal and flag_codes & INCOMPLETE_COVERAGE_CODES:
        reason = "No opacity stands out, but not all of both lungs could be judged."
    elif is_normal and has_lesions:
        reason = "The classifier leans to normal, but part of the lungs is marked."
    else:
        return result
    return replace(result, verdict=PredictedLabel.UNCERTAIN, override_reason=reason)


def select_top_class(logits: FloatArray, classes: tuple[str, ...]) -> ClassificationResult:
    """Return the result of an uncalibrated classifier: the most probable class, averaged over the slices."""
    probabilities = dict(zip(classes, softmax(logits).mean(axis=0).tolist(), strict=True))
    top_class = max(probabilities, key=probabilities.__getitem__)
    reported = {name: probability for name, probability in probabilities.items() if name in CLASSES}
    verdict = PredictedLabel(top_class) if top_class in CLASSES else PredictedLabel.UNCERTAIN
    return ClassificationResult(verdict, reported)
