"""Flags: a code for programs to filter on, with a message for users."""

from dataclasses import dataclass
from enum import StrEnum


class FlagCode(StrEnum):
    # Reading
    OTHER_SERIES = "other_series"
    PICTURES_PASSED_OVER = "pictures_passed_over"
    UNREADABLE_SLICES = "unreadable_slices"
    NO_POSITIONS = "no_positions"
    REPEATED_POSITIONS = "repeated_positions"
    SLICE_GAPS = "slice_gaps"
    GANTRY_TILT = "gantry_tilt"
    OTHER_ACQUISITION = "other_acquisition"
    RESLICED = "resliced"
    PROJECTION = "projection"
    HU_CORRECTED = "hu_corrected"
    IMPLAUSIBLE_VALUES = "implausible_values"
    # Analysing
    CHECK_OVERRIDDEN = "check_overridden"
    SOFT_TISSUE_WINDOW = "soft_tissue_window"
    SINGLE_SLICE = "single_slice"
    SAMPLED_SLICES = "sampled_slices"
    PROJECTED_AREA = "projected_area"
    LUNGS_CUT_OFF = "lungs_cut_off"
    LUNG_GAP = "lung_gap"
    IMPLAUSIBLE_SIZE = "implausible_size"
    SIDES_UNKNOWN = "sides_unknown"
    HEAD_END_CORRECTED = "head_end_corrected"
    SCREENSHOT = "screenshot"
    NO_SPACING = "no_spacing"
    THICK_SLICES = "thick_slices"
    NO_HU = "no_hu"
    HEAD_END_UNKNOWN = "head_end_unknown"
    TURNED = "turned"
    NEGATIVE = "negative"
    ONE_LUNG = "one_lung"
    UNEQUAL_LUNGS = "unequal_lungs"
    LOBES_ESTIMATED = "lobes_estimated"
    NO_LOBES = "no_lobes"
    IMPLAUSIBLE_LUNGS = "implausible_lungs"
    SHALLOW_BREATH = "shallow_breath"
    SHARP_KERNEL = "sharp_kernel"
    UNSURE_MODEL = "unsure_model"
    OWN_MASKS = "own_masks"
    MASK_MISFIT = "mask_misfit"
    MASK_ORDER_ASSUMED = "mask_order_assumed"
    # Writing
    NO_SEG = "no_seg"


# Part of the lungs is missing or unreadable, which rules out the verdict `normal`.
INCOMPLETE_COVERAGE_CODES = frozenset(
    {
        FlagCode.SOFT_TISSUE_WINDOW,
        FlagCode.IMPLAUSIBLE_VALUES,
        FlagCode.PROJECTION,
        FlagCode.LUNGS_CUT_OFF,
        FlagCode.LUNG_GAP,
        FlagCode.ONE_LUNG,
        FlagCode.UNEQUAL_LUNGS,
    }
)
# The result may be wrong, and needs a manual review. All other codes are informational.
REVIEW_CODES = INCOMPLETE_COVERAGE_CODES | {
    FlagCode.CHECK_OVERRIDDEN,
    FlagCode.UNREADABLE_SLICES,
    FlagCode.NO_POSITIONS,
    FlagCode.SLICE_GAPS,
    FlagCode.OTHER_ACQUISITION,
    FlagCode.HU_CORRECTED,
    FlagCode.IMPLAUSIBLE_SIZE,
    FlagCode.SIDES_UNKNOWN,
    FlagCode.HEAD_END_CORRECTED,
    FlagCode.TURNED,
    FlagCode.IMPLAUSIBLE_LUNGS,
    FlagCode.SHALLOW_BREATH,
    FlagCode.UNSURE_MODEL,
    FlagCode.MASK_MISFIT,
}


@dataclass(frozen=True)
class Flag:
    """`sentence` is the message for users. It must contain no file name and no header text."""

    code: FlagCode
    sentence: str

    @property
    def review(self) -> bool:
        return self.code in REVIEW_CODES
