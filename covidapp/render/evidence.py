"""Formatting measurements, for the tables of `evidence_tables` and for the sentences of a report."""

import re
from collections.abc import Iterator

from covidapp.core.labels import LESIONS, LUNGS, Modality
from covidapp.core.text import join_words
from covidapp.models.evaluation_results import (
    CHAIN_METHOD,
    DEFAULT_METHOD,
    Cohort,
    EvaluationResults,
    Measurement,
    Metric,
    Unit,
)
from covidapp.models.manifest import build_model_key
from covidapp.pipeline.analysis import Analysis
from covidapp.pipeline.baseline_methods import CHAINS
from covidapp.pipeline.options import ROLES, Options
from covidapp.pipeline.user_masks import USER_SEGMENTER_NAME

# The methods whose measurements a manifest stores under `DEFAULT_METHOD`.
UNET_OPTIONS = Options(segmenter="unet", classifier=DEFAULT_METHOD, lungs="unet")
LEGACY_NOTE = "An earlier release measured this, without checking that the data were external."
_LEGACY_CLAIM = re.compile(r"(other|unseen) (?:hospitals|sources)|(another) hospital", re.IGNORECASE)
_UNIT_PLURALS = {Unit.IMAGE: "images", Unit.SLICE: "slices", Unit.STUDY: "studies"}
_PERCENT_METRICS = {
    Metric.HEALTHY_CALLED_NORMAL,
    Metric.ILL_CALLED_NORMAL,
    Metric.NON_COVID_CALLED_NORMAL,
    Metric.UNCERTAIN,
    Metric.RIGHT_TYPE,
    Metric.WRONG_TYPE,
    Metric.COVID_NAMED_COVID,
    Metric.PNEUMONIA_NAMED_COVID,
    Metric.OTHERS_NAMED_COVID,
    Metric.LESION_RECALL,
    Metric.EFFUSION_AS_LESION,
    Metric.WITHIN_RALE_BAND,
    Metric.SEVERITY_WITHIN_ONE,
    Metric.CHEST_ACCEPTED,
    Metric.NON_CHEST_ACCEPTED,
    Metric.FLAGGED_ERROR_RATE,
    Metric.UNFLAGGED_ERROR_RATE,
    Metric.SAME_VERDICT,
    Metric.SAME_NORMALITY,
}
_VERDICT_PHRASES = {
    Metric.ILL_CALLED_NORMAL: "{value} of {cases} with pneumonia were called normal",
    Metric.HEALTHY_CALLED_NORMAL: "{value} of {cases} of healthy people were called normal",
    Metric.COVID_NAMED_COVID: "COVID-19 was named in {value} of {cases} with it",
    Metric.PNEUMONIA_NAMED_COVID: "{value} of {cases} with other pneumonia were named COVID-19",
}
_ACCURACY_PHRASES = {
    Metric.ILL_BALANCED_ACCURACY: "the balanced accuracy for ill against healthy was {value} on {cases}",
    Metric.COVID_BALANCED_ACCURACY: "the balanced accuracy for COVID-19 against all else was {value} on {cases}",
}
_LESION_PHRASES = {Metric.LESION_DICE_MEAN: "the mean lesion Dice was {value} on {cases}"}
_LUNG_PHRASES = {Metric.LUNG_DICE: "the mean lung Dice was {value} on {cases}"}


def format_value(measurement: Measurement, *, with_interval: bool = False) -> str:
    """Return the value as in "92%" or "0.740", optionally followed by its interval in parentheses."""
    style = ".0%" if measurement.metric in _PERCENT_METRICS else ".1f" if "pct" in measurement.metric else ".3f"
    text = f"{measurement.value:{style}}"
    if with_interval and measurement.interval:
        text += f" ({measurement.interval[0]:{style}} to {measurement.interval[1]:{style}})"
    return text


def format_case_count(cohort: Cohort) -> str:
    """Return the count as in "125 slices" or "52 sampled studies"."""
    noun = cohort.unit if cohort.case_count == 1 else _UNIT_PLURALS[cohort.unit]
    return f"{cohort.case_count} {'sampled ' * cohort.is_sampled}{noun}"


def format_input_type(modality: Modality | None, unit: Unit) -> str:
    """Return "CT slices", "CT studies", "X-rays" or "Other images"."""
    if modality is Modality.CT:
        return f"CT {_UNIT_PLURALS[unit]}"
    return "X-rays" if modality else "Other images"


def format_cohort_title(cohort: Cohort) -> str:
    """Return a title as in "CT slices, external, cross-validated"."""
    origin = "external" if cohort.is_external else "internal"
    return (
        f"{format_input_type(cohort.modality, cohort.unit)}, {origin}{', cross-validated' * cohort.is_cross_validated}"
    )


def relabel_legacy_text(text: str) -> str:
    """Replace "other hospitals" and its variants, which formats 1 and 2 also used for sources that were trained on."""

    def replace_claim(match: re.Match[str]) -> str:
        replacement = "a held-out set" if match[2] else "held-out sets"
        return replacement.capitalize() if match[0][0].isupper() else replacement

    return _LEGACY_CLAIM.sub(replace_claim, text)


def describe_classifier_results(
    results: EvaluationResults, modality: Modality, unit: Unit, options: Options = UNET_OPTIONS
) -> str:
    """Return sentences on the accuracy of the classifier in `options`, for that modality and unit; or "" if unknown."""
    is_chain = all(getattr(options, role) == getattr(CHAINS[modality], role) for role in ROLES)
    method = CHAIN_METHOD if is_chain else options.classifier
    phrases = _VERDICT_PHRASES if method in (CHAIN_METHOD, DEFAULT_METHOD) else _ACCURACY_PHRASES
    description = _describe_measurements(results, method, modality, unit, phrases)
    if description and phrases is _ACCURACY_PHRASES:
        description += " The classifier was measured with the watershed's lungs."
    return description or _describe_legacy_results(results, modality, options.classifier)


def describe_classifier_validation(analysis: Analysis) -> str:
    """Return sentences on the accuracy of the verdict, measured on cases like this one; or "" if unknown."""
    results = analysis.provenance.evaluation_results
    return describe_classifier_results(results, analysis.modality, _get_unit(analysis), analysis.options)


def describe_segmenter_validation(analysis: Analysis) -> str:
    """Return sentences on the accuracy of the masks, measured on cases like this one; or "" if unknown."""
    results, names = analysis.provenance.evaluation_results, analysis.provenance.segmenter_names
    if names[LESIONS] == USER_SEGMENTER_NAME:
        return ""
    chain = CHAINS[analysis.modality]
    if (names[LESIONS], names[LUNGS]) == (chain.segmenter, chain.lungs):
        method, phrases = CHAIN_METHOD, _LESION_PHRASES
    elif names[LUNGS] != UNET_OPTIONS.lungs:
        method, phrases = names[LUNGS], _LUNG_PHRASES
    elif names[LESIONS] != UNET_OPTIONS.segmenter:
        method, phrases = names[LESIONS], _LESION_PHRASES
    else:
        method, phrases = DEFAULT_METHOD, _LESION_PHRASES | _LUNG_PHRASES
    description = _describe_measurements(results, method, analysis.modality, _get_unit(analysis), phrases)
    return description or _describe_legacy_results(results, analysis.modality, names[LESIONS])


def _get_unit(analysis: Analysis) -> Unit:
    return Unit.from_scan(analysis.modality, is_volume=analysis.scan.is_volume)


def _describe_measurements(
    results: EvaluationResults, method: str, modality: Modality, unit: Unit, phrases: dict[Metric, str]
) -> str:
    """Each metric is quoted from external data, and from internal data only if there is no external measurement."""
    measurements = results.select(*phrases, method=method, modality=modality, unit=unit, is_pooled=True)
    external = [item for item in measurements if item.is_external]
    internal = [item for item in measurements if item.metric not in {other.metric for other in external}]
    return " ".join(
        (
            *_build_sentence("On external data ({}), which trained no network that ran", external, phrases),
            *_build_sentence("On test data from training sources ({}), which is not external", internal, phrases),
        )
    )


def _build_sentence(opening: str, measurements: list[Measurement], phrases: dict[Metric, str]) -> Iterator[str]:
    if not measurements:
        return
    sources = ", ".join(sorted({source for item in measurements for source in item.sources}))
    clauses = [
        phrase.format(value=format_value(item), cases=format_case_count(item))
        for metric, phrase in phrases.items()
        for item in measurements
        if item.metric is metric
    ]
    yield f"{opening.format(sources)}, {join_words(clauses)}."
    if any(item.is_cross_validated for item in measurements):
        yield "Cases that took part in calibration were cross-validated."
    if any(item.is_in_sample for item in measurements):
        yield "Some cases may have taken part in calibration, and were not cross-validated."


def _describe_legacy_results(results: EvaluationResults, modality: Modality, name: str) -> str:
    description = results.legacy.descriptions.get(build_model_key(modality, name))
    return f"{relabel_legacy_text(description)} {LEGACY_NOTE}" if description else ""
