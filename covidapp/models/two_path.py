"""The two-path patch CNN, run fully convolutionally on a lattice of points `STRIDE` pixels apart."""

from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np

from covidapp.core.arrays import FloatArray, Image, LabelMap, Mask
from covidapp.core.box import Box
from covidapp.core.probability import sigmoid
from covidapp.methods import fuzzy, ldn
from covidapp.methods.zscore import normalize_zscore
from covidapp.models.network import Network
from covidapp.models.preprocessing import Roi

GLOBAL_PATCH_SIZE = 60
STRIDE = 4


@dataclass(frozen=True, eq=False)
class InputChannels:
    """The network's input channels, and the intermediate images that they are computed from."""

    grayscale: Image
    zscored: FloatArray
    lungs: Mask
    clusters: LabelMap
    ldn_codes: LabelMap
    cluster_count: int

    @classmethod
    def from_image(
        cls, normalized: FloatArray, lungs: Mask, cluster_count: int = fuzzy.CLUSTER_COUNT
    ) -> "InputChannels":
        grayscale = cv2.convertScaleAbs(normalized, alpha=255)
        return cls(
            grayscale,
            normalize_zscore(grayscale),
            lungs,
            fuzzy.assign_fuzzy_clusters(grayscale, lungs, cluster_count),
            ldn.compute_ldn(grayscale),
            cluster_count,
        )

    def to_array(self) -> FloatArray:
        """Stack as (3, rows, columns), zero outside the lungs. The z-score is offset, so that air differs from zero."""
        channels = [self.zscored + 2, self.clusters / self.cluster_count, self.ldn_codes / ldn.CODE_COUNT]
        return (np.stack(channels) * self.lungs).astype(np.float32)


@dataclass(frozen=True, eq=False)
class TwoPathResult:
    """`channels` and `probability` cover the resized ROI; `lesions` covers the whole slice."""

    channels: InputChannels
    probability: FloatArray
    lesions: Mask


def pad_for_lattice(channels: FloatArray, patch_size: int = GLOBAL_PATCH_SIZE) -> FloatArray:
    """Pad so that the patch with its corner at (y, x) is centred on pixel (y + 2, x + 2), in its lattice cell."""
    margin = patch_size // 2 - STRIDE // 2
    return np.pad(channels, ((0, 0), (margin, margin + STRIDE), (margin, margin + STRIDE)))


class TwoPath(Network):
    def segment(self, image: Image, lungs: Mask, roi: Roi, cluster_count: int = fuzzy.CLUSTER_COUNT) -> TwoPathResult:
        """Segment the lesions inside `lungs` on one slice, with `cluster_count` fuzzy c-means clusters as an input."""
        inside = self.preprocessing.compute_soft_mask(lungs, roi) > 0.5
        channels = InputChannels.from_image(self.preprocessing.apply(image, roi), inside, cluster_count)
        probability = self.predict_probability(channels)
        return TwoPathResult(channels, probability, lungs & (roi.paste_to_image(probability, lungs.shape) > 0.5))

    def predict_probability(self, channels: InputChannels, *, shifts: int = 1) -> FloatArray:
        """Predict the lesion probability at each pixel of `channels`.

        `shifts` (1, 2 or 4) is the number of shifted passes per axis, which are interleaved into a finer lattice.
        """
        logits = np.full(channels.lungs.shape, -20, np.float32)
        if channels.lungs.any():
            box = Box.from_mask(channels.lungs)
            rows, columns = -(-box.height // STRIDE), -(-box.width // STRIDE)
            inputs = np.pad(
                box.crop(channels.to_array()), ((0, 0), (0, -box.height % STRIDE), (0, -box.width % STRIDE))
            )
            padded, step = pad_for_lattice(inputs), STRIDE // shifts
            lattice = np.empty((rows * shifts, columns * shifts), np.float32)
            height, width = (rows - 1) * STRIDE + GLOBAL_PATCH_SIZE, (columns - 1) * STRIDE + GLOBAL_PATCH_SIZE
            for row_shift, column_shift in product(range(shifts), repeat=2):
                window = padded[:, row_shift * step :, column_shift * step :][:, :height, :width]
                healthy_logits, lesion_logits = self.run_inference(window)[0]
                lattice[row_shift::shifts, column_shift::shifts] = lesion_logits - healthy_logits
            # Lattice point k lies on pixel 2 + k * step.
            to_lattice = np.array([[1, 0, -STRIDE // 2], [0, 1, -STRIDE // 2]]) / step
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            box.crop(logits)[:] = cv2.warpAffine(
                lattice, to_lattice, (box.width, box.height), flags=flags, borderMode=cv2.BORDER_REPLICATE
            )
        return sigmoid(logits)
