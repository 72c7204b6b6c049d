"""Converting CT records to slabs, on which findings are synthesized, and slabs back to images."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.random import Generator

from covidapp.core.arrays import FloatArray, Image
from covidapp.core.labels import NON_COVID, Lesion, Modality
from covidapp.models.preprocessing import Roi
from train.data import augment, ct_synthesis, images
from train.data.ct_synthesis import Slab
from train.data.dataset import DatasetRecord
from train.data.small_lesions import LesionPatch, extract_lesion_patches, paste_small_lesions

# Of the slab's area. A smaller lung has no room for a synthetic finding.
MIN_LUNG_FRACTION = 0.05


def load_slab(
    records: Sequence[DatasetRecord], roi: Roi, transform: augment.AffineTransform, rng: Generator | None
) -> Slab:
    """Load the first record as the center slice, and the others as its neighbors."""
    center = records[0]
    fill_value = 0 if rng and rng.random() < 0.5 else None
    pixels = np.stack([transform.warp_image(images.load_image(record.image_path), fill_value) for record in records])
    labels = images.load_mask(center, center.lesion_path)
    return Slab(
        density=convert_to_density(pixels, roi),
        lungs=np.stack([transform.warp_mask(images.load_lung_mask(record)) for record in records]),
        lesions=transform.warp_mask(labels > 0),
        ground_glass=transform.warp_mask(labels == Lesion.GROUND_GLASS.value),
        consolidation=transform.warp_mask(labels == Lesion.CONSOLIDATION.value),
        effusion=transform.warp_mask(images.load_mask(center, center.effusion_path) > 0),
        synthetic_mask=np.zeros(pixels.shape[1:], np.float32),
        upscale_factor=transform.scale,
    )


def render_slab(
    slab: Slab, roi: Roi, rng: Generator | None, *, min_window_top: float = 0.7
) -> list[augment.ImageWithRange]:
    """Return the slices in 8 bits. With `rng`, all pass through one random scanner and window."""
    pixels = roi.lower_intensity + slab.density * max(
        roi.upper_intensity - roi.lower_intensity, augment.MIN_INTENSITY_RANGE
    )
    samples = [
        augment.ImageWithRange(augment.convert_to_uint8(layer), roi.lower_intensity, roi.upper_intensity)
        for layer in pixels
    ]
    if rng is None:
        return samples
    if len(samples) > 1 and rng.random() < 0.5:
        # The shared seed below gives every slice the same noise, which the context channels would cancel.
        max_sigma = rng.uniform(0.01, 0.1)
        samples = [augment.add_quantum_noise(sample, rng, max_sigma=max_sigma) for sample in samples]
    seed = rng.integers(2**32)
    return [
        augment.augment_acquisition(sample, Modality.CT, np.random.default_rng(seed), min_window_top=min_window_top)
        for sample in samples
    ]


def collect_lesion_patches(rois: Mapping[DatasetRecord, Sequence[Roi]]) -> list[LesionPatch]:
    """Return the annotated lesions of the train split."""
    return [
        patch
        for record, (roi, *_) in rois.items()
        if record.split == "train" and record.lesion_path and record.has_lesion_ground_truth
        for patch in extract_lesion_patches(
            convert_to_density(images.load_image(record.image_path), roi),
            images.load_lung_mask(record),
            images.load_mask(record, record.lesion_path),
        )
    ]


def is_clear(slab: Slab, record: DatasetRecord) -> bool:
    """Return whether the slice has no lesion, by its annotation or, without COVID-19, by its model-labelled mask."""
    return (record.has_lesion_ground_truth or record.label == NON_COVID) and not slab.lesions.any()


def add_mild_findings(slab: Slab, record: DatasetRecord, patches: list[LesionPatch], rng: Generator) -> None:
    """At random, add the haze of a shallow breath, and small lesions. Both are most frequent on clear slices."""
    if (slab.lungs[0] > 0.5).mean() < MIN_LUNG_FRACTION:
        return
    was_clear = is_clear(slab, record)
    if rng.random() < (0.15 if was_clear else 0.06):
        ct_synthesis.add_shallow_breath(slab, rng)
    if rng.random() < (0.35 if was_clear else 0.2 if record.has_lesion_ground_truth else 0):
        paste_small_lesions(slab, patches, rng)


def convert_to_density(pixels: Image, roi: Roi) -> FloatArray:
    return (pixels.astype(np.float32) - roi.lower_intensity) / max(
        roi.upper_intensity - roi.lower_intensity, augment.MIN_INTENSITY_RANGE
    )
