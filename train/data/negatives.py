"""Synthetic non-chest images, so that the input classifier rejects kinds of image that no dataset has."""

from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np
import skimage.data
from numpy.random import Generator

from covidapp.core.arrays import Image
from covidapp.core.box import Box
from covidapp.core.resample import resize_image
from train.data import augment, images
from train.data.dataset import DatasetRecord

# The cat, the rocket, the coins and the clock are held out for testing.
PHOTOGRAPHS = (
    "astronaut", "brick", "camera", "cell", "coffee", "grass", "gravel", "horse", "hubble_deep_field",
    "immunohistochemistry", "logo", "microaneurysms", "moon", "page", "retina", "shepp_logan_phantom", "text",
)  # fmt: skip
IMAGE_SIZE = (192, 192)


def generate_negative(
    rng: Generator, volumes: Sequence[Sequence[DatasetRecord]], radiographs: Sequence[DatasetRecord]
) -> Image:
    """Return a non-axial CT plane, a lungless part of a radiograph, a photograph or a random pattern."""
    choice = rng.random()
    if choice < 0.22 and volumes:
        return _reformat_volume(volumes[int(rng.integers(len(volumes)))], rng)
    if choice < 0.45 and radiographs:
        return _crop_outside_lungs(radiographs[int(rng.integers(len(radiographs)))], rng)
    if choice < 0.75:
        photograph = _load_photograph(PHOTOGRAPHS[rng.integers(len(PHOTOGRAPHS))])
        box = Box.from_shape(photograph.shape)
        transform = augment.AffineTransform.from_box(box, IMAGE_SIZE, rng, max_shrink=0.4, max_degrees=90)
        return transform.warp_image(photograph)
    return _generate_pattern(rng)


@cache
def _load_photograph(name: str) -> Image:
    pixels = np.atleast_3d(getattr(skimage.data, name)())[..., :3].mean(axis=2)
    return resize_image(augment.convert_to_uint8(255 * pixels / pixels.max()), (320, 320))


def _reformat_volume(volume: Sequence[DatasetRecord], rng: Generator) -> Image:
    """Return a coronal or sagittal plane of a CT volume."""
    position, is_coronal = rng.uniform(0.3, 0.7), rng.random() < 0.6
    slices = [images.load_image(record.image_path) for record in volume]
    lines = np.stack([(image if is_coronal else image.T)[int(position * min(image.shape))] for image in slices])
    return resize_image(lines[:: rng.choice([-1, 1])].copy(), IMAGE_SIZE)


def _crop_outside_lungs(record: DatasetRecord, rng: Generator) -> Image:
    """Return the shoulder, abdomen or spine of a chest radiograph."""
    image = images.load_image(record.image_path)
    lungs = Box.from_mask(images.load_mask(record, record.lung_path))
    midline, height = (lungs.left + lungs.right) // 2, image.shape[0]
    boxes = (
        Box(0, lungs.top + lungs.height // 2 + 1, 0, max(midline - lungs.width // 10, 8)),
        Box(min(lungs.bottom - lungs.height // 6, height * 3 // 4), height, lungs.left, lungs.right),
        Box(0, height, midline - lungs.width // 6, midline + lungs.width // 6 + 1),
    )
    return resize_image(boxes[rng.integers(len(boxes))].crop(image), IMAGE_SIZE)


def _generate_pattern(rng: Generator) -> Image:
    """Return noise at a random scale, or a constant image, with shapes and text on it."""
    noise = augment.generate_smooth_noise(IMAGE_SIZE, int(2 ** rng.uniform(1, 7.6)), rng)
    image = augment.convert_to_uint8(rng.uniform(0, 255) + noise * rng.choice([0, 10, 60]))
    for _ in range(rng.choice([0, 2, 6])):
        center, axes = rng.integers(30, 160, 2).tolist(), rng.integers(8, 80, 2).tolist()
        cv2.ellipse(
            image, center, axes, rng.uniform(0, 180), 0, 360, (rng.uniform(0, 255),), int(rng.choice([-1, -1, 3]))
        )
    for _ in range(rng.choice([0, 1, 8])):
        image = augment.draw_annotations(image, rng)
    return image
