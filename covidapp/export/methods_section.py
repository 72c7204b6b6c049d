"""A paragraph for the methods section of a paper, and what it cites."""

import onnxruntime

from covidapp.core.labels import LESIONS, LUNGS, Modality
from covidapp.core.text import join_words
from covidapp.pipeline.analysis import Analysis
from covidapp.pipeline.options import ROLES
from covidapp.render import glossary, summary
from covidapp.render.evidence import describe_classifier_validation, describe_segmenter_validation

_CLASSIFIER_DESCRIPTIONS = {
    "default": "a calibrated combination of the U-Net's lesion fraction and a classifier that sees only the lungs",
    "four-block": "a four-block convolutional network that sees only the lungs",
    "light": "a light convolutional network",
}


def build_methods_paragraph(analysis: Analysis) -> str:
    """Return the methods, the training data and the measured accuracy behind `analysis`, as plain text."""
    provenance, classifier = analysis.provenance, analysis.options.classifier
    scan_type = "chest CT" if analysis.modality is Modality.CT else "chest radiograph"
    correction_clause = ", and both were then open to correction by the user" if analysis.edited_slices else ""
    sentences = [
        f"The {scan_type} was analysed with covidapp {provenance.version} (ONNX Runtime {onnxruntime.__version__}).",
        f"The lungs came from {provenance.method_descriptions[LUNGS]}, "
        f"and the lesions from {provenance.method_descriptions[LESIONS]}{correction_clause}.",
    ]
    for name, method in provenance.method_descriptions.items():
        if name not in (LUNGS, LESIONS) and name in analysis.masks:
            sentences.append(f"The {name} came from {method}.")
    sentences.append(f"The class came from {_CLASSIFIER_DESCRIPTIONS.get(classifier, f'the model {classifier}')}.")
    if sources := dict.fromkeys(glossary.DATASET_CITATIONS.get(name, name) for name in provenance.training_sources):
        sentences.append(f"The networks were trained on {join_words(list(sources))}.")
    if keys := list(provenance.fine_tuned_model_keys):
        sentences.append(
            f"These are not the released weights: {join_words(keys)} {'were' if len(keys) > 1 else 'was'} fine-tuned "
            f"(weights id {provenance.weights_id})."
        )
    sentences += [
        f"Involvement is the lesions' percentage of the lungs' {'volume' if analysis.scan.is_volume else 'area'}, with "
        "the lesions counted as lung.",
        summary.describe_scales(analysis),
        describe_segmenter_validation(analysis),
        describe_classifier_validation(analysis),
    ]
    return " ".join(filter(None, sentences))


def list_references(analysis: Analysis) -> list[str]:
    """Return the citations of the selected published methods, and of the reported severity scales."""
    names = [getattr(analysis.options, role) for role in ROLES] + summary.list_scale_names(analysis)
    return list(dict.fromkeys(glossary.PAPERS[name] for name in names if name in glossary.PAPERS))
