"""Random transforms that simulate other scanners, doses, windows and image exports."""

import string
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator

from covidapp.core.arrays import FloatArray, Image, MaskLike
from covidapp.core.box import Box
from covidapp.core.labels import Modality
from covidapp.core.resample import Size, get_image_size, resize_image

# Gray levels; it keeps the normalization of a constant image finite.
MIN_INTENSITY_RANGE = 4


@dataclass(frozen=True)
class ImageWithRange:
    """An 8-bit image with the gray levels of air and of soft tissue, which each intensity transform updates."""

    image: Image
    lower: float
    upper: float

    @property
    def intensity_range(self) -> float:
        return max(self.upper - self.lower, MIN_INTENSITY_RANGE)


@dataclass(frozen=True)
class AffineTransform:
    matrix: FloatArray
    size: Size

    @classmethod
    def from_box(
        cls,
        box: Box,
        size: Size,
        rng: Generator | None,
        *,
        max_shrink: float = 0,
        max_expand: float = 0,
        max_degrees: float = 0,
    ) -> "AffineTransform":
        """Map `box` to an image of `size`.

        With `rng`, each edge moves inwards by up to `max_shrink` or outwards by up to `max_expand` of the box's size,
        and the image is rotated by up to `max_degrees` and flipped at random.
        """
        shifts = rng.uniform(-max_shrink, max_expand, 4) if rng else np.zeros(4)
        left, right = box.left - shifts[0] * box.width, box.right + shifts[1] * box.width
        top, bottom = box.top - shifts[2] * box.height, box.bottom + shifts[3] * box.height
        flip_sign = -1 if rng and rng.random() < 0.5 else 1
        angle = rng.triangular(-1, 0, 1) * max_degrees if rng else 0
        rotation = cv2.getRotationMatrix2D((0, 0), angle, 1)[:, :2]
        linear = np.diag([flip_sign * size[0] / (right - left), size[1] / (bottom - top)]) @ rotation
        translation = (np.array(size) - 1) / 2 - linear @ [(left + right - 1) / 2, (top + bottom - 1) / 2]
        return cls(np.column_stack([linear, translation]), size)

    @property
    def scale(self) -> float:
        return float(np.sqrt(abs(np.linalg.det(self.matrix[:, :2]))))

    def warp_image(self, image: Image, fill_value: float | None = None) -> Image:
        """Pixels outside `image` get `fill_value`, or without one the nearest edge value."""
        if self.scale < 0.77:
            image = cv2.GaussianBlur(image, (0, 0), 0.35 / self.scale)
        border = cv2.BORDER_REPLICATE if fill_value is None else cv2.BORDER_CONSTANT
        return cv2.warpAffine(image, self.matrix, self.size, borderMode=border, borderValue=(fill_value or 0,))

    def warp_mask(self, mask: MaskLike | FloatArray) -> FloatArray:
        """Return a soft mask: the fraction of each output pixel that `mask` covers."""
        if not mask.any():
            return np.zeros(self.size[::-1], np.float32)
        return cv2.warpAffine(mask.astype(np.float32), self.matrix, self.size).astype(np.float32, copy=False)


def convert_to_uint8(values: Image) -> Image:
    return np.clip(values + 0.5, 0, 255).astype(np.uint8)


def generate_smooth_noise(size: Size, cell_count: int, rng: Generator) -> FloatArray:
    """Return Gaussian noise on a grid of `cell_count` by `cell_count`, interpolated to `size`."""
    coarse = rng.standard_normal((cell_count, cell_count), dtype=np.float32)
    return cv2.resize(coarse, size, interpolation=cv2.INTER_CUBIC).astype(np.float32, copy=False)


def augment_acquisition(
    sample: ImageWithRange, modality: Modality | None, rng: Generator, *, min_window_top: float = 0.7
) -> ImageWithRange:
    """Apply the whole chain from detector to exported file. `min_window_top` is as in `augment_window`."""
    is_xray = modality is Modality.XRAY
    image = augment_resolution(sample.image, rng, min_scale=0.45)
    sample = replace(sample, image=augment_xray_processing(image, rng) if is_xray else image)
    if rng.random() < 0.45:
        sample = add_quantum_noise(sample, rng, max_sigma=0.035 if is_xray else 0.11)
    if rng.random() < 0.75:
        sample = augment_window(
            sample, rng, min_top=0.85 if is_xray else min_window_top, max_log_gamma=0.65 if is_xray else 0.25
        )
    sample = replace(sample, image=augment_export(sample.image, rng))
    # The pipeline estimates both levels from percentiles, with some error.
    errors = rng.normal(0, 0.06 if is_xray else 0.03, 2) * sample.intensity_range
    return replace(sample, lower=sample.lower + 0.6 * errors[0], upper=sample.upper + errors[1])


def augment_window(sample: ImageWithRange, rng: Generator, *, min_top: float, max_log_gamma: float) -> ImageWithRange:
    """Apply another window and gamma. The window's top is at least `min_top`, where air is 0 and soft tissue is 1."""
    bottom = rng.uniform(-0.3, 0.08)
    top = rng.uniform(min_top, 1.05) if rng.random() < 0.35 else rng.uniform(1.0, 1.5)
    relative = (np.arange(256) - sample.lower) / sample.intensity_range
    gamma = np.exp(rng.triangular(-max_log_gamma, 0, max_log_gamma))
    curve = np.clip((relative - bottom) / (top - bottom), 0, 1) ** gamma
    # A min-max export leaves the lungs only a few dozen gray levels.
    gain = rng.uniform(0.2, 1) if rng.random() < 0.2 else 1
    table = convert_to_uint8(255 * gain * curve)
    return ImageWithRange(
        cv2.LUT(sample.image, table), float(table[int(sample.lower)]), float(table[int(sample.upper)])
    )


def augment_resolution(image: Image, rng: Generator, *, min_scale: float) -> Image:
    """Simulate a lower resolution or a sharper reconstruction kernel."""
    size, choice = get_image_size(image), rng.random()
    if choice < 0.25:
        scale = rng.uniform(min_scale, 0.9)
        return resize_image(resize_image(image, (round(size[0] * scale), round(size[1] * scale))), size)
    if choice < 0.5:
        amount = rng.uniform(0.3, 1.8)
        return cv2.addWeighted(image, 1 + amount, cv2.GaussianBlur(image, (0, 0), rng.uniform(0.7, 2)), -amount, 0)
    return image


def add_quantum_noise(sample: ImageWithRange, rng: Generator, *, max_sigma: float) -> ImageWithRange:
    """Simulate a low dose: correlated noise, at times with streaks. `max_sigma` is relative to the intensity range."""
    height, width = sample.image.shape
    noise: FloatArray = rng.standard_normal((height, width), dtype=np.float32)
    noise = np.asarray(cv2.GaussianBlur(noise, (0, 0), rng.uniform(0.3, 0.9)), noise.dtype)
    if rng.random() < 0.35:
        # Photon starvation between the shoulders or the arms gives horizontal streaks.
        streaks = rng.standard_normal((height, int(rng.integers(6, 30))), dtype=np.float32)
        noise = noise + cv2.resize(streaks, (width, height)) * np.float32(noise.std() * rng.uniform(0.3, 0.9))
    sigma = max_sigma * rng.uniform(0.3, 1) ** 2 * sample.intensity_range
    return replace(sample, image=convert_to_uint8(sample.image + noise * np.float32(sigma / noise.std())))


def augment_xray_processing(image: Image, rng: Generator) -> Image:
    """Simulate vendors' image processing, from unenhanced film to strong local contrast, and uneven exposure."""
    size, choice = get_image_size(image), rng.random()
    if choice < 0.2:
        tile_count = int(rng.integers(2, 7))
        equalized = cv2.createCLAHE(rng.uniform(1, 3), (tile_count, tile_count)).apply(image)
        weight = rng.uniform(0.3, 1)
        image = cv2.addWeighted(equalized, weight, image, 1 - weight, 0)
    elif choice < 0.65:
        cell_count = int(rng.integers(10, 40))
        coarse = cv2.GaussianBlur(resize_image(image, (cell_count, cell_count)), (0, 0), 1)
        detail_gain = np.exp(rng.uniform(np.log(0.45), np.log(1.6)))
        image = cv2.addWeighted(image, detail_gain, resize_image(coarse, size), 1 - detail_gain, 0)
    if rng.random() < 0.35:
        image = convert_to_uint8(image * (1 + 0.07 * generate_smooth_noise(size, 2, rng)))
    return image


def augment_export(image: Image, rng: Generator) -> Image:
    if rng.random() < 0.15:
        image = draw_annotations(image, rng)
    if rng.random() < 0.25:
        image = compress_jpeg(image, int(rng.integers(55, 96)))
    return image


def draw_annotations(image: Image, rng: Generator) -> Image:
    """Draw captions, arrows and lines, as on a published figure or a bedside film with leads and tubes."""
    image = image.copy()
    size = np.array(get_image_size(image))
    for _ in range(rng.integers(1, 5)):
        start = rng.uniform(0, 1, 2) * size
        end = start + rng.normal(0, 0.1, 2) * size
        color, thickness = (int(rng.choice([0, 255, 255, int(image.max())])),), int(rng.integers(1, 3))
        if rng.random() < 0.5:
            text = "".join(rng.choice(list(string.ascii_letters + string.digits + "  "), rng.integers(1, 14)))
            scale = rng.uniform(0.25, 0.6) * size[0] / 256
            cv2.putText(image, text, start.astype(int).tolist(), 0, scale, color, 1, cv2.LINE_AA)
        else:
            points = start.astype(int).tolist(), end.astype(int).tolist()
            cv2.arrowedLine(image, *points, color, thickness, cv2.LINE_AA, tipLength=rng.uniform(0, 0.4))
    return image


def compress_jpeg(image: Image, quality: int) -> Image:
    _, encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE))
