"""Reading of a DICOM series as a `Scan`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pydicom
from pydicom.pixels.processing import apply_voi_lut

from covidapp.core.arrays import Volume
from covidapp.core.files import compute_fingerprint
from covidapp.core.flags import Flag, FlagCode
from covidapp.core.sampling import subsample_evenly
from covidapp.core.scan import Scan, Units
from covidapp.core.threads import ProgressCallback
from covidapp.errors import ScanError
from covidapp.readers import limits
from covidapp.readers.dicom.decode import decode_frames, undo_monochrome1_inversion
from covidapp.readers.dicom.geometry import compute_layout
from covidapp.readers.dicom.header import TRUNCATED_FILE_MESSAGE, Frame, Header, disable_dicom_validation
from covidapp.readers.dicom.series_selection import is_projection, select_series
from covidapp.readers.dicom.study import Series, format_series_list
from covidapp.readers.native import build_scan

MAX_COMPARED_DUPLICATES = 4


def read_dicom(
    study: Sequence[Series], series_number: int | None = None, progress: ProgressCallback | None = None
) -> Scan:
    """Decode one series of a study.

    Parameters
    ----------
    study
        All series of the study.
    series_number
        The series to read. The default is the one that shows the lungs best.
    progress
        Called with the fraction of the files that has been decoded.

    Raises
    ------
    ScanError
        If the series does not exist, is not axial, is damaged, exceeds the limits or mixes two scans.
    """
    series = select_series(study, series_number)
    first_header = series.headers[0]
    limits.check_size(series.slice_count, *first_header.shape)
    if not all(header.is_complete for header in series.headers):
        raise ScanError(TRUNCATED_FILE_MESSAGE)
    layout = compute_layout(series)
    _check_duplicates(layout.duplicates)
    native = decode_frames(layout.frames, progress)
    declares_hu = any(header.declares_hu for header in series.headers)
    intercept = min(header.rescales[0].intercept for header in series.headers)
    scan = build_scan(native, layout.geometry, intercept=intercept if declares_hu else None)
    if scan.units is Units.GRAYSCALE and not scan.is_volume and first_header.has_voi and not declares_hu:
        scan = build_scan(_apply_display_transform(native, first_header), layout.geometry)
    step_mm, row_mm, column_mm = layout.geometry.canonical_spacing
    if layout.geometry.axes[0] != 0:
        slice_mm = (step_mm,) * scan.slice_count if first_header.pixel_mm else None
    else:
        slice_mm = layout.slice_mm and layout.slice_mm[:: -1 if 0 in layout.geometry.flips else 1]
    return replace(
        scan,
        pixel_mm=(row_mm, column_mm) if first_header.pixel_mm else None,
        slice_mm=slice_mm,
        is_head_first=layout.has_positions,
        series_number=series.number,
        kernel=first_header.kernel,
        flags=(*_build_series_flags(series, study), *layout.flags, *scan.flags),
        dicom_frames=tuple((header.path, frame) for header, frame in layout.frames),
        dicom_fingerprint=compute_fingerprint(layout.frames[0].header.path),
    )


def _build_series_flags(series: Series, study: Sequence[Series]) -> Iterator[Flag]:
    if other_series := [candidate for candidate in study if candidate is not series]:
        yield Flag(
            FlagCode.OTHER_SERIES,
            f"This is {format_series_list([series])}. The study also has {format_series_list(other_series)}.",
        )
    if series.headers[0].modality == "CT" and is_projection(series):
        yield Flag(FlagCode.PROJECTION, "This series is an intensity projection, which hides lesions or adds to them.")


def _check_duplicates(duplicates: list[tuple[Frame, Frame]]) -> None:
    """Require identical pixels in files with the same position and numbers; otherwise two scans might be mixed."""
    ambiguous_pairs = [
        pair
        for pair in duplicates
        if pair[0].header is not pair[1].header and pair[0].header.order == pair[1].header.order
    ]
    for pair in subsample_evenly(ambiguous_pairs, MAX_COMPARED_DUPLICATES):
        if not np.array_equal(*decode_frames(list(pair))):
            raise ScanError(
                "Different images share one position and one number, so the files may be of two scans. "
                "Put each scan in a separate directory."
            )


def _apply_display_transform(native: Volume, header: Header) -> Volume:
    """Apply a radiograph's VOI LUT or window, unless it would saturate more than half of the pixels."""
    with disable_dicom_validation():
        dataset = pydicom.dcmread(header.path, stop_before_pixels=True, force=True)
        is_monochrome1 = header.inversion_offset is not None
        try:
            # SimpleITK has inverted MONOCHROME1 already, but the table is defined on the stored values.
            values = undo_monochrome1_inversion(native, header)
            displayed = apply_voi_lut(values, dataset).astype(np.float32)
        except (ValueError, TypeError, AttributeError, IndexError, NotImplementedError):
            return native
    low, high = displayed.min(), displayed.max()
    if ((displayed == low) | (displayed == high)).mean() > 0.5:
        return native
    return np.asarray(
        np.rint((high - displayed if is_monochrome1 else displayed - low) * (255 / (high - low))), np.uint8
    )
