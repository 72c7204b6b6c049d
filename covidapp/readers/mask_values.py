"""Converting the values of a mask without segment names to labels: integers, probabilities or one-hot channels."""

import numpy as np

from covidapp.core.arrays import LabelMap, Volume
from covidapp.core.scan import subsample_voxels
from covidapp.errors import ScanError

MAX_LABELS, INTEGER_TOLERANCE = 16, 0.05
PROBABILITY_THRESHOLD = 0.5
# Cubic interpolation of a binary mask leaves values this far outside 0..1.
MAX_OVERSHOOT = 0.45
# CT has air at -1000 HU, and logits stay far above this.
MAX_AIR_VALUE = -500
# In a scan, at least this fraction of the pixels is above the background and differs from its neighbour.
MIN_TEXTURED_FRACTION, BACKGROUND_FRACTION = 0.25, 0.1
# In a JPEG of a binary mask, the foreground's median is at least this fraction of the maximum.
MIN_PLATEAU_FRACTION = 0.75

SCAN_MESSAGE = "It is a scan, and not a mask."
AMBIGUOUS_VALUES_MESSAGE = (
    "Its values are neither labels nor probabilities from 0 to 1. If its labels were resampled, resample them with "
    "nearest-neighbour interpolation; if it holds logits or percentages, convert them to probabilities."
)


def convert_to_labels(channels: Volume, *, is_raster: bool) -> LabelMap:
    """Convert `channels`, of shape (channels, slices, rows, columns), to labels.

    Parameters
    ----------
    is_raster
        Whether it is from an image format, whose many values may be JPEG artefacts.

    Raises
    ------
    ScanError
        If it is a scan, or its values or channels are ambiguous.
    """
    if channels.dtype.kind == "f":
        channels = np.nan_to_num(channels, posinf=0, neginf=0)
    if all(np.array_equal(channel, channels[0]) for channel in channels[1:]):
        return _convert_values(channels[0], is_raster=is_raster)
    return _convert_channels(channels)


def _convert_values(values: Volume, *, is_raster: bool) -> LabelMap:
    low, high = float(values.min()), float(values.max())
    if low >= -MAX_OVERSHOOT and high <= 1 + MAX_OVERSHOOT:
        return (values >= PROBABILITY_THRESHOLD).view(np.uint8)
    if _is_scan(values, low, high):
        raise ScanError(SCAN_MESSAGE)
    unique_values = np.unique(values[values != 0]).astype(float)
    is_8_bit = 250 <= high <= 255 and low >= 0
    if len(unique_values) > MAX_LABELS and (is_raster or is_8_bit):
        return (values > _select_threshold(values, high)).view(np.uint8)
    # nibabel's scaling on save leaves labels slightly off integers.
    if (np.abs(unique_values - unique_values.round()) >= INTEGER_TOLERANCE).any():
        raise ScanError(AMBIGUOUS_VALUES_MESSAGE)
    foreground, label_count = values > 0.5, np.count_nonzero(np.unique(unique_values.round()) > 0)
    if label_count > MAX_LABELS and _is_graded(values):
        raise ScanError(AMBIGUOUS_VALUES_MESSAGE)
    # A white-on-black mask of any bit depth is label 1, and so are more instances than 8 bits can number.
    if label_count > 255 or (label_count == 1 and high >= 255):
        return foreground.view(np.uint8)
    labels = np.zeros(values.shape, np.uint8)
    labels[foreground] = np.rint(values[foreground].astype(np.float32)).clip(max=255)
    return labels


def _is_scan(values: Volume, low: float, high: float) -> bool:
    sample = subsample_voxels(values)
    if len(np.unique(sample)) <= MAX_LABELS:
        return False
    is_textured = (sample[..., 1:] != sample[..., :-1]) & (sample[..., 1:] > BACKGROUND_FRACTION * high)
    return low < MAX_AIR_VALUE or float(is_textured.mean()) > MIN_TEXTURED_FRACTION


def _is_graded(values: Volume) -> bool:
    """Whether most foreground pixels differ from their neighbour, which those of a label map do not."""
    current, previous = values[..., 1:], values[..., :-1]
    return bool(np.count_nonzero((current != previous) & (current > 0)) > np.count_nonzero(current) / 2)


def _select_threshold(values: Volume, high: float) -> float:
    """Return half the level of a compressed binary mask, or else half the range of quantised probabilities."""
    has_plateau = np.median(values[values > high / 2]) >= MIN_PLATEAU_FRACTION * high
    return high / 2 if has_plateau else PROBABILITY_THRESHOLD * (255 if high <= 255 else 65535)


def _convert_channels(channels: Volume) -> LabelMap:
    """Each channel is a class. The first is the background if the channels sum to 1 everywhere."""
    high = float(channels.max())
    if channels.min() < 0 or not (high <= 1 + INTEGER_TOLERANCE or high == 255):
        raise ScanError("It has several channels, which are neither one-hot labels nor probabilities from 0 to 1.")
    scale = 255 if high == 255 else 1
    has_background = np.allclose(sum(subsample_voxels(channel) / scale for channel in channels), 1, atol=0.02)
    if has_background and np.argmax([channel[:, 0].mean() for channel in channels]) != 0:
        raise ScanError("Its channels are one-hot, but the first is not the background. Save it as one label map.")
    labels = np.zeros(channels.shape[1:], np.uint8)
    for index in range(len(labels)):
        probabilities = channels[int(has_background) :, index] / np.float32(scale)
        if np.count_nonzero(probabilities > PROBABILITY_THRESHOLD, axis=0).max() > 1:
            raise ScanError("Its channels overlap, and have no names to tell them apart. Save each in its own file.")
        foreground = probabilities.sum(axis=0) if has_background else probabilities.max(axis=0)
        labels[index] = (probabilities.argmax(axis=0) + 1) * (foreground >= PROBABILITY_THRESHOLD)
    return labels
