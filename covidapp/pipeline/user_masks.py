"""Reading user-supplied masks, and converting their values to the product's labels."""

from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np

from covidapp.core.areas import compute_lesion_fraction
from covidapp.core.arrays import LabelMap, MaskLike
from covidapp.core.labels import FINDING_MAPS, LESIONS, LOBES, LUNGS, LabelMaps, LabelSets, Lesion, Lobe, Lung, Modality
from covidapp.core.resample import get_image_size
from covidapp.core.scan import Scan
from covidapp.errors import ScanError
from covidapp.pipeline.laterality import split_left_right
from covidapp.pipeline.prepare import PreparedScan, WorkingImages, rotate_masks
from covidapp.pipeline.user_lobes import compute_lobe_iou
from covidapp.readers.mask import merge_lobes, read_aligned_mask

# Recorded instead of a segmenter's name.
USER_SEGMENTER_NAME = "own"
USER_MASK_DESCRIPTION = "the user's own mask"
TYPED_LESIONS = (Lesion.GROUND_GLASS, Lesion.CONSOLIDATION)
# Two labels are taken as right and left if this fraction of their pixels lies on those sides.
MIN_LATERALITY_AGREEMENT = 0.9
# A label of a lung mask is another organ if it has this fraction of the mask, with at most this overlap with lung.
MIN_ORGAN_FRACTION, MAX_ORGAN_OVERLAP = 0.02, 0.1
# The maps that a user can supply, as options and messages name them.
MASK_TITLES = {LUNGS: "lung", LESIONS: "lesion", LOBES: "lobe"}


class UserMasks(NamedTuple):
    """The user's masks by label map name, aligned with a scan. Only the lobes are sure to have the product's values.

    Attributes
    ----------
    named_maps
        The maps whose values are the product's, because their segments have names.
    is_orientation_assumed
        Whether a mask or the scan has no orientation, so that they were aligned by their storage order.
    """

    label_maps: LabelMaps
    named_maps: frozenset[str] = frozenset()
    is_orientation_assumed: bool = False

    def to_canonical(self, prepared: PreparedScan) -> "UserMasks":
        return self._replace(label_maps=rotate_masks(self.label_maps, -prepared.orientation.rotation_count))


class UserMaskAgreement(NamedTuple):
    """How the user's masks compare with the predicted masks that they replaced.

    Attributes
    ----------
    map_names
        The label maps that the user supplied, except those that equal the predicted ones.
    lung_iou
        The IoU of the user's lungs and the predicted lungs; 1 if the user supplied none.
    outside_fraction
        The fraction of the user's lesion pixels outside the lungs.
    predicted_involvement_pct
        The predicted lesions, as a percentage of the predicted lungs.
    is_orientation_assumed
        As in `UserMasks`.
    lobe_iou
        The IoU of the user's lobes and the lungs; 1 if the user supplied none.
    """

    map_names: Sequence[str]
    lung_iou: float
    outside_fraction: float
    predicted_involvement_pct: float
    is_orientation_assumed: bool = False
    lobe_iou: float = 1.0


def read_user_masks(scan: Scan, sources: Mapping[str, object]) -> UserMasks:
    """Read the user's masks and align them with a scan. A volume's lung mask that consists of lobes gives those too.

    Parameters
    ----------
    scan
        The scan, as read.
    sources
        For any of the keys of `MASK_TITLES`: a path, an array, an image or None.

    Raises
    ------
    ScanError
        If a mask cannot be read or aligned, the lungs or the lobes are empty, or a single image is given lobes.
    """
    masks, named_maps, is_orientation_assumed = {}, set(), False
    for name, title in MASK_TITLES.items():
        if sources.get(name) is None:
            continue
        if name == LOBES and not scan.is_volume:
            raise ScanError("A lobe mask needs a CT study, and this is one image.")
        try:
            masks[name], known_map, is_assumed = read_aligned_mask(scan, sources[name], name)
        except ScanError as error:
            raise ScanError(f"The {title} mask cannot be used. {error}") from error
        if name != LESIONS and not masks[name].any():
            raise ScanError(f"The {title} mask is empty.")
        if (name, known_map) == (LUNGS, LOBES):
            lobes, masks[LUNGS] = masks[LUNGS], merge_lobes(masks[LUNGS])
            if scan.is_volume:
                masks[LOBES] = lobes * (lobes <= max(Lobe))
        named_maps |= {name} if known_map else set()
        is_orientation_assumed |= is_assumed
    return UserMasks(masks, frozenset(named_maps), is_orientation_assumed)


def merge_user_masks(
    user_masks: UserMasks, predicted_masks: LabelMaps, label_sets: LabelSets, scan: Scan, prepared: PreparedScan
) -> tuple[dict[str, LabelMap], LabelSets, UserMaskAgreement | None]:
    """Replace predicted masks with the user's.

    User lungs clip all lesions. Predicted lungs are extended to contain user lesions.

    Parameters
    ----------
    user_masks, predicted_masks
        Aligned with `scan`.
    label_sets
        The labels of `predicted_masks`.
    scan, prepared
        The canonical scan, and the models' input for it.

    Returns
    -------
    The merged masks, their labels, and the agreement between the user's masks and the predicted ones. That is None if
    they are equal.

    Raises
    ------
    ScanError
        If the lung mask has a label for another organ.
    """
    user_maps, masks, label_sets = user_masks.label_maps, dict(predicted_masks), dict(label_sets)
    lung_iou, outside_fraction, lobe_iou = 1.0, 0.0, 1.0
    if LUNGS in user_maps:
        if LUNGS not in user_masks.named_maps:
            _reject_other_organs(user_maps[LUNGS], predicted_masks[LUNGS])
        masks[LUNGS] = _assign_laterality(user_maps[LUNGS], scan, prepared)
        intersection = np.count_nonzero(np.logical_and(masks[LUNGS], predicted_masks[LUNGS]))
        lung_iou = float(intersection / np.count_nonzero(masks[LUNGS] | predicted_masks[LUNGS]))
    if (lesions := user_maps.get(LESIONS)) is not None and not np.array_equal(lesions, predicted_masks[LESIONS]):
        outside_fraction = float(np.count_nonzero(lesions[masks[LUNGS] == 0]) / (np.count_nonzero(lesions) or 1))
        masks[LESIONS], label_sets[LESIONS] = infer_lesion_types(
            lesions, prepared.modality, predicted_masks[LESIONS], has_named_types=LESIONS in user_masks.named_maps
        )
        if LUNGS not in user_maps:
            extended_lungs = _assign_laterality((masks[LUNGS] > 0) | (lesions > 0), scan, prepared)
            masks[LUNGS] = np.where(masks[LUNGS] > 0, masks[LUNGS], extended_lungs)
    if LOBES in user_maps:
        masks[LOBES], lobe_iou = user_maps[LOBES], compute_lobe_iou(user_maps[LOBES], masks[LUNGS])
    masks[LESIONS] = masks[LESIONS] * (masks[LUNGS] > 0)
    for name in FINDING_MAPS.keys() & masks.keys():
        masks[name] = masks[name] * (masks[LUNGS] == 0)
    changed_names = tuple(
        name
        for name in MASK_TITLES
        if name in user_maps and not (name in predicted_masks and np.array_equal(masks[name], predicted_masks[name]))
    )
    predicted_pct = 100 * compute_lesion_fraction(predicted_masks)
    agreement = UserMaskAgreement(
        changed_names, lung_iou, outside_fraction, predicted_pct, user_masks.is_orientation_assumed, lobe_iou
    )
    return masks, label_sets, agreement if changed_names else None


def infer_lesion_types(
    mask: LabelMap, modality: Modality, predicted_lesions: LabelMap | None = None, *, has_named_types: bool = False
) -> tuple[LabelMap, tuple[Lesion, ...]]:
    """Interpret the values of a lesion mask.

    Parameters
    ----------
    mask, modality
        On CT, the values 1 and 2 are ground glass and consolidation. Any other mask is untyped.
    predicted_lesions
        A mask that contains only 1 is usually binary. It is typed only if this contains only ground glass too.
    has_named_types
        Whether the values are known to be `Lesion` values.

    Returns
    -------
    The mask as `Lesion` values, and the labels that it can contain.
    """
    values = set(np.flatnonzero(np.bincount(mask[mask > 0])).tolist())
    is_typed = modality is Modality.CT and values <= set(TYPED_LESIONS)
    if has_named_types:
        is_typed = modality is Modality.CT and values != {Lesion.OPACITY}
    elif values == {Lesion.GROUND_GLASS}:
        is_typed = is_typed and predicted_lesions is not None and predicted_lesions.max() == Lesion.GROUND_GLASS
    return (mask, TYPED_LESIONS) if is_typed else ((mask > 0) * np.uint8(Lesion.OPACITY), (Lesion.OPACITY,))


def _reject_other_organs(mask: LabelMap, predicted_lungs: LabelMap) -> None:
    """With one or two labels, a mask that misses the predicted lungs is flagged instead, since those may be wrong."""
    counts, inside_counts = (
        np.bincount(mask[selection > 0], minlength=256)[1:] for selection in (mask, predicted_lungs)
    )
    is_organ = (counts >= MIN_ORGAN_FRACTION * counts.sum()) & (inside_counts <= MAX_ORGAN_OVERLAP * counts)
    if np.count_nonzero(counts) > len(Lung) and is_organ.any():
        raise ScanError(
            f"The lung mask cannot be used. Its label {is_organ.argmax() + 1} lies outside the lungs, so it may be "
            "another organ. Keep only the lungs' labels."
        )


def _assign_laterality(mask: MaskLike, scan: Scan, prepared: PreparedScan) -> LabelMap:
    """Convert `mask` to `Lung` values by position, since tools differ in which lung is 1.

    If `mask` has one label for each lung, its boundary between them is kept.
    """
    foreground = mask > 0
    sides = split_left_right(foreground, WorkingImages(scan, prepared.orientation, get_image_size(mask), {}))
    user_labels, side_labels = mask[foreground], sides[foreground]
    unique_labels = np.unique(user_labels)
    if len(unique_labels) == len(Lung):
        for order in permutations(Lung):
            lookup_table = np.zeros(256, np.uint8)
            lookup_table[unique_labels] = order
            if np.mean(lookup_table[user_labels] == side_labels) > MIN_LATERALITY_AGREEMENT:
                return np.asarray(lookup_table[mask])
    return sides
