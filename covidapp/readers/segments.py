"""Combining the named segments of a segmentation into one label map."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from covidapp.core.arrays import LabelMap, Mask
from covidapp.core.labels import LESIONS, LOBES, LUNGS, Lesion, Lobe, Lung
from covidapp.errors import ScanError
from covidapp.readers.segment_names import OTHER_ANATOMY, SegmentMeaning, interpret_segment_name, is_default_name

# In a map of lungs or lobes: lung that belongs to no named side or lobe.
UNASSIGNED_LUNG = max(Lobe) + 1


class Segment(NamedTuple):
    """`number` identifies it in messages, and is its label if its name gives none. `read_mask` decodes its voxels."""

    name: str
    number: int
    read_mask: Callable[[], Mask]


def combine_segments(
    segments: Sequence[Segment], shape: tuple[int, ...], map_name: str | None
) -> tuple[LabelMap, str | None]:
    """Select the segments of one label map by their names.

    Parameters
    ----------
    segments, shape
        All segments of a file, and the shape of their masks.
    map_name
        The requested label map. None takes the only one that the names mention. Lobes can stand for the lungs.

    Returns
    -------
    The labels, and the label map whose values they are. That is None if the names are unknown, and the labels are the
    segments' numbers.

    Raises
    ------
    ScanError
        If no segment is of that map, or a segment with an unknown name makes the selection ambiguous.
    """
    meanings = [interpret_segment_name(segment.name) for segment in segments]
    named_maps = {meaning.map_name for meaning in meanings if meaning.map_name not in (None, OTHER_ANATOMY)}
    unknown_segments = [segment for segment, meaning in zip(segments, meanings, strict=True) if not meaning.map_name]
    if map_name is None and len(named_maps) > 1:
        raise ScanError("Its segments are of several label maps, such as lungs and lesions. State which one to use.")
    map_name = map_name or next(iter(named_maps), None)
    source_map = LOBES if map_name == LUNGS and named_maps & {LUNGS, LOBES} == {LOBES} else map_name
    if source_map not in named_maps:
        if not unknown_segments or (named_maps and not all(is_default_name(item.name) for item in unknown_segments)):
            raise ScanError(f"None of its segments is named as {map_name or 'lungs or lesions'}.")
        return _combine_unnamed_segments(unknown_segments, shape), None
    for segment in unknown_segments:
        # A multi-organ file names many structures that are no lung, but any unknown name may be a type of lesion.
        if (source_map == LESIONS or is_default_name(segment.name)) and segment.read_mask().any():
            raise ScanError(
                f"The name of segment {segment.number} does not tell whether it belongs to the {map_name}. Rename it "
                "to lungs, lesion, ground glass or consolidation, or delete it."
            )
    labels = np.zeros(shape, np.uint8)
    values = [_get_label_value(meaning, source_map) for meaning in meanings]
    # Where segments overlap, a specific label replaces a general one, and consolidation replaces ground glass.
    general_value = Lesion.OPACITY if source_map == LESIONS else UNASSIGNED_LUNG
    for value, segment in sorted(
        zip(values, segments, strict=True), key=lambda item: (item[0] != general_value, item[0])
    ):
        if value:
            labels[segment.read_mask()] = value
    if source_map == LUNGS and not set(values) & set(Lung):
        labels = (labels > 0).view(np.uint8)
    return labels, source_map


def _get_label_value(meaning: SegmentMeaning, map_name: str | None) -> int:
    """Lesions count as lung, since an editor that forbids overlaps cuts them out of the lungs."""
    if meaning.map_name == map_name:
        return meaning.label or UNASSIGNED_LUNG
    return UNASSIGNED_LUNG if meaning.map_name == LESIONS and map_name in (LUNGS, LOBES) else 0


def _combine_unnamed_segments(segments: Sequence[Segment], shape: tuple[int, ...]) -> LabelMap:
    labels = np.zeros(shape, np.uint8)
    for segment in segments:
        if labels[mask := segment.read_mask()].any():
            raise ScanError(
                "Its segments overlap, and their names do not tell them apart. Name them lungs, lesion, ground glass "
                "or consolidation."
            )
        labels[mask] = min(segment.number, 255)
    return labels
