"""The segmenters. Each declares the modalities that it supports and the label maps that it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from covidapp.core.arrays import Mask, create_empty_mask
from covidapp.core.labels import LESIONS, LUNGS, LabelSets, Lesion, Lung, Modality
from covidapp.core.morphology import find_nonempty_slices, remove_small_components, select_overlapping_components
from covidapp.core.threads import ProgressCallback, map_slices
from covidapp.methods import watershed
from covidapp.models import saliency
from covidapp.models.inference_slices import group_adjacent_slices
from covidapp.models.manifest import ModelSpec, ModelType
from covidapp.models.two_path import TwoPath
from covidapp.models.unet import SegmentationResult, UNet, get_label_sets
from covidapp.models.weights import ModelRegistry
from covidapp.pipeline.fat import find_fat, remove_fat
from covidapp.pipeline.prepare import PreparedScan


@dataclass(frozen=True, eq=False)
class LungMask:
    """The lungs within which lesions are segmented.

    Attributes
    ----------
    mask
        A boolean volume. The region of interest is computed from all of it.
    is_coarse
        Whether its segmenter is `Segmenter.is_coarse`.
    slice_indices
        The slices to segment. The default is all that contain lung.
    """

    mask: Mask
    is_coarse: bool = False
    slice_indices: Sequence[int] | None = None

    def list_slice_indices(self) -> Sequence[int]:
        return find_nonempty_slices(self.mask) if self.slice_indices is None else self.slice_indices


class Segmenter(ABC):
    """The interface of a method that computes label maps from a scan.

    Attributes
    ----------
    name
        The value of --segmenter or --lungs that selects it.
    description
        Its description in the report's methods paragraph.
    modalities
        The modalities that it supports.
    label_sets
        The maps that it returns, each with its labels. The lung map is boolean, and the pipeline splits it into right
        and left. A segmenter that returns no lungs runs within another's.
    is_coarse
        Whether its lung mask includes other tissue, so that lesions within it need confirmation by a second method.
    """

    name: str
    description: ClassVar[str]
    modalities: tuple[Modality, ...]
    label_sets: LabelSets
    is_coarse: ClassVar[bool] = False

    @abstractmethod
    def segment(
        self, scan: PreparedScan, lungs: LungMask | None, progress: ProgressCallback | None
    ) -> SegmentationResult:
        """Return label maps aligned with `scan.images`. `lungs` is None if and only if it segments lungs itself."""


class LesionSegmenter(Segmenter):
    """Segments untyped lesions within a given lung mask."""

    label_sets: LabelSets = {LESIONS: (Lesion.OPACITY,)}  # noqa: RUF012

    def segment(
        self, scan: PreparedScan, lungs: LungMask | None, progress: ProgressCallback | None
    ) -> SegmentationResult:
        if lungs is None:
            raise ValueError(f"the segmenter {self.name} needs lungs")
        lesions = self.segment_lesions(scan, lungs, progress).view(np.uint8)
        for index in find_nonempty_slices(lesions):
            # The mask of an adjacent slice can exceed this slice's lungs.
            np.copyto(lesions[index], np.uint8(Lesion.OPACITY) * lungs.mask[index], where=lesions[index] > 0)
        return SegmentationResult({LESIONS: lesions})

    @abstractmethod
    def segment_lesions(self, scan: PreparedScan, lungs: LungMask, progress: ProgressCallback | None) -> Mask:
        """Return a boolean volume aligned with `scan.images`."""


class UNetSegmenter(Segmenter):
    description = "a U-Net"

    def __init__(self, spec: ModelSpec, weights: ModelRegistry) -> None:
        self.name, self.modalities, self._weights = spec.name, _get_modalities(spec), weights
        self.label_sets = get_label_sets(spec)

    def segment(
        self, scan: PreparedScan, lungs: LungMask | None, progress: ProgressCallback | None
    ) -> SegmentationResult:
        model = self._weights.get_model(UNet, self.name, scan.modality)
        roi = model.preprocessing.compute_roi(
            np.stack([scan.images[index] for index in scan.sampled_indices]), scan.coarse_lung_mask
        )
        result = model.segment(scan.images, roi, scan.slice_range, scan.slice_spacing_mm, progress)
        if scan.in_lung_window:
            remove_fat(scan.images, result.label_maps[LUNGS], result.label_maps[LESIONS])
        return result


class WatershedSegmenter(Segmenter):
    name = "watershed"
    description = "a marker-based watershed"
    modalities = tuple(Modality)
    label_sets: LabelSets = {LUNGS: tuple(Lung)}  # noqa: RUF012
    is_coarse = True

    def segment(
        self, scan: PreparedScan, lungs: LungMask | None, progress: ProgressCallback | None
    ) -> SegmentationResult:
        def segment_slice(index: int) -> Mask:
            image = scan.images[index]
            lungs = watershed.segment_lungs(image, is_radiograph=scan.modality is Modality.XRAY).lungs
            # Fat under the diaphragm resembles dense lung, except in HU.
            return lungs & ~find_fat(image, lungs) if scan.in_lung_window else lungs

        mask = _stack_slice_masks(segment_slice, scan.slice_range, scan, progress)
        return SegmentationResult({LUNGS: remove_small_components(mask) if len(mask) > 1 else mask})


class LevelSetSegmenter(LesionSegmenter):
    name = "saliency"
    description = "a saliency-based level set"
    modalities = tuple(Modality)

    def segment_lesions(self, scan: PreparedScan, lungs: LungMask, progress: ProgressCallback | None) -> Mask:
        return _stack_slice_masks(self.create_slice_segmenter(scan, lungs), lungs.list_slice_indices(), scan, progress)

    @staticmethod
    def create_slice_segmenter(scan: PreparedScan, lungs: LungMask) -> Callable[[int], Mask]:
        """Return a function from a slice's index to its lesions."""
        roi, parameters = (
            saliency.PREPROCESSING.compute_roi(scan.images, lungs.mask),
            saliency.PARAMETERS[scan.modality],
        )

        def segment_slice(index: int) -> Mask:
            return saliency.SaliencyResult.from_image(scan.images[index], lungs.mask[index], roi, parameters).lesions

        return segment_slice


class TwoPathSegmenter(LesionSegmenter):
    """Within a coarse lung mask, it keeps only the lesions that overlap the level set's: the published chain."""

    description = (
        "a two-path convolutional network on the slice, its fuzzy clusters and its local directional number pattern"
    )

    def __init__(self, spec: ModelSpec, weights: ModelRegistry) -> None:
        self.name, self.modalities, self._weights = spec.name, _get_modalities(spec), weights

    def segment_lesions(self, scan: PreparedScan, lungs: LungMask, progress: ProgressCallback | None) -> Mask:
        model = self._weights.get_model(TwoPath, self.name, scan.modality)
        roi = model.preprocessing.compute_roi(scan.images, lungs.mask)

        def segment_slice(index: int) -> Mask:
            return model.segment(scan.images[index], lungs.mask[index], roi).lesions

        if not lungs.is_coarse:
            return _stack_slice_masks(segment_slice, lungs.list_slice_indices(), scan, progress)
        find_proposals = LevelSetSegmenter.create_slice_segmenter(scan, lungs)

        def segment_confirmed(index: int) -> Mask:
            # The network costs five times as much as the level set, so it runs only where that finds a lesion.
            proposals = find_proposals(index)
            return select_overlapping_components(segment_slice(index), proposals) if proposals.any() else proposals

        return _stack_slice_masks(segment_confirmed, lungs.list_slice_indices(), scan, progress)


_SEGMENTER_BY_MODEL_TYPE: dict[ModelType, Callable[[ModelSpec, ModelRegistry], Segmenter]] = {
    ModelType.UNET: UNetSegmenter,
    ModelType.TWO_PATH: TwoPathSegmenter,
}


def list_segmenters(weights: ModelRegistry, modality: Modality | None = None) -> list[Segmenter]:
    """Return the trained segmenters sorted by name, then the untrained ones. No model is loaded."""
    specs = sorted((entry.spec for entry in weights.manifest.models.values()), key=lambda spec: spec.name)
    trained = [
        _SEGMENTER_BY_MODEL_TYPE[spec.model_type](spec, weights)
        for spec in specs
        if spec.model_type in _SEGMENTER_BY_MODEL_TYPE
    ]
    segmenters = [*trained, LevelSetSegmenter(), WatershedSegmenter()]
    return [segmenter for segmenter in segmenters if modality is None or modality in segmenter.modalities]


def _get_modalities(spec: ModelSpec) -> tuple[Modality, ...]:
    return (spec.modality,) if spec.modality else ()


def _stack_slice_masks(
    segment_slice: Callable[[int], Mask], indices: Sequence[int], scan: PreparedScan, progress: ProgressCallback | None
) -> Mask:
    """Return a volume with `segment_slice` at `indices`. Each group of thin slices gets the mask of its middle one."""
    volume = create_empty_mask(scan.images.shape, np.bool_)

    def segment_group(group: list[int]) -> None:
        # Writing only the foreground leaves the other pages of `volume` unallocated.
        np.copyto(volume[group[0] : group[-1] + 1], True, where=segment_slice(group[len(group) // 2]))

    map_slices(segment_group, group_adjacent_slices(indices, scan.slice_spacing_mm), progress)
    return volume
