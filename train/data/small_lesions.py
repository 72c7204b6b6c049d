"""Copy-paste augmentation with small CT lesions, which mild disease has and the annotated patients mostly lack."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from covidapp.core.arrays import FloatArray, LabelMap, Mask
from covidapp.core.box import Box
from covidapp.core.labels import Lesion
from covidapp.core.resample import resize_image
from train.data.augment import generate_smooth_noise
from train.data.ct_synthesis import Slab, compute_ellipse_field, dilate_lungs

MIN_SOURCE_AREA_PX = 30
PATCH_MARGIN_PX = 6
# Equivalent diameter of a pasted lesion, as a fraction of the lung box's width.
DIAMETER_RANGE = (0.022, 0.13)
# Mean fraction of a lesion's air that is replaced. The lower bound is about 90 HU, just visible in a lung window.
OPACITY_RANGE = (0.1, 0.55)
PROCEDURAL_PROBABILITY = 0.25
SUBPLEURAL_PROBABILITY = 0.6


@dataclass(frozen=True, eq=False)
class LesionPatch:
    """One lesion. `opacity` is the fraction of the air that it replaces; `label` is its main `Lesion` type."""

    opacity: FloatArray
    mask: FloatArray
    label: int = Lesion.OPACITY


def extract_lesion_patches(density: FloatArray, lungs: Mask, labels: LabelMap) -> list[LesionPatch]:
    """Return each connected lesion of an annotated slice, relative to the density of its healthy lung."""
    healthy = density[lungs & (labels == 0)]
    if not healthy.size:
        return []
    background = min(float(np.median(healthy)), 0.5)
    opacity = np.clip((density - background) / (1 - background), 0, 1).astype(np.float32)
    count, components, statistics, _ = cv2.connectedComponentsWithStats((labels > 0).view(np.uint8))
    patches = []
    for index in range(1, count):
        left, top, width, height, area = statistics[index]
        if area < MIN_SOURCE_AREA_PX:
            continue
        margin = PATCH_MARGIN_PX
        box = Box(max(top - margin, 0), top + height + margin, max(left - margin, 0), left + width + margin)
        mask = (box.crop(components) == index).astype(np.float32)
        # The faint edge outside the annotation is kept, but not the chest wall.
        alpha = np.clip(2.2 * cv2.GaussianBlur(mask, (0, 0), 1.8), 0, 1) * box.crop(lungs)
        label = int(np.bincount(box.crop(labels)[mask > 0]).argmax())
        patches.append(LesionPatch(box.crop(opacity) * alpha, mask, label))
    return patches


def paste_small_lesions(slab: Slab, patches: list[LesionPatch], rng: Generator) -> None:
    """Add one or a few lesions at a random size, angle and density, mostly near the pleura."""
    lungs = (slab.lungs[0] > 0.5).view(np.uint8)
    pleural_distance = cv2.distanceTransform(lungs, cv2.DIST_L2, 3)
    # Dense pixels are vessels or lesions, on which a pasted lesion would be invisible.
    rows, columns = np.nonzero((pleural_distance > 1.5) & (slab.density[0] < 0.45) & (slab.lesions < 0.1))
    if not len(rows):
        return
    distances, (width, height) = pleural_distance[rows, columns], slab.size
    opacity = np.zeros_like(slab.density)
    for _ in range(min(rng.geometric(0.5), 6)):
        is_procedural = not patches or rng.random() < PROCEDURAL_PROBABILITY
        patch = _generate_patch(rng) if is_procedural else patches[rng.integers(len(patches))]
        diameter = width * _sample_log_uniform(DIAMETER_RANGE, rng)
        scale = min(diameter / (2 * np.sqrt(patch.mask.sum() / np.pi)), 1.3)
        candidates = np.flatnonzero(distances < 0.6 * diameter + 2)
        is_subpleural = len(candidates) and rng.random() < SUBPLEURAL_PROBABILITY
        index = rng.choice(candidates) if is_subpleural else rng.integers(len(rows))
        layers = np.dstack([patch.opacity, patch.mask])
        layers = resize_image(layers, (max(round(layers.shape[1] * scale), 2), max(round(layers.shape[0] * scale), 2)))
        center = np.array(layers.shape[1::-1]) / 2
        matrix = cv2.getRotationMatrix2D(center.tolist(), rng.uniform(0, 360), 1)
        matrix[:, 2] += (columns[index], rows[index]) - center
        lesion_opacity, mask = cv2.split(cv2.warpAffine(layers, matrix, (width, height)))
        mean_opacity = float((lesion_opacity * mask).sum() / max(mask.sum(), 1))
        gain = min(_sample_log_uniform(OPACITY_RANGE, rng) / max(mean_opacity, 0.02), 1.3)
        gain = max(gain, OPACITY_RANGE[0] / max(mean_opacity, 0.02))
        # A lesion fades towards the neighboring slices.
        slice_gains = gain * np.append(1, rng.uniform(0.1, 1, len(opacity) - 1)).astype(np.float32)
        opacity = np.maximum(opacity, slice_gains[:, None, None] * lesion_opacity)
        mask = mask * slab.lungs[0]
        slab.mark_lesion(mask, is_solid=gain * mean_opacity > 0.5 and patch.label == Lesion.CONSOLIDATION)
        if gain * mean_opacity < 0.35:
            slab.ground_glass = np.maximum(slab.ground_glass, mask)
    if slab.upscale_factor > 1.2:
        # A lesion that is sharper than its slice would be recognized by that alone.
        opacity = np.stack([cv2.GaussianBlur(layer, (0, 0), 0.45 * slab.upscale_factor) for layer in opacity])
    slab.fill_air(np.minimum(opacity, 1) * dilate_lungs(slab.lungs))


def _generate_patch(rng: Generator) -> LesionPatch:
    """Return an irregular ground-glass nodule with a soft edge."""
    size = (48, 48)
    field = compute_ellipse_field(size, (24, 24), rng.uniform(9, 16, 2))
    field = field + rng.uniform(0.05, 0.2) * generate_smooth_noise(size, int(rng.integers(4, 10)), rng)
    alpha = np.clip(0.5 + field * rng.uniform(1, 3.5), 0, 1)
    texture = 1 + rng.uniform(0.05, 0.3) * generate_smooth_noise(size, int(rng.integers(6, 24)), rng)
    return LesionPatch(0.45 * alpha * np.maximum(texture, 0), (alpha > 0.4).astype(np.float32))


def _sample_log_uniform(bounds: tuple[float, float], rng: Generator) -> float:
    return float(np.exp(rng.uniform(*np.log(bounds))))
