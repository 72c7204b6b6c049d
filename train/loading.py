"""Data loaders. Each sample has its own seed, so a run does not depend on its worker count or on being resumed."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from train.config import Hardware, TrainingConfig
from train.data.dataset import DatasetRecord
from train.tasks.base import Batch, Sample, Task

# A record's index, and the seed of its augmentation or None for none.
SampleKey = tuple[int, tuple[int, ...] | None]
ECHO_BUFFER_BATCH_COUNT, ECHO_MIXED_BATCH_COUNT = 128, 4


class SampleDataset(Dataset[Sample]):
    def __init__(self, task: Task, records: Sequence[DatasetRecord]) -> None:
        self.task, self.records = task, records

    def __getitem__(self, key: SampleKey) -> Sample:
        index, seed = key
        return self.task.load_sample(self.records[index], np.random.default_rng(seed) if seed else None)


def create_training_loader(
    task: Task, records: Sequence[DatasetRecord], config: TrainingConfig, hardware: Hardware, first_epoch: int
) -> DataLoader[Sample]:
    """Return one endless loader for all epochs, so that its workers start once and prefetch during validation."""
    weights, sample_count = task.compute_sampling_weights(records), config.samples_per_epoch or len(records)

    def generate_batches() -> Iterator[list[SampleKey]]:
        for epoch in itertools.count(first_epoch):
            rng = np.random.default_rng([config.seed, epoch])
            indices = rng.choice(len(records), sample_count, p=weights / weights.sum()).tolist()
            keys: list[SampleKey] = [(index, (config.seed, epoch, count)) for count, index in enumerate(indices)]
            yield from (keys[start : start + config.batch_size] for start in range(0, len(keys), config.batch_size))

    return _create_loader(task, records, hardware, batch_sampler=generate_batches())


def echo_batches(batches: Iterable[Batch], echo_factor: int) -> Iterator[Batch]:
    """Follow each batch by `echo_factor` - 1 mixtures of recent batches (data echoing)."""
    buffer: deque[Batch] = deque(maxlen=ECHO_BUFFER_BATCH_COUNT if echo_factor > 1 else 0)
    for batch in batches:
        yield batch
        buffer.append(batch)
        for _ in range(echo_factor - 1):
            parts = [buffer[index] for index in torch.randint(len(buffer), (ECHO_MIXED_BATCH_COUNT,)).tolist()]
            yield {
                name: torch.cat([part[name][offset :: len(parts)] for offset, part in enumerate(parts)])
                for name in batch
            }


def create_validation_loader(
    task: Task, records: Sequence[DatasetRecord], batch_size: int, hardware: Hardware
) -> DataLoader[Sample]:
    keys = [(index, None) for index in range(len(records))]
    return _create_loader(task, records, hardware, sampler=keys, batch_size=batch_size)


def _create_loader(
    task: Task, records: Sequence[DatasetRecord], hardware: Hardware, **sampling: Any
) -> DataLoader[Sample]:
    return DataLoader(
        SampleDataset(task, records),
        num_workers=hardware.worker_count,
        persistent_workers=hardware.worker_count > 0,
        pin_memory=hardware.device.type == "cuda",
        worker_init_fn=_limit_worker_threads,
        **sampling,
    )


def _limit_worker_threads(_worker_index: int) -> None:
    cv2.setNumThreads(0)
