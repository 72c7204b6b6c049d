"""Loading and caching the images and masks of dataset records."""

from collections.abc import Sequence
from dataclasses import astuple
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image as PillowImage

from covidapp.core.arrays import Image, LabelMap, Mask, Volume
from covidapp.core.box import Box
from covidapp.core.labels import Modality
from covidapp.core.resample import Size, fit_size, get_image_size, resize_image, resize_labels
from covidapp.core.scan import Scan
from covidapp.readers.raster import read_longest_side, read_raster
from train.data.dataset import DatasetRecord

# A model-labelled lesion counts as a finding above this fraction of the slice, which is about 2% of its lungs.
MIN_MODEL_LABELLED_LESION_FRACTION = 0.004
MAX_IMAGE_SIDE = 512
CACHED_FILE_COUNT = 20_000


@lru_cache(CACHED_FILE_COUNT)
def load_image(path: Path) -> Image:
    """Return the image in 8 bits, with no side above `MAX_IMAGE_SIDE`."""
    image = read_raster([path]).get_windowed_slice(0)
    return resize_image(image, fit_size(get_image_size(image), MAX_IMAGE_SIDE))


def load_mask(record: DatasetRecord, path: Path | None) -> LabelMap:
    """Return a mask with values 0 to 3 at the size of the record's image; all zero if `path` is None."""
    image = load_image(record.image_path)
    return _load_label_map(path, get_image_size(image)) if path else np.zeros_like(image)


def load_lung_mask(record: DatasetRecord) -> Mask:
    """Return the boolean lung mask. It includes the lesions, which some lung annotations omit."""
    return (load_mask(record, record.lung_path) | load_mask(record, record.lesion_path)) > 0


def load_volume(records: Sequence[DatasetRecord]) -> Volume:
    return np.stack([load_image(record.image_path) for record in records])


def load_scan(records: Sequence[DatasetRecord]) -> Scan:
    """Return one image, or the slices of one volume, with the manifest's spacing."""
    first, pixels = records[0], load_volume(records)
    if len(records) == 1 or not first.slice_mm:
        return Scan(pixels)
    pixel_mm = first.pixel_mm and first.pixel_mm * _get_downscale_factor(first.image_path)
    return Scan(pixels, pixel_mm=(pixel_mm, pixel_mm) if pixel_mm else None, slice_mm=(first.slice_mm,) * len(records))


def get_boxes(record: DatasetRecord) -> list[Box]:
    """Return the record's boxes in the coordinates of `load_image`."""
    factor = _get_downscale_factor(record.image_path) if record.boxes else 1
    return [Box(*(round(edge / factor) for edge in astuple(box))) for box in record.boxes or ()]


def has_visible_finding(record: DatasetRecord) -> bool:
    """Return whether the image shows its label. The label is the patient's, whose slice or film may be clear."""
    if record.label == "normal":
        return True
    if record.involvement_pct is not None:
        return record.involvement_pct > 0
    if record.rale_range:
        return record.rale_range[1] > 0
    if record.modality is not Modality.CT or not record.lesion_path:
        return True
    min_fraction = MIN_MODEL_LABELLED_LESION_FRACTION if record.is_lesion_model_labelled else 0
    return bool((load_mask(record, record.lesion_path) > 0).mean() > min_fraction)


@lru_cache(CACHED_FILE_COUNT)
def _load_label_map(path: Path, size: Size) -> LabelMap:
    """White on black is read as 3, a lesion of unstated type."""
    with PillowImage.open(path) as file:
        values = np.asarray(file if file.mode in ("P", "L", "I;16") else file.convert("L"))
    if values.max() > 127:
        values = np.where(values > 127, 3, 0)
    return resize_labels(np.minimum(values, 3).astype(np.uint8), size)


@lru_cache(CACHED_FILE_COUNT)
def _get_downscale_factor(path: Path) -> float:
    return read_longest_side(path) / max(load_image(path).shape)
