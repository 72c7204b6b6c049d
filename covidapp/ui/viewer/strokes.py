"""The effect of a brush stroke on one slice's masks."""

from typing import Annotated

import cv2
import numpy as np
from pydantic import BaseModel, Field

from covidapp.core.arrays import Mask
from covidapp.core.labels import FINDING_MAPS, LESIONS, LUNGS, LabelMaps
from covidapp.errors import OptionError
from covidapp.pipeline.analysis import Analysis

# The number of fractional bits in the coordinates that OpenCV draws with.
FRACTION_BITS = 4

Coordinate = Annotated[float, Field(gt=-1e5, lt=1e5)]


class Stroke(BaseModel):
    """`points` are (x, y) from the corner of the canonical slice, and `width` is in its pixels. Label 0 erases."""

    slice: int = Field(ge=0)
    map: str
    label: int
    width: float = Field(gt=0, le=2000)
    points: list[tuple[Coordinate, Coordinate]] = Field(min_length=1, max_length=20_000)


def list_paintable_maps(analysis: Analysis) -> list[str]:
    """Return the names of the maps that have a brush. Regions such as the lobes are derived from the lungs."""
    return [name for name in (LESIONS, LUNGS, *FINDING_MAPS) if name in analysis.masks]


def apply_stroke(analysis: Analysis, stroke: Stroke) -> LabelMaps:
    """Return the slice's paintable maps after `stroke`. Lesions stay inside the lungs, and other findings outside."""
    names = list_paintable_maps(analysis)
    is_valid_label = stroke.map in names and stroke.label in (0, *analysis.label_sets[stroke.map])
    if stroke.slice >= analysis.slices or not is_valid_label:
        raise OptionError("The stroke's slice or label does not exist in this scan.")
    maps = {name: analysis.canonical_masks[name][stroke.slice].copy() for name in names}
    maps[stroke.map][_rasterize_stroke(stroke, maps[stroke.map].shape)] = stroke.label
    for name in names:
        if name != LUNGS:
            maps[name] *= (maps[LUNGS] > 0) == (name == LESIONS)
    return maps


def is_lesion_outside_lungs(analysis: Analysis, stroke: Stroke) -> bool:
    """Whether `stroke` paints a lesion and touches no lung."""
    lungs = analysis.canonical_masks[LUNGS][stroke.slice]
    return stroke.map == LESIONS and stroke.label > 0 and not lungs[_rasterize_stroke(stroke, lungs.shape)].any()


def _rasterize_stroke(stroke: Stroke, shape: tuple[int, ...]) -> Mask:
    mask = np.zeros(shape, np.uint8)
    # OpenCV's origin is the center of the first pixel.
    points = np.round((np.array([stroke.points[0], *stroke.points]) - 0.5) * 2**FRACTION_BITS).astype(np.int32)
    cv2.polylines(mask, [points], False, (1,), max(1, round(stroke.width)), shift=FRACTION_BITS)
    return mask > 0
