"""Preprocessing: detect a scan's modality and orientation, and locate the lungs coarsely.

A scan is rotated once to the canonical orientation, in which the patient's right is on the left and the front (CT) or
the head (X-ray) is at the top. Models run on `PreparedScan.images`, which differ from it only in resolution.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from covidapp.core.arrays import ArrayT, FloatArray, Image, Mask, SliceSequence
from covidapp.core.labels import Modality
from covidapp.core.resample import Size, fit_size, get_image_size, resize_image, resize_labels
from covidapp.core.sampling import subsample_evenly
from covidapp.core.scan import Scan, Units
from covidapp.core.threads import map_slices
from covidapp.errors import ScanError
from covidapp.models.context import TYPICAL_LUNG_HEIGHT_MM
from covidapp.models.input_classifier import InputClassifier, InputPrediction
from covidapp.pipeline.screenshot import find_embedded_image
from covidapp.pipeline.window import is_soft_tissue_window

MAX_WORKING_SIDE = 768
SAMPLED_SLICE_COUNT = 20
# Sampled slices kept beyond the outermost chest slices, since the input classifier rejects the thin apex and base.
SLICE_RANGE_MARGIN = 3
CHEST_PROBABILITY_THRESHOLD = 0.5
# Stricter, since retrying a rejected image without its border adds false positives.
SCREENSHOT_PROBABILITY_THRESHOLD = 0.8
ORIENTATION_PROBABILITY_THRESHOLD = 0.8
MAX_RESIDUAL_INVERSION_PROBABILITY = 0.1
# In an inverted image, at least this fraction of the pixels is air, and brighter than this 8-bit level.
MIN_BRIGHT_AIR_FRACTION, BRIGHT_LEVEL = 0.2, 160
SOFT_TISSUE_WINDOW_HINT = (
    "A CT in a soft-tissue window looks so too: use the DICOM file, or export it in a lung window."
)
OVERRIDE_HINT = "If it is one, set the modality to skip this check."


@dataclass(frozen=True)
class Orientation:
    """How the input differs from the canonical orientation.

    Attributes
    ----------
    rotation_count
        The number of counterclockwise 90° rotations from the canonical orientation to the input's.
    is_inverted
        Whether the input's intensities are inverted.
    """

    rotation_count: int = 0
    is_inverted: bool = False

    def normalize_polarity(self, image: Image) -> Image:
        """Return an 8-bit `image` with air dark."""
        return 255 - image if self.is_inverted else image


@dataclass(frozen=True, eq=False)
class WorkingImages:
    """The 8-bit slices of a canonical scan at `size`, computed on demand unless they are in `cached_slices`."""

    scan: Scan
    orientation: Orientation
    size: Size
    cached_slices: dict[int, Image]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.size[::-1]

    def __len__(self) -> int:
        return self.scan.slice_count

    def __getitem__(self, index: int) -> Image:
        if index in self.cached_slices:
            return self.cached_slices[index]
        return self.orientation.normalize_polarity(resize_image(self.scan.get_windowed_slice(index), self.size))


@dataclass(frozen=True, eq=False)
class PreparedScan:
    """The input of the segmenters and classifiers.

    Attributes
    ----------
    images
        Canonical 8-bit slices, with no side longer than `MAX_WORKING_SIDE`.
    sampled_indices, coarse_lung_mask
        The sampled slices that show a chest, and the input classifier's lung mask for each.
    slice_range
        The slices that can contain lung.
    slice_spacing_mm
        The spacing at each slice, estimated from the typical lung height if the file has none.
    is_check_overridden
        Whether the modality was given, and the input classifier disagrees with it.
    in_lung_window
        Whether `images` were computed from HU with the lung window.
    """

    modality: Modality
    orientation: Orientation
    images: SliceSequence
    sampled_indices: list[int]
    coarse_lung_mask: Mask
    slice_range: range
    slice_spacing_mm: FloatArray
    is_screenshot: bool = False
    is_check_overridden: bool = False
    in_lung_window: bool = False

    def compute_pixel_mm(self, scan: Scan) -> tuple[float, float] | None:
        """Return the (row, column) spacing of `images`, given the canonical `scan`."""
        if not scan.pixel_mm:
            return None
        scale = max(get_image_size(scan.pixels)) / max(get_image_size(self.images))
        return scan.pixel_mm[0] * scale, scan.pixel_mm[1] * scale


def rotate_scan(scan: Scan, rotation_count: int) -> Scan:
    """Return a view of `scan` rotated counterclockwise by `rotation_count` × 90°. Its `grid` is not updated."""
    if not rotation_count:
        return scan
    pixel_mm = scan.pixel_mm[::-1] if scan.pixel_mm and rotation_count % 2 else scan.pixel_mm
    return replace(scan, pixels=np.rot90(scan.pixels, rotation_count, axes=(1, 2)), pixel_mm=pixel_mm)


def rotate_masks(masks: Mapping[str, ArrayT], rotation_count: int) -> dict[str, ArrayT]:
    """Return views of 2D or 3D `masks` rotated counterclockwise by `rotation_count` × 90°."""
    return {name: cast(ArrayT, np.rot90(mask, rotation_count, axes=(-2, -1))) for name, mask in masks.items()}


def resize_mask_like(mask: ArrayT, reference: SliceSequence) -> ArrayT:
    """Resize a 2D or 3D `mask` to the in-plane size of `reference`. If the sizes match, `mask` is not copied."""
    size = get_image_size(reference)
    if get_image_size(mask) == size:
        return mask
    if mask.ndim == 2:
        return resize_labels(mask, size)
    return cast(ArrayT, np.stack([resize_labels(labels, size) for labels in mask]))


def prepare_scan(scan: Scan, input_classifier: InputClassifier, modality: Modality | None = None) -> PreparedScan:
    """Convert a scan to the models' input.

    Parameters
    ----------
    scan
        The scan, as read.
    input_classifier
        The model that predicts modality, orientation and a coarse lung mask.
    modality
        Overrides the predicted modality, and skips the check that the scan shows a chest.

    Returns
    -------
    The canonical slices, with what the input classifier predicted.

    Raises
    ------
    ScanError
        If `scan` is not a chest CT or X-ray, or is a volume while `modality` is X-ray.
    """
    if scan.is_volume and modality is Modality.XRAY:
        raise ScanError("This is a stack of slices, but an X-ray is a single image.")
    size = fit_size(get_image_size(scan.pixels), MAX_WORKING_SIDE)
    indices = subsample_evenly(range(scan.slice_count), SAMPLED_SLICE_COUNT)
    samples = map_slices(lambda index: resize_image(scan.get_windowed_slice(index), size), indices)
    predictions, is_screenshot = map_slices(input_classifier.predict, samples), False
    if (
        not scan.is_volume
        and not _is_chest(predictions[0])
        and (borderless := _mask_screenshot_border(samples[0])) is not None
    ):
        prediction = input_classifier.predict(borderless)
        if is_screenshot := _is_chest(prediction, SCREENSHOT_PROBABILITY_THRESHOLD):
            samples, predictions = [borderless], [prediction]
    center_sample = samples[len(samples) // 2]
    has_black_lungs = scan.units is not Units.HU and is_soft_tissue_window(center_sample)
    orientation = _estimate_orientation(predictions, scan)
    if orientation != Orientation():
        samples = [
            np.ascontiguousarray(np.rot90(orientation.normalize_polarity(sample), -orientation.rotation_count))
            for sample in samples
        ]
        predictions = map_slices(input_classifier.predict, samples)
    if orientation.is_inverted and (
        np.mean([prediction.inversion_probability for prediction in predictions]) > MAX_RESIDUAL_INVERSION_PROBABILITY
        or (has_black_lungs and (center_sample > BRIGHT_LEVEL).mean() < MIN_BRIGHT_AIR_FRACTION)
    ):
        # A soft-tissue window is mistaken for an inverted image, so undo the inversion.
        orientation, samples = Orientation(orientation.rotation_count), [255 - sample for sample in samples]
        predictions = map_slices(input_classifier.predict, samples)
    probabilities = np.stack([prediction.modality_probabilities for prediction in predictions])
    classes, detected_modality = input_classifier.spec.classes, None
    try:
        detected_modality = _detect_modality(probabilities, classes, scan, has_black_lungs)
        modality = modality or detected_modality
    except ScanError:
        if modality is None:
            raise
    is_chest = probabilities[:, classes.index(modality)] > CHEST_PROBABILITY_THRESHOLD
    chest_samples = np.flatnonzero(is_chest) if is_chest.any() else np.arange(len(indices))
    chest_indices = [indices[sample_index] for sample_index in chest_samples]
    first_index = indices[max(chest_samples[0] - SLICE_RANGE_MARGIN, 0)]
    last_index = indices[min(chest_samples[-1] + SLICE_RANGE_MARGIN, len(indices) - 1)]
    canonical_scan = rotate_scan(scan, -orientation.rotation_count)
    return PreparedScan(
        modality,
        orientation,
        WorkingImages(
            canonical_scan, orientation, get_image_size(samples[0]), dict(zip(indices, samples, strict=True))
        ),
        chest_indices,
        np.stack([predictions[sample_index].lung_mask for sample_index in chest_samples]),
        range(first_index, last_index + 1),
        np.array(scan.slice_mm) if scan.slice_mm else estimate_slice_spacing_mm(chest_indices, scan.slice_count),
        is_screenshot=is_screenshot,
        is_check_overridden=modality is not detected_modality,
        in_lung_window=scan.units is Units.HU,
    )


def estimate_slice_spacing_mm(chest_indices: list[int], slice_count: int) -> FloatArray:
    """Return the uniform spacing at which `chest_indices` span the typical lung height."""
    return np.full(slice_count, TYPICAL_LUNG_HEIGHT_MM / (chest_indices[-1] - chest_indices[0] + 1))


def _is_chest(prediction: InputPrediction, threshold: float = CHEST_PROBABILITY_THRESHOLD) -> bool:
    # The last class is "other".
    return bool(prediction.modality_probabilities[:-1].max() > threshold)


def _mask_screenshot_border(screenshot: Image) -> Image | None:
    """Zero everything outside the embedded image. Unlike cropping, this keeps masks aligned with the input."""
    if (box := find_embedded_image(screenshot)) is None:
        return None
    borderless = np.zeros_like(screenshot)
    box.crop(borderless)[:] = box.crop(screenshot)
    return borderless


def _estimate_orientation(predictions: list[InputPrediction], scan: Scan) -> Orientation:
    # Each slice is weighted by its chest probability; the offset keeps the sum positive.
    weights = [1.01 - prediction.modality_probabilities[-1] for prediction in predictions]
    rotation = np.average([prediction.rotation_probabilities for prediction in predictions], axis=0, weights=weights)
    inversion = np.average([prediction.inversion_probability for prediction in predictions], weights=weights)
    return Orientation(
        rotation_count=int(rotation.argmax()) if rotation.max() > ORIENTATION_PROBABILITY_THRESHOLD else 0,
        is_inverted=bool(inversion > ORIENTATION_PROBABILITY_THRESHOLD) and scan.units is not Units.HU,
    )


def _detect_modality(
    probabilities: FloatArray, classes: tuple[str, ...], scan: Scan, has_black_lungs: bool
) -> Modality:
    hint = f"{OVERRIDE_HINT} {SOFT_TISSUE_WINDOW_HINT}" if has_black_lungs else OVERRIDE_HINT
    ct_fraction, xray_fraction = (
        (probabilities[:, classes.index(modality)] > CHEST_PROBABILITY_THRESHOLD).mean() for modality in Modality
    )
    if not scan.is_volume:
        if not ct_fraction and not xray_fraction:
            raise ScanError(
                f"This does not look like a frontal chest X-ray or an axial CT slice through the lungs. {hint}"
            )
        return Modality.CT if ct_fraction else Modality.XRAY
    if xray_fraction > max(ct_fraction, 0.5):
        raise ScanError(
            "These images look like separate X-rays, not the slices of one CT study. Analyse them one by one."
        )
    if ct_fraction < 0.1:
        raise ScanError(f"This does not look like an axial CT study through the lungs. {hint}")
    return Modality.CT
