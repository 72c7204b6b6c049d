"""lesions.csv: a row for each lesion of each case."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np

from covidapp.core.case_directory import RECORD_FILE_NAME
from covidapp.core.files import back_up_file
from covidapp.core.labels import Modality
from covidapp.core.scan import ImageGeometry
from covidapp.export import table
from covidapp.export.record import read_record, round_floats
from covidapp.export.record_types import LesionRecord
from covidapp.measure.lesions import describe_lesions
from covidapp.measure.measurements import build_voxel_metadata
from covidapp.pipeline.analysis import Analysis

FILE_NAME = "lesions.csv"
COLUMNS = ("input", "case", *LesionRecord.__annotations__, "review_status")
MAX_CACHED_CASES = 10_000


def build_lesion_records(analysis: Analysis) -> list[LesionRecord]:
    """Return the lesions that `lesion_count` counts, largest first. Positions refer to the mask files."""
    scan, records = analysis.scan, []
    grid = scan.grid or ImageGeometry.create_default()
    has_positions = analysis.modality is Modality.CT and grid.has_world_coordinates and scan.pixel_mm is not None
    metadata = build_voxel_metadata(analysis.canonical_scan, analysis.modality, analysis.label_sets)
    lesions = describe_lesions(analysis.canonical_masks, analysis.canonical_scan.pixels, metadata)
    for number, lesion in enumerate(lesions, 1):
        k, j, i = _convert_to_native_index(lesion.centroid, analysis, grid)
        x_mm, y_mm, z_mm = grid.compute_position_mm((i, j, k)) if has_positions else (None, None, None)
        record = LesionRecord(
            lesion=number,
            side=lesion.side.key if analysis.is_laterality_known else None,
            lobe=lesion.lobe.key if lesion.lobe else None,
            type=lesion.type.key,
            ml=lesion.ml,
            pct=lesion.pct,
            mean_hu=lesion.mean_hu,
            x_mm=x_mm,
            y_mm=y_mm,
            z_mm=z_mm,
            i=round(i),
            j=round(j),
            k=round(k),
        )
        records.append(round_floats(record))
    return records


def write_lesion_table(rows: Sequence[table.ResultRow], directory: Path) -> None:
    """Write lesions.csv into `directory`, from the result.json of each analysed case in `rows`.

    An existing file with other columns is the user's, and is backed up first.
    """

    def iterate_lesion_rows() -> Iterator[dict[str, object]]:
        for row in rows:
            if row["status"] == "ok" and (path := directory / row["case"] / RECORD_FILE_NAME).exists():
                case_cells = {"input": row["input"], "case": row["case"], "review_status": row.get("review_status", "")}
                for lesion in _read_lesions(path.parent, path.stat().st_ino, path.stat().st_mtime_ns):
                    yield {**case_cells, **lesion}

    with suppress(FileNotFoundError), (directory / FILE_NAME).open("rb") as file:
        if file.readline().strip() != ",".join(COLUMNS).encode():
            back_up_file(directory / FILE_NAME)
    table.write_csv(iterate_lesion_rows(), COLUMNS, directory / FILE_NAME)


@lru_cache(MAX_CACHED_CASES)
def _read_lesions(case_directory: Path, _inode: int, _mtime_ns: int) -> list[LesionRecord]:
    """Cached, since a review rewrites the table after every decision."""
    return read_record(case_directory)["lesions"]


def _convert_to_native_index(index: Sequence[float], analysis: Analysis, grid: ImageGeometry) -> list[float]:
    """Convert a continuous (slice, row, column) of the canonical scan to the axis order of the input's array."""
    point, shape = np.array(index), np.array(analysis.canonical_scan.pixels.shape)
    for _ in range(analysis.prepared.orientation.rotation_count % 4):
        point, shape = np.array([point[0], shape[2] - 1 - point[2], point[1]]), shape[[0, 2, 1]]
    point = np.where(np.isin(range(3), grid.flips), shape - 1 - point, point)
    return list(point[np.argsort(grid.axes)].tolist())
