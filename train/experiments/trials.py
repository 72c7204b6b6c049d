"""What the experiments share: new splits, and one run that is scored on its own test records."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from sklearn.model_selection import GroupShuffleSplit, StratifiedGroupKFold

from covidapp.evaluation.bootstrap import Estimate
from covidapp.evaluation.evaluator import build_measurement
from covidapp.models.evaluation_results import EXPERIMENT_PREFIX, Cohort, EvaluationResults, Metric, Unit
from covidapp.render.evidence_tables import build_result_tables, format_markdown
from train.data.dataset import TRAINING_SPLITS, DatasetRecord
from train.loop import Trainer
from train.recipes import Recipe
from train.report import save_results
from train.run import RunContext, select_training_records
from train.tasks.base import Batch, Task

VALIDATION_FRACTION = 0.125

GroupKey = Callable[[DatasetRecord], str]


def get_image_id(record: DatasetRecord) -> str:
    return str(record.image_path)


def get_patient_id(record: DatasetRecord) -> str:
    return record.group_id


@dataclass
class Experiment:
    """`input_width` and `epochs` override an experiment's reduced defaults. `patch_sizes` are (global, local)."""

    records: Sequence[DatasetRecord]
    context: RunContext
    input_width: int | None = None
    epochs: int | None = None
    patch_sizes: Sequence[tuple[int, int]] = ()
    results: EvaluationResults = field(default_factory=EvaluationResults)
    confusion_matrices: dict[str, list[list[int]]] = field(default_factory=dict)

    @property
    def directory(self) -> Path:
        return self.context.runs_directory / "experiments"

    def select_pool(self, task: Task) -> list[DatasetRecord]:
        """Return the records to split anew. The test split is excluded, so that it never trains a network."""
        records = [record for record in self.records if record.split in TRAINING_SPLITS]
        return select_training_records(task, records, self.context)

    def run_trial(
        self, key: str, name: str, recipe: Recipe, records: Sequence[DatasetRecord]
    ) -> tuple[torch.Tensor, Batch]:
        """Train, and return the logits and the targets of the records whose split is `test`."""
        run_directory = self.directory / key / "-".join(name.replace("/", " ").replace(",", "").split())
        config = recipe.override(epochs=self.epochs).config
        trainer = Trainer(recipe.task, config, run_directory, self.context.hardware)
        trainer.fit(records)
        test_records = [record for record in records if record.split == "test"]
        recipe.task.prepare_records(test_records)
        outputs, batches = zip(*trainer.predict(test_records), strict=True)
        targets = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0] if name != "image"}
        return torch.cat([logits for logits, *_ in outputs]), targets

    def add_scores(
        self, key: str, name: str, scores: Mapping[Metric, float | None], records: Sequence[DatasetRecord]
    ) -> None:
        """Record the scores of the trial `name`, measured on those of `records` whose split is `test`."""
        test_records = [record for record in records if record.split == "test"]
        cohort = Cohort(
            method=EXPERIMENT_PREFIX + key,
            modality=test_records[0].modality,
            unit=Unit.from_scan(test_records[0].modality, is_volume=False),
            sources=tuple(sorted({record.source for record in test_records})),
            splits=("test",),
            case_count=len(test_records),
            patient_count=len({record.group_id for record in test_records}),
        )
        self.results.measurements += [
            build_measurement(cohort, metric, Estimate(value, np.nan, np.nan), name)
            for metric, value in scores.items()
            if value is not None and np.isfinite(value)
        ]

    def add_settings(self, key: str, **settings: int) -> None:
        """Record the numbers that the note under the experiment's table quotes."""
        self.results.experiment_settings[EXPERIMENT_PREFIX + key] = settings

    def save_results(self, weights_directory: Path) -> None:
        """Merge the results into the weights manifest, and write each table beside the runs."""
        save_results(self.results, weights_directory)
        tables = build_result_tables(self.results)
        for method in self.results.experiment_settings:
            (self.directory / f"{method}.md").write_text(format_markdown(tables[method]), encoding="utf-8")


def split_holdout(records: Sequence[DatasetRecord], test_fraction: float, group_key: GroupKey) -> list[DatasetRecord]:
    return _assign_splits(records, _draw_groups(records, test_fraction, group_key), group_key)


def split_folds(records: Sequence[DatasetRecord], fold_count: int, group_key: GroupKey) -> list[list[DatasetRecord]]:
    folds = StratifiedGroupKFold(fold_count, shuffle=True, random_state=0).split(
        records, [record.label for record in records], list(map(group_key, records))
    )
    return [_assign_splits(records, {records[index] for index in indices}, group_key) for _, indices in folds]


def _draw_groups(records: Sequence[DatasetRecord], fraction: float, group_key: GroupKey) -> set[DatasetRecord]:
    """Return the records of that fraction of each class's groups."""
    drawn = set()
    for label in sorted({record.label for record in records}):
        members = [record for record in records if record.label == label]
        splitter = GroupShuffleSplit(1, test_size=fraction, random_state=0)
        _, indices = next(splitter.split(np.arange(len(members)), groups=list(map(group_key, members))))
        drawn |= {members[index] for index in indices}
    return drawn


def _assign_splits(
    records: Sequence[DatasetRecord], test: set[DatasetRecord], group_key: GroupKey
) -> list[DatasetRecord]:
    validation = _draw_groups([record for record in records if record not in test], VALIDATION_FRACTION, group_key)
    return [
        replace(record, split="test" if record in test else "val" if record in validation else "train")
        for record in records
    ]
