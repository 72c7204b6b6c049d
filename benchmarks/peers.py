"""Inference time of other tools' networks in torch. Random weights take the same time as trained ones."""

from collections.abc import Callable
from functools import cache
from statistics import median

import torch
from torch import nn

from benchmarks.timing import Timing, measure_median_seconds

LUNGMASK_DESCRIPTION = (
    "lungmask's U-Net, extrapolated from its forward passes to every slice, "
    "while covidapp infers at most one slice in every 3 mm"
)
# Runs one forward pass, and returns its seconds per image.
InferenceTimer = Callable[[], float]


def create_inference_timer(network: nn.Module, channel_count: int, side: int, batch_size: int) -> InferenceTimer:
    """Return a timer for `network`, after one pass to warm it up."""
    images = torch.rand(batch_size, channel_count, side, side)

    @torch.inference_mode()
    def time_forward_pass() -> float:
        return measure_median_seconds(lambda: network.eval()(images), 1, warm_up=False) / batch_size

    time_forward_pass()
    return time_forward_pass


@cache
def create_lungmask_timer() -> InferenceTimer:
    from lungmask.resunet import UNet

    # The arguments of lungmask's own `get_model`.
    network = UNet(n_classes=3, padding=True, depth=5, up_mode="upsample", batch_norm=True, residual=False)
    return create_inference_timer(network, 1, 256, 2)


def create_torchxrayvision_timer() -> InferenceTimer:
    from torchxrayvision.baseline_models.chestx_det.ptsemseg.pspnet import pspnet
    from torchxrayvision.models import DenseNet

    timers = create_inference_timer(DenseNet().features, 1, 224, 8), create_inference_timer(pspnet(14), 3, 512, 1)
    return lambda: sum(timer() for timer in timers)


def time_against_lungmask(
    description: str, run: Callable[[], tuple[float, float]], slice_count: int, repeats: int = 3
) -> Timing:
    """Alternate between lungmask and `run`, which returns (seconds, MB), because a shared host's speed drifts."""
    timer = create_lungmask_timer()
    slice_seconds, seconds, memory = zip(*((timer(), *run()) for _ in range(repeats)), strict=True)
    return Timing(description, median(seconds), LUNGMASK_DESCRIPTION, slice_count * median(slice_seconds), max(memory))
