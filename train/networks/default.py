"""The networks of the default models. Attribute names are parameter names in the shipped ONNX files."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from train.networks.encoders import Backbone, Encoder, build_conv_block

DECODER_WIDTHS, DECODER_DEPTHS = (16, 32, 64, 96), (1, 2, 2, 1)
# The encoders halve their input five times.
UNET_STRIDE = 32
EFFUSION_WIDTH = 24
# The prior logit of a rare class.
INITIAL_EFFUSION_LOGIT = -3.0


class UNet(nn.Module):
    """Returns logits at half the input's size. Skips are added, not concatenated, which halves the decoder's cost."""

    def __init__(self, class_count: int, backbone: Backbone, *, pretrained: bool, channel_count: int = 1) -> None:
        super().__init__()
        self.encoder = Encoder(backbone, pretrained=pretrained, channel_count=channel_count)
        widths, coarser_widths = DECODER_WIDTHS, (*DECODER_WIDTHS[1:], self.encoder.widths[-1])
        self.skips = nn.ModuleList(nn.Conv2d(a, b, 1) for a, b in zip(self.encoder.widths, widths, strict=False))
        # 1×1 projections from each coarser level.
        self.narrowings = nn.ModuleList(nn.Conv2d(a, b, 1) for a, b in zip(coarser_widths, widths, strict=True))
        self.blocks = nn.ModuleList(
            nn.Sequential(*(build_conv_block(width, width) for _ in range(depth)))
            for width, depth in zip(widths, DECODER_DEPTHS, strict=True)
        )
        self.head = nn.Conv2d(widths[0], class_count, 1)

    def decode_features(self, features: list[Tensor]) -> list[Tensor]:
        """Return the decoder's feature maps at strides 2 to 16."""
        decoded = [features[-1]]
        for level in reversed(range(len(self.blocks))):
            upsampled = _upsample_features(self.narrowings[level](decoded[0]))
            decoded.insert(0, self.blocks[level](upsampled + self.skips[level](features[level])))
        return decoded[:-1]

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        return (self.head(self.decode_features(self.encoder(image))[0]),)


class CtUNet(UNet):
    """Returns lung, lesion, consolidation and effusion logits. Effusion is rare, and needs a branch of its own."""

    def __init__(self, channel_count: int, backbone: Backbone, *, pretrained: bool) -> None:
        super().__init__(3, backbone, pretrained=pretrained, channel_count=channel_count)
        self.effusion_inputs = nn.ModuleList(nn.Conv2d(width, EFFUSION_WIDTH, 1) for width in DECODER_WIDTHS[1:])
        self.effusion = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(EFFUSION_WIDTH, EFFUSION_WIDTH, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(EFFUSION_WIDTH, 1, 1),
        )

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        finest, *coarser = self.decode_features(self.encoder(image))
        fine, middle, coarse = (layer(features) for layer, features in zip(self.effusion_inputs, coarser, strict=True))
        merged = fine + _upsample_features(middle + _upsample_features(coarse))
        effusion = self.effusion(merged) + INITIAL_EFFUSION_LOGIT
        return (torch.cat([self.head(finest), _upsample_features(effusion)], dim=1),)


class InputClassifierNet(UNet):
    """Returns a coarse lung mask, and logits for the modality (3), the 90° rotations (4) and the polarity (2)."""

    def __init__(self, *, pretrained: bool) -> None:
        super().__init__(1, Backbone.MOBILENET, pretrained=pretrained)
        self.summary = build_conv_block(self.encoder.widths[-1], 256, kernel_size=1)
        self.answers = nn.Sequential(nn.Dropout(0.2), nn.Linear(256, 9))

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        features = self.encoder(image)
        logits = self.answers(self.summary(features[-1]).mean((2, 3)))
        return self.head(self.decode_features(features)[0]), *torch.split(logits, [3, 4, 2], dim=1)


class MapClassifier(nn.Module):
    """Returns class logits, and the class activation map of which they are the spatial mean."""

    def __init__(self, class_count: int, backbone: Backbone, *, pretrained: bool, zoom: float = 1.0) -> None:
        super().__init__()
        self.zoom = zoom
        self.encoder = Encoder(backbone, pretrained=pretrained)
        self.head = nn.Sequential(
            build_conv_block(self.encoder.widths[-1], 384, kernel_size=1),
            nn.Dropout2d(0.2),
            nn.Conv2d(384, class_count, 1),
        )

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        if self.zoom != 1:
            image = functional.interpolate(image, scale_factor=self.zoom, mode="bilinear")
        activation_map = self.head(self.encoder(image)[-1])
        return activation_map.mean((2, 3)), activation_map


def _upsample_features(features: Tensor) -> Tensor:
    return functional.interpolate(features, scale_factor=2.0, mode="bilinear")
