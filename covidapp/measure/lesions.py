"""Individual lesions: the connected components of the lesion mask."""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

import numpy as np

from covidapp.core.areas import compute_slice_areas
from covidapp.core.arrays import FloatArray, IntArray, LabelMap, MaskLike, Volume
from covidapp.core.box import Box
from covidapp.core.labels import LESIONS, LOBES, LUNGS, Label, LabelMaps, Lesion, Lobe, Lung
from covidapp.core.morphology import label_foreground_voxels
from covidapp.core.sampling import subsample_evenly
from covidapp.measure.regions import VoxelMetadata, compute_percent

# Minimum lesion volume, as a fraction of the total lung volume.
MIN_LESION_FRACTION = 2e-4
MAX_LISTED_LESIONS = 20
# Above this size, components are labelled on every second row and column, to bound memory.
MAX_COUNTED_VOXELS = 8_000_000
MAX_SAMPLED_VOXELS = 20_000

# (slice, row, column) indices.
Voxel = tuple[int, int, int]
LabelT = TypeVar("LabelT", bound=Label)


@dataclass(frozen=True)
class LesionComponent:
    """One lesion. `pct` is its percentage of the total lung volume; `voxel` is inside it, near its centroid."""

    ml: float | None
    pct: float | None
    voxel: Voxel


@dataclass(frozen=True)
class LesionDescription:
    """One lesion. `side`, `lobe` and `type` are those of most of its voxels. `centroid` is (slice, row, column)."""

    ml: float | None
    pct: float | None
    side: Lung
    lobe: Lobe | None
    type: Lesion
    mean_hu: float | None
    centroid: tuple[float, ...]


class _Components(NamedTuple):
    """The lesion voxels of the lungs' bounding box, on every `stride`-th row and column.

    `flat_indices` (into `shape`), `ids` and `voxel_volumes` have an item for each voxel, and `volumes` one for each id.
    `ranked_ids` are the components of at least `MIN_LESION_FRACTION`, largest first.
    """

    stride: int
    shape: tuple[int, ...]
    flat_indices: IntArray
    ids: IntArray
    voxel_volumes: FloatArray
    volumes: FloatArray
    ranked_ids: IntArray


def find_lesion_components(
    lungs: LabelMap, lesions: LabelMap, box: Box, metadata: VoxelMetadata, total_lung_volume: float
) -> tuple[int, list[LesionComponent]]:
    """Count and measure the connected components of `lesions` inside `lungs`.

    Parameters
    ----------
    lungs, lesions
        Label volumes of one shape.
    box
        The bounding box of `lungs`.
    metadata
        The voxel sizes.
    total_lung_volume
        The volume of both lungs, in the units of `metadata.integrate_slices`.

    Returns
    -------
    The number of components of at least `MIN_LESION_FRACTION`, and up to `MAX_LISTED_LESIONS` of them, largest first.
    """
    if (components := _label_lesions(lungs, lesions, box, metadata, total_lung_volume)) is None:
        return 0, []
    largest = []
    for component_id in components.ranked_ids[:MAX_LISTED_LESIONS]:
        flat_indices, volume = components.flat_indices[components.ids == component_id], components.volumes[component_id]
        slice_index, row, column = _find_central_voxel(flat_indices, components.shape)
        voxel = slice_index, box.top + components.stride * row, box.left + components.stride * column
        largest.append(
            LesionComponent(metadata.to_ml(float(volume)), compute_percent(volume, total_lung_volume), voxel)
        )
    return len(components.ranked_ids), largest


def describe_lesions(masks: LabelMaps, pixels: Volume, metadata: VoxelMetadata) -> list[LesionDescription]:
    """Describe every lesion that `find_lesion_components` counts, largest first. `masks` are aligned with `pixels`."""
    box, total_lung_volume = Box.from_mask(masks[LUNGS]), metadata.integrate_slices(compute_slice_areas(masks[LUNGS]))
    if (components := _label_lesions(masks[LUNGS], masks[LESIONS], box, metadata, total_lung_volume)) is None:
        return []
    stride, shape, flat_indices, ids, voxel_volumes, volumes, ranked_ids = components
    slice_indices, rows, columns = np.unravel_index(flat_indices, shape)
    voxels = slice_indices, box.top + stride * rows, box.left + stride * columns

    def compute_means(values: Volume) -> FloatArray:
        return np.bincount(ids, voxel_volumes * values)[ranked_ids] / volumes[ranked_ids]

    def find_modal_labels(name: str, label_type: type[LabelT]) -> list[LabelT | None]:
        if name not in masks:
            return [None] * len(ranked_ids)
        value_count = max(label_type) + 1
        pair_ids = ids.astype(np.intp) * value_count + masks[name][voxels]
        label_volumes = np.bincount(pair_ids, voxel_volumes, len(volumes) * value_count).reshape(-1, value_count)
        return [label_type(value) if value else None for value in label_volumes[ranked_ids].argmax(axis=1)]

    sides, lobes = find_modal_labels(LUNGS, Lung), find_modal_labels(LOBES, Lobe)
    types, means_hu = find_modal_labels(LESIONS, Lesion), compute_means(pixels[voxels])
    centroids = np.column_stack([compute_means(coordinates) for coordinates in voxels])
    return [
        LesionDescription(
            metadata.to_ml(volume),
            compute_percent(volume, total_lung_volume),
            cast(Lung, sides[index]),
            lobes[index],
            cast(Lesion, types[index]),
            float(means_hu[index]) if metadata.has_hu else None,
            tuple(centroids[index].tolist()),
        )
        for index, volume in enumerate(volumes[ranked_ids].tolist())
    ]


def _label_lesions(
    lungs: LabelMap, lesions: LabelMap, box: Box, metadata: VoxelMetadata, total_lung_volume: float
) -> _Components | None:
    """Return None if there is no lesion voxel inside `lungs`."""
    lungs, lesions = box.crop(lungs), box.crop(lesions)
    stride = 2 if lungs.size > MAX_COUNTED_VOXELS else 1
    lesion_mask = np.zeros(lungs[:, ::stride, ::stride].shape, bool)
    # Slice by slice, no temporary volume is allocated.
    for lung_slice, lesion_slice, mask_slice in zip(lungs[:, ::stride], lesions[:, ::stride], lesion_mask, strict=True):
        mask_slice[:] = np.logical_and(lung_slice, lesion_slice)[:, ::stride]
    if not lesion_mask.any():
        return None
    flat_indices = np.flatnonzero(lesion_mask)
    ids = label_foreground_voxels(lesion_mask)
    voxel_volumes = np.repeat(metadata.slice_spacing * stride**2, compute_slice_areas(lesion_mask).astype(np.intp))
    volumes = np.asarray(np.bincount(ids, voxel_volumes), float)
    ranked_ids = np.argsort(-volumes)[: np.count_nonzero(volumes >= MIN_LESION_FRACTION * total_lung_volume)]
    return _Components(stride, lesion_mask.shape, flat_indices, ids, voxel_volumes, volumes, ranked_ids)


def find_mask_center(mask: MaskLike) -> Voxel:
    """Find a voxel of a non-empty 3D mask, near the centroid of its largest slice."""
    index = int(compute_slice_areas(mask).argmax())
    _, row, column = _find_central_voxel(np.flatnonzero(mask[index]), mask.shape)
    return index, row, column


def _find_central_voxel(flat_indices: IntArray, shape: tuple[int, ...]) -> Voxel:
    """Find the voxel nearest the centroid of the largest slice. The centroid itself may lie outside the mask."""
    flat_indices = subsample_evenly(flat_indices, MAX_SAMPLED_VOXELS)
    slice_indices = flat_indices // (shape[1] * shape[2])
    slice_index = int(np.bincount(slice_indices).argmax())
    _, rows, columns = np.unravel_index(flat_indices[slice_indices == slice_index], shape)
    nearest = (np.abs(rows - rows.mean()) + np.abs(columns - columns.mean())).argmin()
    return slice_index, int(rows[nearest]), int(columns[nearest])
