"""Every segmenter and every classifier on one slice of an analysis."""

from dataclasses import replace

from covidapp.core.arrays import FloatArray, LabelMap, Mask
from covidapp.core.labels import LESIONS, LUNGS
from covidapp.models.classifier import Classifier
from covidapp.models.weights import ModelRegistry
from covidapp.pipeline.analysis import Analysis
from covidapp.pipeline.classify import classify_scan
from covidapp.pipeline.options import list_method_names
from covidapp.pipeline.prepare import PreparedScan, resize_mask_like
from covidapp.pipeline.segment import SegmentationRunner
from covidapp.pipeline.segmenters import LungMask
from covidapp.pipeline.verdict import ClassificationResult

# The classifier whose network outputs a class activation map.
ACTIVATION_MAP_CLASSIFIER = "default"


class MethodComparison:
    """Runs each method within the lungs of an analysis. On a single image, this equals selecting it in `Options`."""

    def __init__(self, analysis: Analysis, index: int, weights: ModelRegistry) -> None:
        self.analysis, self.index, self.weights = analysis, index, weights
        self._volume_lungs = resize_mask_like(analysis.canonical_masks[LUNGS], analysis.prepared.images)
        self.lungs = self._volume_lungs[index][None] > 0
        self._slice_runner = SegmentationRunner(extract_slice(analysis.prepared, index, self.lungs), weights)

    def run_segmenters(self) -> dict[str, LabelMap]:
        """Return each segmenter's lesions at the working resolution. The selected one's come from the analysis."""
        analysis, masks = self.analysis, {}
        runner = SegmentationRunner(analysis.prepared, self.weights)
        # The whole volume sets the region of interest, as it does when the segmenter is selected.
        lungs = LungMask(self._volume_lungs > 0, runner.get_segmenter(analysis.options.lungs).is_coarse, [self.index])
        for name in list_method_names("segmenter", self.weights, analysis.modality):
            if name == analysis.options.segmenter:
                masks[name] = resize_mask_like(analysis.canonical_masks[LESIONS][self.index], self.lungs)
            elif LUNGS in runner.get_segmenter(name).label_sets:
                masks[name] = self._slice_runner.segment_findings(name, LungMask(self.lungs))[LESIONS][0]
            else:
                masks[name] = runner.segment_findings(name, lungs)[LESIONS][self.index].copy()
        return masks

    def run_classifiers(self) -> dict[str, ClassificationResult]:
        """Return each classifier's result, or an empty dictionary if the slice has no lung."""
        if not self.lungs.any():
            return {}
        names = list_method_names("classifier", self.weights, self.analysis.modality)
        return {name: classify_scan(self._slice_runner, name, self.lungs) for name in names}

    def compute_activation_map(self, classification: ClassificationResult) -> tuple[str, FloatArray]:
        """Return the most probable class of `classification`, and its activation map within the lungs."""
        model = self.weights.get_model(Classifier, ACTIVATION_MAP_CLASSIFIER, self.analysis.modality)
        name = max(classification.probabilities, key=classification.probabilities.__getitem__)
        image, lungs = self.analysis.prepared.images[self.index], self.lungs[0]
        return name, model.compute_activation_map(image, lungs, name) * lungs


def get_verdict_title(analysis: Analysis, classification: ClassificationResult) -> str:
    """Return the title of a classifier's result on one slice. On a single image, its flags can override that."""
    return classification.title if analysis.scan.is_volume else replace(analysis, classification=classification).title


def extract_slice(prepared: PreparedScan, index: int, lungs: Mask) -> PreparedScan:
    """Return slice `index` of `prepared` as a scan of its own. `lungs` has the shape (1, rows, columns)."""
    if len(prepared.images) == 1:
        return prepared
    return replace(
        prepared,
        images=prepared.images[index][None],
        slice_spacing_mm=prepared.slice_spacing_mm[[index]],
        sampled_indices=[0],
        coarse_lung_mask=lungs,
        slice_range=range(1),
    )
