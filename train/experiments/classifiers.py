"""The experiments of the four-block and the light CNN."""

from collections.abc import Sequence

import numpy as np
from sklearn import metrics

from covidapp.core.labels import Modality
from covidapp.models.evaluation_results import Metric
from train import recipes
from train.config import TrainingConfig
from train.data.dataset import DatasetRecord
from train.experiments.trials import Experiment, get_image_id, get_patient_id, split_folds, split_holdout
from train.plots import plot_confusion_matrices
from train.recipes import Recipe
from train.tasks.base import Task
from train.tasks.losses import compute_class_loss

FOLD_COUNT = 5
LIGHT_INPUT_WIDTH = 64
FOUR_BLOCK = TrainingConfig(epochs=16, batch_size=32, learning_rate=2e-3, ema_decay=0.95)
LIGHT_CT = TrainingConfig(epochs=24, batch_size=32, learning_rate=1e-3, ema_decay=0.99)
LIGHT_XRAY = TrainingConfig(epochs=20, batch_size=32, learning_rate=1e-3, ema_decay=0.99)


def run_four_block_splits(experiment: Experiment) -> None:
    """Train on the paper's three splits by image, and on one split by patient."""
    task = recipes.create_four_block_paper_task(experiment.input_width or 96)
    records = experiment.select_pool(task)
    for name, test_fraction, group_key in (
        ("80/20 by image", 0.2, get_image_id),
        ("70/30 by image", 0.3, get_image_id),
        ("60/40 by image", 0.4, get_image_id),
        ("80/20 by patient", 0.2, get_patient_id),
    ):
        _score_trial(experiment, "four-block", name, task, FOUR_BLOCK, split_holdout(records, test_fraction, group_key))
    _finish_experiment(experiment, "four-block", task, FOUR_BLOCK)


def run_light_ct_folds(experiment: Experiment) -> None:
    """Cross-validate with folds by image, and with folds by block."""
    task = recipes.create_light_paper_task(Modality.CT, experiment.input_width or LIGHT_INPUT_WIDTH)
    for name, group_key in (("at random", get_image_id), ("by block", get_patient_id)):
        splits = split_folds(experiment.select_pool(task), FOLD_COUNT, group_key)
        _score_folds(experiment, "light-ct", name, task, LIGHT_CT, splits)
    _finish_experiment(experiment, "light-ct", task, LIGHT_CT)


def run_light_xray_folds(experiment: Experiment) -> None:
    """Cross-validate with the watershed's crop, and repeat the first fold without it."""
    task, uncropped = (
        recipes.create_light_paper_task(Modality.XRAY, experiment.input_width or LIGHT_INPUT_WIDTH, crop=crop)
        for crop in (True, False)
    )
    splits = split_folds(experiment.select_pool(task), FOLD_COUNT, get_patient_id)
    _score_folds(experiment, "light-xray", "with the crop", task, LIGHT_XRAY, splits)
    _score_trial(experiment, "light-xray", "without the crop, fold 1", uncropped, LIGHT_XRAY, splits[0])
    _finish_experiment(experiment, "light-xray", task, LIGHT_XRAY)


def _score_folds(
    experiment: Experiment, key: str, name: str, task: Task, config: TrainingConfig, splits: list[list[DatasetRecord]]
) -> None:
    """Record the scores of each fold, and their mean."""
    fold_scores = [
        _score_trial(experiment, key, f"{name}, fold {number}", task, config, split)
        for number, split in enumerate(splits, 1)
    ]
    means = {metric: float(np.mean([scores[metric] for scores in fold_scores])) for metric in fold_scores[0]}
    experiment.add_scores(key, f"{name}, mean", means, [record for split in splits for record in split])


def _score_trial(
    experiment: Experiment, key: str, name: str, task: Task, config: TrainingConfig, records: Sequence[DatasetRecord]
) -> dict[Metric, float]:
    """Run one trial, and record and return its scores."""
    logits, batch = experiment.run_trial(key, name, Recipe(task, config), records)
    ground_truth, predicted = batch["label"].cpu().numpy(), logits.argmax(1).cpu().numpy()
    labels = list(range(len(task.spec.classes)))
    experiment.confusion_matrices[name] = metrics.confusion_matrix(ground_truth, predicted, labels=labels).tolist()
    # Each class against the rest, averaged; with two classes, COVID-19 against the rest.
    (tn, fp), (fn, tp) = metrics.multilabel_confusion_matrix(
        ground_truth, predicted, labels=labels if len(labels) > 2 else [1]
    ).transpose(1, 2, 0)
    ratios = {
        Metric.SENSITIVITY: (tp, fn),
        Metric.SPECIFICITY: (tn, fp),
        Metric.PPV: (tp, fp),
        Metric.NPV: (tn, fn),
        Metric.F1: (2 * tp, fp + fn),
    }
    scores = {
        Metric.ACCURACY: float(metrics.accuracy_score(ground_truth, predicted)),
        Metric.LOSS: float(compute_class_loss(logits, batch["label"])),
        **{metric: float(np.mean(hits / np.maximum(hits + misses, 1))) for metric, (hits, misses) in ratios.items()},
        Metric.MCC: float(metrics.matthews_corrcoef(ground_truth, predicted)),
    }
    experiment.add_scores(key, name, scores, records)
    return scores


def _finish_experiment(experiment: Experiment, key: str, task: Task, config: TrainingConfig) -> None:
    """Record the settings, and plot the confusion matrices."""
    experiment.add_settings(key, input_width=task.spec.preprocessing.size[0], epochs=experiment.epochs or config.epochs)
    path = experiment.directory / f"{key}-confusion.png"
    plot_confusion_matrices(experiment.confusion_matrices, task.spec.classes, path)
