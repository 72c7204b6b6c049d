"""Locating the scan within a screenshot of a viewer."""

import cv2
import numpy as np

from covidapp.core.arrays import Image
from covidapp.core.box import Box
from covidapp.core.morphology import close_mask, open_mask, select_largest_components

# In pixels: the side of a flatness patch, and the minimum side of an embedded image.
PATCH_SIZE, MIN_SIDE = 5, 25
# The embedded image's area, as a fraction of the screenshot's.
MIN_AREA_FRACTION, MAX_AREA_FRACTION = 0.04, 0.85


def find_embedded_image(image: Image) -> Box | None:
    """Return the box of the largest continuous-tone region, if any. Panels, text and icons have flat backgrounds."""
    patch = np.ones((PATCH_SIZE, PATCH_SIZE), np.uint8)
    is_flat = cv2.dilate(image, patch) == cv2.erode(image, patch)
    is_textured = cv2.dilate(is_flat.astype(np.uint8), patch) == 0
    largest_region = select_largest_components(open_mask(close_mask(is_textured, 3), MIN_SIDE), 1)
    box = Box.from_mask(largest_region)
    return (
        box
        if largest_region.any() and MIN_AREA_FRACTION < box.height * box.width / image.size < MAX_AREA_FRACTION
        else None
    )
