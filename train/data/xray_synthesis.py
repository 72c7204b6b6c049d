"""Synthetic anatomy on radiographs: opacities that few films show, and soft tissue that resembles an opacity."""

from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator

from covidapp.core.arrays import FloatArray, Image
from covidapp.core.box import Box
from covidapp.core.resample import get_image_size
from train.data.augment import ImageWithRange, convert_to_uint8, generate_smooth_noise


def add_breast_shadows(sample: ImageWithRange, lungs: FloatArray, rng: Generator) -> ImageWithRange:
    """Add soft tissue over the lower lungs. Unlike an opacity, it has a sharp lower edge and crosses the chest wall."""
    box = Box.from_mask(lungs > 0.5)
    rows, columns = (np.arange(length, dtype=np.float32) for length in lungs.shape)
    y, x = (rows[:, None] - box.top) / box.height, (columns - box.left) / box.width
    lower_edge, offset = rng.uniform(0.65, 1.15), rng.uniform(0.27, 0.38)
    half_width, half_height = rng.uniform(0.2, 0.32), rng.uniform(0.25, 0.42)
    edge_sharpness = rng.uniform(2, 9)
    thickness = np.zeros_like(lungs)
    # One side only, as after a mastectomy, in a tenth of the samples.
    for side in rng.permutation([-1, 1])[: 1 if rng.random() < 0.1 else 2]:
        vertical = (y - float(lower_edge + rng.normal(0, 0.025) - half_height)) / half_height
        horizontal = (x - float(0.5 + side * offset)) / half_width
        dome = np.clip(edge_sharpness * (1 - vertical**2 - horizontal**2), 0, 1)
        thickness += dome * np.clip(0.6 * (vertical + 1), 0, 1) ** 1.5
    # The detector's response flattens where the tissue is already thick.
    response = np.clip(1.15 - (sample.image - np.float32(sample.lower)) / sample.intensity_range, 0.2, 1)
    added = thickness * response * (rng.uniform(0.08, 0.3) * sample.intensity_range)
    return replace(sample, image=convert_to_uint8(sample.image + added))


def add_lobar_opacity(image: Image, lungs: FloatArray, rng: Generator) -> tuple[Image, FloatArray]:
    """Make one lung opaque, entirely or above or below a level. Return the image and the opacity's mask."""
    size, is_left_half = get_image_size(image), np.arange(image.shape[1]) < image.shape[1] // 2
    lung = lungs * (is_left_half if rng.random() < 0.5 else ~is_left_half)
    box = Box.from_mask(lung > 0.5)
    depth = (np.arange(size[1])[:, None] - box.top) / box.height + 0.06 * generate_smooth_noise(size, 6, rng)
    is_partial = rng.random() < 0.65
    distance = (depth - rng.uniform(0.25, 0.65)) * rng.choice([1, 1, -1]) if is_partial else np.ones_like(depth)
    region = np.clip(0.5 + distance / rng.uniform(0.05, 0.3), 0, 1).astype(np.float32)
    alpha = cv2.GaussianBlur(cv2.dilate(lung, np.ones((13, 13), np.uint8)), (0, 0), 3) * region
    background = cv2.GaussianBlur(image.astype(np.float32), (0, 0), rng.uniform(2, 5))
    texture = 1 + 0.04 * generate_smooth_noise(size, int(rng.integers(6, 30)), rng)
    tissue = np.percentile(image, rng.uniform(72, 92)) * texture
    # The ribs stay visible, at a lower contrast.
    added = np.maximum(tissue - background, 0) * rng.uniform(0.6, 1) - rng.uniform(0.2, 0.6) * (image - background)
    return convert_to_uint8(image + alpha * added), lung * (region > 0.4)
