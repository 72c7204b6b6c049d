"""The methods paragraph of a cohort, and what it cites."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from covidapp.core.labels import LESIONS, LUNGS, Modality
from covidapp.core.text import join_words, pluralize
from covidapp.evaluation.bootstrap import RESAMPLE_COUNT
from covidapp.evaluation.estimators import list_patients
from covidapp.export.record import MALFORMED_RECORD_ERRORS, read_record
from covidapp.export.record_types import Record
from covidapp.models.manifest import ModelEntry, build_model_key
from covidapp.models.weights import ModelRegistry
from covidapp.pipeline.provenance import find_fine_tuned_models
from covidapp.pipeline.user_masks import USER_SEGMENTER_NAME
from covidapp.render import glossary
from covidapp.review.cases import get_original_directory
from covidapp.validation.study import ALL_CASES, BY_PATIENT, Validation

_CASE_NOUNS = {
    ("ct", "study"): "chest CT scan",
    ("ct", "slice"): "chest CT slice",
    ("xray", "image"): "chest radiograph",
}
# A sentence for each metric that the report may have.
_STATISTICS = {
    "sensitivity": "Sensitivity and specificity are those of the verdict at the software's fixed thresholds. Refused "
    "cases count as errors, and so does the verdict uncertain for the detection of pneumonia.",
    "auc": "The area under the ROC curve (AUC), the Brier score and the calibration are those of the predicted "
    "probability, which is 0.5 for a refused case. Calibration is assessed with the classes weighted to the "
    "prevalence that the probabilities assume.",
    "dice_pooled": "Dice is pooled over all voxels, and averaged over the cases with a non-empty reference. The "
    "prediction of a refused case is an empty mask.",
    "bias": "Involvement is the percentage of the lungs that the lesions occupy, and is compared with the reference by "
    "Bland-Altman analysis.",
    "spearman": "Rank agreement is Spearman's correlation.",
    "kappa": "Agreement with the reference grades is Cohen's kappa with quadratic weights.",
}
# The keys of `glossary.PAPERS` by scale.
_SCALE_PAPERS = {"rale": "RALE", "ct_grade": "CT", "severity_25": "25"}


def read_records(validation: Validation) -> list[Record]:
    """Return the result.json of each accepted case that still has one."""
    records = []
    for case in validation.cases:
        with suppress(OSError, *MALFORMED_RECORD_ERRORS):
            records.append(read_record(get_original_directory(validation.predicted / case.row["case"])))
    return records


def find_used_models(records: Sequence[Record], weights: ModelRegistry) -> list[ModelEntry] | None:
    """Return the segmenters and classifiers that ran, or None unless `weights` has the same files."""
    checksums = {
        (key, record["weights"][key])
        for record in records
        for name in _list_method_names(record)
        if (key := build_model_key(Modality(record["modality"]), name)) in record["weights"]
    }
    models = weights.manifest.models
    if any(key not in models or models[key].sha256 != checksum for key, checksum in checksums):
        return None
    return [models[key] for key, _ in sorted(checksums)]


def describe_cohort(validation: Validation) -> str:
    cases = validation.case_results
    counts = Counter(_CASE_NOUNS.get((case.modality or "", case.reference.unit), "") for case in cases if case.verdict)
    parts = [pluralize(count, noun or "scan") for noun, count in counts.items()]
    sentences = [
        f"The study comprised {pluralize(len(cases), 'case')} of {pluralize(len(set(list_patients(cases))), 'patient')}"
        + (f", after the exclusion of {validation.excluded_count} in review." if validation.excluded_count else ".")
    ]
    if validation.cases:
        refused_count = len(cases) - counts.total()
        sentences.append(f"The software accepted {join_words(parts) or 'none'}, and refused {refused_count or 'none'}.")
    return " ".join(sentences)


def describe_software(records: Sequence[Record], weights: ModelRegistry) -> str:
    """Describe the version, the methods and the training data behind `records`."""
    if not records:
        return ""

    versions = join_words(sorted({record["version"] for record in records}))
    weights_ids = sorted({record["weights_id"] for record in records} - {""})
    weights_clause = f" with the weights {join_words(weights_ids)}" if weights_ids else ""
    lungs, lesions, classifier = (
        " or ".join(dict.fromkeys(glossary.get_method_term(name).title for name in names))
        for names in zip(*map(_list_method_names, records), strict=True)
    )
    sentences = [
        f"The analysis used covidapp {versions}{weights_clause} (lung segmentation: {lungs}; "
        f"lesion segmentation: {lesions}; classification: {classifier})."
    ]
    for name in (LUNGS, LESIONS):
        if count := sum(record["masks_by"][name] == USER_SEGMENTER_NAME for record in records):
            sentences.append(f"In {pluralize(count, 'case')}, the mask of the {name} was supplied by the user.")
    models = find_used_models(records, weights)
    if models is None:
        sentences.append("These are not the weights of the installed release: state here how they were trained.")
        return " ".join(sentences)
    if keys := find_fine_tuned_models(weights, [model.spec.key for model in models]):
        sentences.append(f"These are not the released weights, but were fine-tuned ({join_words(list(keys))}).")
    if sources := [source for model in models for source in model.training.sources]:
        citations = dict.fromkeys(glossary.DATASET_CITATIONS.get(source, source) for source in sources)
        sentences.append(f"Its networks were trained on {join_words(list(citations))}.")
    return " ".join(sentences)


def describe_statistics(validation: Validation) -> str:
    metrics = {result.endpoint.metric for result in validation.cohorts[ALL_CASES].results}
    metrics |= {"sensitivity"} if "specificity" in metrics else set()
    sentences = [sentence for metric, sentence in _STATISTICS.items() if metric in metrics]
    if BY_PATIENT in validation.cohorts:
        sentences.append(
            "In the analysis by patient, a patient is positive if any of their cases is, and their probability is the "
            "mean of their cases'."
        )
    sentences.append(
        f"The 95% confidence intervals (CI) are percentiles of {RESAMPLE_COUNT} bootstrap resamples of the patients, "
        "or Wilson intervals for a proportion of 0% or 100%."
    )
    return " ".join(sentences)


def list_references(validation: Validation, records: Sequence[Record]) -> list[str]:
    """Return the citations of the published methods that ran, and of the severity scales that were compared."""
    names = [name for record in records for name in _list_method_names(record)]
    names += [_SCALE_PAPERS.get(scale, "") for case in validation.case_results for scale in case.reference.grades]
    return list(dict.fromkeys(glossary.PAPERS[name] for name in names if name in glossary.PAPERS))


def _list_method_names(record: Record) -> tuple[str, str, str]:
    return record["options"]["lungs"], record["options"]["segmenter"], record["options"]["classifier"]
