"""Axial and coronal views of an analysis."""

import cv2
import numpy as np

from covidapp.core.arrays import Image, RgbImage
from covidapp.core.labels import LESIONS, LUNGS, LabelMaps, Modality
from covidapp.core.resample import Size, get_image_size, resize_image, resize_labels
from covidapp.core.sampling import subsample_evenly
from covidapp.measure.measurements import find_most_affected_index
from covidapp.pipeline.analysis import Analysis
from covidapp.pipeline.anatomy import estimate_pixel_mm
from covidapp.render.overlays import draw_overlay
from covidapp.render.palette import LEGENDS

VIEW_SIDE, OVERVIEW_SIDE, LEGEND_LINE_HEIGHT = 768, 512, 20
# Smaller images omit the R and L markers.
MIN_SIDE_FOR_MARKERS = 256
# The number of slices sampled to select the coronal plane.
MAX_ROW_SEARCH_SLICES = 40


def compute_voxel_size(analysis: Analysis) -> tuple[float, float, float]:
    """Return a canonical voxel's (depth, height, width) in mm. Unknown spacing is estimated from the lungs' size."""
    pixel_mm = analysis.canonical_scan.pixel_mm
    if analysis.modality is not Modality.CT or not pixel_mm:
        pixel_mm = estimate_pixel_mm(analysis.canonical_masks[LUNGS])
    return float(analysis.prepared.slice_spacing_mm.mean()), *pixel_mm


def draw_axial_view(analysis: Analysis, index: int, *, side: int = VIEW_SIDE) -> RgbImage:
    """Draw slice `index` with its masks, in canonical orientation, with a longer side of `side` pixels."""
    _, height, width = compute_voxel_size(analysis)
    masks = {name: mask[index] for name, mask in analysis.canonical_masks.items()}
    return _draw_view(analysis, analysis.canonical_scan.get_windowed_slice(index), masks, height / width, side)


def draw_coronal_view(analysis: Analysis, row: int, *, side: int = VIEW_SIDE) -> RgbImage:
    """Draw the coronal plane at `row`, counted from anterior, head up, with a longer side of `side` pixels."""
    scan, (depth, _, width) = analysis.canonical_scan, compute_voxel_size(analysis)
    plane = np.s_[:: 1 if analysis.is_apex_first else -1, row]
    masks = {name: mask[plane] for name, mask in analysis.canonical_masks.items()}
    return _draw_view(analysis, scan.apply_window(scan.pixels[plane]), masks, depth / width, side)


def draw_overview(analysis: Analysis, index: int) -> RgbImage:
    """Draw slice `index`, beside a coronal view for a volume, above the legend."""
    images = [draw_axial_view(analysis, index, side=OVERVIEW_SIDE)]
    if analysis.scan.is_volume:
        images.append(draw_coronal_view(analysis, find_most_affected_row(analysis), side=OVERVIEW_SIDE))
    legend_entries = [
        (LEGENDS[name].get_full_name(label), LEGENDS[name].colors[label])
        for name, labels in analysis.label_sets.items()
        for label in labels
    ]
    column_count, legend_top = 2 * len(images), max(map(len, images))
    canvas = np.zeros(
        (
            legend_top + LEGEND_LINE_HEIGHT * (1 + -(-len(legend_entries) // column_count)),
            OVERVIEW_SIDE * len(images),
            3,
        ),
        np.uint8,
    )
    for position, image in enumerate(images):
        canvas[: len(image), position * OVERVIEW_SIDE :][:, : image.shape[1]] = image
    for position, (name, color) in enumerate(legend_entries):
        x, y = (
            10 + position % column_count * OVERVIEW_SIDE // 2,
            legend_top + LEGEND_LINE_HEIGHT * (1 + position // column_count),
        )
        cv2.rectangle(canvas, (x, y - 11), (x + 11, y), color, cv2.FILLED)
        cv2.putText(canvas, name, (x + 18, y), cv2.FONT_HERSHEY_SIMPLEX, 0.45, (255, 255, 255), 1, cv2.LINE_AA)
    return canvas


def find_most_affected_row(analysis: Analysis) -> int:
    """Return the row index of the coronal plane with the largest lesion area."""
    lesions, lungs = (
        np.count_nonzero(
            subsample_evenly(analysis.canonical_masks[name], MAX_ROW_SEARCH_SLICES)[:, :, ::2], axis=(0, 2)
        )
        for name in (LESIONS, LUNGS)
    )
    return find_most_affected_index(lesions, lungs)


def _draw_view(analysis: Analysis, grayscale: Image, masks: LabelMaps, pixel_aspect: float, side: int) -> RgbImage:
    """`pixel_aspect` is a pixel's height divided by its width."""
    width, height = get_image_size(grayscale)
    scale = side / max(width, height * pixel_aspect)
    size: Size = max(1, round(width * scale)), max(1, round(height * pixel_aspect * scale))
    resized_masks = {name: resize_labels(np.ascontiguousarray(mask), size) for name, mask in masks.items()}
    image = draw_overlay(resize_image(analysis.prepared.orientation.normalize_polarity(grayscale), size), resized_masks)
    if analysis.is_laterality_known and side >= MIN_SIDE_FOR_MARKERS:
        _draw_laterality_marker(image, "R", 10)
        _draw_laterality_marker(image, "L", size[0] - 26)
    return image


def _draw_laterality_marker(image: RgbImage, letter: str, x: int) -> None:
    """Draw `letter` in white with a black shadow, vertically centered."""
    y = len(image) // 2
    for color, origin in (((0, 0, 0), (x + 1, y + 1)), ((255, 255, 255), (x, y))):
        cv2.putText(image, letter, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.8, color, 2, cv2.LINE_AA)
