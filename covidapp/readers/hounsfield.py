"""Detection and correction of Hounsfield units from the intensities of air and soft tissue, not from the header."""

from dataclasses import dataclass

import cv2
import numpy as np

from covidapp.core.arrays import FloatArray, Volume
from covidapp.core.flags import Flag, FlagCode
from covidapp.core.scan import Units, subsample_voxels
from covidapp.core.text import pluralize

# Offsets that exporters add to fit HU into an unsigned type, and that of an intercept applied twice.
HU_OFFSETS = (0, 1024, 32768, -1024)
AIR_RANGE_HU, TISSUE_RANGE_HU = (-1100, -650), (-200, 200)
MIN_BONE_HU, MIN_PLAUSIBLE_HU, PADDING_HU = 500, -1300, -1024
# Fractions of the pixels.
MIN_AIR_FRACTION, MIN_TISSUE_FRACTION, MIN_AIR_AND_TISSUE_FRACTION, MAX_IMPLAUSIBLE_FRACTION = 0.02, 0.04, 0.55, 0.1
# A radiograph exceeds the first fraction of pixels in the bone range. The second applies if the header declares HU.
MAX_BONE_FRACTION, MAX_BONE_FRACTION_CT = 0.06, 0.15
# Minimum gain in the fraction of air and tissue pixels for a slice to get a different offset.
MIN_FIT_IMPROVEMENT = 0.1
# Every correctly calibrated scan has air below this, even if it is cropped to the lungs.
MAX_DARKEST_AIR_HU = -925
# Negative int16 values that were saved as uint16 are above this.
UNSIGNED_WRAPAROUND_THRESHOLD = 60_000


@dataclass(frozen=True, eq=False)
class RescaledPixels:
    pixels: Volume
    units: Units
    flags: tuple[Flag, ...] = ()


def try_convert_to_hu(native: Volume, intercept: float | None = None) -> RescaledPixels:
    """Convert to HU, if subtracting a known offset puts air and soft tissue in their HU ranges.

    Parameters
    ----------
    native
        The decoded pixels. They may be modified in place.
    intercept
        The rescale intercept, already applied, if the header declares HU.

    Returns
    -------
    int16 HU with the padding set to air, or the unchanged grayscale values if no offset fits.
    """
    if native.dtype == np.uint8 and intercept is None:
        # 256 levels cannot span both air and soft tissue.
        return RescaledPixels(native, Units.GRAYSCALE)
    offsets: tuple[int, ...]
    if intercept is None:
        offsets, max_bone_fraction = HU_OFFSETS, MAX_BONE_FRACTION
    else:
        offsets, max_bone_fraction = (0, round(intercept), -round(intercept), *HU_OFFSETS), MAX_BONE_FRACTION_CT
    native, flags = _align_slice_offsets(native, offsets)
    interpretations = [native]
    if native.dtype == np.uint16 and subsample_voxels(native).max() >= UNSIGNED_WRAPAROUND_THRESHOLD:
        interpretations.append(native.view(np.int16))
    for interpretation in interpretations:
        sample, padding = subsample_voxels(interpretation).astype(np.float32), _find_padding_value(interpretation)
        unpadded = sample[sample != padding]
        for offset in offsets:
            if unpadded.size and _is_plausible_hu(sample - offset, unpadded - offset, max_bone_fraction):
                offset = 1000 if offset == 1024 and intercept is None and _has_air_at_zero(unpadded) else offset
                hu = _convert_to_hu(interpretation, offset)
                if padding is not None and padding - offset > AIR_RANGE_HU[1]:
                    _replace_padding_with_air(hu)
                if offset < 0 or (intercept is not None and offset != 0):
                    flags += (_build_correction_flag(offset),)
                return RescaledPixels(hu, Units.HU, flags + _check_air_level(sample - offset))
    if intercept is None:
        return RescaledPixels(native, Units.GRAYSCALE)
    message = "The header says HU, but air and soft tissue are not where HU have them. The values may be damaged."
    return RescaledPixels(native, Units.GRAYSCALE, (Flag(FlagCode.IMPLAUSIBLE_VALUES, message),))


def _align_slice_offsets(native: Volume, offsets: tuple[int, ...]) -> tuple[Volume, tuple[Flag, ...]]:
    """Shift slices whose rescale is missing or was applied twice to the offset of the majority."""
    if len(native) == 1 or native.itemsize == 1:
        return native, ()
    sample = native[:, :: native.shape[1] // 32 + 1, :: native.shape[2] // 32 + 1].astype(np.float32)

    def compute_air_and_tissue_fraction(offset: int) -> FloatArray:
        values = sample - offset
        is_air = (values > AIR_RANGE_HU[0]) & (values < AIR_RANGE_HU[1])
        return np.asarray((is_air | (np.abs(values) < TISSUE_RANGE_HU[1])).mean(axis=(1, 2)))

    fractions = np.stack([compute_air_and_tissue_fraction(offset) for offset in offsets])
    # For each slice, the first offset within MIN_FIT_IMPROVEMENT of the best fit.
    best_indices = (fractions >= fractions.max(axis=0) - MIN_FIT_IMPROVEMENT).argmax(axis=0)
    modal_index = np.bincount(best_indices).argmax()
    outliers = np.flatnonzero(
        (fractions.max(axis=0) > MIN_AIR_AND_TISSUE_FRACTION)
        & (fractions[modal_index] < fractions.max(axis=0) - MIN_FIT_IMPROVEMENT)
    )
    if not len(outliers):
        return native, ()
    aligned = native if native.dtype.kind in "fi" else native.astype(np.int32)
    for index in outliers:
        aligned[index] = (aligned[index].astype(np.float32) + offsets[modal_index] - offsets[best_indices[index]]).clip(
            min=-32768
        )
    message = f"The values of {pluralize(len(outliers), 'slice')} were off by a constant, and were corrected."
    return aligned, (Flag(FlagCode.HU_CORRECTED, message),)


def _has_air_at_zero(unpadded: FloatArray) -> bool:
    """Whether the offset is 1000 instead of 1024, which would put the air around the patient at about 24."""
    darkest = unpadded[unpadded < 50]
    return bool(darkest.size > unpadded.size / 10 and np.median(darkest) < 10)


def _check_air_level(values: FloatArray) -> tuple[Flag, ...]:
    darkest = float(np.percentile(values[values > AIR_RANGE_HU[0]], 0.2))
    if darkest < MAX_DARKEST_AIR_HU:
        return ()
    message = f"Nothing is darker than {darkest:.0f} HU, where air has −1000. The values are shifted or clipped."
    return (Flag(FlagCode.IMPLAUSIBLE_VALUES, message),)


def _build_correction_flag(offset: int) -> Flag:
    message = f"Air and soft tissue lay {abs(offset)} HU too {'high' if offset > 0 else 'low'}, and were corrected."
    return Flag(FlagCode.HU_CORRECTED, message)


def _find_padding_value(native: Volume) -> float | None:
    """Return the value outside the field of view, if at least three corners of the middle slice have it."""
    values, counts = np.unique(native[len(native) // 2][[0, 0, -1, -1], [0, -1, 0, -1]], return_counts=True)
    return float(values[counts.argmax()]) if counts.max() >= 3 else None


def _is_plausible_hu(values: FloatArray, unpadded: FloatArray, max_bone_fraction: float) -> bool:
    """Whether most values are air or soft tissue, as in CT. The histogram of a radiograph is spread out.

    `unpadded` is `values` without the padding outside the field of view.
    """

    def compute_fraction(pixels: FloatArray, low: float, high: float) -> float:
        return float(((pixels > low) & (pixels < high)).mean())

    # The minimum is excluded, because it may be padding that does not reach the corners.
    implausible_fraction = compute_fraction(unpadded, unpadded.min(), MIN_PLAUSIBLE_HU)
    air_fraction, tissue_fraction = (
        compute_fraction(unpadded, -np.inf, AIR_RANGE_HU[1]),
        compute_fraction(unpadded, *TISSUE_RANGE_HU),
    )
    return bool(
        compute_fraction(values, *AIR_RANGE_HU) > MIN_AIR_FRACTION
        and tissue_fraction > MIN_TISSUE_FRACTION
        and air_fraction + tissue_fraction > MIN_AIR_AND_TISSUE_FRACTION
        and implausible_fraction < MAX_IMPLAUSIBLE_FRACTION
        and np.count_nonzero(unpadded > MIN_BONE_HU) < max_bone_fraction * values.size
    )


def _convert_to_hu(native: Volume, offset: int) -> Volume:
    if native.dtype == np.int16 and offset == 0:
        return native
    # Converting 16-bit values in place halves the peak memory.
    hu = native.view(np.int16) if native.itemsize == 2 and native.flags.writeable else np.empty(native.shape, np.int16)
    for index, pixels in enumerate(native):
        hu[index] = np.rint(pixels.astype(np.float32) - offset).clip(-32768, 32767)
    return hu


def _replace_padding_with_air(hu: Volume) -> None:
    """Set the constant regions that touch a corner to air, in place. Bright padding would be segmented as body."""
    middle_slice, padding = hu[len(hu) // 2], _find_padding_value(hu)
    components = np.asarray(cv2.connectedComponents((middle_slice == padding).astype(np.uint8), connectivity=4)[1])
    padding_mask = np.isin(components, components[[0, 0, -1, -1], [0, -1, 0, -1]]) & (middle_slice == padding)
    for pixels in hu:
        pixels[padding_mask & (pixels == padding)] = PADDING_HU
