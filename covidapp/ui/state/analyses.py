"""Running and caching the analyses of all users. An evicted one is computed again, with its corrections."""

import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple, TypeVar

from cachetools import LRUCache

from covidapp.core.resources import get_cpu_count
from covidapp.core.threads import ProgressCallback
from covidapp.errors import ScanError, translate_unexpected_errors
from covidapp.models.weights import ModelRegistry
from covidapp.pipeline.analysis import Analysis
from covidapp.pipeline.options import Options, UnsupportedMethodError
from covidapp.pipeline.run import analyze_scan, apply_corrections
from covidapp.readers.case import Case
from covidapp.readers.sniff import FileFormat
from covidapp.render import glossary
from covidapp.ui.state.cache import ArrayCache
from covidapp.ui.state.corrections import Edits, apply_edits
from covidapp.ui.state.decoder import DecoderPool
from covidapp.ui.state.jobs import acquire_semaphore
from covidapp.ui.state.summary import AnalysisSummary
from covidapp.ui.state.upload import CaseAnalysis, Upload
from covidapp.ui.viewer.strokes import list_paintable_maps

MAX_CONCURRENT_IMAGES = 4
# The fraction of an analysis' time that decoding takes.
DECODING_FRACTION = 0.4
MAX_EDITED_MASK_BYTES = 500_000_000

Value = TypeVar("Value")


class LoadedAnalysis(NamedTuple):
    """`edited` is the models' `original` with `edits` applied."""

    original: Analysis
    edited: Analysis
    edits: Edits


def ignore_progress(_fraction: float) -> None:
    """A progress callback for work that cannot be cancelled."""


class AnalysisCache:
    def __init__(self, weights: ModelRegistry) -> None:
        self.weights, self.decoders = weights, DecoderPool()
        self._arrays = ArrayCache()
        self._edited: LRUCache[CaseAnalysis, LoadedAnalysis] = LRUCache(
            MAX_EDITED_MASK_BYTES, lambda loaded: min(_count_mask_bytes(loaded.edited), MAX_EDITED_MASK_BYTES)
        )
        self._lock = threading.Lock()
        self._study_semaphore = threading.Semaphore()
        self._image_semaphore = threading.Semaphore(min(get_cpu_count(), MAX_CONCURRENT_IMAGES))

    def analyze_case(
        self, case: Case, series_number: int | None, options: Options, progress: ProgressCallback
    ) -> Analysis:
        """Decode and analyse `case` without caching it. Studies run one at a time, and single images bypass them."""
        if case.problem:
            raise ScanError(case.problem)
        is_image = len(case.files) == 1 and case.format in (FileFormat.RASTER_IMAGE, FileFormat.DICOM)
        is_image = is_image and sum(series.slice_count for series in case.study) <= 1
        semaphore = self._image_semaphore if is_image else self._study_semaphore
        with acquire_semaphore(semaphore, progress), translate_unexpected_errors():
            scan = self.decoders.call(
                partial(case.read, series_number), lambda fraction: progress(DECODING_FRACTION * fraction)
            )
            # The masks take about twice the memory of the pixels.
            self._arrays.reserve_memory(3 * scan.pixels.nbytes)
            return analyze_scan(
                scan,
                options,
                self.weights,
                lambda fraction: progress(DECODING_FRACTION + (1 - DECODING_FRACTION) * fraction),
            )

    def load(self, item: CaseAnalysis, progress: ProgressCallback = ignore_progress) -> LoadedAnalysis:
        """Return the analysis of `item` with its latest corrections, and bring its `summary` up to date."""
        original = self.compute_once(item, "analysis", partial(self._compute_original, item, progress), progress)
        masks_key = original.scan.series_number, original.modality, item.options.segmenter, item.options.lungs
        item.corrections = item.source.corrections.setdefault(masks_key, item.corrections)
        edits = item.corrections.edits
        loaded = self._apply_edits(item, original, edits) if edits else LoadedAnalysis(original, original, edits)
        # A concurrent call may already have summarized later edits.
        if item.summary is None or (item.summary.edits != edits and edits is item.corrections.edits):
            item.summary = AnalysisSummary.from_analysis(loaded.edited, edits, item.source.id)
        return loaded

    def ensure_analyzed(self, item: CaseAnalysis, progress: ProgressCallback) -> None:
        """Give `item` a current `summary`, or else an `error_message`."""
        if item.error_message or (item.summary and item.summary.edits == item.corrections.edits):
            return
        try:
            with translate_unexpected_errors():
                self.load(item, progress)
        except ScanError as error:
            item.summary, item.error_message = None, _describe_error(error)

    def compute_once(
        self,
        item: CaseAnalysis,
        name: Hashable,
        compute: Callable[[], tuple[Value, int]],
        progress: ProgressCallback,
        *,
        is_private: bool = False,
    ) -> Value:
        """Cache a value of `item` under `name`. `compute` returns it with its size in bytes.

        Unless `is_private`, the value of an example is shared among its users.
        """
        source = item.source
        source_id = source.id if is_private else source.shared_id or source.id
        try:
            return self._arrays.get_or_compute((source_id, item.series_number, item.options, name), compute, progress)
        finally:
            if source.is_deleted:
                self._arrays.discard(source.id)

    def delete_upload(self, upload: Upload) -> None:
        """Delete the files of `upload`, and everything that was computed from them."""
        upload.delete_files()
        for case in list(upload.cases.values()):
            self._arrays.discard(case.id)
        with self._lock:
            for item in [item for item in self._edited if item.source.is_deleted]:
                del self._edited[item]

    def _compute_original(self, item: CaseAnalysis, progress: ProgressCallback) -> tuple[Analysis, int]:
        if item.source.open_stored is None:
            analysis = self.analyze_case(item.source.case, item.series_number, item.options, progress)
        else:
            analysis, corrected = item.source.open_stored()
            if item.summary is None:
                masks = {name: corrected.canonical_masks[name] for name in list_paintable_maps(analysis)}
                item.corrections.load_saved_masks(masks, analysis.canonical_masks)
        return analysis, analysis.canonical_scan.pixels.nbytes + _count_mask_bytes(analysis)

    def _apply_edits(self, item: CaseAnalysis, original: Analysis, edits: Edits) -> LoadedAnalysis:
        with self._lock:
            loaded = self._edited.get(item)
        if loaded is None or loaded.edits != edits or loaded.original is not original:
            masks = apply_edits(edits, original.canonical_masks)
            loaded = LoadedAnalysis(original, apply_corrections(original, masks, edits, self.weights), edits)
            with self._lock:
                if not item.source.is_deleted:
                    self._edited[item] = loaded
        return loaded


def _count_mask_bytes(analysis: Analysis) -> int:
    return sum(mask.nbytes for mask in analysis.canonical_masks.values())


def _describe_error(error: ScanError) -> str:
    """Name methods by their titles in the menus, and not as the command line does."""
    if not isinstance(error, UnsupportedMethodError):
        return str(error)
    title, *alternatives = (glossary.get_method_term(name).title for name in (error.name, *error.supported_names))
    return (
        f"{title} does not work on {error.modality.display_name}. Under Options, set "
        f"{glossary.ROLE_TERMS[error.role].title} to {' or '.join(alternatives)}."
    )
