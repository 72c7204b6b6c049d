"""Datasets: directories with a manifest.csv, which has one row per image."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from covidapp.core.box import Box
from covidapp.core.files import compute_sha256
from covidapp.core.labels import CLASSES, NON_COVID, Modality
from covidapp.errors import DataError
from covidapp.export.results_directory import is_results_directory
from covidapp.models.context import TYPICAL_LUNG_HEIGHT_MM
from covidapp.readers.csv_table import read_csv_table
from train.data import volumes

SPLITS = ("train", "val", "test", "outside")
TRAINING_SPLITS = ("train", "val")
SLICE_CACHE_NAME = "slices"
NOT_CHEST = "not-chest"
MAX_RALE_SCORE = 8


@dataclass(frozen=True)
class DatasetRecord:
    """One image and its annotations. None and "" mean unknown. `modality` is None for a non-chest image."""

    image_path: Path
    split: str
    modality: Modality | None
    label: str = ""
    lung_path: Path | None = None
    lesion_path: Path | None = None
    effusion_path: Path | None = None
    patient: str = ""
    scan: str = ""
    slice_index: int = 0
    source: str = ""
    block: str = ""
    is_child: bool = False
    involvement_pct: float | None = None
    rale_range: tuple[int, int] | None = None
    boxes: tuple[Box, ...] | None = None
    view: str = ""
    finding: str = ""
    pixel_mm: float | None = None
    slice_mm: float | None = None
    # Derived masks, which `train.data.model_labels` adds.
    is_lung_model_labelled: bool = False
    is_lesion_model_labelled: bool = False
    watershed_path: Path | None = None

    @property
    def has_lesion_ground_truth(self) -> bool:
        """Whether the lesion mask is annotated, or is known to be empty."""
        return (
            self.label == "normal"
            or self.involvement_pct == 0
            or (self.lesion_path is not None and not self.is_lesion_model_labelled)
        )

    @property
    def group_id(self) -> str:
        """Equal for records that are not statistically independent."""
        return self.patient or self.scan or self.block or str(self.image_path)


def load_records(
    data_directory: Path,
    default_modality: Modality | None = None,
    cache_directory: Path = Path("runs", SLICE_CACHE_NAME),
) -> list[DatasetRecord]:
    """Read a dataset.

    Parameters
    ----------
    data_directory
        Has a manifest.csv, or subdirectories that each have one; or is a reviewed results directory.
    default_modality
        For rows of a top-level manifest that state no modality.
    cache_directory
        Receives the slices of volume files.

    Returns
    -------
    One record per 2D image or slice.

    Raises
    ------
    DataError
        If there is no manifest, a row is invalid, or a patient is in two splits.
    """
    top_level = data_directory / "manifest.csv"
    paths = [top_level] if top_level.is_file() else sorted(data_directory.glob("*/manifest.csv"))
    if not paths and is_results_directory(data_directory):
        from train.data.reviewed import load_reviewed_records  # Circular import.

        return load_reviewed_records(data_directory, cache_directory)
    if not paths:
        raise DataError(f"There is no manifest.csv in {data_directory} or in its subdirectories.")
    records = [
        record
        for path in paths
        for record in _read_manifest(path, default_modality if path == top_level else None, cache_directory)
    ]
    _check_split_leakage(records)
    return records


def compute_data_checksum(records: Sequence[DatasetRecord]) -> str:
    """Hash the records' files and annotations, in order. The result does not depend on where the files are."""
    digest = hashlib.sha256()
    scan_indices: dict[str, int] = {}
    for record in records:
        values = vars(record) | {"scan": scan_indices.setdefault(record.scan, len(scan_indices))}
        for value in values.values():
            digest.update(f"{compute_sha256(value) if isinstance(value, Path) else value}\n".encode())
    return digest.hexdigest()


def find_sources_with_both_types(records: Sequence[DatasetRecord]) -> set[str]:
    """Return the sources with both COVID-19 and other disease. In any other, the source confounds the type."""
    with_covid = {record.source for record in records if record.label == "covid"}
    return with_covid & {record.source for record in records if record.label in ("pneumonia", NON_COVID)}


def group_by_scan(records: Iterable[DatasetRecord]) -> list[list[DatasetRecord]]:
    """Return the slices of each volume in order, and each other record as a list of one."""
    scans = defaultdict(list)
    for record in records:
        scans[(record.source, record.scan) if record.scan else record.image_path].append(record)
    return [sorted(scan, key=lambda record: record.slice_index) for scan in scans.values()]


def estimate_slice_spacing_mm(scan: Sequence[DatasetRecord], lung_slice_count: int) -> float:
    """Return the manifest's slice spacing, or else the estimate that the pipeline would use."""
    return scan[0].slice_mm or TYPICAL_LUNG_HEIGHT_MM / max(lung_slice_count, 1)


def _read_manifest(path: Path, default_modality: Modality | None, cache_directory: Path) -> list[DatasetRecord]:
    def parse_row(cells: dict[str, str], directory: Path) -> list[DatasetRecord]:
        record = _parse_record(cells, directory, default_modality)
        if volumes.is_raster_image(record.image_path):
            return [record]
        return list(volumes.split_into_slices(record, cache_directory))

    return [record for records in read_csv_table(path, {"image": (), "split": ()}, parse_row) for record in records]


def _parse_record(cells: dict[str, str], directory: Path, default_modality: Modality | None) -> DatasetRecord:
    def parse_path(column: str) -> Path | None:
        if not cells[column]:
            return None
        path = directory / PureWindowsPath(cells[column]).as_posix()
        if not path.exists():
            raise ValueError(f"the {column} file {cells[column]} does not exist")
        return path

    image_path, split, label = parse_path("image"), cells["split"].lower(), cells["label"].lower()
    if image_path is None:
        raise ValueError("the image cell is empty")
    if split not in SPLITS:
        raise ValueError(f"the split '{split}' is none of {', '.join(SPLITS)}")
    if not re.fullmatch(r"(-?\d+(\.0*)?)?", cells["slice"]):
        raise ValueError(f"the slice '{cells['slice']}' is not an integer")
    modality = _parse_modality(cells["modality"] or directory.resolve().name, default_modality)
    if modality and label not in ("", NON_COVID, *CLASSES):
        raise ValueError(f"the label '{label}' is none of {', '.join(CLASSES)}, {NON_COVID}")
    return DatasetRecord(
        image_path,
        split,
        modality,
        label,
        lung_path=parse_path("lung"),
        lesion_path=parse_path("lesion"),
        effusion_path=parse_path("effusion"),
        patient=cells["patient"],
        scan=cells["scan"],
        slice_index=int(float(cells["slice"] or 0)),
        source=cells["source"] or directory.name,
        block=cells["block"],
        is_child=cells["child"].lower() in ("1", "1.0", "true"),
        involvement_pct=_parse_number(cells, "percent", 0, 100),
        rale_range=_parse_rale_range(cells),
        boxes=_parse_boxes(cells["boxes"]),
        view=cells["view"].upper(),
        finding=cells["finding"],
        pixel_mm=_parse_number(cells, "pixel_mm", 0.05, 10),
        slice_mm=_parse_number(cells, "slice_mm", 0.05, 50),
    )


def _parse_number(cells: dict[str, str], column: str, minimum: float, maximum: float) -> float | None:
    if not cells[column]:
        return None
    # No valid value reaches 1,000, so a comma is always a decimal separator.
    text = cells[column].removesuffix("%").strip().replace(",", ".")
    if not re.fullmatch(r"\d*\.?\d+([eE][-+]?\d+)?", text) or not minimum <= float(text) <= maximum:
        raise ValueError(f"the {column} '{cells[column]}' is not a number from {minimum} to {maximum}")
    return float(text)


def _parse_rale_range(cells: dict[str, str]) -> tuple[int, int] | None:
    minimum, maximum = (_parse_number(cells, column, 0, MAX_RALE_SCORE) for column in ("rale_min", "rale_max"))
    if minimum is None and maximum is None:
        return None
    if minimum is None or maximum is None or minimum > maximum or minimum % 1 or maximum % 1:
        raise ValueError("rale_min and rale_max must both be integers, with rale_min at most rale_max")
    return int(minimum), int(maximum)


def _parse_boxes(cell: str) -> tuple[Box, ...] | None:
    if not cell:
        return None
    boxes = []
    for text in cell.split(";") if cell.lower() != "none" else []:
        if not re.fullmatch(r"\s*(\d+(\.\d*)?\s+){3}\d+(\.\d*)?\s*", text):
            raise ValueError(f"the box '{text}' is not four numbers: x y width height")
        x, y, width, height = (round(float(number)) for number in text.split())
        boxes.append(Box(y, y + max(height, 1), x, x + max(width, 1)))
    return tuple(boxes)


def _parse_modality(name: str, default: Modality | None) -> Modality | None:
    name = name.lower().replace("x-ray", "xray").replace("_", "-")
    if name.startswith(NOT_CHEST):
        return None
    modality = next((modality for modality in Modality if name.split("-")[0] == modality), default)
    if modality is None:
        raise ValueError(
            f"add a modality column (ct, xray or {NOT_CHEST}), or start the directory's name with one of those"
        )
    return modality


def _check_split_leakage(records: list[DatasetRecord]) -> None:
    splits: dict[str, str] = {}
    for record in records:
        identifiers = [f"Image {record.image_path}"]
        identifiers += [f"Patient {record.patient}"] if record.patient else []
        identifiers += [f"Scan {record.scan} of {record.source}"] if record.scan else []
        for identifier in identifiers:
            first_split = splits.setdefault(identifier.casefold(), record.split)
            if first_split != record.split:
                raise DataError(
                    f"{identifier} is in both {first_split} and {record.split}. Keep each patient in one split."
                )
