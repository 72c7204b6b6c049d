"""Removing fat that was segmented as consolidation. The two look alike in a lung window, but differ in HU."""

import cv2
import numpy as np

from covidapp.core.arrays import Image, Mask, MaskLike, SliceSequence
from covidapp.core.box import Box
from covidapp.core.labels import Lesion
from covidapp.core.morphology import dilate_mask, open_mask, select_overlapping_components
from covidapp.core.scan import LUNG_WINDOW
from covidapp.core.threads import map_slices

FAT_HU = (-145, -60)
BLUR_SIGMA = 1.5
# Partly aerated lung can have the HU of fat too, but not uniformly over this width.
MIN_WIDTH_PX = 13
DILATION_DIAMETER_PX = 7


def remove_fat(images: SliceSequence, lungs: MaskLike, lesions: MaskLike) -> None:
    """Remove fat from `lungs` and `lesions` in place. `images` must be in the lung window."""

    def remove_from_slice(index: int) -> None:
        consolidation = lesions[index] == Lesion.CONSOLIDATION.value
        if np.count_nonzero(consolidation) >= MIN_WIDTH_PX**2:
            box = Box.from_mask(consolidation).expand(0.2, Box.from_shape(consolidation.shape), min_fraction=0.2)
            fat = find_fat(box.crop(images[index]), box.crop(lungs[index])) & (box.crop(lesions[index]) > 0)
            box.crop(lungs[index])[fat] = box.crop(lesions[index])[fat] = 0

    map_slices(remove_from_slice, range(len(images)))


def find_fat(image: Image, lungs: Mask) -> Mask:
    """Return the pixels of the 2D `lungs` that belong to a wide fat pad which extends outside them."""
    low, high = np.interp(FAT_HU, LUNG_WINDOW, (0, 255))
    smoothed = cv2.GaussianBlur(np.ascontiguousarray(image), (0, 0), BLUR_SIGMA)
    fat = open_mask((smoothed > low) & (smoothed < high), MIN_WIDTH_PX)
    if not (fat & lungs).any():
        return np.zeros_like(lungs)
    pads = select_overlapping_components(fat, ~dilate_mask(lungs, DILATION_DIAMETER_PX))
    return np.asarray(dilate_mask(pads, DILATION_DIAMETER_PX) & (smoothed > low) & lungs)
