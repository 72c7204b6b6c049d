"""Images with reference masks, for fitting the watershed and the level set."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from covidapp.core.arrays import Image, Mask
from covidapp.core.labels import Modality
from covidapp.core.resample import Size, resize_image
from covidapp.core.sampling import subsample_evenly
from covidapp.core.scan import Scan
from covidapp.models.weights import ModelRegistry
from covidapp.pipeline.options import Options
from train.data import images
from train.data.dataset import DatasetRecord
from train.evaluation.cases import try_analyze


@dataclass(frozen=True, eq=False)
class Sample:
    """One image with boolean reference masks.

    Attributes
    ----------
    lungs, lesions
        The data set's masks where it has them, and otherwise model-labelled ones. `lungs` includes `lesions`.
    unet_lungs
        The U-Net's lungs, within which the product runs the level set. A radiograph's own mask stands in for them.
    """

    record: DatasetRecord
    image: Image
    lungs: Mask
    lesions: Mask
    unet_lungs: Mask


def select_records(
    records: Sequence[DatasetRecord], modality: Modality, split: str, max_per_source: int
) -> list[DatasetRecord]:
    """Return up to `max_per_source` evenly spaced `records` of each source, for one `modality` and `split`."""
    by_source = defaultdict(list)
    for record in records:
        if record.modality is modality and record.split == split:
            by_source[record.source].append(record)
    return [record for group in by_source.values() for record in subsample_evenly(group, max_per_source)]


def predict_masks(record: DatasetRecord, registry: ModelRegistry) -> tuple[Mask, Mask]:
    """Return the boolean lung and lesion masks of the U-Net in `registry`; both are empty if it rejects the image."""
    image = images.load_image(record.image_path)
    analysis = try_analyze(Scan(image[None]), registry, Options(record.modality))
    if analysis is None:
        return np.zeros(image.shape, bool), np.zeros(image.shape, bool)
    return analysis.lungs[0] > 0, analysis.lesions[0] > 0


def load_sample(record: DatasetRecord, registry: ModelRegistry) -> Sample:
    """Load `record`. The U-Net in `registry` supplies the masks that it lacks."""
    if record.modality is Modality.XRAY and record.lung_path:
        lungs, lesions = images.load_lung_mask(record), images.load_mask(record, record.lesion_path) > 0
        return Sample(record, images.load_image(record.image_path), lungs, lesions, lungs)
    unet_lungs, lesions = predict_masks(record, registry)
    if record.has_lesion_ground_truth:
        lesions = images.load_mask(record, record.lesion_path) > 0
    lungs = images.load_mask(record, record.lung_path) > 0 if record.lung_path else unet_lungs
    return Sample(record, images.load_image(record.image_path), lungs | lesions, lesions, unet_lungs)


def resize_mask(mask: Mask, size: Size) -> Mask:
    """Return the boolean `mask` at `size`, by majority within each pixel."""
    return resize_image(mask.astype(np.float32), size) >= 0.5
