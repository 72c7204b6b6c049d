"""The task of the X-ray classifiers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from covidapp.core.arrays import FloatArray, Image, Mask
from covidapp.core.box import Box
from covidapp.core.labels import NON_COVID
from covidapp.models.preprocessing import Roi
from train.data import augment, images
from train.data.dataset import DatasetRecord
from train.tasks.classifier import ClassifierTask, RenderedSample, get_label_classes
from train.tasks.sampling import compute_balanced_weights, normalize_group_weights
from train.tasks.xray_unet import augment_film, remove_uncontrolled_findings

SAMPLE_WEIGHTS = {"normal": 1.9, "pneumonia": 0.9, "covid": 1.4, NON_COVID: 0.3}
MIRROR_PROBABILITY, CLEAR_LUNG_MIRROR_PROBABILITY = 0.12, 0.4


@dataclass
class XrayClassifierTask(ClassifierTask):
    def accepts_record(self, record: DatasetRecord) -> bool:
        return record.modality is self.spec.modality and bool(record.label) and images.has_visible_finding(record)

    def select_records(self, records: Sequence[DatasetRecord]) -> list[DatasetRecord]:
        return remove_uncontrolled_findings(super().select_records(records))

    def compute_sampling_weights(self, records: Sequence[DatasetRecord]) -> FloatArray:
        """Partly equalize the sources and views within each class, and favor hospitals with graded cases."""
        weights = compute_balanced_weights(records, lambda record: (record.label, record.source, record.view), 0.5)
        with_grades = {record.source for record in records if record.rale_range}
        weights *= [1.8 if record.source in with_grades else 1 for record in records]
        return normalize_group_weights(weights, [record.label for record in records], SAMPLE_WEIGHTS)

    def render_sample(
        self, record: DatasetRecord, roi: Roi, transform: augment.AffineTransform, rng: Generator | None
    ) -> RenderedSample:
        image, lungs, allowed = mirror_one_lung(record, rng)
        soft_lungs = transform.warp_mask(lungs)
        sample = augment.ImageWithRange(transform.warp_image(image), roi.lower_intensity, roi.upper_intensity)
        return RenderedSample(augment_film(sample, soft_lungs, rng), soft_lungs, allowed)


def mirror_one_lung(record: DatasetRecord, rng: Generator | None) -> tuple[Image, Mask, set[str]]:
    """At random, replace one half of the chest with the mirror image of the other.

    The clear lung of an ill patient then gives a healthy film from a hospital that contributed only ill ones.

    Returns
    -------
    The image, its lung mask, and the classes that it may show.
    """
    image, lungs = images.load_image(record.image_path), images.load_lung_mask(record)
    # A box marks an opacity, so the film is not normal.
    allowed = get_label_classes(record.label) - ({"normal"} if record.boxes and record.label != "normal" else set())
    box, lesions = Box.from_mask(lungs), images.load_mask(record, record.lesion_path)
    sides = np.s_[:, box.left : box.left + box.width // 2], np.s_[:, box.right - box.width // 2 : box.right]
    clear_indices = [index for index, side in enumerate(sides) if lesions.any() and not lesions[side].any()]
    if not rng or rng.random() >= (CLEAR_LUNG_MIRROR_PROBABILITY if clear_indices else MIRROR_PROBABILITY):
        return image, lungs, allowed
    source_index = int(rng.choice(clear_indices or [0, 1]))
    image, lungs = image.copy(), lungs.copy()
    for pixels in (image, lungs):
        pixels[sides[1 - source_index]] = pixels[sides[source_index]][:, ::-1]
    if clear_indices:
        return image, lungs, {"normal"}
    # Without a lesion mask, the mirrored lung may be a clear one.
    return image, lungs, allowed if record.lesion_path else allowed | {"normal"}
