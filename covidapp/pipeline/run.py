"""The pipeline from Scan to Analysis: prepare, segment, classify, measure, flag."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from covidapp.core.arrays import LabelMap
from covidapp.core.labels import LESIONS, LOBES, LUNGS, LabelMaps, LabelSets, Lobe, Lung, Modality
from covidapp.core.scan import Scan
from covidapp.core.threads import ProgressCallback
from covidapp.errors import OptionError, ScanError, WeightsError
from covidapp.models.classifier import Classifier
from covidapp.models.input_classifier import INPUT_CLASSIFIER_NAME, InputClassifier
from covidapp.models.manifest import ModelType, build_model_key
from covidapp.models.unet import UNet
from covidapp.models.weights import ModelRegistry, get_bundled_weights_directory
from covidapp.pipeline.analysis import Analysis
from covidapp.pipeline.anatomy import LOBES_METHOD, analyze_anatomy
from covidapp.pipeline.classify import classify_analysis
from covidapp.pipeline.flags.spacing import check_spacing
from covidapp.pipeline.laterality import split_left_right
from covidapp.pipeline.options import Options
from covidapp.pipeline.prepare import (
    PreparedScan,
    estimate_slice_spacing_mm,
    prepare_scan,
    resize_mask_like,
    rotate_masks,
    rotate_scan,
)
from covidapp.pipeline.provenance import Provenance, compute_weights_id, find_fine_tuned_models
from covidapp.pipeline.segment import SegmentationRunner
from covidapp.pipeline.segmenters import LungMask
from covidapp.pipeline.user_lobes import fit_lobes_to_lungs
from covidapp.pipeline.user_masks import UserMasks, merge_user_masks


def analyze_scan(
    scan: Scan,
    options: Options,
    weights: ModelRegistry,
    progress: ProgressCallback | None = None,
    user_masks: UserMasks | None = None,
    *,
    probabilities: bool = False,
) -> Analysis:
    """Segment, classify and measure one scan.

    Parameters
    ----------
    scan
        The scan, as read.
    options, weights
        The methods to use, and their models.
    progress
        Called with the completed fraction.
    user_masks
        Masks from `read_user_masks`, which replace the predicted ones.
    probabilities
        Keep the segmenter's probability of a lesion in each voxel.

    Returns
    -------
    The verdict, masks, measurements and flags.

    Raises
    ------
    ScanError
        If `scan` is not a chest, no lung is found, or a method does not support its modality.
    WeightsError
        If a model is missing or corrupt.
    OptionError
        If `probabilities` is set, and the segmenter gives none.
    """
    if probabilities and options.segmenter not in weights.list_model_names(ModelType.UNET):
        raise OptionError(f"The segmenter {options.segmenter} gives no probabilities. Use a U-Net.")
    scan, prepared = _prepare_and_validate(scan, options, weights)
    user_masks = (user_masks or UserMasks({})).to_canonical(prepared)
    runner = SegmentationRunner(prepared, weights, progress)
    if LUNGS in user_masks.label_maps:
        predicted_lungs = runner.segment_lungs(options.lungs)
        lungs = LungMask(resize_mask_like(user_masks.label_maps[LUNGS], prepared.images) > 0)
    else:
        predicted_lungs = lungs = _require_lungs(runner, options)
    masks = {
        LUNGS: split_left_right(predicted_lungs.mask, prepared.images),
        **runner.segment_findings(options.segmenter, lungs),
    }
    classification = classify_analysis(runner, options, masks | {LUNGS: lungs.mask})
    label_sets: LabelSets = {LUNGS: tuple(Lung), **runner.get_segmenter(options.segmenter).label_sets}
    provenance = _build_provenance(runner, options)
    uncertainty, lesion_logits = runner.get_uncertainty(options.segmenter), runner.get_lesion_logits(options.segmenter)
    # Free the intermediate masks: each takes 0.5 GB on a long study.
    del runner, predicted_lungs, lungs
    masks = {name: resize_mask_like(mask, scan.pixels) for name, mask in masks.items()}
    lesion_probability = lesion_logits.compute_probabilities(masks[LUNGS]) if probabilities and lesion_logits else None
    agreement = None
    if LOBES in user_masks.label_maps:
        _, estimated_lobes = analyze_anatomy(scan, prepared, masks[LUNGS], weights, is_sampled=options.sampled)
        masks |= {} if estimated_lobes is None else {LOBES: estimated_lobes}
    if user_masks.label_maps:
        masks, label_sets, agreement = merge_user_masks(user_masks, masks, label_sets, scan, prepared)
    provenance = provenance.credit_user(agreement.map_names if agreement else ())
    return Analysis(
        canonical_scan=scan,
        prepared=prepared,
        classification=classification,
        options=options,
        uncertainty=None if provenance.is_user_mask(LESIONS) else uncertainty,
        user_mask_agreement=agreement,
        canonical_lesion_probability=lesion_probability,
        **_derive_anatomy_fields(scan, prepared, masks, label_sets, provenance, options, weights),
    )


def restore_analysis(
    scan: Scan,
    masks: LabelMaps,
    label_sets: LabelSets,
    options: Options,
    weights: ModelRegistry,
    user_map_names: list[str],
    **fields: Any,
) -> Analysis:
    """Rebuild an analysis from its stored results, without running a segmenter or a classifier.

    Parameters
    ----------
    scan, options, weights
        As they were passed to `analyze_scan`.
    masks, label_sets
        The label maps, aligned with `scan`, and their possible values.
    user_map_names
        The maps that the user supplied.
    fields
        The fields of `Analysis` that depend on the models: `classification`, and any of the optional ones.
    """
    scan, prepared = _prepare_and_validate(scan, options, weights)
    rotated_masks = rotate_masks(masks, -prepared.orientation.rotation_count)
    masks = {name: np.ascontiguousarray(mask) for name, mask in rotated_masks.items()}
    runner = SegmentationRunner(prepared, weights)
    provenance = _build_provenance(runner, options).credit_user(user_map_names)
    anatomy_fields = _derive_anatomy_fields(scan, prepared, masks, label_sets, provenance, options, weights)
    anatomy_fields |= {"canonical_masks": masks, "label_sets": label_sets}
    return Analysis(
        canonical_scan=scan,
        prepared=prepared,
        options=options,
        **anatomy_fields,
        **fields,
    )


def apply_corrections(
    analysis: Analysis, corrected_masks: LabelMaps, slice_indices: Iterable[int], weights: ModelRegistry
) -> Analysis:
    """Replace masks of an analysis, and recompute its lobes, measurements and flags.

    Parameters
    ----------
    analysis
        It is not modified.
    corrected_masks
        Replacements for some of `analysis.canonical_masks`.
    slice_indices
        The slices in which they differ.
    weights
        Provides the lobe model.

    Returns
    -------
    A copy of `analysis`, with the same classification.
    """
    masks = {**analysis.canonical_masks, **corrected_masks}
    changes: dict[str, Any] = {"canonical_masks": masks}
    if LUNGS in corrected_masks:
        scan, prepared, label_sets = analysis.canonical_scan, analysis.prepared, analysis.label_sets
        changes = _derive_anatomy_fields(
            scan, prepared, masks, label_sets, analysis.provenance, analysis.options, weights
        )
    edited_slices = tuple(sorted({*analysis.edited_slices, *slice_indices}))
    return replace(analysis, edited_slices=edited_slices, previous_counts=analysis.mask_counts, **changes)


def segment_scan_lungs(scan: Scan, options: Options, weights: ModelRegistry) -> LabelMap:
    """Return the lung mask of `analyze_scan`, aligned with `scan`, and skip its other steps. Errors are the same."""
    _, prepared = _prepare_and_validate(scan, options, weights)
    lungs = split_left_right(_require_lungs(SegmentationRunner(prepared, weights), options).mask, prepared.images)
    return resize_mask_like(rotate_masks({LUNGS: lungs}, prepared.orientation.rotation_count)[LUNGS], scan.pixels)


def preload_ct_models(weights: ModelRegistry, options: Options) -> None:
    """Load the CT models that `options` select. Loading releases the GIL, so it can overlap header parsing."""
    with suppress(WeightsError):
        weights.get_model(InputClassifier, INPUT_CLASSIFIER_NAME)
        for name in {options.lungs, options.segmenter}.intersection(weights.list_model_names(ModelType.UNET)):
            weights.get_model(UNet, name, Modality.CT)
        weights.get_model(Classifier, options.classifier, Modality.CT)


def _prepare_and_validate(scan: Scan, options: Options, weights: ModelRegistry) -> tuple[Scan, PreparedScan]:
    """Return the canonical scan, without any spacing that volumes must not be computed from, and the models' input."""
    modality = Modality(options.modality) if options.modality else None
    prepared = prepare_scan(scan, weights.get_model(InputClassifier, INPUT_CLASSIFIER_NAME), modality)
    options.validate_modality_support(weights, prepared.modality)
    scan = rotate_scan(scan, -prepared.orientation.rotation_count)
    if options.sampled and scan.is_volume:
        return replace(scan, slice_mm=None), prepared
    if flag := check_spacing(scan, prepared):
        # An implausible spacing would also give the U-Net the wrong context slices.
        return (
            replace(scan, pixel_mm=None, slice_mm=None, flags=(*scan.flags, flag)),
            replace(prepared, slice_spacing_mm=estimate_slice_spacing_mm(prepared.sampled_indices, scan.slice_count)),
        )
    return scan, prepared


def _require_lungs(runner: SegmentationRunner, options: Options) -> LungMask:
    lungs = runner.segment_lungs(options.lungs)
    if not lungs.mask.any():
        raise ScanError(
            f"The {options.lungs} found no lung. Use the U-Net's lungs." if lungs.is_coarse else "No lung was found."
        )
    return lungs


def _derive_anatomy_fields(
    scan: Scan,
    prepared: PreparedScan,
    masks: LabelMaps,
    label_sets: LabelSets,
    provenance: Provenance,
    options: Options,
    weights: ModelRegistry,
) -> dict[str, Any]:
    """Return the fields of `Analysis` that depend on the lungs. Lobes are estimated again, or fitted if the user's."""
    anatomy, lobes = analyze_anatomy(scan, prepared, masks[LUNGS], weights, is_sampled=options.sampled)
    if provenance.is_user_mask(LOBES):
        lobes = fit_lobes_to_lungs(masks[LOBES], masks[LUNGS])
    elif lobes is not None:
        provenance = provenance.add_model(build_model_key(prepared.modality, LOBES), LOBES, LOBES_METHOD)
    masks = {name: mask for name, mask in masks.items() if name != LOBES}
    label_sets = {name: label_sets[name] for name in masks}
    if lobes is not None:
        masks[LOBES], label_sets[LOBES] = lobes, tuple(Lobe)
    return {"anatomy": anatomy, "canonical_masks": masks, "label_sets": label_sets, "provenance": provenance}


def _build_provenance(runner: SegmentationRunner, options: Options) -> Provenance:
    weights, modality = runner.weights, runner.scan.modality
    models, classifier_key = weights.manifest.models, build_model_key(modality, options.classifier)
    names = [options.lungs, options.segmenter, options.classifier]
    if (calibration := models[classifier_key].calibration) and calibration.segmenter:
        names.append(calibration.segmenter)
    keys = dict.fromkeys([INPUT_CLASSIFIER_NAME, *(build_model_key(modality, name) for name in names)])
    segmenter = runner.get_segmenter(options.segmenter)
    descriptions = dict.fromkeys(segmenter.label_sets, segmenter.description)
    descriptions[LUNGS] = runner.get_segmenter(options.lungs).description
    used_keys = [key for key in keys if key in models]
    return Provenance(
        weights_directory=None if weights.directory == get_bundled_weights_directory().resolve() else weights.directory,
        checksums={key: entry.sha256 for key, entry in models.items() if entry.spec.modality in (None, modality)},
        used_model_keys=tuple(used_keys),
        method_descriptions=descriptions,
        segmenter_names={LUNGS: options.lungs, LESIONS: options.segmenter},
        training_sources=tuple(
            dict.fromkeys(
                source for key in used_keys if key != INPUT_CLASSIFIER_NAME for source in models[key].training.sources
            )
        ),
        evaluation_results=weights.manifest.evaluation_results.select_summary(modality),
        weights_id=compute_weights_id(weights),
        fine_tuned_model_keys=find_fine_tuned_models(weights, used_keys),
    )
