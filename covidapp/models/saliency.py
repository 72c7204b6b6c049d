"""The saliency level set as a segmenter. It has no network, but crops to the lungs as the networks do."""

from dataclasses import dataclass

import cv2

from covidapp.core.arrays import Image, Mask
from covidapp.core.labels import Modality
from covidapp.core.resample import resize_image
from covidapp.methods.levelset import LevelSetParameters, LevelSetResult, evolve_level_set
from covidapp.methods.parameters import FITTED_PARAMETERS, SaliencyModel
from covidapp.models.preprocessing import Preprocessing, Roi, RoiType

PARAMETERS = {
    Modality.CT: LevelSetParameters(saliency_model=FITTED_PARAMETERS.ct_saliency),
    Modality.XRAY: LevelSetParameters(saliency_model=FITTED_PARAMETERS.radiograph_saliency),
}
PREPROCESSING = Preprocessing((256, 224), RoiType.LUNG_BOX, 2, 60, margin=0.03)


@dataclass(frozen=True, eq=False)
class SaliencyResult:
    """`grayscale`, `lungs` and `evolution` are on the ROI's box, resized; `lesions` is on the whole image."""

    grayscale: Image
    lungs: Mask
    evolution: LevelSetResult
    lesions: Mask

    @classmethod
    def from_image(cls, image: Image, lungs: Mask, roi: Roi, parameters: LevelSetParameters) -> "SaliencyResult":
        """Run the level set on one image.

        Parameters
        ----------
        image, lungs
            An 8-bit CT slice or radiograph, and its boolean lung mask.
        roi
            The scan's region of interest, from `PREPROCESSING.compute_roi`.
        parameters
            Those of the image's modality.

        Returns
        -------
        The steps, and the lesions within `lungs`.
        """
        grayscale, cropped_lungs = crop_to_roi(image, lungs, roi, parameters.saliency_model)
        evolution = evolve_level_set(grayscale, cropped_lungs, parameters)
        return cls(grayscale, cropped_lungs, evolution, lungs & (roi.paste_to_image(evolution.mask, lungs.shape) > 0.5))


def crop_to_roi(image: Image, lungs: Mask, roi: Roi, model: SaliencyModel) -> tuple[Image, Mask]:
    """Return `image` and `lungs` within `roi`, as the level set takes them for `model`."""
    cropped_lungs = PREPROCESSING.compute_soft_mask(lungs, roi) > 0.5
    if model.healthy_atlas is None:
        return cv2.convertScaleAbs(PREPROCESSING.apply(image, roi), alpha=255), cropped_lungs
    # The atlas is in equalized gray levels, which clipping would distort.
    return resize_image(roi.box.crop(image), PREPROCESSING.size), cropped_lungs
