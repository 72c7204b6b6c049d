"""A scan as the viewer receives it: in chunks of slices, as 16-bit values and one code for all label maps."""

import math
import zlib
from typing import Any, NamedTuple

import numpy as np

from covidapp.core.labels import LUNGS, REGION_MAPS
from covidapp.core.resample import Size, fit_size, get_image_size, resize_image, resize_labels
from covidapp.pipeline.analysis import Analysis
from covidapp.render.palette import LEGENDS
from covidapp.render.views import compute_voxel_size
from covidapp.ui.state.corrections import Edits

SLICES_PER_CHUNK = 8
# The browser holds three bytes for each voxel. A larger scan is shown at a lower resolution, and measured at its own.
MAX_VOXELS, MAX_SIDE = 640 * 512 * 512, 3072
# A scan without HU is sent with its black as 0, and its white as this.
WHITE_LEVEL = 1000


class LayerEncoding(NamedTuple):
    """A voxel's label in the map `name` is its code, divided by `stride`, modulo `value_count`."""

    name: str
    stride: int
    value_count: int


def describe_volume(analysis: Analysis, edits: Edits) -> dict[str, Any]:
    """Return what viewer.js needs to decode and draw the chunks. A chunk's checksum changes when its masks do."""
    width, height = _compute_display_size(analysis)
    has_hu = analysis.scan.has_hu(analysis.modality)
    chunk_count = math.ceil(analysis.slices / SLICES_PER_CHUNK)
    return {
        "shape": analysis.canonical_scan.pixels.shape,
        "displayShape": (analysis.slices, height, width),
        "voxelMm": compute_voxel_size(analysis),
        "slicesPerChunk": SLICES_PER_CHUNK,
        "codeBytes": _get_code_dtype(analysis).itemsize,
        "isApexFirst": bool(analysis.is_apex_first),
        "isLateralityKnown": bool(analysis.is_laterality_known),
        "hasHu": bool(has_hu),
        "window": [float(value) for value in (analysis.canonical_scan.window if has_hu else (0, WHITE_LEVEL))],
        "layers": [_describe_layer(encoding) for encoding in _list_layer_encodings(analysis)],
        "chunkChecksums": [_compute_chunk_checksum(edits, chunk) for chunk in range(chunk_count)],
    }


def encode_pixels(analysis: Analysis, chunk: int) -> bytes:
    """Return the slices of `chunk` as little-endian int16."""
    (black, white), size = analysis.canonical_scan.window, _compute_display_size(analysis)
    if analysis.prepared.orientation.is_inverted:
        black, white = white, black

    def encode_slice(index: int) -> bytes:
        values = analysis.canonical_scan.pixels[index]
        if size != get_image_size(values):
            values = resize_image(values.astype(np.float32), size)
        if not analysis.scan.has_hu(analysis.modality):
            values = (values.astype(np.float32) - black) * (WHITE_LEVEL / (white - black or 1))
        if values.dtype != np.int16:
            values = np.rint(values.astype(np.float32)).clip(-(2**15), 2**15 - 1)
        return values.astype("<i2", copy=False).tobytes()

    return b"".join(map(encode_slice, _get_slice_indices(analysis, chunk)))


def encode_labels(analysis: Analysis, chunk: int) -> bytes:
    """Return the codes of the slices of `chunk`."""
    size, dtype = _compute_display_size(analysis), _get_code_dtype(analysis)

    def encode_slice(index: int) -> bytes:
        codes = np.zeros(size[::-1], dtype)
        for name, stride, _ in _list_layer_encodings(analysis):
            labels = np.ascontiguousarray(analysis.canonical_masks[name][index])
            codes += (labels if size == get_image_size(labels) else resize_labels(labels, size)) * dtype.type(stride)
        return codes.tobytes()

    return b"".join(map(encode_slice, _get_slice_indices(analysis, chunk)))


def _describe_layer(encoding: LayerEncoding) -> dict[str, Any]:
    legend = LEGENDS[encoding.name]
    return {
        "name": encoding.name,
        "stride": encoding.stride,
        "valueCount": encoding.value_count,
        "isFilled": legend.is_filled,
        "colors": {str(int(label)): color for label, color in legend.colors.items()},
        "names": {str(int(label)): legend.get_full_name(label) for label in legend.names},
        "abbreviations": {str(label.value): label.name for label in REGION_MAPS.get(encoding.name, ())} or None,
    }


def _get_slice_indices(analysis: Analysis, chunk: int) -> range:
    return range(analysis.slices)[chunk * SLICES_PER_CHUNK : (chunk + 1) * SLICES_PER_CHUNK]


def _compute_display_size(analysis: Analysis) -> Size:
    pixels = analysis.canonical_scan.pixels
    size = get_image_size(pixels)
    return fit_size(size, min(MAX_SIDE, round(max(size) * math.sqrt(MAX_VOXELS / pixels.size))))


def _list_layer_encodings(analysis: Analysis) -> list[LayerEncoding]:
    """In drawing order."""
    encodings, stride = [], 1
    for name, legend in LEGENDS.items():
        if name in analysis.canonical_masks:
            encodings.append(LayerEncoding(name, stride, max(legend.names) + 1))
            stride *= encodings[-1].value_count
    return encodings


def _get_code_dtype(analysis: Analysis) -> np.dtype[Any]:
    last = _list_layer_encodings(analysis)[-1]
    return np.min_scalar_type(last.stride * last.value_count - 1)


def _compute_chunk_checksum(edits: Edits, chunk: int) -> int:
    """An edit of the lungs in any slice changes the lobes in all."""
    checksum = 0
    for index, maps in sorted(edits.items()):
        for name, compressed in maps.items():
            if name == LUNGS or index // SLICES_PER_CHUNK == chunk:
                checksum = zlib.crc32(f"{index} {name}".encode() + compressed, checksum)
    return checksum
