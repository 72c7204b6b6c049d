"""The tables of the docs, the model card and the Evidence tab, built from a weights manifest."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from covidapp.core.labels import Modality
from covidapp.models.evaluation_results import (
    CALIBRATION_SPLIT,
    CHAIN_METHOD,
    DEFAULT_METHOD,
    EXPERIMENT_PREFIX,
    EvaluationResults,
    Measurement,
    Metric,
    Table,
    Unit,
)
from covidapp.models.manifest import Manifest
from covidapp.render.evidence import (
    LEGACY_NOTE,
    format_case_count,
    format_input_type,
    format_value,
    relabel_legacy_text,
)

HEADLINE_TABLE_KEY = "headline"
MISSING_CELL = "–"
SHORT_HASH_LENGTH = 12
CT, XRAY = Modality.CT, Modality.XRAY
_FOOTNOTES = {
    "†": "Cross-validated by patient, since some of these cases took part in calibration.",
    "‡": "Not cross-validated, although some of these cases may have taken part in calibration.",
}
_EXTERNAL_NOTE = "A source is external if it trained no network that ran."

METRIC_TITLES = {
    Metric.HEALTHY_CALLED_NORMAL: "Healthy called normal",
    Metric.ILL_CALLED_NORMAL: "Pneumonia called normal",
    Metric.NON_COVID_CALLED_NORMAL: "Non-COVID called normal",
    Metric.UNCERTAIN: "Uncertain or refused",
    Metric.RIGHT_TYPE: "Right type",
    Metric.WRONG_TYPE: "Wrong type",
    Metric.COVID_NAMED_COVID: "COVID-19 named",
    Metric.PNEUMONIA_NAMED_COVID: "Other pneumonia named COVID-19",
    Metric.OTHERS_NAMED_COVID: "All others named COVID-19",
    Metric.ILL_AUC: "AUC, ill against healthy",
    Metric.ILL_BALANCED_ACCURACY: "Balanced accuracy, ill against healthy",
    Metric.ILL_CALIBRATION_ERROR: "Calibration error of ill",
    Metric.COVID_AUC: "AUC, COVID-19 against all else",
    Metric.COVID_BALANCED_ACCURACY: "Balanced accuracy, COVID-19 against all else",
    Metric.LUNG_DICE: "Lung Dice",
    Metric.LESION_DICE_POOLED: "Lesion Dice, pooled",
    Metric.LESION_DICE_MEAN: "Lesion Dice, mean",
    Metric.LESION_RECALL: "Lesions detected",
    Metric.EFFUSION_DICE: "Effusion Dice",
    Metric.EFFUSION_AS_LESION: "Effusion marked as lesion",
    Metric.LOBE_DICE: "Dice",
    Metric.INVOLVEMENT_ERROR_PCT: "Absolute error of involvement, points",
    Metric.NON_COVID_INVOLVEMENT_PCT: "Mean involvement of non-COVID, %",
    Metric.WITHIN_RALE_BAND: "Within the RALE band",
    Metric.GRADE_SPEARMAN: "Spearman with the grade",
    Metric.SEVERITY_WITHIN_ONE: "25-point score within ±1",
    Metric.CHEST_ACCEPTED: "Chest scans accepted",
    Metric.NON_CHEST_ACCEPTED: "Others accepted",
    Metric.FLAGGED_ERROR_RATE: "Errors, flagged",
    Metric.UNFLAGGED_ERROR_RATE: "Errors, not flagged",
    Metric.FLAGGED_LESION_DICE: "Mean lesion Dice, flagged",
    Metric.UNFLAGGED_LESION_DICE: "Mean lesion Dice, not flagged",
    Metric.SAME_VERDICT: "Same verdict",
    Metric.SAME_NORMALITY: "Same on normal or not",
    Metric.LESION_DICE_CHANGE: "Change in lesion Dice",
    **{metric: metric.capitalize() for metric in map(Metric, ("precision", "recall", "accuracy", "loss"))},
    **{metric: metric.capitalize() for metric in (Metric.SENSITIVITY, Metric.SPECIFICITY)},
    **{
        metric: metric.upper()
        for metric in map(Metric, ("voe", "rvd", "asd", "rmsd", "msd", "ppv", "npv", "f1", "mcc"))
    },
}


class TableSpec(NamedTuple):
    """A table with a column for each of `metrics`, and a row for each cohort.

    Attributes
    ----------
    is_pooled
        Show only the pooled cohorts, instead of each source.
    subset_title
        The heading of a column for the measurements' subsets.
    method
        None stands for every method but the default one and the experiments.
    """

    title: str
    metrics: tuple[Metric, ...]
    note: str
    is_pooled: bool = False
    subset_title: str = ""
    method: str | None = DEFAULT_METHOD


class Claim(NamedTuple):
    """A paper's figure, the trials of our experiment that repeat it, and the shipped model's external metric."""

    title: str
    published_value: float
    experiment: str
    trial: str
    grouped_trial: str = ""
    shipped: tuple[str, Modality, Metric] | None = None


TABLE_SPECS = {
    "verdicts": TableSpec(
        "Normal or not",
        (Metric.HEALTHY_CALLED_NORMAL, Metric.ILL_CALLED_NORMAL, Metric.UNCERTAIN, Metric.ILL_AUC),
        "Pneumonia includes COVID-19. An ill patient's image that is known to be clear is not counted.",
    ),
    "types": TableSpec(
        "The type of a pneumonia",
        (
            Metric.COVID_NAMED_COVID,
            Metric.PNEUMONIA_NAMED_COVID,
            Metric.OTHERS_NAMED_COVID,
            Metric.WRONG_TYPE,
            Metric.COVID_AUC,
        ),
        "All others are the accepted cases without COVID-19, healthy or not. Wrong types are a fraction of all "
        "pneumonias.",
    ),
    "calibration": TableSpec(
        "Calibration",
        (Metric.ILL_CALIBRATION_ERROR,),
        "The expected calibration error of 1 − `p_normal` in ten bins, with the ill and the healthy weighted equally.",
        is_pooled=True,
    ),
    "masks": TableSpec(
        "Masks",
        (Metric.LESION_DICE_POOLED, Metric.LESION_DICE_MEAN, Metric.LUNG_DICE),
        "Pooled Dice counts the pixels of all cases together. Mean Dice averages the cases whose reference is not "
        "empty. A refused case counts as an empty mask.",
    ),
    "lesion-sizes": TableSpec(
        "CT lesions by size",
        (Metric.LESION_RECALL,),
        "A lesion is a connected component of a slice's reference mask, and is detected if any of it is marked. "
        "n counts the slices with such a lesion.",
        is_pooled=True,
        subset_title="Area, in pixels of 512²",
    ),
    "involvement": TableSpec(
        "Involvement",
        (Metric.WITHIN_RALE_BAND, Metric.GRADE_SPEARMAN, Metric.INVOLVEMENT_ERROR_PCT),
        "The grade is the middle of the RALE band on X-ray, and radiologists' visual percentage on CT. The error is "
        "against reference masks, in percentage points of the lung.",
    ),
    "other-disease": TableSpec(
        "Cases labelled only as non-COVID",
        (
            Metric.NON_COVID_CALLED_NORMAL,
            Metric.NON_COVID_INVOLVEMENT_PCT,
            Metric.EFFUSION_DICE,
            Metric.EFFUSION_AS_LESION,
        ),
        "Refused cases are not counted.",
    ),
    "flags": TableSpec(
        "Errors by flag, on external data",
        (
            Metric.FLAGGED_ERROR_RATE,
            Metric.UNFLAGGED_ERROR_RATE,
            Metric.FLAGGED_LESION_DICE,
            Metric.UNFLAGGED_LESION_DICE,
        ),
        "An error is a pneumonia called normal or a healthy case not called normal, before any flag changes the "
        "verdict.",
        is_pooled=True,
        subset_title="Flag",
    ),
    "lobes": TableSpec(
        "Estimated lobes",
        (Metric.LOBE_DICE, Metric.SEVERITY_WITHIN_ONE),
        "The lobe masks come without their CT, so the lungs are the reference's, and the score is tested with "
        "synthetic lesions.",
        is_pooled=True,
        subset_title="Lobe",
    ),
    "exports": TableSpec(
        "Other exports of a CT slice",
        (Metric.SAME_VERDICT, Metric.SAME_NORMALITY, Metric.LESION_DICE_CHANGE),
        "Each slice is compared with its original. The slices are drawn from all test sources, external ones too. "
        "Windows are remapped from 8-bit images, with HU estimated from the air in the lungs.",
        is_pooled=True,
        subset_title="Export",
    ),
    "refusals": TableSpec(
        "Input validation",
        (Metric.CHEST_ACCEPTED, Metric.NON_CHEST_ACCEPTED),
        "A chest scan counts as accepted only with the right modality. The others among CT slices have no lung.",
        is_pooled=True,
    ),
    "paper-segmenters": TableSpec(
        "The published segmenters",
        (Metric.LESION_DICE_POOLED, Metric.LESION_DICE_MEAN),
        "The chain uses the watershed's lungs, and the other methods the U-Net's.",
        is_pooled=True,
        method=None,
    ),
    "two-path-measures": TableSpec(
        "The two-path paper's metrics",
        (
            Metric.PRECISION,
            Metric.RECALL,
            Metric.LESION_DICE_MEAN,
            Metric.VOE,
            Metric.RVD,
            Metric.ASD,
            Metric.RMSD,
            Metric.MSD,
        ),
        "Means over the cases, within the U-Net's lungs. F equals Dice. Distances are in pixels.",
        is_pooled=True,
        method="two-path",
    ),
    "paper-classifiers": TableSpec(
        "The published classifiers",
        (Metric.ILL_BALANCED_ACCURACY, Metric.COVID_BALANCED_ACCURACY),
        "With the watershed's lungs, at a probability threshold of 0.5. A refused case counts as misclassified.",
        is_pooled=True,
        method=None,
    ),
    "chain": TableSpec(
        "The published chain's verdicts",
        (Metric.HEALTHY_CALLED_NORMAL, Metric.ILL_CALLED_NORMAL, Metric.UNCERTAIN, Metric.WRONG_TYPE),
        "The watershed and the level set, with the four-block and two-path CNNs on CT, or the light CNN on X-ray.",
        is_pooled=True,
        method=CHAIN_METHOD,
    ),
    "watershed": TableSpec(
        "The watershed", (Metric.LUNG_DICE,), "Means over the cases.", is_pooled=True, method="watershed"
    ),
}
HEADLINE_ROWS = (
    (CT, Unit.SLICE, Metric.LESION_DICE_POOLED),
    (CT, Unit.SLICE, Metric.ILL_CALLED_NORMAL),
    (CT, Unit.SLICE, Metric.HEALTHY_CALLED_NORMAL),
    (CT, Unit.STUDY, Metric.LUNG_DICE),
    (CT, Unit.STUDY, Metric.ILL_AUC),
    (CT, Unit.STUDY, Metric.COVID_NAMED_COVID),
    (CT, Unit.STUDY, Metric.OTHERS_NAMED_COVID),
    (XRAY, Unit.IMAGE, Metric.LESION_DICE_MEAN),
    (XRAY, Unit.IMAGE, Metric.LUNG_DICE),
    (XRAY, Unit.IMAGE, Metric.ILL_CALLED_NORMAL),
    (XRAY, Unit.IMAGE, Metric.HEALTHY_CALLED_NORMAL),
    (XRAY, Unit.IMAGE, Metric.COVID_NAMED_COVID),
    (XRAY, Unit.IMAGE, Metric.WRONG_TYPE),
)
_CLASSIFIER_NOTE = "input {input_width}², {epochs} epochs, new splits of the train and val records."
_TWO_PATH_NOTE = (
    "with one seed. Pooled over sampled pixels of the test slices, inside lungs that include the true lesions; so the "
    "rows compare with each other, and not with the shipped model."
)
# The title and the note of each experiment.
EXPERIMENT_TEXTS = {
    "two-path-inputs": ("Two-path CNN: its inputs", "each run sees {sample_count:,} slices, " + _TWO_PATH_NOTE),
    "two-path-patches": (
        "Two-path CNN: patch sizes",
        "each run sees {sample_count:,} slices, with 16 patches from each, " + _TWO_PATH_NOTE,
    ),
    "four-block": ("Four-block CNN: the paper's splits", _CLASSIFIER_NOTE),
    "light-ct": ("Light CNN: five folds on CT", _CLASSIFIER_NOTE),
    "light-xray": ("Light CNN: five folds on X-ray, and without the watershed", _CLASSIFIER_NOTE),
}
_FOUR_BLOCK = ("four-block", CT, Metric.ILL_BALANCED_ACCURACY)
CLAIMS = (
    Claim(
        "Two-path CNN, lesion Dice",
        0.92,
        "two-path-inputs",
        "all three, 70/10/20 by image",
        "slice, LDN and clusters",
        ("two-path", CT, Metric.LESION_DICE_POOLED),
    ),
    Claim("Four-block CNN, accuracy, 80/20", 0.9959, "four-block", "80/20 by image", "80/20 by patient", _FOUR_BLOCK),
    Claim("Four-block CNN, accuracy, 70/30", 0.9917, "four-block", "70/30 by image", shipped=_FOUR_BLOCK),
    Claim("Four-block CNN, accuracy, 60/40", 0.9834, "four-block", "60/40 by image", shipped=_FOUR_BLOCK),
    Claim(
        "Light CNN on CT, accuracy",
        0.986,
        "light-ct",
        "at random, mean",
        "by block, mean",
        ("light", CT, Metric.COVID_BALANCED_ACCURACY),
    ),
    Claim(
        "Light CNN on X-ray, accuracy",
        0.988,
        "light-xray",
        "with the crop, mean",
        shipped=("light", XRAY, Metric.ILL_BALANCED_ACCURACY),
    ),
    Claim("The same without the watershed", 0.937, "light-xray", "without the crop, fold 1"),
)


def build_tables(manifest: Manifest) -> dict[str, Table]:
    """Return every table that has data, by the key that the docs' markers use."""
    tables = build_result_tables(manifest.evaluation_results)
    return tables | {"provenance": _build_provenance_table(manifest)} if manifest.models else tables


def build_result_tables(results: EvaluationResults) -> dict[str, Table]:
    """Return the tables of `results` by key. A legacy table is included unless a current one has its key."""
    legacy = {key: _relabel_legacy_table(table) for key, table in results.legacy.tables.items()}
    experiments = {method: _build_experiment_table(results, method) for method in results.experiment_settings}
    tables = {
        HEADLINE_TABLE_KEY: _build_headline_table(results),
        **{key: _build_cohort_table(results, spec) for key, spec in TABLE_SPECS.items()},
        **experiments,
    }
    if results.measurements or "claims" not in legacy:
        tables["claims"] = _build_claims_table(results, legacy | experiments)
    current = {key: _add_footnotes(table) for key, table in tables.items() if table.rows}
    return current | {key: table for key, table in legacy.items() if key not in current}


def build_comparison_table(title: str, measurements: Mapping[str, Sequence[Measurement]]) -> Table:
    """Return a table with a row for each input type and metric, and a column for each key of `measurements`."""
    cells: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for column, items in measurements.items():
        for item in items:
            metric_title = ", ".join(filter(None, (METRIC_TITLES[item.metric], item.subset)))
            cells[format_input_type(item.modality, item.unit), metric_title][column] = _format_cell(item)
    rows = [[*key, *(row.get(column, MISSING_CELL) for column in measurements)] for key, row in cells.items()]
    return Table(title, ["Input", "Metric", *measurements], rows, "Parentheses hold 95% intervals, by patient.")


def format_markdown(table: Table) -> str:
    """Return the table and its note in Markdown, without its title."""
    lines = [table.columns, ["---"] * len(table.columns), *table.rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + f"\n\n{table.note}\n"


def _get_footnote_mark(measurement: Measurement) -> str:
    return "†" if measurement.is_cross_validated else "‡" if measurement.is_in_sample else ""


def _format_cell(item: Measurement) -> str:
    return f"{format_value(item, with_interval=True)}{_get_footnote_mark(item)}, n={item.case_count}"


def _format_summary_cell(measurements: Sequence[Measurement]) -> str:
    cells = (f"{format_value(item)}{_get_footnote_mark(item)} ({format_case_count(item)})" for item in measurements)
    return next(cells, MISSING_CELL)


def _format_sources(measurements: Iterable[Measurement]) -> str:
    return ", ".join(sorted({source for measurement in measurements for source in measurement.sources}))


def _add_footnotes(table: Table) -> Table:
    text = "".join(cell for row in table.rows for cell in row)
    footnotes = [f"{mark} {footnote}" for mark, footnote in _FOOTNOTES.items() if mark in text]
    return replace(table, note=" ".join([table.note, *footnotes]))


def _build_cohort_table(results: EvaluationResults, spec: TableSpec) -> Table:
    groups: dict[tuple[str, str, bool], list[Measurement]] = defaultdict(list)
    for item in results.select(*spec.metrics):
        is_published = item.method != DEFAULT_METHOD and not item.method.startswith(EXPERIMENT_PREFIX)
        if item.method == spec.method or (spec.method is None and is_published):
            groups[item.method, format_input_type(item.modality, item.unit), not item.is_external].append(item)
    columns = ["Method"] * (spec.method is None) + ["Input", "Data"] + [spec.subset_title] * bool(spec.subset_title)
    rows = []
    for (method, input_type, is_internal), group in sorted(groups.items()):
        origin = "Internal" if is_internal else "External"
        sources = [] if spec.is_pooled else sorted({item.sources[0] for item in group if not item.is_pooled})
        cohorts = {
            f"{origin}: {source}": [item for item in group if not item.is_pooled and item.sources == (source,)]
            for source in sources
        }
        pooled = [item for item in group if item.is_pooled]
        if len(sources) != 1 or any(len(item.sources) > 1 for item in pooled):
            is_listed = spec.is_pooled and not is_internal and not spec.subset_title
            cohorts[f"{origin}: {_format_sources(pooled)}" if is_listed else f"{origin}, pooled"] = pooled
        for name, cohort in cohorts.items():
            for subset, cells in _pivot_by_subset(cohort, spec.metrics, _format_cell).items():
                labels = [method] * (spec.method is None) + [input_type, name] + [subset] * bool(spec.subset_title)
                rows.append(labels + cells)
    return Table(spec.title, columns + [METRIC_TITLES[metric] for metric in spec.metrics], rows, spec.note)


def _pivot_by_subset(
    measurements: Iterable[Measurement], metrics: Sequence[Metric], format_cell: Callable[[Measurement], str]
) -> dict[str, list[str]]:
    rows: dict[str, list[str]] = defaultdict(lambda: [MISSING_CELL] * len(metrics))
    for measurement in measurements:
        rows[measurement.subset][metrics.index(measurement.metric)] = format_cell(measurement)
    return rows


def _build_headline_table(results: EvaluationResults) -> Table:
    rows, external_measurements = [], []
    for modality, unit, metric in HEADLINE_ROWS:
        external, internal = (
            results.select(
                metric, method=DEFAULT_METHOD, modality=modality, unit=unit, is_pooled=True, is_external=is_external
            )
            for is_external in (True, False)
        )
        external_measurements += external
        if external or internal:
            labels = [format_input_type(modality, unit), METRIC_TITLES[metric]]
            rows.append([*labels, _format_summary_cell(external), _format_summary_cell(internal)])
    note = f"{_EXTERNAL_NOTE} Here those are: {_format_sources(external_measurements) or 'none'}."
    if any(CALIBRATION_SPLIT in item.splits for item in external_measurements):
        note += " Some of them guided the calibration and the choice of models."
    columns = ["Input", "Default models", "External sources", "Test data of the training sources"]
    return Table("Summary", columns, rows, f"{note} A dash means that there is no such data.")


def _build_experiment_table(results: EvaluationResults, method: str) -> Table:
    name, measurements = method.removeprefix(EXPERIMENT_PREFIX), results.select(method=method)
    title, note = EXPERIMENT_TEXTS.get(name, (name, ""))
    metrics = list(dict.fromkeys(measurement.metric for measurement in measurements))
    return Table(
        title,
        ["Run", *(METRIC_TITLES[metric] for metric in metrics)],
        [[trial, *cells] for trial, cells in _pivot_by_subset(measurements, metrics, format_value).items()],
        f"`python -m train experiment {name}`: {note.format(**results.experiment_settings[method])}",
    )


def _build_claims_table(results: EvaluationResults, experiment_tables: Mapping[str, Table]) -> Table:
    def get_trial_cell(claim: Claim, trial: str) -> str:
        """The value is read from the experiment's table, so that a legacy table serves too."""
        table = experiment_tables.get(EXPERIMENT_PREFIX + claim.experiment, Table("", [], [], ""))
        rows = (dict(zip(table.columns, row, strict=False)) for row in table.rows if row[0] == trial)
        return next((row[name] for row in rows for name in ("Accuracy", "F1", "F") if name in row), MISSING_CELL)

    def get_external_cell(claim: Claim) -> str:
        if claim.shipped is None:
            return MISSING_CELL
        method, modality, metric = claim.shipped
        unit = Unit.from_scan(modality, is_volume=False)
        return _format_summary_cell(
            results.select(metric, method=method, modality=modality, unit=unit, is_pooled=True, is_external=True)
        )

    rows = [
        [
            claim.title,
            f"{claim.published_value:.3f}",
            get_trial_cell(claim, claim.trial),
            get_trial_cell(claim, claim.grouped_trial),
            get_external_cell(claim),
        ]
        for claim in CLAIMS
    ]
    return Table(
        "The papers' claims beside our figures",
        ["Claim", "The paper's figure", "Ours, the paper's protocol", "Ours, by patient or block", "External"],
        rows if any(cell != MISSING_CELL for row in rows for cell in row[2:]) else [],
        "A dash is not measured. The papers used other data. The middle columns are from our experiments, and the last "
        "is of the shipped weights: pooled Dice, or balanced accuracy for ill against healthy (for the light CNN on "
        f"CT, COVID-19 against all else). {_EXTERNAL_NOTE}",
    )


def _build_provenance_table(manifest: Manifest) -> Table:
    def format_hash(digest: str) -> str:
        return digest[:SHORT_HASH_LENGTH] + "-dirty" * digest.endswith("-dirty")

    rows = []
    for key, entry in sorted(manifest.models.items()):
        training = entry.training
        parents = (
            f"{parent.role} {parent.name} ({format_hash(parent.sha256)})"
            + (f", from `{parent.command}`" if parent.command else "")
            + (f" at {format_hash(parent.commit)}" if parent.commit else "")
            for parent in training.parents
        )
        cells = (
            f"`{training.command}`" if training.command else "",
            format_hash(training.commit),
            format_hash(training.data_sha256),
            "; ".join(parents),
            ", ".join(training.sources),
            training.device,
            f"{training.samples_per_second:,.0f}" if training.samples_per_second else "",
        )
        rows.append([key, *(cell or MISSING_CELL for cell in cells)])
    return Table(
        "How each model was trained",
        ["Model", "Command", "Commit", "Data SHA-256", "Parents", "Training sources", "Device", "Samples per second"],
        rows,
        "Hashes are shortened, and the manifest has them in full. Training sources include those of the parents. A "
        "dash means none, or not recorded.",
    )


def _relabel_legacy_table(table: Table) -> Table:
    relabelled = Table(
        relabel_legacy_text(table.title),
        list(map(relabel_legacy_text, table.columns)),
        [list(map(relabel_legacy_text, row)) for row in table.rows],
        relabel_legacy_text(table.note),
    )
    return table if relabelled == table else replace(relabelled, note=f"{relabelled.note} {LEGACY_NOTE}")
