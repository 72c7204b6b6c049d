"""Augmented copies of the samples that the level set's saliency is fitted on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from covidapp.core.labels import Lesion, Modality
from covidapp.methods import watershed
from train.classical.samples import Sample
from train.data import slabs
from train.data.augment import AffineTransform, ImageWithRange
from train.data.ct_synthesis import Slab, add_shallow_breath
from train.data.small_lesions import extract_lesion_patches, paste_small_lesions
from train.tasks.roi import LUNG_BOX
from train.tasks.xray_unet import augment_film

SHALLOW_BREATH_PROBABILITY = 0.5
# Lesions are pasted only into slices with less than this fraction of lesion in their lungs.
MAX_PASTE_INVOLVEMENT = 0.05


def augment_radiographs(samples: Sequence[Sample]) -> Iterator[Sample]:
    """Yield each film as it is and as another hospital might acquire it, one of the two within the watershed's lungs.

    Otherwise the regression learns a source's sharpness, and marks the mediastinum that the watershed includes.
    """
    rng = np.random.default_rng(0)
    for sample in samples:
        original = ImageWithRange(sample.image, *np.percentile(sample.image, (1, 99)))
        augmented = augment_film(original, sample.lungs.astype(np.float32), rng)
        masks = [sample.unet_lungs, watershed.segment_lungs(sample.image, is_radiograph=True).lungs]
        for film, index in zip((original, augmented), rng.permutation(2), strict=True):
            yield replace(sample, image=film.image, unet_lungs=masks[index])


def augment_slices(samples: Sequence[Sample]) -> Iterator[Sample]:
    """Yield each slice as it is, and from another scanner with small lesions or a shallow breath.

    Otherwise the regression misses mild disease, and marks noise and dependent density.
    """
    rng, preprocessing = np.random.default_rng(0), LUNG_BOX[Modality.CT]
    usable = [sample for sample in samples if sample.unet_lungs.mean() >= slabs.MIN_LUNG_FRACTION]
    rois = {sample: preprocessing.compute_roi(sample.image[None], sample.unet_lungs[None]) for sample in usable}
    patches = [
        patch
        for sample, roi in rois.items()
        if sample.record.has_lesion_ground_truth
        for patch in extract_lesion_patches(
            slabs.convert_to_density(sample.image, roi), sample.lungs, sample.lesions * np.uint8(Lesion.OPACITY)
        )
    ]
    yield from samples
    for sample, roi in rois.items():
        transform = AffineTransform.from_box(roi.box, preprocessing.size, None)
        lungs, lesions = transform.warp_mask(sample.unet_lungs), transform.warp_mask(sample.lesions)
        density = slabs.convert_to_density(transform.warp_image(sample.image), roi)
        # The lesions' types and the effusion are not used.
        empty = np.zeros_like(lungs)
        slab = Slab(density[None], lungs[None], lesions, empty, empty, empty, empty, transform.scale)
        if rng.random() < SHALLOW_BREATH_PROBABILITY:
            add_shallow_breath(slab, rng)
        if lesions.sum() < MAX_PASTE_INVOLVEMENT * lungs.sum():
            paste_small_lesions(slab, patches, rng)
        (rendered,) = slabs.render_slab(slab, roi, rng, min_window_top=0.85)
        yield Sample(sample.record, rendered.image, lungs > 0.5, slab.lesions > 0.5, lungs > 0.5)
