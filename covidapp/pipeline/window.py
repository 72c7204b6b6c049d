"""Detecting a CT image whose intensity window clips the lungs to black."""

import numpy as np

from covidapp.core.arrays import Image, Mask
from covidapp.core.morphology import close_mask, fill_holes, open_mask, select_largest_components
from covidapp.core.resample import resize_image, resize_labels

WORKING_SIZE = (192, 192)
# As a fraction of the intensity range from the darkest pixels to soft tissue.
BLACK_LEVEL = 0.015
# In a lung window, vessels and noise leave no black patch this wide within the body.
MIN_PATCH_DIAMETER = 7
MAX_BLACK_BODY_FRACTION, MAX_BLACK_LUNG_FRACTION = 0.06, 0.6


def is_soft_tissue_window(image: Image, lungs: Mask | None = None) -> bool:
    """Detect lungs that are uniformly black, as in a soft-tissue or bone window.

    Parameters
    ----------
    image
        An 8-bit slice. Black regions within the body are measured, since models segment such lungs poorly.
    lungs
        A boolean mask, for an image cropped so that the body no longer encloses the lungs.

    Returns
    -------
    Whether too much of the body, or of `lungs`, is black.
    """
    resized = resize_image(image, WORKING_SIZE)
    darkest, tissue = np.percentile(resized, [1, 90])
    black = resized <= darkest + BLACK_LEVEL * (tissue - darkest)
    body = fill_holes(select_largest_components(open_mask(close_mask(~black, 5), 3), 1))
    if np.count_nonzero(open_mask(black, MIN_PATCH_DIAMETER) & body) > MAX_BLACK_BODY_FRACTION * np.count_nonzero(body):
        return True
    if lungs is None or not (resized_lungs := resize_labels(lungs, WORKING_SIZE)).any():
        return False
    return bool(black[resized_lungs].mean() > MAX_BLACK_LUNG_FRACTION)
