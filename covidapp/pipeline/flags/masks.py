"""Flags for unreliable masks and densities. The thresholds were chosen on the training and validation splits."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from covidapp.core.flags import Flag, FlagCode
from covidapp.core.labels import LESIONS, LUNGS, Modality, PredictedLabel
from covidapp.core.text import join_words
from covidapp.measure.quality import estimate_lung_quality
from covidapp.models.unet import SegmentationUncertainty
from covidapp.pipeline.user_masks import UserMaskAgreement
from covidapp.readers.mask import ASSUMED_ORIENTATION_MESSAGE

if TYPE_CHECKING:
    from covidapp.pipeline.analysis import Analysis

# Healthy lung is about -850 HU at full inspiration.
SHALLOW_INSPIRATION_THRESHOLD_HU = -720
SHARP_NOISE_HU = 40
ADULT_LUNG_VOLUME_RANGE_ML = (1500, 9000)
# A mask is flagged if its expected Dice is below the first value and its expected error is above the second.
UNCERTAINTY_THRESHOLDS = {
    Modality.CT: SegmentationUncertainty(0.88, 0.2),
    Modality.XRAY: SegmentationUncertainty(0.82, 1.5),
}
# The involvement below which a lesion mask counts as empty, and above which it counts as filling the lungs.
MIN_INVOLVEMENT_PCT, MAX_INVOLVEMENT_PCT = 1, 90
# Between the user's lungs and the predicted ones. A mirrored mask has about 0.7.
MIN_LUNG_IOU = 0.75
# The fraction of the user's lesion mask that may lie outside the lungs.
MAX_OUTSIDE_FRACTION = 0.15
MISMATCH_HINT = "It may be flipped, or of another scan."
# Lung and bone kernels: Siemens from 50, GE's and Canon's by name, and Philips' letters.
_SHARP_KERNEL = re.compile(
    r"[BHIJUQ][A-Z]?[5-9]\d[A-Z]?|LUNG|BONE\w*|EDGE|SHARP\w*|FC(3[0-5]|5\d|8\d)|[DEL]|Y[A-F]", re.IGNORECASE
)


def check_masks(analysis: "Analysis") -> Iterator[Flag]:
    """Yield the flags for lung quality, the user's masks and the segmenter's uncertainty."""
    if analysis.modality is Modality.CT:
        yield from _check_lung_quality(analysis)
    if analysis.user_mask_agreement:
        yield from _check_user_masks(analysis.user_mask_agreement, analysis.involvement_pct or 0)
    if analysis.uncertainty and (message := _describe_uncertainty(analysis, analysis.uncertainty)):
        yield Flag(FlagCode.UNSURE_MODEL, message)


def _describe_uncertainty(analysis: "Analysis", uncertainty: SegmentationUncertainty) -> str | None:
    if analysis.modality is Modality.XRAY:
        involvement_pct, classification = analysis.involvement_pct or 0, analysis.classification
        if involvement_pct > MAX_INVOLVEMENT_PCT:
            return (
                "Nearly all of both lungs is marked. In severe disease the model includes clear lung too, so the "
                "involvement may be far too high."
            )
        is_negative = classification.verdict is PredictedLabel.NORMAL or classification.is_binary_negative
        if involvement_pct < MIN_INVOLVEMENT_PCT and not is_negative:
            return "The image does not look normal, yet almost nothing is marked. The mask may have missed an opacity."
    limit = UNCERTAINTY_THRESHOLDS[analysis.modality]
    if uncertainty.expected_dice < limit.expected_dice and uncertainty.expected_error_pct > limit.expected_error_pct:
        return "The model is unsure where the lesions are, so their mask may be inaccurate."
    return None


def _check_user_masks(agreement: UserMaskAgreement, involvement_pct: float) -> Iterator[Flag]:
    names = join_words(list(agreement.map_names))
    yield Flag(FlagCode.OWN_MASKS, f"The {names} are from the user's own masks. The verdict is the models'.")
    if agreement.lung_iou < MIN_LUNG_IOU:
        yield Flag(
            FlagCode.MASK_MISFIT,
            f"The lung mask overlaps the models' lungs by only {agreement.lung_iou:.0%}. {MISMATCH_HINT}",
        )
    if agreement.lobe_iou < MIN_LUNG_IOU:
        yield Flag(
            FlagCode.MASK_MISFIT, f"The lobe mask overlaps the lungs by only {agreement.lobe_iou:.0%}. {MISMATCH_HINT}"
        )
    if agreement.is_orientation_assumed:
        yield Flag(FlagCode.MASK_ORDER_ASSUMED, ASSUMED_ORIENTATION_MESSAGE)
    if LESIONS not in agreement.map_names:
        return
    if involvement_pct > MAX_INVOLVEMENT_PCT:
        yield Flag(FlagCode.MASK_MISFIT, "The lesion mask fills the lungs. It may be a mask of the lungs.")
    if agreement.outside_fraction > MAX_OUTSIDE_FRACTION:
        outcome = "was left out" if LUNGS in agreement.map_names else "was counted as lung"
        yield Flag(
            FlagCode.MASK_MISFIT,
            f"{agreement.outside_fraction:.0%} of the lesion mask lies outside the lungs, and {outcome}. "
            f"{MISMATCH_HINT}",
        )
    if not involvement_pct and agreement.predicted_involvement_pct >= MIN_INVOLVEMENT_PCT:
        yield Flag(
            FlagCode.MASK_MISFIT,
            f"The lesion mask is empty, while the models mark {agreement.predicted_involvement_pct:.0f}% of the lungs. "
            "The verdict rests on that.",
        )


def _check_lung_quality(analysis: "Analysis") -> Iterator[Flag]:
    prepared, coverage, lung_ml = analysis.prepared, analysis.anatomy.coverage, analysis.lung_ml
    is_truncated = coverage.missing or coverage.truncated_axially or coverage.truncated_in_plane
    if lung_ml and not is_truncated and not ADULT_LUNG_VOLUME_RANGE_ML[0] <= lung_ml <= ADULT_LUNG_VOLUME_RANGE_ML[1]:
        yield Flag(
            FlagCode.IMPLAUSIBLE_LUNGS,
            f"The lungs have {lung_ml:,.0f} mL, which is unusual for an adult. The mask or the spacing may be wrong.",
        )
    masks, lung_areas = analysis.canonical_masks, np.sum(analysis.measurements.lung_pixels, axis=1)
    quality = estimate_lung_quality(
        prepared.images, masks[LUNGS], masks[LESIONS], lung_areas, in_lung_window=prepared.in_lung_window
    )
    if quality and quality.density_hu > SHALLOW_INSPIRATION_THRESHOLD_HU:
        yield Flag(
            FlagCode.SHALLOW_BREATH,
            "The unmarked lung is dense, as on a shallow breath or in diffuse disease. Haze may be taken for ground "
            "glass, or ground glass be missed.",
        )
    kernel = analysis.canonical_scan.kernel
    is_sharp = any(_SHARP_KERNEL.fullmatch(word) for word in kernel.split())
    if not kernel and quality:
        is_sharp = quality.noise_hu > SHARP_NOISE_HU
    if prepared.in_lung_window and is_sharp:
        yield Flag(
            FlagCode.SHARP_KERNEL,
            "The series has a sharp kernel. That inflates the density bands at either end, emphysema most, so compare "
            "them only with series of the same kernel.",
        )
