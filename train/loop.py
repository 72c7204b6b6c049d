"""The training loop."""

import copy
import json
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn
from tqdm import tqdm

from covidapp.core.files import compute_sha256, write_atomically
from covidapp.errors import DataError
from train.config import Hardware, TrainingConfig
from train.data.dataset import DatasetRecord, compute_data_checksum
from train.initial_weights import load_initial_weights
from train.loading import create_training_loader, create_validation_loader, echo_batches
from train.plots import plot_curves
from train.schedule import Schedule
from train.tasks.base import Batch, Outputs, Task
from train.tasks.losses import compute_metric

WARMUP_FRACTION = 0.04
MAX_GRADIENT_NORM = 5.0
# The weight of the annotations' loss, beside a teacher's at 1.
SUPERVISED_WEIGHT = 0.35
LAST_CHECKPOINT, BEST_CHECKPOINT = "last.pt", "best.pt"


class Trainer:
    """Keeps `last.pt`, `best.pt`, `history.json` and `curves.png` in `run_directory`, and resumes from there.

    `teachers` are by the checksums of their files. `origin` is stored with the run, to say where it was trained.
    """

    def __init__(
        self,
        task: Task,
        config: TrainingConfig,
        run_directory: Path,
        hardware: Hardware,
        *,
        initial_weights: Path | None = None,
        teachers: Mapping[str, nn.Module] | None = None,
        origin: Mapping[str, str] | None = None,
    ) -> None:
        self.task, self.config, self.run_directory, self.hardware = task, config, run_directory, hardware
        self.origin = {"device": hardware.device_name, **(origin or {})}
        self.history: list[dict[str, float]] = []
        torch.manual_seed(config.seed)
        torch.backends.cudnn.benchmark = True
        is_resumed = (run_directory / LAST_CHECKPOINT).exists()
        self.network = task.build_network(pretrained=not (is_resumed or initial_weights))
        if initial_weights and not is_resumed:
            load_initial_weights(self.network, initial_weights, task.create_dummy_input())
        frozen_prefixes = tuple(chain.from_iterable(map(task.list_stage_prefixes, range(config.frozen_stage_count))))
        for name, parameter in self.network.named_parameters():
            parameter.requires_grad_(not name.startswith(frozen_prefixes))
        self.teachers = list((teachers or {}).values())
        for network in (self.network, *self.teachers):
            network.to(hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.ema_network = copy.deepcopy(self.network).eval()
        self._ema_tensors, self._tensors = _get_float_tensors(self.ema_network), _get_float_tensors(self.network)
        self.optimizer = _create_optimizer(self.network, config)
        self.scaler = torch.amp.GradScaler(enabled=hardware.autocast_dtype is torch.float16)
        self._identity = {
            "task": repr(task),
            "hyperparameters": config.model_dump_json(),
            "initial weights": compute_sha256(initial_weights) if initial_weights else "",
            "teachers": " ".join(teachers or ()),
        }

    def fit(self, records: Sequence[DatasetRecord]) -> list[dict[str, float]]:
        """Train on the `train` split, and leave the selected epoch's weights in `ema_network`.

        Returns
        -------
        The losses, metrics and seconds of each epoch.

        Raises
        ------
        DataError
            If `train` or `val` is empty, or if `run_directory` has a run with other data, settings or initial weights.
        """
        training, validation = ([record for record in records if record.split == name] for name in ("train", "val"))
        if not training or not validation:
            raise DataError(f"{self.task.spec.key} needs rows with its labels in both train and val.")
        self._identity["data"] = compute_data_checksum(training + validation)
        self._resume_run()
        if len(self.history) < self.config.epochs:
            self._train_remaining_epochs(training, validation)
        self.ema_network.load_state_dict(torch.load(self.run_directory / BEST_CHECKPOINT, self.hardware.device))
        return self.history

    def predict(self, records: Sequence[DatasetRecord]) -> list[tuple[Outputs, Batch]]:
        """Return the outputs of `ema_network` and the batch, for each batch of prepared records."""
        loader = create_validation_loader(self.task, records, self.config.batch_size, self.hardware)
        with torch.no_grad():
            return [
                (self._run_network(self.ema_network, batch["image"]), batch) for batch in self._move_to_device(loader)
            ]

    def _train_remaining_epochs(self, training: list[DatasetRecord], validation: list[DatasetRecord]) -> None:
        config = self.config
        schedule = Schedule(config, len(training), first_epoch=len(self.history))
        self.run_directory.mkdir(parents=True, exist_ok=True)
        self.task.prepare_records(training + validation)
        loader = create_training_loader(self.task, training, config, self.hardware, len(self.history))
        batches = echo_batches(self._move_to_device(loader), config.echo_factor)
        validation_loader = create_validation_loader(self.task, validation, config.batch_size, self.hardware)
        for epoch in range(len(self.history), config.epochs):
            start_time = time.perf_counter()
            results = self._train_epoch(batches, schedule, epoch)
            results["samples_per_second"] = results["samples"] / (time.perf_counter() - start_time)
            results |= self._validate(self._move_to_device(validation_loader))
            self.history.append(results | {"seconds": time.perf_counter() - start_time})
            self._save_checkpoints()
            print(
                f"{self.run_directory.name} epoch {epoch + 1}/{config.epochs}: val loss {results['val_loss']:.4f}, "
                f"val score {results['val_score']:.4f}, {results['samples_per_second']:,.0f} samples/s",
                flush=True,
            )

    def _train_epoch(self, batches: Iterator[Batch], schedule: Schedule, epoch: int) -> dict[str, float]:
        self.network.train()
        for layer in self.network.modules():
            if self.config.freeze_batch_norm and isinstance(layer, nn.BatchNorm2d):
                layer.eval()
        losses, metric_terms, sample_count = [], [], 0
        first_step = int(sum(results["steps"] for results in self.history))
        name, step_count = self.run_directory.name, schedule.step_count
        progress_values = tqdm(
            schedule.iterate_epoch(epoch), name, step_count, mininterval=1, leave=False, disable=None
        )
        for step, (progress, batch) in enumerate(zip(progress_values, batches, strict=False), start=first_step):
            if step == first_step:
                # Seeded here, since creating the loader's iterator draws from the same generator.
                torch.manual_seed(self.config.seed * 100_003 + epoch)
            self._set_learning_rate(progress)
            loss, outputs = self._compute_loss(batch)
            self.optimizer.zero_grad()
            self.scaler.scale(loss).backward()
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.network.parameters(), MAX_GRADIENT_NORM)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            ema_decay = min(self.config.ema_decay, step / (step + 9))
            get_ema_multi_avg_fn(ema_decay)(self._ema_tensors, self._tensors, step)
            # These stay on the device, since reading a value would make the CPU wait for the GPU.
            losses.append(loss.detach())
            metric_terms.append(self.task.count_metric_terms(tuple(output.detach() for output in outputs), batch))
            sample_count += len(batch["image"])
        return _summarize_batches("train", losses, metric_terms) | {"steps": len(losses), "samples": sample_count}

    def _compute_loss(self, batch: Batch) -> tuple[Tensor, Outputs]:
        """Return the loss, and the outputs for the batch's own images."""
        images = batch["image"]
        if not self.teachers:
            outputs = self._run_network(self.network, images)
            return self.task.compute_loss(outputs, batch), outputs
        count = round(self.config.mixup_fraction * len(images))
        ratio = torch.rand(count, 1, 1, 1, device=images.device)
        student_input, teacher_input = (
            torch.cat([values, values[:count].lerp(values.flip(0)[:count], ratio)])
            for values in (images, batch.get("teacher_image", images))
        )
        with torch.no_grad():
            logits = torch.stack([self._run_network(teacher, teacher_input)[0] for teacher in self.teachers]).mean(0)
        all_outputs = self._run_network(self.network, student_input)
        outputs = tuple(output[: len(images)] for output in all_outputs)
        supervised_loss = SUPERVISED_WEIGHT * self.task.compute_loss(outputs, batch)
        return self.task.compute_distillation_loss(all_outputs, logits, batch) + supervised_loss, outputs

    @torch.no_grad()
    def _validate(self, batches: Iterable[Batch]) -> dict[str, float]:
        losses, metric_terms = [], []
        for batch in batches:
            outputs = self._run_network(self.ema_network, batch["image"])
            losses.append(self.task.compute_loss(outputs, batch))
            metric_terms.append(self.task.count_metric_terms(outputs, batch))
        return _summarize_batches("val", losses, metric_terms)

    def _move_to_device(self, batches: Iterable[Batch]) -> Iterable[Batch]:
        for batch in batches:
            yield {name: value.to(self.hardware.device, non_blocking=True) for name, value in batch.items()}

    def _run_network(self, network: nn.Module, images: Tensor) -> Outputs:
        dtype = self.hardware.autocast_dtype
        with torch.autocast(self.hardware.device.type, dtype, enabled=dtype is not None):
            outputs = network(images.contiguous(memory_format=torch.channels_last))
        return tuple(output.float() for output in outputs)

    def _set_learning_rate(self, progress: float) -> None:
        if self.config.use_cosine_decay:
            factor = min(progress / WARMUP_FRACTION, 0.01 + 0.495 * (1 + math.cos(math.pi * progress)))
            for group in self.optimizer.param_groups:
                group["lr"] = group["peak_lr"] * factor

    def _get_stateful_objects(self) -> dict[str, Any]:
        return {"network": self.network, "ema": self.ema_network, "optimizer": self.optimizer, "scaler": self.scaler}

    def _resume_run(self) -> None:
        if not (self.run_directory / LAST_CHECKPOINT).exists():
            return
        checkpoint = torch.load(self.run_directory / LAST_CHECKPOINT, self.hardware.device)
        stored_identity = checkpoint.get("run_identity", {})
        if differences := [name for name, value in self._identity.items() if stored_identity.get(name) != value]:
            raise DataError(
                f"{self.run_directory} has a run with other {' and '.join(differences)}, so it cannot be resumed. "
                "Remove it, or pass another --runs."
            )
        self.history = checkpoint["history"]
        if len(self.history) == self.config.epochs:
            self.origin = checkpoint["origin"]
            return
        for name, stateful in self._get_stateful_objects().items():
            stateful.load_state_dict(checkpoint[name])

    def _save_checkpoints(self) -> None:
        scores = [results["val_score"] for results in self.history]
        if not self.config.keep_best or scores[-1] >= max(scores):
            save_checkpoint(self.ema_network.state_dict(), self.run_directory / BEST_CHECKPOINT)
        summary = {"origin": self.origin, "run_identity": self._identity, "history": self.history}
        # A finished run needs no optimizer state, which is most of a checkpoint's size.
        stateful_objects = self._get_stateful_objects() if len(scores) < self.config.epochs else {}
        states = {name: stateful.state_dict() for name, stateful in stateful_objects.items()}
        save_checkpoint(states | summary, self.run_directory / LAST_CHECKPOINT)
        (self.run_directory / "history.json").write_text(json.dumps(summary), encoding="utf-8")
        if len(scores) < 20 or len(scores) % 20 == 0 or len(scores) == self.config.epochs:
            plot_curves(self.history, self.task.metric_name, self.run_directory / "curves.png")


def save_checkpoint(state: dict[str, Any], path: Path) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        torch.save(state, file)


def _create_optimizer(network: nn.Module, config: TrainingConfig) -> torch.optim.Optimizer:
    """Biases and normalization parameters get no weight decay."""
    parameters: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in network.named_parameters():
        learning_rate = config.learning_rate * (config.encoder_rate_factor if name.startswith("encoder.") else 1)
        if config.max_full_rate_fan_in and parameter.ndim == 2:
            learning_rate *= min(config.max_full_rate_fan_in / parameter.shape[1], 1)
        parameters.setdefault((learning_rate, config.weight_decay * (parameter.ndim > 1)), []).append(parameter)
    groups = [
        {"params": members, "lr": learning_rate, "peak_lr": learning_rate, "weight_decay": weight_decay}
        for (learning_rate, weight_decay), members in parameters.items()
    ]
    return torch.optim.SGD(groups) if config.use_sgd else torch.optim.AdamW(groups, fused=True)


def _get_float_tensors(network: nn.Module) -> list[Tensor]:
    """Return views of the weights and of the batch norms' statistics."""
    return [value for value in network.state_dict().values() if value.is_floating_point()]


def _summarize_batches(split: str, losses: list[Tensor], metric_terms: list[Tensor]) -> dict[str, float]:
    return {
        f"{split}_loss": float(torch.stack(losses).mean()),
        f"{split}_score": compute_metric(torch.stack(metric_terms).sum(0)),
    }
