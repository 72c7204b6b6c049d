"""The binary questions that the verdicts and probabilities answer, each with the labels that can test it."""

from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass, replace
from statistics import fmean

from covidapp.core.labels import ETIOLOGIES, NON_COVID, PredictedLabel
from covidapp.evaluation.cases import CaseResult
from covidapp.evaluation.classification_metrics import ABNORMAL
from covidapp.evaluation.estimators import Cases

NORMAL, PNEUMONIA, COVID = PredictedLabel.NORMAL, PredictedLabel.PNEUMONIA, PredictedLabel.COVID
# A patient's verdict is the first of these that any of their cases has.
_VERDICT_PRIORITY = (COVID, PNEUMONIA, PredictedLabel.ABNORMAL, PredictedLabel.UNCERTAIN, NORMAL, None)


@dataclass(frozen=True)
class Target:
    """A condition to detect. A verdict in neither set is indeterminate, and so is a rejected case.

    Attributes
    ----------
    positive_labels, negative_labels
        The true classes with and without the condition. Cases with other labels do not count.
    positive_verdicts, negative_verdicts
        The verdicts that state and that deny it.
    prevalence
        The prevalence that the probabilities assume: half have an opacity, and half of those have COVID-19.
    """

    name: str
    positive_labels: Set[str]
    negative_labels: Set[str]
    positive_verdicts: Set[str]
    negative_verdicts: Set[str]
    prevalence: float = 0.5

    def build_complement(self, name: str) -> "Target":
        return Target(
            name,
            self.negative_labels,
            self.positive_labels,
            self.negative_verdicts,
            self.positive_verdicts,
            1 - self.prevalence,
        )

    def is_positive(self, case: CaseResult) -> bool:
        return case.reference.label in self.positive_labels

    def is_negative(self, case: CaseResult) -> bool:
        return case.reference.label in self.negative_labels

    def is_eligible(self, case: CaseResult) -> bool:
        """Whether the label tests the condition. A COVID-19-or-not classifier tests no condition but COVID-19."""
        is_answered = list(case.probabilities) != [COVID] or {COVID} in (self.positive_labels, self.negative_labels)
        return is_answered and (self.is_positive(case) or self.is_negative(case))

    def is_determinate(self, case: CaseResult) -> bool:
        return case.verdict in self.positive_verdicts or case.verdict in self.negative_verdicts

    def is_correct(self, case: CaseResult) -> bool:
        return case.verdict in (self.positive_verdicts if self.is_positive(case) else self.negative_verdicts)

    def get_probability(self, case: CaseResult) -> float:
        """Return the probability of the condition, given that one of the labels is true. It is 0.5 if rejected."""
        probabilities = dict(case.probabilities)
        if list(probabilities) == [COVID]:
            probabilities[PNEUMONIA] = 1 - probabilities[COVID]
        positive, negative = (
            sum(probabilities.get(label, 0) for label in labels)
            for labels in (self.positive_labels, self.negative_labels)
        )
        return positive / (positive + negative) if positive + negative else 0.5

    def is_confounded(self, cases: Cases) -> bool:
        """Whether a cause of pneumonia has only healthy cases to compare with, so any opacity would predict it."""
        labels = {case.reference.label for case in cases if self.is_eligible(case)}
        return self.name not in (ABNORMAL, NORMAL) and NORMAL in labels and len(labels) == 2


def _define_etiology(name: str, negative_labels: Set[str]) -> Target:
    return Target(name, {name}, negative_labels, {name}, set(PredictedLabel) - {name}, 0.25)


_OPACITY_CLASSES = frozenset({*ETIOLOGIES, ABNORMAL})
OPACITY_TARGET = Target(ABNORMAL, _OPACITY_CLASSES, {NORMAL}, _OPACITY_CLASSES, {NORMAL})
COVID_TARGET = _define_etiology(COVID.value, {NORMAL, PNEUMONIA, NON_COVID})
ETIOLOGY_TARGET = replace(COVID_TARGET, name="covid-against-pneumonia", negative_labels={PNEUMONIA}, prevalence=0.5)
# Each class against all others.
CLASS_TARGETS = [
    OPACITY_TARGET.build_complement(NORMAL.value),
    COVID_TARGET.build_complement(NON_COVID),
    _define_etiology(PNEUMONIA.value, {NORMAL, COVID}),
    COVID_TARGET,
    OPACITY_TARGET,
]


def aggregate_by_patient(cases: Cases) -> list[CaseResult]:
    """Merge the labelled cases that share a patient and a label.

    The verdict is positive if any case's is, and the probabilities are the means over the accepted cases.
    """
    groups = defaultdict(list)
    for case in cases:
        if case.reference.label:
            groups[case.reference.patient, case.reference.label].append(case)
    patients = []
    for group in groups.values():
        accepted = [case.probabilities for case in group if case.probabilities]
        names = accepted[0] if accepted else ()
        patients.append(
            CaseResult(
                replace(group[0].reference, grades={}),
                verdict=min((case.verdict for case in group), key=_VERDICT_PRIORITY.index),
                probabilities={name: fmean(values.get(name, 0) for values in accepted) for name in names},
            )
        )
    return patients
