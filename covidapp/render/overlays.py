"""Drawing masks, heat maps and bar charts as RGB images."""

import base64

import cv2
import numpy as np

from covidapp.core.arrays import FloatArray, Image, MaskLike, RgbImage
from covidapp.core.labels import CLASS_DISPLAY_NAMES, NamedMasks
from covidapp.render.palette import LEGENDS, SKY_BLUE, Color

OPACITY = 0.4
# Unfilled contours are 2 pixels thick in images whose longer side exceeds this.
THICK_OUTLINE_THRESHOLD_PX = 600
BLACK, WHITE = (0, 0, 0), (255, 255, 255)


def draw_overlay(grayscale: Image, masks: NamedMasks | None = None, opacity: float = OPACITY) -> RgbImage:
    """Return the 8-bit `grayscale` image in RGB, with `masks` drawn as in `LEGENDS` and filled at `opacity`."""
    image: RgbImage = np.asarray(cv2.cvtColor(grayscale, cv2.COLOR_GRAY2RGB), np.uint8)
    for name, legend in LEGENDS.items():
        if masks is None or name not in masks:
            continue
        if legend.is_filled:
            image = blend_labels(image, masks[name], legend.colors, opacity)
        draw_contours(
            image,
            masks[name],
            legend.colors,
            1 if legend.is_filled or max(grayscale.shape) <= THICK_OUTLINE_THRESHOLD_PX else 2,
        )
    return image


def blend_labels(image: RgbImage, labels: MaskLike, colors: dict[int, Color], opacity: float) -> RgbImage:
    """Return a copy of `image` in which each nonzero label is blended with its color at `opacity`."""
    lookup_table = np.array([colors.get(value, (0, 0, 0)) for value in range(256)], np.uint8)
    labels = labels.astype(np.uint8, copy=False)
    blended = cv2.addWeighted(image, 1 - opacity, cv2.applyColorMap(labels, lookup_table[:, None]), opacity, 0)
    return np.asarray(cv2.copyTo(blended, labels, image.copy()), np.uint8)


def draw_contours(image: RgbImage, labels: MaskLike, colors: dict[int, Color], thickness: int = 1) -> None:
    """Draw the contour of each label in `colors` on `image`, in place."""
    for value, color in colors.items():
        contours, _ = cv2.findContours((labels == value).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(image, contours, -1, color, thickness, cv2.LINE_AA)


def normalize_to_uint8(values: Image) -> Image:
    """Rescale `values` linearly, from their minimum and maximum to 0 and 255."""
    return np.asarray(cv2.normalize(values.astype(np.float32), np.empty(0), 0, 255, cv2.NORM_MINMAX, cv2.CV_8U))


def apply_colormap(values: Image, colormap: int = cv2.COLORMAP_VIRIDIS) -> RgbImage:
    """Map 8-bit `values` to RGB with an OpenCV `colormap`."""
    return np.asarray(cv2.cvtColor(cv2.applyColorMap(values, colormap), cv2.COLOR_BGR2RGB), np.uint8)


def build_colormap_legend(colormap: int, *names: str, cyclic: bool = False) -> dict[str, Color]:
    """Assign `names` evenly spaced colors of `colormap`, from its low end. `cyclic` excludes the high end."""
    values = np.linspace(0, 255, len(names), endpoint=not cyclic).astype(np.uint8)
    colors = apply_colormap(values[None], colormap)[0].tolist()
    return {name: (red, green, blue) for name, (red, green, blue) in zip(names, colors, strict=True)}


def build_heatmap_legend(*names: str) -> dict[str, Color]:
    """Assign `names` evenly spaced colors of the color map of `draw_heatmap`."""
    return build_colormap_legend(cv2.COLORMAP_INFERNO, *names)


def draw_heatmap(grayscale: Image, values: FloatArray) -> RgbImage:
    """Blend `values` in 0..1 over `grayscale`, with an opacity proportional to the value."""
    alpha = (0.7 * values).astype(np.float32)
    colors = apply_colormap(cv2.convertScaleAbs(values, alpha=255), cv2.COLORMAP_INFERNO)
    return np.asarray(cv2.blendLinear(colors, draw_overlay(grayscale), alpha, 1 - alpha), np.uint8)


def draw_probability_bars(probabilities: dict[str, float], side: int) -> RgbImage:
    """Draw a labelled bar for each class, in a square image of `side` pixels."""
    image = np.full((side, side, 3), 24, np.uint8)
    margin, row_height = side // 12, side // 4
    for index, (name, probability) in enumerate(probabilities.items()):
        y = round(side / 2 + (index - len(probabilities) / 2 + 0.45) * row_height)
        cv2.putText(
            image,
            f"{CLASS_DISPLAY_NAMES[name]} {probability:.0%}",
            (margin, y),
            0,
            side / 420,
            (240, 240, 240),
            1,
            cv2.LINE_AA,
        )
        for fraction, color in ((1, (70, 70, 70)), (probability, SKY_BLUE)):
            cv2.rectangle(
                image,
                (margin, y + side // 32),
                (margin + round(fraction * (side - 2 * margin)), y + side // 13),
                color,
                cv2.FILLED,
            )
    return image


def encode_data_uri(image: Image) -> str:
    """Encode an RGB or grayscale `image` as a JPEG data URI."""
    return f"data:image/jpeg;base64,{base64.b64encode(encode_jpeg(image)).decode()}"


def encode_jpeg(image: Image) -> bytes:
    """Encode an RGB or grayscale `image` as a JPEG without chroma subsampling."""
    _, encoded = cv2.imencode(
        ".jpg",
        cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if image.ndim == 3 else image,
        [cv2.IMWRITE_JPEG_QUALITY, 88, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444],
    )
    return encoded.tobytes()
