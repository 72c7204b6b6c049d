"""A user's edits of one set of masks, with their undo history."""

from collections import deque
from typing import NamedTuple

import numpy as np
from isal import isal_zlib

from covidapp.core.labels import LabelMaps

MAX_UNDO_STEPS = 500

# The label maps of one slice that differ from the models', by name.
CompressedMasks = dict[str, bytes]
# By slice index.
Edits = dict[int, CompressedMasks]


class EditStep(NamedTuple):
    slice_index: int
    before: CompressedMasks
    after: CompressedMasks


class Corrections:
    """`edits` is replaced and never modified, so a reference to it, such as `saved_edits`, is a snapshot."""

    def __init__(self) -> None:
        self.edits: Edits = {}
        self.saved_edits: Edits = {}
        # Reverting corrections that are in a results directory is a change to save too.
        self._has_stored_edits = False
        self.undo_stack: deque[EditStep] = deque(maxlen=MAX_UNDO_STEPS)
        self.redo_stack: list[EditStep] = []

    @property
    def has_unsaved_edits(self) -> bool:
        return self.edits != self.saved_edits and (bool(self.edits) or self._has_stored_edits)

    def load_saved_masks(self, masks: LabelMaps, original_masks: LabelMaps) -> None:
        """Start from the volumes `masks`, which were corrected and saved earlier."""
        for index in range(len(next(iter(masks.values())))):
            maps = {name: mask[index] for name, mask in masks.items()}
            if changed_maps := _compress_changed_maps(index, maps, original_masks):
                self.edits = self.saved_edits = self.edits | {index: changed_maps}
                self._has_stored_edits = True

    def set_slice(self, index: int, maps: LabelMaps, original_masks: LabelMaps) -> bool:
        """Set the 2D `maps` of slice `index`; omitted maps revert to `original_masks`. Return whether any changed."""
        step = EditStep(index, self.edits.get(index, {}), _compress_changed_maps(index, maps, original_masks))
        if step.before == step.after:
            return False
        self.undo_stack.append(step)
        self.redo_stack.clear()
        self._replace_slice(index, step.after)
        return True

    def undo(self) -> int | None:
        """Revert the last step, and return its slice index; or None if there is none."""
        if not self.undo_stack:
            return None
        self.redo_stack.append(step := self.undo_stack.pop())
        self._replace_slice(step.slice_index, step.before)
        return step.slice_index

    def redo(self) -> int | None:
        """Repeat the last reverted step, and return its slice index; or None if there is none."""
        if not self.redo_stack:
            return None
        self.undo_stack.append(step := self.redo_stack.pop())
        self._replace_slice(step.slice_index, step.after)
        return step.slice_index

    def _replace_slice(self, index: int, maps: CompressedMasks) -> None:
        self.edits = {key: masks for key, masks in (self.edits | {index: maps}).items() if masks}


def _compress_changed_maps(index: int, maps: LabelMaps, original_masks: LabelMaps) -> CompressedMasks:
    """Compress those of the 2D `maps` that differ from slice `index` of `original_masks`."""
    return {
        name: isal_zlib.compress(mask.astype(np.uint8).tobytes())
        for name, mask in maps.items()
        if not np.array_equal(mask, original_masks[name][index])
    }


def apply_edits(edits: Edits, original_masks: LabelMaps) -> LabelMaps:
    """Return edited copies of those of `original_masks` that `edits` change."""
    masks = {name: original_masks[name].copy() for name in {name for maps in edits.values() for name in maps}}
    for index, maps in edits.items():
        for name, compressed in maps.items():
            masks[name][index] = np.frombuffer(isal_zlib.decompress(compressed), np.uint8).reshape(
                masks[name].shape[1:]
            )
    return masks
