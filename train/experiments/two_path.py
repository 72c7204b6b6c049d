"""The experiments of the two-path CNN. Each scores sampled lung pixels of its test slices, pooled."""

from collections.abc import Mapping, Sequence
from itertools import product

from covidapp.evaluation.mask_metrics import score_masks
from covidapp.models.evaluation_results import Metric
from train.config import TrainingConfig
from train.data.dataset import DatasetRecord
from train.experiments.trials import Experiment, get_image_id, split_holdout
from train.plots import plot_bars
from train.recipes import TWO_PATH, Recipe
from train.run import select_training_records
from train.tasks.two_path import PatchTask, TwoPathTask

PATCH_SIZE_GRID = list(product((40, 50, 60, 70, 80), (11, 15, 21, 25)))
THREE_SIZES = [(40, 11), (60, 25), (80, 21)]
DENSE = TrainingConfig(
    epochs=8, batch_size=4, learning_rate=6e-4, samples_per_epoch=200, weight_decay=0.01, ema_decay=0.99
)
PATCHWISE = TrainingConfig(epochs=6, batch_size=4, learning_rate=5e-4, samples_per_epoch=800, ema_decay=0.99)
BY_IMAGE = "all three, 70/10/20 by image"
INPUTS = {
    "slice alone": (True, False, False),
    "slice and LDN": (True, False, True),
    "slice and clusters": (True, True, False),
    "slice, LDN and clusters": (True, True, True),
}


def compare_inputs(experiment: Experiment) -> None:
    """Train with each combination of input channels, and once more with a split by image."""
    records = _select_records(experiment)
    trials = {name: (TwoPathTask(TWO_PATH, switches), records) for name, switches in INPUTS.items()}
    trials[BY_IMAGE] = (
        TwoPathTask(TWO_PATH),
        split_holdout([record for record in records if record.split != "test"], 0.2, get_image_id),
    )
    _compare_trials(experiment, "two-path-inputs", trials, DENSE)


def compare_patch_sizes(experiment: Experiment) -> None:
    """Train with each pair of global and local patch sizes."""
    records = _select_records(experiment)
    trials = {
        f"global {global_size}, local {local_size}": (
            PatchTask(TWO_PATH, local_size=local_size, global_size=global_size),
            records,
        )
        for global_size, local_size in experiment.patch_sizes or THREE_SIZES
    }
    _compare_trials(experiment, "two-path-patches", trials, PATCHWISE)


def _select_records(experiment: Experiment) -> list[DatasetRecord]:
    return select_training_records(TwoPathTask(TWO_PATH), experiment.records, experiment.context)


def _compare_trials(
    experiment: Experiment,
    key: str,
    trials: Mapping[str, tuple[TwoPathTask, Sequence[DatasetRecord]]],
    config: TrainingConfig,
) -> None:
    f_scores = {}
    for name, (task, records) in trials.items():
        logits, batch = experiment.run_trial(key, name, Recipe(task, config), records)
        inside = batch["weight"] > 0
        scores = score_masks(
            (logits[:, 1] > logits[:, 0])[inside].cpu().numpy(), (batch["target"] > 0.5)[inside].cpu().numpy()
        )
        f_scores[name] = scores.f
        experiment.add_scores(
            key, name, {Metric.PRECISION: scores.precision, Metric.RECALL: scores.recall, Metric.F1: scores.f}, records
        )
    experiment.add_settings(key, sample_count=(experiment.epochs or config.epochs) * (config.samples_per_epoch or 0))
    plot_bars(f_scores, "F1", experiment.directory / f"{key}.png")
