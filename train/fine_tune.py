"""Fine-tuning trained weights on a user's data, with the metrics before and after."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from covidapp.core.labels import CLASSES, Modality
from covidapp.errors import DataError
from covidapp.evaluation.cases import CaseResult
from covidapp.evaluation.evaluator import evaluate_cases, measure_cases
from covidapp.evaluation.metrics import DEFAULT_METRICS
from covidapp.models.evaluation_results import DEFAULT_METHOD, Measurement, Unit
from covidapp.models.weights import ModelRegistry, load_weights
from covidapp.render.evidence_tables import build_comparison_table, format_markdown
from train.calibrate import calibrate
from train.data.dataset import TRAINING_SPLITS, DatasetRecord
from train.evaluation.cases import list_cases, run_cases
from train.initial_weights import find_initial_weights
from train.recipes import RECIPES
from train.report import save_results
from train.run import RunContext, train_recipe
from train.working_weights import check_same_base

REPORT_NAME = "before-and-after.md"
EPOCHS = 5
# An epoch draws each training record about this often, within these bounds.
SAMPLES_PER_RECORD, MIN_SAMPLES_PER_EPOCH, MAX_SAMPLES_PER_EPOCH = 2, 200, 2000


def fine_tune(
    records: Sequence[DatasetRecord], context: RunContext, weights: ModelRegistry, **hyperparameters: Any
) -> str:
    """Train each default model that `records` can supervise, starting from `context.labelling_weights`.

    Parameters
    ----------
    weights
        A copy of the starting weights, which receives the new models.
    hyperparameters
        `TrainingConfig` fields that override the defaults, where they are not None.

    Returns
    -------
    The report, in Markdown.

    Raises
    ------
    DataError
        If there are no `test` records or nothing to train, or if `weights` is not a copy of the starting weights.
    """
    base = context.labelling_weights
    if not any(record.split == "test" for record in records):
        raise DataError("No row has the split 'test', so there is nothing to report before and after on.")
    names, notes = _find_trainable_recipes(records)
    if not names:
        raise DataError(" ".join(["Nothing can be trained.", *notes]))
    check_same_base(weights, base, [RECIPES[name].task.spec.key for name in names])
    for name in names:
        spec = RECIPES[name].task.spec
        initial_weights = find_initial_weights(str(base.directory), spec)
        train_count = sum(record.split == "train" and record.modality is spec.modality for record in records)
        sample_count = min(max(SAMPLES_PER_RECORD * train_count, MIN_SAMPLES_PER_EPOCH), MAX_SAMPLES_PER_EPOCH)
        recipe = RECIPES[name].adapt_for_fine_tuning(initial_weights).override(keep_best=True)
        recipe = recipe.override(epochs=EPOCHS, samples_per_epoch=sample_count).override(**hyperparameters)
        train_recipe(name, recipe, records, context, initial_weights=initial_weights).export(weights.directory)
    for modality in Modality:
        if _has_all_classes(records, modality):
            notes.append(calibrate(records, load_weights(weights.directory), modality))
    cases = list_cases(record for record in records if record.split == "test")
    before, after = run_cases(cases, base), run_cases(cases, load_weights(weights.directory))
    save_results(evaluate_cases(after, DEFAULT_METRICS, DEFAULT_METHOD), weights.directory)
    table = build_comparison_table(
        "On the test split", {"Before": _measure_all_sources(before), "After": _measure_all_sources(after)}
    )
    report = "\n".join([f"Fine-tuned: {', '.join(names)}.", *notes, "", table.title, "", format_markdown(table)])
    (context.runs_directory / REPORT_NAME).write_text(report, encoding="utf-8")
    return report


def _find_trainable_recipes(records: Sequence[DatasetRecord]) -> tuple[list[str], list[str]]:
    """Return the names of the recipes to run, and the reason for each that is skipped."""
    names, notes = [], []
    for modality in Modality:
        members = [record for record in records if record.modality is modality]
        if not members:
            continue
        splits = {record.split for record in members if record.lung_path or record.lesion_path or record.effusion_path}
        if splits >= set(TRAINING_SPLITS):
            names.append(f"{modality}-unet")
        else:
            notes.append(f"The {modality.display_name} U-Net needs rows with masks in both train and val.")
        if _has_all_classes(records, modality):
            names.append(f"{modality}-classifier")
        else:
            notes.append(
                f"The {modality.display_name} classifier and its calibration stay as they are: they need each of "
                f"{', '.join(CLASSES)} in both train and val."
            )
    return names, notes


def _has_all_classes(records: Sequence[DatasetRecord], modality: Modality) -> bool:
    present = {(record.split, record.label) for record in records if record.modality is modality}
    return present >= {(split, label) for split in TRAINING_SPLITS for label in CLASSES}


def _measure_all_sources(results: Sequence[CaseResult]) -> list[Measurement]:
    """All sources are pooled, since fine-tuning changes which of them are external."""
    measurements = []
    for modality, unit in product(Modality, Unit):
        cohort = [case for case in results if (case.reference.modality, case.reference.unit) == (modality, unit)]
        measurements += measure_cases(cohort, DEFAULT_METRICS, DEFAULT_METHOD, is_pooled=True)
    return measurements
