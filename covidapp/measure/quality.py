"""The density and noise of lesion-free lung on CT."""

from dataclasses import dataclass

import cv2
import numpy as np

from covidapp.core.areas import select_large_slices
from covidapp.core.arrays import FloatArray, LabelMap, SliceSequence
from covidapp.core.box import Box
from covidapp.core.morphology import erode_mask
from covidapp.core.resample import get_image_size, resize_labels
from covidapp.core.scan import LUNG_WINDOW

MAX_SAMPLED_SLICES = 8
# Erosion excludes the pleura, which would bias both estimates.
EROSION_DIAMETER_PX = 7
MIN_PIXEL_COUNT = 500
AIR_TO_TISSUE_HU = 1040
# From the median absolute deviation to the standard deviation of a normal distribution.
MAD_TO_SIGMA = 1.4826


@dataclass(frozen=True)
class LungQuality:
    """The median of lesion-free lung, and the standard deviation of its high-frequency residual."""

    density_hu: float
    noise_hu: float


def estimate_lung_quality(
    images: SliceSequence, lungs: LabelMap, lesions: LabelMap, lung_areas: FloatArray, *, in_lung_window: bool
) -> LungQuality | None:
    """Estimate density and noise from the slices with the largest lung area.

    Parameters
    ----------
    images, lungs, lesions
        8-bit slices, and their masks at any resolution.
    lung_areas
        The lung pixel count of each slice.
    in_lung_window
        If false, HU are estimated from the darkest air and the chest wall.

    Returns
    -------
    The estimates, or None if fewer than `MIN_PIXEL_COUNT` lung pixels are free of lesions.
    """
    values, residuals, air_levels, tissue_levels = [], [], [], []
    for index in select_large_slices(lung_areas, MAX_SAMPLED_SLICES):
        lung_labels, lesion_labels = (resize_labels(mask[index], get_image_size(images)) for mask in (lungs, lesions))
        box = Box.from_mask(lung_labels)
        image, lung = np.ascontiguousarray(box.crop(images[index])), box.crop(lung_labels) > 0
        healthy = erode_mask(lung & (box.crop(lesion_labels) == 0), EROSION_DIAMETER_PX)
        smoothed = cv2.GaussianBlur(image.astype(np.float32), (0, 0), 1.5)
        values.append(smoothed[healthy])
        residuals.append((image - smoothed)[healthy])
        # The trachea and the bronchi lie within the lungs' box.
        air_levels.append(np.percentile(smoothed[::2, ::2], 0.1))
        tissue_levels.append(np.median(smoothed[::2, ::2][~lung[::2, ::2]]) if not lung[::2, ::2].all() else 255)
    healthy_values, deviations = np.concatenate(values), np.concatenate(residuals)
    if len(healthy_values) < MIN_PIXEL_COUNT:
        return None
    if in_lung_window:
        offset_hu, hu_per_level = LUNG_WINDOW[0], (LUNG_WINDOW[1] - LUNG_WINDOW[0]) / 255
    else:
        hu_per_level = AIR_TO_TISSUE_HU / max(float(np.median(tissue_levels)) - min(air_levels), 1)
        offset_hu = -1000 - min(air_levels) * hu_per_level
    noise_sigma = MAD_TO_SIGMA * np.median(np.abs(deviations - np.median(deviations)))
    return LungQuality(float(offset_hu + np.median(healthy_values) * hu_per_level), float(noise_sigma * hu_per_level))
