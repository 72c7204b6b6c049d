"""Separation of the acquisitions within one series, so that slices of two breath-holds are not interleaved."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from covidapp.core.arrays import FloatArray
from covidapp.readers.dicom.header import Frame

MIN_ACQUISITION_SLICES = 5
# A longer interval between slices starts a new acquisition.
MAX_PAUSE_SECONDS = 15
# Both are in units of the slice step.
COLLINEARITY_TOLERANCE, GAP_RATIO_THRESHOLD = 0.1, 1.6
# A segment that overlaps the retained ones by more than this fraction is a repeat; otherwise it extends them.
MAX_OVERLAP_FRACTION = 0.5

FrameGroup = list[Frame]


def split_acquisitions(frames: Sequence[Frame]) -> list[FrameGroup]:
    """Split positioned frames by stack id, acquisition number, time and instance number, in that order.

    A criterion is ignored if it puts most frames in groups of fewer than `MIN_ACQUISITION_SLICES`.
    """
    groups = [list(frames)]
    for split in (_split_by_stack_id, _split_by_acquisition_number, _split_by_time, _split_by_instance_number):
        refined_groups = []
        for group in groups:
            subgroups = split(group)
            grouped_count = sum(len(subgroup) for subgroup in subgroups if len(subgroup) >= MIN_ACQUISITION_SLICES)
            refined_groups += subgroups if grouped_count >= len(group) / 2 else [group]
        groups = refined_groups
    return groups


def remove_repeated_acquisitions(frames: Sequence[Frame]) -> FrameGroup:
    """Keep the acquisition with the longest coverage, and the segments of others that extend it or fill its gaps."""

    def compute_coverage_mm(segments: list[FrameGroup]) -> int:
        return round(sum(segment[-1].position_mm - segment[0].position_mm for segment in segments))

    retained: FrameGroup = []
    covered_ranges: list[tuple[float, float]] = []
    for segments in sorted(
        map(_split_contiguous_segments, split_acquisitions(frames)), key=compute_coverage_mm, reverse=True
    ):
        previous_ranges = covered_ranges.copy()
        for segment in segments:
            new_frames = [
                frame for frame in segment if not any(low <= frame.position_mm <= high for low, high in previous_ranges)
            ]
            if len(new_frames) >= (1 - MAX_OVERLAP_FRACTION) * len(segment):
                retained += new_frames
                covered_ranges.append((segment[0].position_mm, segment[-1].position_mm))
    return retained


def _split_contiguous_segments(frames: FrameGroup) -> list[FrameGroup]:
    """Sort an acquisition by position and split it at gaps. With too few slices, each position is a segment."""
    positions_mm = np.array([frame.position_mm for frame in frames])
    steps = np.diff(np.unique(positions_mm.round(1)))
    max_gap = GAP_RATIO_THRESHOLD * float(np.median(steps)) if len(steps) + 1 >= MIN_ACQUISITION_SLICES else 0
    return _split_at_gaps(frames, positions_mm, max_gap)


def _split_by_stack_id(frames: FrameGroup) -> list[FrameGroup]:
    return _group_frames(frames, lambda frame: frame.header.stack_ids[frame.number])


def _split_by_acquisition_number(frames: FrameGroup) -> list[FrameGroup]:
    return _group_frames(
        sorted(frames, key=lambda frame: frame.header.order), lambda frame: frame.header.order.acquisition
    )


def _split_by_time(frames: FrameGroup) -> list[FrameGroup]:
    return _split_at_gaps(frames, np.array([frame.header.acquisition_seconds for frame in frames]), MAX_PAUSE_SECONDS)


def _split_by_instance_number(frames: FrameGroup) -> list[FrameGroup]:
    """Split by the linear relation of position to instance number, unless an anonymiser shuffled the numbers."""
    if any(frame.header.frame_count > 1 for frame in frames):
        return [frames]
    numbers = np.array([frame.header.order.instance for frame in frames])
    positions_mm = np.array([frame.position_mm for frame in frames])
    if not (step := _compute_modal_step(numbers, positions_mm)):
        return [frames]
    collinear_groups = _split_at_gaps(frames, (positions_mm - step * numbers) / abs(step), COLLINEARITY_TOLERANCE)
    largest_group_numbers = [frame.header.order.instance for frame in max(collinear_groups, key=len)]
    if np.ptp(largest_group_numbers) > 1.5 * len(largest_group_numbers):
        return [frames]
    return sorted(collinear_groups, key=lambda group: min(frame.header.order.instance for frame in group))


def _compute_modal_step(numbers: FloatArray, positions_mm: FloatArray) -> float:
    """Return the most common change in position between consecutive instance numbers, or 0 if there is none."""
    positions_by_number = defaultdict(list)
    for number, position_mm in zip(numbers, positions_mm, strict=True):
        positions_by_number[number].append(position_mm)
    # At most 4 positions per number, to avoid quadratic time if many files share one.
    steps = np.array(
        [
            next_position_mm - position_mm
            for number, positions in positions_by_number.items()
            for position_mm in positions[:4]
            for next_position_mm in positions_by_number.get(number + 1, [])[:4]
        ]
    )
    if not len(steps):
        return 0.0
    values, counts = np.unique(steps.round(1), return_counts=True)
    return float(steps[np.abs(steps - values[counts.argmax()]) < 0.11].mean())


def _group_frames(frames: FrameGroup, key: Callable[[Frame], Hashable]) -> list[FrameGroup]:
    groups = defaultdict(list)
    for frame in frames:
        groups[key(frame)].append(frame)
    return list(groups.values())


def _split_at_gaps(frames: FrameGroup, values: FloatArray, max_gap: float) -> list[FrameGroup]:
    """Sort `frames` by `values`, and split where consecutive values differ by more than `max_gap`."""
    order = values.argsort(kind="stable")
    return [
        [frames[index] for index in indices]
        for indices in np.split(order, 1 + np.flatnonzero(np.diff(values[order]) > max_gap))
    ]
