"""The hyperparameters of a run, and the hardware that it uses."""

from dataclasses import dataclass

import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from covidapp.core.resources import get_cpu_count
from covidapp.errors import OptionError

DEVICE_NAMES = ("auto", "cpu", "cuda")
MAX_DEFAULT_WORKERS = 12


class TrainingConfig(BaseModel):
    """Hyperparameters. The aliases are the keys in the weights manifest, and the command line's options.

    Attributes
    ----------
    samples_per_epoch
        None means the number of training records.
    encoder_rate_factor
        Scales the learning rate of a pretrained encoder.
    max_full_rate_fan_in
        A linear layer with more inputs gets a proportionally lower learning rate. Adam moves every weight alike, so
        the change of its output grows with their number.
    ema_decay
        The decay of the weights' exponential moving average. The averaged weights are validated and exported.
    freeze_batch_norm
        Keeps the batch norms' statistics, as initial weights from an ONNX file require.
    frozen_stage_count
        The network's first stages that are not trained. They have few weights, and their gradients are costly.
    keep_best
        Keep the epoch with the best validation metric, instead of the last.
    mixup_fraction
        With a teacher, each batch is extended by this fraction of blended images, which only the teacher labels.
    time_limit_minutes
        The run takes this long, whatever its `samples_per_epoch`, and the learning rate follows the elapsed time.
    echo_factor
        Optimizer steps per loaded batch. The extra steps reuse recent samples, which helps if loading is slow.
    """

    model_config = ConfigDict(frozen=True, populate_by_name=True, extra="forbid")

    epochs: PositiveInt
    batch_size: PositiveInt = Field(serialization_alias="batch")
    learning_rate: PositiveFloat = Field(serialization_alias="rate")
    samples_per_epoch: PositiveInt | None = Field(default=None, serialization_alias="samples")
    weight_decay: float = 0.0
    encoder_rate_factor: float = 1.0
    max_full_rate_fan_in: PositiveInt | None = None
    use_sgd: bool = Field(default=False, serialization_alias="sgd")
    use_cosine_decay: bool = Field(default=True, serialization_alias="cosine")
    ema_decay: float = Field(default=0.0, serialization_alias="averaging")
    seed: NonNegativeInt = 0
    freeze_batch_norm: bool = Field(default=False, serialization_alias="frozen_norms")
    frozen_stage_count: NonNegativeInt = 0
    keep_best: bool = True
    mixup_fraction: float = 0.0
    time_limit_minutes: PositiveFloat | None = Field(default=None, serialization_alias="minutes")
    echo_factor: PositiveInt = Field(default=1, serialization_alias="echo")


@dataclass(frozen=True)
class Hardware:
    """`worker_count` processes load samples; with 0, the training process does."""

    device: torch.device
    worker_count: int = 0

    @property
    def device_name(self) -> str:
        return f"cuda ({torch.cuda.get_device_name(self.device)})" if self.device.type == "cuda" else "cpu"

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        """The 16-bit type that the device computes in natively, if any."""
        if self.device.type == "cuda":
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None


def select_hardware(device_name: str = "auto", worker_count: int | None = None) -> Hardware:
    """Resolve --device and --workers. By default a GPU gets a worker for every core but one, and a CPU none.

    Raises
    ------
    OptionError
        If `device_name` is "cuda" and torch has no CUDA device.
    """
    if device_name == "cuda" and not torch.cuda.is_available():
        raise OptionError(
            f"--device cuda was given, but torch {torch.__version__} finds no CUDA device. Check the NVIDIA driver, "
            "and that torch is a CUDA build."
        )
    use_cuda = device_name != "cpu" and torch.cuda.is_available()
    if worker_count is None:
        worker_count = min(get_cpu_count() - 1, MAX_DEFAULT_WORKERS) if use_cuda else 0
    return Hardware(torch.device("cuda" if use_cuda else "cpu"), worker_count)
