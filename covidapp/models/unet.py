"""The default segmenter: lungs, lesions and, on CT, effusion, from one network."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from covidapp.core.arrays import FloatArray, Mask, MaskLike, SliceSequence, create_empty_mask
from covidapp.core.box import Box
from covidapp.core.labels import (
    EFFUSION,
    LESIONS,
    LUNGS,
    Effusion,
    LabelSets,
    Lesion,
    Lung,
    Modality,
    NamedMasks,
)
from covidapp.core.morphology import dilate_mask, remove_small_components, select_overlapping_components
from covidapp.core.probability import sigmoid
from covidapp.core.resample import Size, get_image_size, resize_image
from covidapp.core.threads import ProgressCallback, map_slices
from covidapp.models import context
from covidapp.models.inference_slices import INFERENCE_INTERVAL_MM, compute_slice_positions, select_inference_slices
from covidapp.models.manifest import ModelSpec
from covidapp.models.network import MAX_TTA_SLICES, Network
from covidapp.models.preprocessing import Roi

BACKGROUND_LOGIT = -10
# Probability maps are quantised to 8 bits.
PROBABILITY_SCALE = 255
# Sigma of the Gaussian filter on the logits along the slice axis.
SMOOTHING_SIGMA_MM = 2.0
# A slice is an input up to three times: as the center slice and as a neighbor.
INPUT_CACHE_SIZE = 16
# An X-ray is segmented again if the IoU of its first ROI and the ROI of the resulting lungs is lower.
MIN_ROI_IOU = 0.9
# The area of the smallest lesion that makes an image positive, as a fraction of the ROI.
MIN_LESION_FRACTION = {Modality.CT: 0.0006, Modality.XRAY: 0.004}


class SegmentationUncertainty(NamedTuple):
    """The errors that a lesion mask would have if the network's probabilities were exact.

    `expected_error_pct` is the misclassified area, as a percentage of the lungs.
    """

    expected_dice: float
    expected_error_pct: float


class LesionLogits(NamedTuple):
    """A U-Net's lesion logits before any threshold, for the slices at `indices` and the `box` of an image of `size`."""

    logits: FloatArray
    indices: list[int]
    slice_range: range
    positions_mm: FloatArray
    box: Box
    size: Size

    def compute_probabilities(self, lungs: MaskLike) -> NDArray[np.uint8]:
        """Return the probabilities times `PROBABILITY_SCALE`, with the shape of `lungs` and 0 outside them."""
        probabilities = create_empty_mask(lungs.shape, np.uint8)

        def write_slice(index: int) -> None:
            logits = _interpolate_logits(self.logits, self.positions_mm[self.indices] - self.positions_mm[index])
            image = np.zeros(self.size[::-1], np.float32)
            self.box.crop(image)[:] = sigmoid(resize_image(logits, get_image_size(self.box.crop(image))))
            image = resize_image(image, get_image_size(lungs))
            probabilities[index] = np.rint(image * PROBABILITY_SCALE) * (lungs[index] > 0)

        map_slices(write_slice, self.slice_range)
        return probabilities


class SegmentationResult(NamedTuple):
    """`opacity_logit` is a network's log odds that there is any lesion, which also ranks scans with an empty mask."""

    label_maps: NamedMasks
    uncertainty: SegmentationUncertainty | None = None
    opacity_logit: float = 0.0
    lesion_logits: LesionLogits | None = None


def get_label_sets(spec: ModelSpec) -> LabelSets:
    """Return the label maps of a U-Net with these classes, each with its values."""
    has_types = "consolidation" in spec.classes
    lesion_labels = (Lesion.GROUND_GLASS, Lesion.CONSOLIDATION) if has_types else (Lesion.OPACITY,)
    label_sets = {LUNGS: tuple(Lung), LESIONS: lesion_labels}
    return {**label_sets, EFFUSION: tuple(Effusion)} if EFFUSION in spec.classes else label_sets


class UNet(Network):
    def segment(
        self,
        images: SliceSequence,
        roi: Roi,
        slice_range: range,
        slice_spacing_mm: FloatArray,
        progress: ProgressCallback | None = None,
    ) -> SegmentationResult:
        """Segment one scan.

        Parameters
        ----------
        images
            The canonical 8-bit slices.
        roi
            The region of interest, computed from a coarse lung mask.
        slice_range
            The slices that may contain lung.
        slice_spacing_mm
            The spacing at each slice.
        progress
            Called with the completed fraction.

        Returns
        -------
        The boolean map `lungs`, `lesions` inside it, and any `effusion` outside it.
        """
        result = self._run_pass(images, roi, slice_range, slice_spacing_mm, progress, flip_tta=False)
        if len(images) > MAX_TTA_SLICES or not result.label_maps[LUNGS].any():
            return result
        refined_roi = self.preprocessing.compute_roi(images, result.label_maps[LUNGS])
        # A refinement pass always improves a CT slice, but a radiograph only if its first ROI was inaccurate.
        if self.spec.modality is Modality.XRAY and refined_roi.box.compute_iou(roi.box) > MIN_ROI_IOU:
            return result
        return self._run_pass(images, refined_roi, slice_range, slice_spacing_mm, progress, flip_tta=True)

    def _run_pass(
        self,
        images: SliceSequence,
        roi: Roi,
        slice_range: range,
        slice_spacing_mm: FloatArray,
        progress: ProgressCallback | None,
        *,
        flip_tta: bool,
    ) -> SegmentationResult:
        positions_mm = compute_slice_positions(slice_spacing_mm)
        indices = select_inference_slices(slice_range, positions_mm)
        width, height = self.preprocessing.size
        logits = np.empty((len(indices), len(self.spec.classes), height // 2, width // 2), np.float32)

        @lru_cache(INPUT_CACHE_SIZE)
        def preprocess_slice(index: int) -> FloatArray:
            return self.preprocessing.apply(images[index], roi)

        def infer_slice(output_index: int) -> None:
            image = preprocess_slice(indices[output_index])
            if distance_mm := self.preprocessing.context_mm:
                adjacent_indices = context.find_adjacent_slices(indices[output_index], slice_spacing_mm, distance_mm)
                image = context.stack_context_channels(image, [preprocess_slice(index) for index in adjacent_indices])
            logits[output_index] = self.predict_primary_output(image, flip_tta=flip_tta)

        map_slices(infer_slice, range(len(indices)), progress)
        class_logits = dict(zip(self.spec.classes, logits.swapaxes(0, 1), strict=True))
        # With thin slices, a finding in only one of them is noise.
        _apply_median_filter(class_logits["lesion"], slice_spacing_mm[indices] <= INFERENCE_INTERVAL_MM)
        raw_logits = LesionLogits(
            class_logits["lesion"].copy(), indices, slice_range, positions_mm, roi.box, get_image_size(images)
        )
        for name, (low, high) in self.entry.logit_thresholds.items():
            _apply_hysteresis_threshold(class_logits[name], low, high)
        _remove_spurious_components(class_logits)
        masks: NamedMasks = {
            name: create_empty_mask(images.shape, np.bool_ if name == LUNGS else np.uint8)
            for name in get_label_sets(self.spec)
        }

        def write_slice(index: int) -> None:
            slice_logits = _interpolate_logits(logits, positions_mm[indices] - positions_mm[index])
            self._write_slice_masks(slice_logits, {name: roi.box.crop(mask[index]) for name, mask in masks.items()})

        map_slices(write_slice, slice_range)
        lesion_logits = [
            values[lungs > 0] for values, lungs in zip(class_logits["lesion"], class_logits["lung"], strict=True)
        ]
        pixel_count = max(round(MIN_LESION_FRACTION[Modality(self.spec.modality or "")] * logits[0, 0].size), 1)
        uncertainty = _estimate_uncertainty(np.concatenate(lesion_logits))
        return SegmentationResult(masks, uncertainty, _pool_opacity_logit(lesion_logits, pixel_count), raw_logits)

    def _write_slice_masks(self, logits: FloatArray, masks: NamedMasks) -> None:
        """Fill the ROI of one slice's masks."""
        size = get_image_size(masks[LUNGS])

        def threshold_class(name: str) -> Mask | None:
            """Return None for an empty mask, which need not be upsampled or written."""
            values = logits[self.spec.classes.index(name)]
            return resize_image(values, size) > 0 if values.max() > 0 else None

        lungs = threshold_class("lung")
        if EFFUSION in masks and (fluid := threshold_class(EFFUSION)) is not None:
            np.copyto(masks[EFFUSION], np.uint8(Effusion.EFFUSION), where=fluid if lungs is None else fluid & ~lungs)
        if lungs is None:
            return
        np.copyto(masks[LUNGS], True, where=lungs)
        if (lesions := threshold_class("lesion")) is None:
            return
        lesions &= lungs
        has_types = "consolidation" in self.spec.classes
        np.copyto(masks[LESIONS], np.uint8(Lesion.GROUND_GLASS if has_types else Lesion.OPACITY), where=lesions)
        if has_types and (consolidation := threshold_class("consolidation")) is not None:
            np.copyto(masks[LESIONS], np.uint8(Lesion.CONSOLIDATION), where=lesions & consolidation)


def _estimate_uncertainty(logits: FloatArray) -> SegmentationUncertainty | None:
    if not logits.size:
        return None
    probabilities = sigmoid(logits)
    true_positives = float(probabilities[logits > 0].sum())
    errors = float(np.minimum(probabilities, 1 - probabilities).sum())
    expected_dice = 2 * true_positives / max(2 * true_positives + errors, 1e-9)
    return SegmentationUncertainty(expected_dice, 100 * errors / logits.size)


def _pool_opacity_logit(slice_logits: list[FloatArray], pixel_count: int) -> float:
    """Average each slice's `pixel_count` highest logits, as in training, and then the highest third of the slices."""
    pooled = sorted(
        float(np.partition(values, -pixel_count)[-pixel_count:].mean())
        for values in slice_logits
        if len(values) >= pixel_count
    )
    return float(np.mean(pooled[-max(len(pooled) // 3, 1) :])) if pooled else BACKGROUND_LOGIT


def _apply_median_filter(logits: FloatArray, is_thin: Mask) -> None:
    """Apply a median of three along the slice axis, in place, where a slice and both its neighbors are thin."""
    before, center, after = logits[:-2], logits[1:-1], logits[2:]
    if (is_filtered := is_thin[:-2] & is_thin[1:-1] & is_thin[2:]).any():
        median = np.clip(center, np.minimum(before, after), np.maximum(before, after))
        np.copyto(center, median, where=is_filtered[:, None, None])


def _apply_hysteresis_threshold(logits: FloatArray, low: float, high: float) -> None:
    """Shift `logits` in place, so that they are positive exactly in the hysteresis mask."""
    if low < high:
        # This equals scikit-image's apply_hysteresis_threshold, whose import takes longer than analysing an X-ray.
        candidates = logits > low
        logits[candidates & ~select_overlapping_components(candidates, logits > high, diagonal=False)] = (
            BACKGROUND_LOGIT
        )
    logits -= low


def _remove_spurious_components(logits: dict[str, FloatArray]) -> None:
    """Remove small components of lung, such as bowel gas, and any effusion that does not touch a lung."""
    candidates = logits["lung"] > 0
    lungs = remove_small_components(candidates)
    logits["lung"][candidates & ~lungs] = BACKGROUND_LOGIT
    if "effusion" in logits and (fluid := logits["effusion"] > 0).any():
        dilated_lungs = np.stack([dilate_mask(mask, 3) for mask in lungs])
        logits["effusion"][fluid & ~select_overlapping_components(fluid, dilated_lungs)] = BACKGROUND_LOGIT


def _interpolate_logits(logits: FloatArray, distances_mm: FloatArray) -> FloatArray:
    """Return the Gaussian-weighted mean of the slices, which lie at `distances_mm` from the output slice."""
    indices = np.flatnonzero(np.abs(distances_mm) <= 2.5 * SMOOTHING_SIGMA_MM)
    weights = np.exp(-0.5 * (distances_mm[indices] / SMOOTHING_SIGMA_MM) ** 2).astype(np.float32)
    # A matrix product would start BLAS threads inside our thread pool.
    return np.asarray(np.einsum("k,k...->...", weights / weights.sum(), logits[indices[0] : indices[-1] + 1]))
