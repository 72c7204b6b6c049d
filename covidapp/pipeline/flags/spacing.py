"""The flag for a spacing that gives the lungs an impossible size."""

import numpy as np

from covidapp.core.areas import compute_slice_areas
from covidapp.core.box import Box
from covidapp.core.flags import Flag, FlagCode
from covidapp.core.scan import Scan
from covidapp.pipeline.prepare import PreparedScan

# The width of both lungs, from a newborn's to the largest adult's.
LUNG_WIDTH_RANGE_MM = (50, 430)
# The lungs' height divided by their width.
ASPECT_RATIO_RANGE = (0.38, 1.5)
# Lung area in the first or last slice, as a fraction of the largest, above which the height is not checked.
TRUNCATION_AREA_FRACTION = 0.35


def check_spacing(scan: Scan, prepared: PreparedScan) -> Flag | None:
    """Return a flag if the spacing of the canonical `scan` is implausible for the coarse lung mask."""
    pixel_mm, areas = prepared.compute_pixel_mm(scan), compute_slice_areas(prepared.coarse_lung_mask)
    if not scan.is_volume or not pixel_mm or not scan.slice_mm or not areas.any():
        return None
    width_mm = Box.from_mask(prepared.coarse_lung_mask).width * pixel_mm[1]
    lung_indices = np.array(prepared.sampled_indices)[areas > 0]
    # The lungs end between two sampled slices, so only bounds on their height are known.
    min_height_mm = sum(scan.slice_mm[lung_indices[0] : lung_indices[-1]])
    max_height_mm = sum(scan.slice_mm[prepared.slice_range.start : prepared.slice_range.stop])
    end_areas = areas[np.isin(prepared.sampled_indices, (0, scan.slice_count - 1))]
    is_truncated = end_areas.max(initial=0) > TRUNCATION_AREA_FRACTION * areas.max()
    if (
        LUNG_WIDTH_RANGE_MM[0] <= width_mm <= LUNG_WIDTH_RANGE_MM[1]
        and (is_truncated or max_height_mm >= ASPECT_RATIO_RANGE[0] * width_mm)
        and min_height_mm <= ASPECT_RATIO_RANGE[1] * width_mm
    ):
        return None
    return Flag(
        FlagCode.IMPLAUSIBLE_SIZE,
        f"By the file's spacing the lungs would be about {width_mm:,.0f} mm wide and {min_height_mm:,.0f} mm high, a "
        "size that no person has. The spacing was not used.",
    )
