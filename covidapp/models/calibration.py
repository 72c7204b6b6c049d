"""The fitted parameters that map a classifier's logits and the lesion masks to probabilities and a verdict."""

from dataclasses import dataclass, field

# Probabilities are for equal numbers of images with and without an opacity, and of each type of pneumonia.
PREVALENCE = 0.5


@dataclass(frozen=True)
class DecisionRule:
    """Two logistic regressions, each with its intercept first, and the thresholds on their probabilities.

    Attributes
    ----------
    opacity_coefficients
        For the probability of an opacity, from the log involvement, the classifier's pneumonia logit and the
        segmenter's opacity logit. Empty for a classifier that only separates COVID-19 from everything else.
    etiology_coefficients
        For the probability that an opacity is COVID-19, from the classifier's COVID-19 logit and each value of
        the lesions' pattern.
    normal_threshold, opacity_threshold
        Below the first probability of an opacity the verdict is `normal`, and between the two it is `uncertain`.
    class_thresholds
        The probability from which each type of pneumonia is the verdict. A type that is absent never is.
    """

    opacity_coefficients: tuple[float, ...]
    etiology_coefficients: tuple[float, ...]
    normal_threshold: float = 0.5
    opacity_threshold: float = 0.5
    class_thresholds: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Calibration:
    """A classifier's decision rules for one image and for a volume.

    Attributes
    ----------
    involvement_offset_pct
        Added to the involvement before its logarithm is taken.
    segmenter
        The method whose lesion masks the rules were fitted on. None means that they use the classifier alone.
    lungs
        The method that gives the lungs, if `segmenter` does not.
    min_pneumonia_logit
        No type is named below it. Only calibrations that were migrated from manifest format 2 have one.
    """

    image: DecisionRule
    volume: DecisionRule
    involvement_offset_pct: float
    segmenter: str | None = None
    lungs: str | None = None
    min_pneumonia_logit: float | None = None
