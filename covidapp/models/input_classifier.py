"""The network that runs first: it predicts an image's modality, rotation and polarity, and a coarse lung mask."""

from dataclasses import dataclass

from covidapp.core.arrays import FloatArray, Image, Mask
from covidapp.core.probability import softmax
from covidapp.models.network import Network

# The model's name in the weights manifest.
INPUT_CLASSIFIER_NAME = "scout"


@dataclass(frozen=True)
class InputPrediction:
    """The outputs of `InputClassifier` for one image.

    `modality_probabilities` is in the order of the model's classes. `rotation_probabilities[k]` is the probability that
    the image is rotated by k × 90° anticlockwise. `inversion_probability` is the probability of inverted intensities.
    """

    modality_probabilities: FloatArray
    rotation_probabilities: FloatArray
    inversion_probability: float
    lung_mask: Mask


class InputClassifier(Network):
    def predict(self, image: Image) -> InputPrediction:
        roi = self.preprocessing.compute_roi(image[None])
        mask_logits, modality_logits, rotation_logits, polarity_logits = self.run_inference(
            self.preprocessing.apply(image, roi)
        )
        lungs = roi.paste_to_image(mask_logits[0], image.shape) > 0
        return InputPrediction(
            softmax(modality_logits), softmax(rotation_logits), float(softmax(polarity_logits)[1]), lungs
        )
