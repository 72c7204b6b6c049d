"""The steps of the three published methods on one slice of an analysis."""

from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from covidapp.core.arrays import Image, Mask, MaskLike
from covidapp.core.labels import LESIONS, LUNGS, Modality
from covidapp.core.morphology import select_overlapping_components
from covidapp.methods import fuzzy, watershed
from covidapp.methods.levelset import LevelSetParameters
from covidapp.models import saliency
from covidapp.models.manifest import build_model_key
from covidapp.models.preprocessing import Preprocessing, Roi
from covidapp.models.two_path import TwoPath, TwoPathResult
from covidapp.models.weights import ModelRegistry
from covidapp.pipeline.analysis import Analysis
from covidapp.pipeline.classify import classify_analysis, classify_scan
from covidapp.pipeline.comparison import extract_slice
from covidapp.pipeline.options import Options
from covidapp.pipeline.prepare import PreparedScan, resize_mask_like
from covidapp.pipeline.segment import SegmentationRunner
from covidapp.pipeline.segmenters import LevelSetSegmenter, WatershedSegmenter
from covidapp.pipeline.verdict import ClassificationResult

# The papers' networks in the weights manifest.
TWO_PATH, FOUR_BLOCK, LIGHT = "two-path", "four-block", "light"
# The methods of each modality's published chain.
CHAINS = {
    Modality.CT: Options(segmenter=TWO_PATH, classifier=FOUR_BLOCK, lungs=WatershedSegmenter.name),
    Modality.XRAY: Options(segmenter=LevelSetSegmenter.name, classifier=LIGHT, lungs=WatershedSegmenter.name),
}
# Cached, so that scrolling through a study does not segment the whole volume again.
_WATERSHED_LUNGS: WeakKeyDictionary[PreparedScan, MaskLike] = WeakKeyDictionary()


@dataclass(frozen=True)
class BaselineSettings:
    """The level set's parameters default to those of the scan's modality."""

    cluster_count: int = fuzzy.CLUSTER_COUNT
    marker_thresholds: watershed.MarkerThresholds = watershed.MarkerThresholds()
    level_set: LevelSetParameters | None = None


@dataclass(frozen=True, eq=False)
class BaselineMethodOutputs:
    """Each method's intermediate and final outputs for one slice, computed on demand."""

    analysis: Analysis
    weights: ModelRegistry
    index: int
    unresized_lung_mask: MaskLike
    settings: BaselineSettings

    @classmethod
    def from_analysis(
        cls,
        analysis: Analysis,
        weights: ModelRegistry,
        index: int | None = None,
        settings: BaselineSettings | None = None,
    ) -> "BaselineMethodOutputs":
        """Use the lungs of `analysis`. `index` defaults to the most affected slice."""
        index = analysis.most_affected_slice if index is None else index
        return cls(analysis, weights, index, analysis.canonical_masks[LUNGS], settings or BaselineSettings())

    def use_watershed_lungs(self) -> "BaselineMethodOutputs":
        """Return a copy that uses the watershed's lungs of the whole volume, as the published chain does."""
        prepared = self.analysis.prepared
        if prepared not in _WATERSHED_LUNGS:
            _WATERSHED_LUNGS[prepared] = WatershedSegmenter().segment(prepared, None, None).label_maps[LUNGS]
        return replace(self, unresized_lung_mask=_WATERSHED_LUNGS[prepared])

    @property
    def image(self) -> Image:
        return self.analysis.prepared.images[self.index]

    @cached_property
    def volume_lung_mask(self) -> MaskLike:
        return resize_mask_like(self.unresized_lung_mask, self.analysis.prepared.images)

    @cached_property
    def lungs(self) -> Mask:
        return np.asarray(self.volume_lung_mask[self.index] > 0)

    def has_model(self, name: str) -> bool:
        return build_model_key(self.analysis.modality, name) in self.weights.manifest.models

    @cached_property
    def watershed(self) -> watershed.WatershedResult:
        is_radiograph = self.analysis.modality is Modality.XRAY
        return watershed.segment_lungs(
            self.image, is_radiograph=is_radiograph, thresholds=self.settings.marker_thresholds
        )

    @cached_property
    def saliency(self) -> saliency.SaliencyResult:
        parameters = self.settings.level_set or saliency.PARAMETERS[self.analysis.modality]
        return saliency.SaliencyResult.from_image(
            self.image, self.lungs, self._compute_roi(saliency.PREPROCESSING), parameters
        )

    @cached_property
    def two_path(self) -> TwoPathResult:
        model = self.weights.get_model(TwoPath, TWO_PATH, self.analysis.modality)
        return model.segment(
            self.image, self.lungs, self._compute_roi(model.preprocessing), self.settings.cluster_count
        )

    @property
    def confirmed_lesions(self) -> Mask:
        """The two-path CNN's lesions that overlap the level set's."""
        return select_overlapping_components(self.two_path.lesions, self.saliency.lesions)

    def classify_slice(self, classifier: str) -> ClassificationResult | None:
        """Return the result of `classifier` on this slice alone, or None if it has no lung."""
        if not self.lungs.any():
            return None
        single_slice = extract_slice(self.analysis.prepared, self.index, self.lungs[None])
        return classify_scan(SegmentationRunner(single_slice, self.weights), classifier, self.lungs[None])

    def classify_chain(self, lesions: MaskLike) -> ClassificationResult:
        """Return the published chain's result on this slice alone, from its classifier and its `lesions`."""
        runner = SegmentationRunner(extract_slice(self.analysis.prepared, self.index, self.lungs[None]), self.weights)
        masks = {LUNGS: self.lungs[None], LESIONS: lesions[None]}
        return classify_analysis(runner, CHAINS[self.analysis.modality], masks)

    def _compute_roi(self, preprocessing: Preprocessing) -> Roi:
        """Return the whole volume's region of interest, as the segmenters compute it."""
        return preprocessing.compute_roi(self.analysis.prepared.images, self.volume_lung_mask)
