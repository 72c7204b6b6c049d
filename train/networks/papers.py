"""The two published classifiers.

In training mode each also returns a coarse map of lesion logits, from an auxiliary head that is not exported.
"""

from itertools import pairwise

from torch import Tensor, nn

from covidapp.models.manifest import ModelSpec

INITIAL_LESION_LOGIT = -3.0


class SequentialClassifier(nn.Module):
    """The auxiliary head takes the `auxiliary_width` channels that the first `auxiliary_depth` layers return."""

    def __init__(self, layers: list[nn.Module], input_gain: float, auxiliary_depth: int, auxiliary_width: int) -> None:
        super().__init__()
        self.layers, self.input_gain, self.auxiliary_depth = nn.Sequential(*layers), input_gain, auxiliary_depth
        self.auxiliary_head = nn.Conv2d(auxiliary_width, 1, 1)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        features = self.layers[: self.auxiliary_depth]((image - 0.5) * self.input_gain)
        logits = self.layers[self.auxiliary_depth :](features)
        return (logits, self.auxiliary_head(features.relu()) + INITIAL_LESION_LOGIT) if self.training else (logits,)


class FourBlockNet(SequentialClassifier):
    def __init__(self, class_count: int, size: int) -> None:
        widths = (1, 8, 16, 32, 64)
        blocks = [
            nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(inplace=True), nn.MaxPool2d(2))
            for a, b in pairwise(widths)
        ]
        linear = nn.Linear(widths[-1] * (size // 16) ** 2, class_count)
        super().__init__([*blocks, nn.Flatten(), linear], 1, len(blocks), widths[-1])


class LightNet(SequentialClassifier):
    """Seven convolutions, then two linear layers. With two classes, softmax equals the paper's sigmoid."""

    def __init__(self, class_count: int, size: int) -> None:
        layers: list[nn.Module] = []
        side = size
        for index, (a, b) in enumerate(pairwise((1, 256, 128, 128, 64, 64, 32, 32))):
            layers.append(nn.Conv2d(a, b, 3, padding=1))
            # A small input has too few pixels for the last pools. Pooling commutes with ReLU, and is cheaper first.
            if index == 0 or side >= 6:
                layers.append(nn.MaxPool2d(2))
                side //= 2
            layers.append(nn.ReLU(inplace=True))
        dense = [nn.Linear(32 * side**2, 128), nn.ReLU(inplace=True), nn.Dropout(0.5), nn.Linear(128, class_count)]
        # The fourth convolution's map is an eighth of the input's width.
        depth = [index + 1 for index, layer in enumerate(layers) if isinstance(layer, nn.Conv2d)][3]
        super().__init__([*layers, nn.Flatten(), *dense], 2, depth, 64)
        initialize_for_relu(self.layers)


def build_paper_network(spec: ModelSpec) -> nn.Module:
    architecture = FourBlockNet if spec.name == "four-block" else LightNet
    return architecture(len(spec.classes), spec.preprocessing.size[0])


def initialize_for_relu(network: nn.Module) -> None:
    """Apply He initialization. Without batch norm, activations vanish under torch's default."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
