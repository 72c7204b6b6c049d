"""The measured results of a set of weights. `train` writes them, and `render.evidence` formats them."""

from dataclasses import dataclass, field, replace
from enum import StrEnum

from covidapp.core.labels import Modality
from covidapp.models.stored_fields import stored_as

# A method is one of these, the name of a non-default segmenter or classifier, or an experiment's prefixed name.
DEFAULT_METHOD, CHAIN_METHOD = "default", "chain"
EXPERIMENT_PREFIX = "experiment-"
# The subset of the flag metrics that stands for every flag that requests a review.
ANY_REVIEW_FLAG = "any review flag"
# The split that trains no network, but takes part in calibration.
CALIBRATION_SPLIT = "outside"


class Unit(StrEnum):
    """What one case is."""

    IMAGE = "image"
    SLICE = "slice"
    STUDY = "study"

    @classmethod
    def from_scan(cls, modality: Modality | None, *, is_volume: bool) -> "Unit":
        return cls.STUDY if is_volume else cls.SLICE if modality is Modality.CT else cls.IMAGE


class Metric(StrEnum):
    """What a measurement is of. "Ill" means labelled as COVID-19 or as other pneumonia."""

    # Verdicts, as fractions of the cases
    HEALTHY_CALLED_NORMAL = "healthy-called-normal"
    ILL_CALLED_NORMAL = "ill-called-normal"
    NON_COVID_CALLED_NORMAL = "non-covid-called-normal"
    UNCERTAIN = "uncertain"
    RIGHT_TYPE = "right-type"
    WRONG_TYPE = "wrong-type"
    COVID_NAMED_COVID = "covid-named-covid"
    PNEUMONIA_NAMED_COVID = "pneumonia-named-covid"
    OTHERS_NAMED_COVID = "others-named-covid"
    # Probabilities
    ILL_AUC = "ill-auc"
    ILL_BALANCED_ACCURACY = "ill-balanced-accuracy"
    ILL_CALIBRATION_ERROR = "ill-calibration-error"
    COVID_AUC = "covid-auc"
    COVID_BALANCED_ACCURACY = "covid-balanced-accuracy"
    # Masks
    LUNG_DICE = "lung-dice"
    LESION_DICE_POOLED = "lesion-dice-pooled"
    LESION_DICE_MEAN = "lesion-dice-mean"
    LESION_RECALL = "lesion-recall"
    EFFUSION_DICE = "effusion-dice"
    EFFUSION_AS_LESION = "effusion-as-lesion"
    LOBE_DICE = "lobe-dice"
    PRECISION = "precision"
    RECALL = "recall"
    VOE = "voe"
    RVD = "rvd"
    ASD = "asd"
    RMSD = "rmsd"
    MSD = "msd"
    # Involvement
    INVOLVEMENT_ERROR_PCT = "involvement-error-pct"
    NON_COVID_INVOLVEMENT_PCT = "non-covid-involvement-pct"
    WITHIN_RALE_BAND = "within-rale-band"
    GRADE_SPEARMAN = "grade-spearman"
    SEVERITY_WITHIN_ONE = "severity-within-one"
    # Input validation, flags and robustness
    CHEST_ACCEPTED = "chest-accepted"
    NON_CHEST_ACCEPTED = "non-chest-accepted"
    FLAGGED_ERROR_RATE = "flagged-error-rate"
    UNFLAGGED_ERROR_RATE = "unflagged-error-rate"
    FLAGGED_LESION_DICE = "flagged-lesion-dice"
    UNFLAGGED_LESION_DICE = "unflagged-lesion-dice"
    SAME_VERDICT = "same-verdict"
    SAME_NORMALITY = "same-normality"
    LESION_DICE_CHANGE = "lesion-dice-change"
    # Experiments
    ACCURACY = "accuracy"
    LOSS = "loss"
    SENSITIVITY = "sensitivity"
    SPECIFICITY = "specificity"
    PPV = "ppv"
    NPV = "npv"
    F1 = "f1"
    MCC = "mcc"


# The metrics that depend on the calibration, and to which cross-validation therefore applies.
CALIBRATED_METRICS = frozenset(
    {
        Metric.HEALTHY_CALLED_NORMAL,
        Metric.ILL_CALLED_NORMAL,
        Metric.NON_COVID_CALLED_NORMAL,
        Metric.UNCERTAIN,
        Metric.RIGHT_TYPE,
        Metric.WRONG_TYPE,
        Metric.COVID_NAMED_COVID,
        Metric.PNEUMONIA_NAMED_COVID,
        Metric.OTHERS_NAMED_COVID,
        Metric.ILL_AUC,
        Metric.ILL_BALANCED_ACCURACY,
        Metric.ILL_CALIBRATION_ERROR,
        Metric.COVID_AUC,
        Metric.COVID_BALANCED_ACCURACY,
        Metric.FLAGGED_ERROR_RATE,
        Metric.UNFLAGGED_ERROR_RATE,
    }
)


@dataclass(frozen=True, kw_only=True)
class Cohort:
    """The cases behind a result, and the method that analysed them.

    Attributes
    ----------
    is_external
        No source trained any network that ran.
    is_cross_validated
        The cases took part in calibration, so each was classified with a calibration fitted without its patient.
    is_pooled
        The cohort has every external source, or every internal one, instead of a single source.
    is_sampled
        Some of its studies are samples of a few slices.
    """

    method: str
    modality: Modality | None
    unit: Unit
    sources: tuple[str, ...]
    splits: tuple[str, ...]
    case_count: int
    patient_count: int
    is_external: bool = False
    is_cross_validated: bool = False
    is_pooled: bool = False
    is_sampled: bool = False


@dataclass(frozen=True, kw_only=True)
class Measurement(Cohort):
    """One number, with its 95% interval. `subset` names a lesion size, flag, export, lobe or trial."""

    metric: Metric
    subset: str = ""
    value: float
    interval: tuple[float, float] | None = None

    @property
    def is_in_sample(self) -> bool:
        """Whether the value depends on a calibration that may have been fitted on these cases."""
        return self.metric in CALIBRATED_METRICS and CALIBRATION_SPLIT in self.splits and not self.is_cross_validated


@dataclass(frozen=True, kw_only=True)
class ConfusionMatrix(Cohort):
    """`counts` has a row for each true class, and a column for each most probable class."""

    classes: list[str]
    counts: list[list[int]]


@dataclass(frozen=True, kw_only=True)
class ReliabilityCurve(Cohort):
    """The probability of being ill against its observed frequency, by bin, at a prevalence of 50%."""

    mean_confidence: list[float]
    observed_frequency: list[float]


@dataclass(frozen=True)
class Table:
    """Formatted cells. Only formats 1 and 2 stored these."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    note: str


@dataclass(frozen=True)
class LegacyConfusionMatrix:
    classes: list[str]
    counts: list[list[int]]


@dataclass(frozen=True)
class LegacyReliabilityCurve:
    mean_confidence: list[float] = field(metadata=stored_as("stated"))
    observed_frequency: list[float] = field(metadata=stored_as("true"))


@dataclass(frozen=True)
class LegacyResults:
    """What a manifest of format 1 or 2 stored, unchanged. None of it is known to be external."""

    tables: dict[str, Table] = field(default_factory=dict)
    values: dict[str, float] = field(default_factory=dict)
    confusion_matrices: dict[str, LegacyConfusionMatrix] = field(default_factory=dict, metadata=stored_as("confusion"))
    reliability_curves: dict[str, LegacyReliabilityCurve] = field(
        default_factory=dict, metadata=stored_as("calibration")
    )
    descriptions: dict[str, str] = field(default_factory=dict, metadata=stored_as("reliability"))


@dataclass
class EvaluationResults:
    """`experiment_settings` has the input size and training length of each experiment, by its method."""

    measurements: list[Measurement] = field(default_factory=list)
    confusion_matrices: list[ConfusionMatrix] = field(default_factory=list)
    reliability_curves: list[ReliabilityCurve] = field(default_factory=list)
    experiment_settings: dict[str, dict[str, int]] = field(default_factory=dict)
    legacy: LegacyResults = field(default_factory=LegacyResults)

    def select(self, *metrics: Metric, **attributes: object) -> list[Measurement]:
        """Return the measurements of any of `metrics` (by default, of all) that have the given field values."""
        return [
            measurement
            for measurement in self.measurements
            if (not metrics or measurement.metric in metrics)
            and all(getattr(measurement, name) == value for name, value in attributes.items())
        ]

    def update(self, newer: "EvaluationResults") -> None:
        """Add `newer`, which replaces earlier results of the same method, modality and metric."""
        replaced = {(item.method, item.modality, item.metric) for item in newer.measurements}
        self.measurements = [
            item for item in self.measurements if (item.method, item.modality, item.metric) not in replaced
        ] + newer.measurements
        for name in ("confusion_matrices", "reliability_curves"):
            replaced_methods = {(item.method, item.modality) for item in getattr(newer, name)}
            retained = [item for item in getattr(self, name) if (item.method, item.modality) not in replaced_methods]
            setattr(self, name, retained + getattr(newer, name))
        self.experiment_settings |= newer.experiment_settings
        tables = {key: table for key, table in self.legacy.tables.items() if key not in newer.experiment_settings}
        self.legacy = replace(self.legacy, tables=tables)

    def select_experiments(self) -> "EvaluationResults":
        """Return the results that stay valid when a model is replaced, since experiments train their own networks."""
        return EvaluationResults(
            [item for item in self.measurements if item.method.startswith(EXPERIMENT_PREFIX)],
            experiment_settings=dict(self.experiment_settings),
            legacy=LegacyResults(
                {key: table for key, table in self.legacy.tables.items() if key.startswith(EXPERIMENT_PREFIX)},
                {key: value for key, value in self.legacy.values.items() if key.startswith(EXPERIMENT_PREFIX)},
            ),
        )

    def select_summary(self, modality: Modality) -> "EvaluationResults":
        """Return the pooled results for `modality`, which are what a report quotes."""
        return EvaluationResults(
            self.select(modality=modality, is_pooled=True, subset=""),
            legacy=LegacyResults(descriptions=self.legacy.descriptions),
        )
