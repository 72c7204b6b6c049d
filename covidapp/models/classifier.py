"""The classifiers: the default ones, and the published four-block and light CNNs."""

import numpy as np

from covidapp.core.arrays import FloatArray, Image, MaskLike
from covidapp.core.threads import map_slices
from covidapp.models.network import MAX_TTA_SLICES, Network


class Classifier(Network):
    @property
    def has_activation_map(self) -> bool:
        return len(self._session.get_outputs()) > 1

    def predict_logits(self, images: list[Image], lungs: list[MaskLike]) -> FloatArray:
        """Return one row per image, in the order of the model's classes."""
        flip_tta = self.preprocessing.needs_lungs and len(images) <= MAX_TTA_SLICES

        def predict_slice(index: int) -> FloatArray:
            roi = self.preprocessing.compute_roi(images[index][None], lungs[index][None])
            network_input = self.preprocessing.apply(images[index], roi, lungs[index])
            return self.predict_primary_output(network_input, flip_tta=flip_tta)

        return np.stack(map_slices(predict_slice, range(len(images))))

    def compute_activation_map(self, image: Image, lungs: MaskLike, class_name: str) -> FloatArray:
        """Return where the evidence for a class lies, from 0 to 1. The logits are this map's mean, so it is exact."""
        roi = self.preprocessing.compute_roi(image[None], lungs[None])
        logit_maps = self.run_inference(self.preprocessing.apply(image, roi, lungs))[1]
        activation = np.maximum(logit_maps[self.spec.classes.index(class_name)] - logit_maps.mean(axis=0), 0)
        return roi.paste_to_image(activation / max(float(activation.max()), 1e-6), image.shape)
