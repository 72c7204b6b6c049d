"""Running one recipe: select its records, train, record the provenance, and export."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import nn

from covidapp.core.files import compute_sha256
from covidapp.core.sampling import subsample_evenly
from covidapp.models.manifest import ParentModel, TrainingMetadata, build_model_key
from covidapp.models.weights import ModelRegistry
from covidapp.pipeline.options import Options
from train.config import Hardware
from train.data.dataset import TRAINING_SPLITS, DatasetRecord, compute_data_checksum
from train.data.model_labels import MASK_CACHE_NAME, add_model_labels, add_watershed_masks
from train.export import export_model
from train.initial_weights import find_manifest_entry
from train.loop import Trainer
from train.recipes import Recipe
from train.tasks.base import Task
from train.tasks.unet import UNetTask
from train.teachers import TEACHER_FILE_NAME, Teacher, save_teacher

COMMIT_VARIABLE = "COVIDAPP_COMMIT"
QUANTIZATION_SAMPLE_COUNT = 32


@dataclass(frozen=True)
class RunContext:
    """What the runs of one command share.

    Attributes
    ----------
    runs_directory
        Gets a subdirectory for each recipe, and the cached masks.
    labelling_weights
        Their U-Nets label the records that have no mask.
    command
        The command line as it is recorded, without local paths.
    """

    runs_directory: Path
    labelling_weights: ModelRegistry
    hardware: Hardware
    command: str = ""


@dataclass(frozen=True)
class TrainedModel:
    task: Task
    network: nn.Module
    validation_records: list[DatasetRecord]
    metadata: TrainingMetadata

    def export(self, weights_directory: Path) -> None:
        """Write the ONNX file and its manifest entry."""
        task = self.task
        records = subsample_evenly(self.validation_records, QUANTIZATION_SAMPLE_COUNT if task.is_quantized else 1)
        task.prepare_records(records)
        exported = [task.prepare_export(self.network, record) for record in records]
        network, image = exported[0]
        calibration_images = [image for _, image in exported] if task.is_quantized else []
        export_model(network, task.spec, image, weights_directory, self.metadata, calibration_images=calibration_images)


def is_teacher_task(task: Task) -> bool:
    return isinstance(task, UNetTask) and task.is_teacher


def select_training_records(task: Task, records: Sequence[DatasetRecord], context: RunContext) -> list[DatasetRecord]:
    """Return the records that `task` accepts, with the computed masks that it needs."""
    cache_directory, selected = context.runs_directory / MASK_CACHE_NAME, task.select_records(records)
    if task.needs_lungs:
        # The masks may show that a slice has no lung.
        selected = task.select_records(add_model_labels(selected, context.labelling_weights, cache_directory))
    return add_watershed_masks(selected, cache_directory) if task.needs_watershed else selected


def train_recipe(
    name: str,
    recipe: Recipe,
    records: Sequence[DatasetRecord],
    context: RunContext,
    *,
    initial_weights: Path | None = None,
    teachers: Sequence[Teacher] = (),
) -> TrainedModel:
    """Train or resume a recipe in the subdirectory `name` of the runs. A U-Net's run also writes a teacher file.

    Parameters
    ----------
    records
        Only the `train` and `val` splits are used.
    initial_weights
        A checkpoint or an ONNX file to start from, instead of the pretrained encoder.
    teachers
        Their mean logits are distilled into the network.
    """
    task = replace(recipe.task, is_distilled=bool(teachers))
    annotated = task.select_records([record for record in records if record.split in TRAINING_SPLITS])
    selected = select_training_records(task, annotated, context)
    trainer = Trainer(
        task,
        recipe.config,
        context.runs_directory / name,
        context.hardware,
        initial_weights=initial_weights,
        teachers={teacher.sha256: teacher.network for teacher in teachers},
        origin={"commit": get_commit()},
    )
    history = trainer.fit(selected)
    parents, sources = _describe_parents(selected, context, initial_weights, teachers)
    sources |= {record.source for record in selected if record.split == "train" and record.modality}
    metadata = TrainingMetadata(
        recipe=name,
        config=recipe.config.model_dump(by_alias=True),
        device=trainer.origin["device"],
        sources=sorted(sources),
        metric_name=task.metric_name,
        curves={key: [round(results[key], 4) for results in history] for key in history[0]},
        command=context.command,
        commit=trainer.origin["commit"],
        data_sha256=compute_data_checksum(annotated),
        parents=[ParentModel(**parent) for parent in parents],
        samples_per_second=round(float(np.median([results["samples_per_second"] for results in history])), 1),
    )
    if isinstance(task, UNetTask):
        path = trainer.run_directory / TEACHER_FILE_NAME
        save_teacher(
            trainer.ema_network,
            path,
            recipe=name,
            command=metadata.command,
            commit=metadata.commit,
            sources=metadata.sources,
        )
    return TrainedModel(task, trainer.ema_network, [record for record in selected if record.split == "val"], metadata)


def _describe_parents(
    records: Sequence[DatasetRecord], context: RunContext, initial_weights: Path | None, teachers: Sequence[Teacher]
) -> tuple[list[dict[str, str]], set[str]]:
    """Return the models that a run depends on, and the sources that trained them."""
    parents = [
        {
            "role": "teacher",
            "name": teacher.recipe,
            "sha256": teacher.sha256,
            "command": teacher.command,
            "commit": teacher.commit,
        }
        for teacher in teachers
    ]
    sources = {source for teacher in teachers for source in teacher.sources}
    for modality in sorted({record.modality for record in records if record.modality and _is_model_labelled(record)}):
        labeller = context.labelling_weights.manifest.models[build_model_key(modality, Options.segmenter)]
        parents.append({"role": "labeller", "name": labeller.spec.key, "sha256": labeller.sha256})
        sources |= set(labeller.training.sources)
    if initial_weights:
        parents.append(
            {"role": "initial weights", "name": initial_weights.stem, "sha256": compute_sha256(initial_weights)}
        )
        entry = find_manifest_entry(initial_weights)
        sources |= set(entry.training.sources if entry else ())
    return parents, sources


def _is_model_labelled(record: DatasetRecord) -> bool:
    return record.is_lung_model_labelled or record.is_lesion_model_labelled


def get_commit() -> str:
    """Return the checkout's commit, with "-dirty" if it has changes. A copy without git history sets the variable."""
    if COMMIT_VARIABLE in os.environ or not shutil.which("git"):
        return os.environ.get(COMMIT_VARIABLE, "")
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True).stdout.strip()
