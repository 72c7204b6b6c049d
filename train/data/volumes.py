"""Splitting a manifest's volume files and DICOM series into the 2D slices that training uses."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from covidapp.core.arrays import LabelMap
from covidapp.core.files import write_atomically
from covidapp.core.labels import Modality
from covidapp.core.scan import Scan
from covidapp.errors import ScanError
from covidapp.readers.sniff import FileFormat, detect_format
from covidapp.version import VERSION

if TYPE_CHECKING:
    from train.data.dataset import DatasetRecord

MASK_NAMES = ("lung", "lesion", "effusion")
METADATA_NAME = "scan.json"


def is_raster_image(path: Path) -> bool:
    return path.is_file() and detect_format(path) is FileFormat.RASTER_IMAGE


def split_into_slices(
    record: "DatasetRecord", cache_directory: Path, scan: Scan | None = None
) -> Iterator["DatasetRecord"]:
    """Yield one record per slice. The slices are written to `cache_directory` once, and again if a file changes.

    `scan` is the record's scan, if it has been read already.
    """
    mask_paths: dict[str, Path] = {name: path for name in MASK_NAMES if (path := getattr(record, f"{name}_path"))}
    key = _compute_cache_key([record.image_path, *mask_paths.values()], [*mask_paths, str(record.modality)])
    directory = cache_directory / key
    if not (directory / METADATA_NAME).exists():
        _write_slices(record, mask_paths, directory, scan)
    metadata = json.loads((directory / METADATA_NAME).read_bytes())
    is_volume = metadata["slices"] > 1
    for index in range(metadata["slices"]):
        paths = {f"{name}_path": directory / f"{index}-{name}.png" for name in ("image", *mask_paths)}
        yield replace(
            record,
            **paths,  # type: ignore[arg-type]
            scan=(record.scan or str(record.image_path)) if is_volume else record.scan,
            slice_index=index if is_volume else record.slice_index,
            pixel_mm=record.pixel_mm or metadata["pixel_mm"],
            slice_mm=record.slice_mm or metadata["slice_mm"],
        )


def _compute_cache_key(paths: list[Path], settings: list[str]) -> str:
    files = [file for path in paths for file in (sorted(path.rglob("*")) if path.is_dir() else [path])]
    states = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(ascii((VERSION, settings, states)).encode()).hexdigest()[:16]


def _write_slices(record: "DatasetRecord", mask_paths: dict[str, Path], directory: Path, scan: Scan | None) -> None:
    from covidapp.readers.find import read  # Slow to import, and not needed for 2D images.

    try:
        scan = scan or read(record.image_path, stack=True)
    except ScanError as error:
        raise ValueError(f"{record.image_path.name} cannot be read. {str(error).rstrip('.')}") from None
    masks = {name: _read_mask(scan, name, path, record.modality or Modality.CT) for name, path in mask_paths.items()}
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(scan.slice_count):
        for name, pixels in {
            "image": scan.get_windowed_slice(index),
            **{name: mask[index] for name, mask in masks.items()},
        }.items():
            Image.fromarray(np.ascontiguousarray(pixels)).save(directory / f"{index}-{name}.png", compress_level=1)
    metadata = {
        "slices": scan.slice_count,
        "pixel_mm": float(np.sqrt(np.prod(scan.pixel_mm))) if scan.pixel_mm else None,
        "slice_mm": float(np.median(scan.slice_mm)) if scan.slice_mm else None,
    }
    with write_atomically(directory / METADATA_NAME) as temporary_path:
        temporary_path.write_text(json.dumps(metadata), encoding="utf-8")


def _read_mask(scan: Scan, name: str, path: Path, modality: Modality) -> LabelMap:
    from covidapp.pipeline.user_masks import infer_lesion_types
    from covidapp.readers.mask import read_aligned_mask
    from covidapp.readers.pairing import find_map_name

    try:
        values, known_map, _ = read_aligned_mask(scan, path, find_map_name(name))
    except ScanError as error:
        raise ValueError(f"the {name} mask {path.name} cannot be used. {str(error).rstrip('.')}") from None
    if name == "lesion":
        return infer_lesion_types(values, modality, has_named_types=bool(known_map))[0]
    return (values > 0).view(np.uint8)
