"""Running segmenters on one scan. All masks are aligned with `PreparedScan.images`."""

import numpy as np

from covidapp.core.arrays import LabelMap
from covidapp.core.labels import LESIONS, LUNGS, NamedMasks
from covidapp.core.threads import ProgressCallback
from covidapp.errors import WeightsError
from covidapp.models.unet import LesionLogits, SegmentationResult, SegmentationUncertainty
from covidapp.models.weights import ModelRegistry
from covidapp.pipeline.prepare import PreparedScan
from covidapp.pipeline.segmenters import LungMask, Segmenter, list_segmenters


class SegmentationRunner:
    """Runs segmenters on one scan, and caches the results of those that segment lungs."""

    def __init__(self, scan: PreparedScan, weights: ModelRegistry, progress: ProgressCallback | None = None) -> None:
        self.scan, self.weights, self.progress = scan, weights, progress
        self._segmenters = {segmenter.name: segmenter for segmenter in list_segmenters(weights, scan.modality)}
        self._results: dict[str, SegmentationResult] = {}

    def get_segmenter(self, name: str) -> Segmenter:
        if name not in self._segmenters:
            raise WeightsError(f"These weights have no segmenter {name} for {self.scan.modality.display_name}.")
        return self._segmenters[name]

    def get_label_maps(self, name: str) -> NamedMasks:
        """Return the maps of the segmenter `name`, which must segment lungs."""
        if name not in self._results:
            self._results[name] = self.get_segmenter(name).segment(self.scan, None, self.progress)
        return self._results[name].label_maps

    def get_opacity_logit(self, name: str | None) -> float:
        """Return the `opacity_logit` of a segmenter that has run, or 0 if it gives none."""
        return self._results[name].opacity_logit if name in self._results else 0.0

    def get_uncertainty(self, name: str) -> SegmentationUncertainty | None:
        """Return the uncertainty of the segmenter `name`; None if it has not run or estimates none."""
        return self._results[name].uncertainty if name in self._results else None

    def get_lesion_logits(self, name: str) -> LesionLogits | None:
        """Return the logits of the segmenter `name`; None if it has not run or is no U-Net."""
        return self._results[name].lesion_logits if name in self._results else None

    def segment_lungs(self, name: str) -> LungMask:
        return LungMask(np.asarray(self.get_label_maps(name)[LUNGS], bool), self.get_segmenter(name).is_coarse)

    def segment_findings(self, name: str, lungs: LungMask) -> dict[str, LabelMap]:
        """Return the maps other than lungs. Lesions are clipped to `lungs`, and other findings to their outside."""
        segmenter = self.get_segmenter(name)
        if LUNGS not in segmenter.label_sets:
            maps = dict(segmenter.segment(self.scan, lungs, self.progress).label_maps)
        else:
            maps = dict(self.get_label_maps(name))
            if maps.pop(LUNGS) is not lungs.mask:
                maps = {name: mask * (lungs.mask if name == LESIONS else ~lungs.mask) for name, mask in maps.items()}
        return {name: mask.view(np.uint8) for name, mask in maps.items()}
