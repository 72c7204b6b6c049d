"""The per-slice counts behind all measurements. After an edit, only the changed slices are counted again."""

from dataclasses import dataclass

import numpy as np

from covidapp.core.areas import compute_slice_areas
from covidapp.core.arrays import FloatArray, Volume
from covidapp.core.box import Box
from covidapp.core.labels import FINDING_MAPS, LESIONS, LUNGS, REGION_MAPS, Label, LabelMaps, LabelSets, Lung
from covidapp.measure.regions import VoxelCounts, count_region_voxels


@dataclass(frozen=True, eq=False)
class MaskCounts:
    """The counts of one set of label maps.

    Attributes
    ----------
    masks
        The maps that were counted.
    lung_box
        The bounding box of the lungs.
    regions
        The counts of the lungs and of each map in `REGION_MAPS`, by map name and label.
    finding_areas
        The pixel count in each slice of each map in `FINDING_MAPS`.
    """

    masks: LabelMaps
    lung_box: Box
    regions: dict[str, dict[Label, VoxelCounts]]
    finding_areas: dict[str, FloatArray]


def count_masks(
    masks: LabelMaps, labels: LabelSets, hu: Volume | None, previous: MaskCounts | None = None
) -> MaskCounts:
    """Count the pixels of every region in every slice.

    Parameters
    ----------
    masks, labels
        Label maps of one shape, including `lungs` and `lesions`, and the possible values of each.
    hu
        The scan in HU, or None if it has none.
    previous
        The counts of other masks of the same scan, which are reused for the slices that are equal. A map that is the
        same object is taken to be unchanged.
    """
    slice_count = len(masks[LUNGS])
    previous = previous if previous and previous.masks.keys() == masks.keys() else None
    changed = {name: _find_changed_slices(name, masks, previous) for name in masks}
    box = previous.lung_box if previous and not changed[LUNGS] else Box.from_mask(masks[LUNGS])
    if previous and box != previous.lung_box:
        # Regions are counted within the box, so it affects every slice.
        return count_masks(masks, labels, hu)
    regions: dict[str, dict[Label, VoxelCounts]] = {}
    for name in (LUNGS, *(name for name in REGION_MAPS if name in masks)):
        indices = sorted({*changed[name], *changed[LESIONS]})
        regions[name] = {
            label: previous.regions[name][label].clear_slices(indices)
            if previous
            else VoxelCounts.create_empty(slice_count)
            for label in (tuple(Lung) if name == LUNGS else labels[name])
        }
        cropped_hu = None if hu is None else box.crop(hu)
        count_region_voxels(box.crop(masks[name]), box.crop(masks[LESIONS]), cropped_hu, regions[name], indices)
    finding_areas = {
        name: previous.finding_areas[name] if previous and not changed[name] else compute_slice_areas(masks[name])
        for name in FINDING_MAPS
        if name in masks
    }
    return MaskCounts(masks, box, regions, finding_areas)


def _find_changed_slices(name: str, masks: LabelMaps, previous: MaskCounts | None) -> list[int]:
    mask, indices = masks[name], range(len(masks[name]))
    if previous is None:
        return list(indices)
    if mask is previous.masks[name]:
        return []
    return [index for index in indices if not np.array_equal(mask[index], previous.masks[name][index])]
