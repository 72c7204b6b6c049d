"""Selection of the series of a study that shows the lungs best."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from covidapp.core.morphology import (
    close_mask,
    compute_convex_hull,
    fill_holes,
    open_mask,
    select_largest_components,
)
from covidapp.core.resample import resize_image
from covidapp.core.scan import Units
from covidapp.errors import ScanError
from covidapp.readers import limits
from covidapp.readers.dicom.decode import decode_frames
from covidapp.readers.dicom.geometry import SeriesLayout, compute_layout
from covidapp.readers.dicom.study import MIN_STACK_SLICES, Series, format_series_list
from covidapp.readers.native import build_scan

# Maximum spacing of coronal or sagittal slices that are resliced to axial.
MAX_RESLICE_SPACING_MM = 5.1
WORKING_SIZE = (192, 192)
# Opening sizes in pixels at WORKING_SIZE, which remove the scanner table and air pockets smaller than a lung.
TABLE_WIDTH, MIN_LUNG_WIDTH = 5, 9
SAMPLING_INTERVAL_MM, MAX_SAMPLES = 20, 32
MAX_AERATED_HU, MIN_VESSEL_HU = -400, -600
# Minimum lung volume as a fraction of the largest of any series. Sampling error stays within this.
MIN_COVERAGE_FRACTION = 0.9
# Minimum vessel fraction of the lung area: about 0.07 in regular slices, and lower in a MinIP.
MIN_VESSEL_FRACTION = 0.04
# A MinIP overestimates the air volume, so that of any series that may be one is discounted.
PROJECTION_AIR_WEIGHT = 0.8
MIN_AIR_RATIO_TO_PROJECTION = 0.35
_PROJECTION = re.compile(r"(?<![a-z])(min_?ip|mnip|mip|max_?ip|minimum|maximum|vrt|slab)(?![a-z])", re.IGNORECASE)


class AerationStatistics(NamedTuple):
    """The lung air volume and vessel fraction of a series, estimated from a sample of its slices."""

    air_ml: float = 0
    vessel_fraction: float = 0


class ReconstructionType(NamedTuple):
    """Evidence that a series has the scanner's regular slices. All fields are True for such a series."""

    is_not_projection: bool
    is_original: bool
    has_vessels: bool


class Suitability(NamedTuple):
    """The sort key of a series: fields in order of precedence, with higher values preferred."""

    covers_lungs: bool
    reconstruction_type: ReconstructionType
    is_axial: bool
    has_lung_description: bool
    position_count: int


def select_series(study: Sequence[Series], series_number: int | None = None) -> Series:
    """Return the series with `series_number`, or by default the one that shows the lungs best.

    Raises
    ------
    ScanError
        If there is no such series, or it is not axial and cannot be resliced.
    """
    if series_number is None:
        selected = _select_best_series(study)
    elif (requested := next((series for series in study if series.number == series_number), None)) is not None:
        selected = requested
    else:
        raise ScanError(f"There is no series {series_number}. The study has {format_series_list(study)}.")
    if selected.slice_count > 1 and not _supports_axial_slices(selected):
        raise ScanError(
            f"Series {selected.number} is not axial: it is a localiser, or its coronal or sagittal slices are too "
            "thick or too few to be resliced. Use an axial series."
        )
    return selected


def is_projection(series: Series) -> bool:
    """Whether ImageType or SeriesDescription names an intensity projection, such as MIP or MinIP."""
    return bool(_PROJECTION.search(f"{series.headers[0].image_type} {series.description}"))


def _select_best_series(study: Sequence[Series]) -> Series:
    def rank_plausibility(series: Series) -> tuple[bool, ...]:
        first = series.headers[0]
        return (
            series.slice_count > 1 and _supports_axial_slices(series),
            first.modality not in ("PT", "NM", "MR"),
            first.is_rescaled_to_hu or first.pixel_mm is not None,
            series.slice_count >= MIN_STACK_SLICES,
        )

    if len(study) == 1:
        return study[0]
    best_rank = max(map(rank_plausibility, study))
    candidates = [series for series in study if rank_plausibility(series) == best_rank]
    if len(candidates) == 1:
        return candidates[0]
    aeration = {series.number: _measure_aeration(series) for series in candidates}

    max_regular_air_ml = max(
        (aeration[series.number].air_ml for series in candidates if not is_projection(series)), default=-1
    )
    # A projection is a candidate only if no regular series covers much of the lungs.
    candidates = [
        series
        for series in candidates
        if not is_projection(series)
        or aeration[series.number].air_ml * MIN_AIR_RATIO_TO_PROJECTION > max_regular_air_ml
    ]

    def classify_reconstruction(series: Series) -> ReconstructionType:
        has_vessels = aeration[series.number].vessel_fraction >= MIN_VESSEL_FRACTION
        return ReconstructionType(not is_projection(series), "DERIVED" not in series.headers[0].image_type, has_vessels)

    max_air_ml = max(
        aeration[series.number].air_ml * (1 if all(classify_reconstruction(series)) else PROJECTION_AIR_WEIGHT)
        for series in candidates
    )

    def rank_suitability(series: Series) -> Suitability:
        return Suitability(
            covers_lungs=aeration[series.number].air_ml >= MIN_COVERAGE_FRACTION * max_air_ml,
            reconstruction_type=classify_reconstruction(series),
            is_axial=series.is_axial,
            has_lung_description="lung" in series.description.lower(),
            position_count=len({position for header in series.headers for position in header.positions})
            or series.slice_count,
        )

    return max(candidates, key=rank_suitability)


def _supports_axial_slices(series: Series) -> bool:
    if series.is_axial or series.headers[0].is_localizer:
        return series.is_axial
    layout = compute_layout(series)
    return (
        layout.has_positions
        and len(layout.frames) >= limits.MIN_SIDE
        and max(layout.slice_mm or [np.inf]) <= MAX_RESLICE_SPACING_MM
    )


def _measure_aeration(series: Series) -> AerationStatistics:
    """Estimate from a sample of slices. The result is zero if the series cannot be decoded or has no HU."""
    layout = compute_layout(series)
    length_mm = sum(layout.slice_mm or [1.0] * len(layout.frames))
    sample_count = int(np.clip(length_mm / SAMPLING_INTERVAL_MM, MIN_STACK_SLICES, MAX_SAMPLES))
    try:
        limits.check_size(sample_count, *series.headers[0].shape)
        scan = build_scan(
            decode_frames([layout.frames[index] for index in _select_sample_indices(layout, sample_count)])
        )
    except ScanError:
        return AerationStatistics()
    if scan.units is not Units.HU:
        return AerationStatistics()
    air_area = vessel_area = lung_area = 0
    for hu in scan.pixels:
        resized = resize_image(hu, WORKING_SIZE)
        is_air = resized < MAX_AERATED_HU
        # The body's convex hull also encloses a lung that the field of view truncates.
        aerated = is_air & compute_convex_hull(
            select_largest_components(open_mask(~is_air, TABLE_WIDTH), 4, min_fraction=0.1)
        )
        lung_mask = open_mask(fill_holes(close_mask(open_mask(aerated, 3), 5)), MIN_LUNG_WIDTH)
        air_area, lung_area = air_area + int((aerated & lung_mask).sum()), lung_area + int(lung_mask.sum())
        vessel_area += int((lung_mask & (resized > MIN_VESSEL_HU)).sum())
    first = series.headers[0]
    slice_mm2 = np.prod(first.shape) * np.prod(first.pixel_mm or (1, 1))
    air_fraction = air_area / (sample_count * WORKING_SIZE[0] * WORKING_SIZE[1])
    return AerationStatistics(float(air_fraction * slice_mm2 * length_mm / 1000), vessel_area / max(lung_area, 1))


def _select_sample_indices(layout: SeriesLayout, count: int) -> list[int]:
    """Return the indices of the slices at the centres of `count` ranges of equal length in mm."""
    cumulative_mm = np.cumsum(layout.slice_mm or [1.0] * len(layout.frames))
    return list(np.searchsorted(cumulative_mm, (np.arange(count) + 0.5) / count * cumulative_mm[-1]).tolist())
