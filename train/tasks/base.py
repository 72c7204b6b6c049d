"""The interface between a model and the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor, nn

from covidapp.core.arrays import FloatArray
from covidapp.errors import OptionError
from covidapp.models.manifest import ModelSpec
from train.data.dataset import DatasetRecord

Sample = dict[str, NDArray[Any]]
Batch = dict[str, Tensor]
Outputs = tuple[Tensor, ...]


@dataclass
class Task(ABC):
    """A model's network, samples, loss and validation metric. `is_distilled` is set when a run has teachers."""

    spec: ModelSpec
    is_distilled: bool = field(default=False, kw_only=True)
    metric_name: ClassVar[str]
    channel_count: ClassVar[int] = 1
    is_quantized: ClassVar[bool] = False

    @property
    def needs_lungs(self) -> bool:
        return self.spec.preprocessing.needs_lungs

    @property
    def needs_watershed(self) -> bool:
        return False

    @abstractmethod
    def build_network(self, *, pretrained: bool) -> nn.Module: ...

    def list_stage_prefixes(self, stage_index: int) -> list[str]:
        """Return the prefixes of the names of the parameters in one stage of the network."""
        return [f"encoder.stages.{stage_index}."]

    def create_dummy_input(self) -> Tensor:
        width, height = self.spec.preprocessing.size
        return torch.zeros(1, self.channel_count, height, width)

    @abstractmethod
    def accepts_record(self, record: DatasetRecord) -> bool: ...

    def select_records(self, records: Sequence[DatasetRecord]) -> list[DatasetRecord]:
        return [record for record in records if self.accepts_record(record)]

    @abstractmethod
    def prepare_records(self, records: Sequence[DatasetRecord]) -> None:
        """Precompute what `load_sample` needs for these records."""

    @abstractmethod
    def compute_sampling_weights(self, records: Sequence[DatasetRecord]) -> FloatArray:
        """Return each training record's relative probability of being drawn."""

    @abstractmethod
    def load_sample(self, record: DatasetRecord, rng: Generator | None) -> Sample:
        """Return `image` and the targets, augmented only with `rng`. Teachers get `teacher_image` if there is one."""

    @abstractmethod
    def compute_loss(self, outputs: Outputs, batch: Batch) -> Tensor: ...

    def compute_distillation_loss(self, outputs: Outputs, teacher_logits: Tensor, batch: Batch) -> Tensor:
        """`teacher_logits` are the mean of the teacher U-Nets' maps."""
        raise OptionError(f"{self.spec.key} cannot be trained with --teacher.")

    @abstractmethod
    def count_metric_terms(self, outputs: Outputs, batch: Batch) -> Tensor:
        """Return a (numerator, denominator) row for each component of the metric. They are summed over batches."""

    def prepare_export(self, network: nn.Module, record: DatasetRecord) -> tuple[nn.Module, FloatArray]:
        """Return the network in the form that is served, and an input to verify it with."""
        return network, self.load_sample(record, None)["image"]
