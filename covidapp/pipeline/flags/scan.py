"""Flags for the scan's coverage, extent, intensities and orientation."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from covidapp.core.arrays import LabelMap
from covidapp.core.flags import Flag, FlagCode
from covidapp.core.labels import LOBES, LUNGS, Lung, Modality
from covidapp.core.scan import Scan, Units
from covidapp.measure.coverage import Coverage
from covidapp.pipeline.anatomy import Anatomy
from covidapp.pipeline.prepare import PreparedScan, resize_mask_like
from covidapp.pipeline.window import is_soft_tissue_window

if TYPE_CHECKING:
    from covidapp.pipeline.analysis import Analysis

THICK_SLICE_THRESHOLD_MM = 6
# Tolerates one missing slice in a 10 mm series.
MAX_LUNG_GAP_MM = 21
MAX_BLACK_SLICE_FRACTION = 0.4
SOFT_TISSUE_WINDOW_MESSAGE = (
    "The lungs are nearly all black, as in a soft-tissue window, which hides ground glass. "
    "Use the DICOM file, or export it in a lung window."
)


def check_scan(analysis: "Analysis") -> Iterator[Flag]:
    """Yield the readers' flags, and those that describe the scan as a whole."""
    scan, prepared, anatomy = analysis.canonical_scan, analysis.prepared, analysis.anatomy
    is_sampled = analysis.options.sampled and scan.is_volume
    if _has_soft_tissue_window(scan, prepared, analysis.canonical_masks[LUNGS]):
        yield Flag(FlagCode.SOFT_TISSUE_WINDOW, SOFT_TISSUE_WINDOW_MESSAGE)
    if prepared.is_check_overridden:
        yield Flag(
            FlagCode.CHECK_OVERRIDDEN,
            f"The modality was set, but this does not look like a chest {prepared.modality.display_name}. "
            "If it is none, the result means nothing.",
        )
    yield from _check_coverage(anatomy.coverage)
    yield from (flag for flag in scan.flags if not (is_sampled and flag.code is FlagCode.SLICE_GAPS))
    yield from _check_extent(scan, prepared.modality, is_sampled)
    yield from _check_pixels(scan, prepared)
    yield from _check_orientation(scan, prepared, anatomy)
    if scan.is_volume and not is_sampled and not analysis.provenance.is_user_mask(LOBES):
        yield from _check_lobes(anatomy, LOBES in analysis.canonical_masks)


def _check_coverage(coverage: Coverage) -> Iterator[Flag]:
    if len(coverage.missing) > 1:
        yield Flag(FlagCode.ONE_LUNG, "The masks have no lung.")
    elif coverage.missing:
        yield Flag(FlagCode.ONE_LUNG, "Only one lung was found. The other may be airless, removed or out of view.")
    for side in coverage.undersized:
        yield Flag(
            FlagCode.UNEQUAL_LUNGS,
            f"The {side.key} lung is too small relative to the other. Part of it may be collapsed, solid or removed, "
            "and missing from the masks. A mirrored scan can look so too.",
        )
    if coverage.truncated_axially or coverage.truncated_in_plane:
        bounds = "The scan's ends" if coverage.truncated_axially else "The image's edges"
        yield Flag(
            FlagCode.LUNGS_CUT_OFF,
            f"{bounds} cut off the lungs, so volumes and percentages cover only the part scanned.",
        )
    if coverage.max_gap_mm > MAX_LUNG_GAP_MM:
        yield Flag(
            FlagCode.LUNG_GAP,
            f"About {coverage.max_gap_mm:.0f} mm of the lungs lie between two slices, and were not seen. If the slices "
            "are a sample by design, set the sampled option.",
        )


def _check_lobes(anatomy: Anatomy, has_lobes: bool) -> Iterator[Flag]:
    if has_lobes:
        yield Flag(FlagCode.LOBES_ESTIMATED, "Lobes are estimated from each lung's shape, and not from its fissures.")
    if not anatomy.is_laterality_known:
        yield Flag(FlagCode.NO_LOBES, "Without sides there are no lobes, and no 25-point score.")
    elif len(anatomy.coverage.complete_lungs) < len(Lung):
        yield Flag(
            FlagCode.NO_LOBES, "A lung that is cut off or collapsed gets no lobes, so there is no 25-point score."
        )


def _check_extent(scan: Scan, modality: Modality, is_sampled: bool) -> Iterator[Flag]:
    if is_sampled:
        yield Flag(
            FlagCode.SAMPLED_SLICES,
            "These slices were declared a sample of a study. The verdict and the percentages apply to them only, and "
            "there are no volumes or lobes.",
        )
        return
    if modality is Modality.XRAY:
        yield Flag(
            FlagCode.PROJECTED_AREA, "Percentages are of the lungs' area on the radiograph, not of their volume."
        )
        return
    if not scan.is_volume:
        yield Flag(
            FlagCode.SINGLE_SLICE,
            "This is one slice: percentages are of its area, and say nothing of the rest of the lungs.",
        )
        return
    if not (scan.pixel_mm and scan.slice_mm):
        yield Flag(FlagCode.NO_SPACING, "The spacing is not known, so there are no volumes in mL.")
    if scan.slice_mm and (spacing_mm := float(np.median(scan.slice_mm))) > THICK_SLICE_THRESHOLD_MM:
        yield Flag(
            FlagCode.THICK_SLICES,
            f"The slices are {spacing_mm:.1f} mm apart, so volumes are rough and small lesions may lie between them.",
        )


def _check_pixels(scan: Scan, prepared: PreparedScan) -> Iterator[Flag]:
    if prepared.modality is Modality.CT and scan.units is not Units.HU:
        yield Flag(FlagCode.NO_HU, "The values are not in HU, so there are no densities.")
    if prepared.orientation.is_inverted:
        yield Flag(FlagCode.NEGATIVE, "The image is a negative, and was analysed as a positive.")
    if prepared.is_screenshot:
        yield Flag(FlagCode.SCREENSHOT, "The scan is only a part of this image. The rest was ignored.")


def _check_orientation(scan: Scan, prepared: PreparedScan, anatomy: Anatomy) -> Iterator[Flag]:
    if scan.is_volume and not scan.is_head_first:
        yield Flag(
            FlagCode.HEAD_END_UNKNOWN,
            "The file does not say which end is the head; upper and lower follow the lungs' shape.",
        )
    if anatomy.is_slice_order_reversed:
        yield Flag(
            FlagCode.HEAD_END_CORRECTED,
            "The file puts the head at the lungs' base; upper and lower follow the lungs' shape.",
        )
    if prepared.orientation.rotation_count:
        yield Flag(FlagCode.TURNED, "The image was rotated. If it was mirrored too, right and left are swapped.")
    if not anatomy.is_laterality_known:
        yield Flag(
            FlagCode.SIDES_UNKNOWN,
            "The anatomy contradicts the file's orientation, so the scan may be mirrored. The measurements of right "
            "and left are empty, and the sides in the lung mask may be swapped.",
        )


def _has_soft_tissue_window(scan: Scan, prepared: PreparedScan, lungs: LabelMap) -> bool:
    if prepared.modality is not Modality.CT or scan.units is Units.HU:
        return False
    has_black_lungs = [
        is_soft_tissue_window(prepared.images[index], resize_mask_like(lungs[index], prepared.images) > 0)
        for index in prepared.sampled_indices
    ]
    return bool(np.mean(has_black_lungs) > MAX_BLACK_SLICE_FRACTION)
