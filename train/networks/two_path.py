"""The two-path CNN, patch by patch and in its dense form."""

from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional

from covidapp.models.two_path import GLOBAL_PATCH_SIZE
from train.networks.papers import initialize_for_relu

LOCAL_PATCH = 25
FEATURE_MAP_SIZE = 9
HEAD_WIDTH = 128
POOLED_SIZE = 4


def _build_convolution(input_width: int, output_width: int) -> list[nn.Module]:
    return [nn.Conv2d(input_width, output_width, 3), nn.ReLU(inplace=True)]


class TwoPathNet(nn.Module):
    """`enabled_channels` switches each channel (slice, clusters, LDN) on or off, for the paper's ablation."""

    switches: Tensor

    def __init__(
        self,
        local_size: int = LOCAL_PATCH,
        global_size: int = GLOBAL_PATCH_SIZE,
        enabled_channels: tuple[bool, ...] = (True, True, True),
    ) -> None:
        super().__init__()
        self.local_size, self.global_size = local_size, global_size
        self.register_buffer("switches", torch.tensor(enabled_channels, dtype=torch.float32).view(1, 3, 1, 1))
        self.local_path = nn.Sequential(*_build_convolution(3, 64), *_build_convolution(64, 128))
        self.global_path = nn.Sequential(
            *_build_convolution(3, 32), *_build_convolution(32, 64), nn.MaxPool2d(2),
            *_build_convolution(64, 64), nn.MaxPool2d(2),
            *_build_convolution(64, 128), *_build_convolution(128, 256),
        )  # fmt: skip
        self.head = nn.Conv2d(128 + 256, HEAD_WIDTH, 1)
        self.dropout = nn.Dropout(0.2)
        self.linear = nn.Linear(HEAD_WIDTH * POOLED_SIZE * POOLED_SIZE, 2)
        initialize_for_relu(self)

    def forward(self, strips: Tensor) -> tuple[Tensor, ...]:
        """Return logits (strips, 2, patches). A strip is several global patches, concatenated vertically."""
        patches = (strips * self.switches).unflatten(2, (-1, self.global_size)).transpose(1, 2).flatten(0, 1)
        paths = (
            self._compute_local_features(patches[:, :, : self.local_end, : self.local_end]),
            self.global_path(patches),
        )
        concatenated = torch.cat([functional.adaptive_max_pool2d(path, FEATURE_MAP_SIZE) for path in paths], dim=1)
        pooled = functional.max_pool2d(self.head(concatenated).relu(), 2)
        return (self.linear(self.dropout(pooled.flatten(1))).unflatten(0, (len(strips), -1)).transpose(1, 2),)

    @property
    def local_end(self) -> int:
        return self.global_size // 2 + self.local_size // 2 + 1

    def _compute_local_features(self, image: Tensor) -> Tensor:
        start = self.global_size // 2 - self.local_size // 2
        features = self.local_path(image[:, :, start:, start:])
        # Two 3×3 maxima make the paper's 5×5 one, in half the comparisons.
        return functional.max_pool2d(functional.max_pool2d(features, 3, stride=1), 3, stride=2)


class DenseTwoPathNet(TwoPathNet):
    """The same layers and weights, run once over an image: logits for every 25/60 patch pair at a stride of 4."""

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        image = image * self.switches
        local_offset = self.local_end - self.global_size
        # The head's convolution is linear, so each path can go through its half of it before the two are aligned.
        local_half, global_half = self.head.weight.split([128, 256], dim=1)
        fine = functional.conv2d(self._compute_local_features(image[:, :, :local_offset, :local_offset]), local_half)
        coarse = functional.conv2d(self.global_path(image), global_half, self.head.bias)
        # Cell (a, b) of the patch at p is coarse[p + (a, b)] + fine[2p + (a, b)]. With a = 2i + u, that is
        # coarse[p + 2i + u] + fine_u[p + i], where fine_u holds every second row from u. The 2×2 pool is the maximum
        # over u, v.
        rows, columns = coarse.shape[2] - FEATURE_MAP_SIZE + 1, coarse.shape[3] - FEATURE_MAP_SIZE + 1
        phases = [(u, v) for u in range(2) for v in range(2)]
        fine_phases = [fine[:, :, u::2, v::2].permute(0, 2, 3, 1) for u, v in phases]
        coarse = coarse.permute(0, 2, 3, 1)
        # One dropout mask serves all the patches of a batch.
        dropout_mask = self.dropout(torch.ones_like(self.linear.weight[0]))
        weights = (self.linear.weight * dropout_mask).view(2, HEAD_WIDTH, POOLED_SIZE, POOLED_SIZE)
        logits: Tensor = self.linear.bias
        for i in range(POOLED_SIZE):
            for j in range(POOLED_SIZE):
                cells = (
                    coarse[:, 2 * i + u : 2 * i + u + rows, 2 * j + v : 2 * j + v + columns]
                    + fine_phase[:, i : i + rows, j : j + columns]
                    for (u, v), fine_phase in zip(phases, fine_phases, strict=True)
                )
                logits = logits + reduce(torch.maximum, cells).relu() @ weights[:, :, i, j].T
        return (logits.permute(0, 3, 1, 2),)
