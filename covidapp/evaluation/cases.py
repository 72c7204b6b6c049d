"""One analysis against its reference, reduced to the counts that the metrics need."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from covidapp.core.arrays import MaskLike
from covidapp.core.labels import EFFUSION, ETIOLOGIES, LESIONS, LUNGS, Modality, PredictedLabel
from covidapp.evaluation.mask_metrics import LesionDetection, MaskScores, Overlap, match_lesions, score_masks
from covidapp.models.evaluation_results import ANY_REVIEW_FLAG, Unit
from covidapp.pipeline.analysis import Analysis

# The key of the overlap between predicted lesions and the reference effusion.
EFFUSION_AS_LESION = "effusion-as-lesion"

# The lowest and highest grade, which are equal for a single grade.
Band = tuple[float, float]


@dataclass(frozen=True)
class Reference:
    """What is known about a case, apart from its masks.

    Attributes
    ----------
    label
        The true class. It is empty if unknown, or if the image does not show it.
    is_chest
        Whether the input should be accepted; None if unknown.
    rale_range
        The radiologists' lowest and highest RALE score, from 0 to 8.
    involvement_pct
        The radiologists' visual estimate.
    grades
        The radiologists' severity by scale.
    """

    source: str
    split: str
    patient: str
    modality: Modality | None
    unit: Unit
    label: str = ""
    is_chest: bool | None = True
    is_sampled: bool = False
    rale_range: tuple[int, int] | None = None
    involvement_pct: float | None = None
    grades: Mapping[str, Band] = field(default_factory=dict, hash=False)

    @property
    def is_ill(self) -> bool:
        return self.label in ETIOLOGIES

    @property
    def is_healthy(self) -> bool:
        return self.label == "normal"


@dataclass(frozen=True)
class CaseResult:
    """The outcome of one case. A rejected case has no verdict and no probabilities, and counts as empty masks.

    Attributes
    ----------
    is_external
        The case's source trained no network that ran.
    is_cross_validated
        It was classified with a calibration fitted without its patient.
    model_verdict
        The verdict before any flag overrides it.
    flags
        The flag codes, and `ANY_REVIEW_FLAG` if one of them requests a review.
    overlaps
        By label map, for each map that has a reference mask.
    grades
        The predicted severity, by scale.
    """

    reference: Reference
    is_external: bool = False
    is_cross_validated: bool = False
    modality: Modality | None = None
    verdict: PredictedLabel | None = None
    model_verdict: PredictedLabel | None = None
    probabilities: Mapping[str, float] = field(default_factory=dict)
    involvement_pct: float = 0.0
    flags: frozenset[str] = frozenset()
    overlaps: Mapping[str, Overlap] = field(default_factory=dict)
    reference_involvement_pct: float | None = None
    lesion_detections: tuple[LesionDetection, ...] = ()
    mask_scores: Mapping[str, MaskScores] = field(default_factory=dict)
    grades: Mapping[str, float] = field(default_factory=dict)


def compute_involvement_pct(lesions: MaskLike, lungs: MaskLike) -> float | None:
    """Return the lesions' percentage of the lungs, with the lesions counted as lung. It is None without lungs."""
    if not lungs.any():
        return None
    return 100 * int(np.count_nonzero(lesions)) / int(np.count_nonzero(np.logical_or(lungs, lesions)))


def compare_with_reference(
    analysis: Analysis | None, reference: Reference, masks: Mapping[str, MaskLike], *, with_distances: bool = False
) -> CaseResult:
    """Reduce an analysis to a result that holds no arrays.

    Parameters
    ----------
    analysis
        None if the case was rejected.
    masks
        The available reference masks by label map, each with the shape of the analysed scan.
    with_distances
        Also compute the lesions' `mask_scores`, which include surface distances.
    """

    def get_predicted_mask(name: str, like: MaskLike) -> MaskLike:
        return analysis.masks[name] if analysis and name in analysis.masks else np.zeros_like(like)

    overlaps = {name: Overlap.from_masks(get_predicted_mask(name, mask), mask) for name, mask in masks.items()}
    if (effusion := masks.get(EFFUSION)) is not None:
        overlaps[EFFUSION_AS_LESION] = Overlap.from_masks(get_predicted_mask(LESIONS, effusion), effusion)
    result = CaseResult(reference, overlaps=overlaps)
    if (lesions := masks.get(LESIONS)) is not None:
        predicted = get_predicted_mask(LESIONS, lesions)
        lungs = masks.get(LUNGS, get_predicted_mask(LUNGS, lesions))
        result = replace(
            result,
            reference_involvement_pct=compute_involvement_pct(lesions, lungs),
            lesion_detections=tuple(match_lesions(predicted[0], lesions[0])) if reference.unit is Unit.SLICE else (),
            mask_scores={LESIONS: score_masks(predicted, lesions)} if with_distances else {},
        )
    if analysis is None:
        return result
    return replace(
        result,
        modality=analysis.modality,
        verdict=analysis.verdict,
        model_verdict=analysis.classification.verdict,
        probabilities=analysis.classification.probabilities,
        involvement_pct=analysis.involvement_pct or 0.0,
        flags=frozenset([flag.code.value for flag in analysis.flags] + [ANY_REVIEW_FLAG] * analysis.review),
    )
