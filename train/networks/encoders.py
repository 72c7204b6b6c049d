"""The encoders of the default models."""

from enum import StrEnum
from typing import Any

import timm
import torch
from torch import Tensor, nn


class Backbone(StrEnum):
    """timm's names, fastest first."""

    MOBILENET = "mobilenetv4_conv_small.e2400_r224_in1k"
    EFFICIENTNET = "efficientnet_b0.ra_in1k"
    CONVNEXT_PICO = "convnext_pico.d1_in1k"
    CONVNEXT_TINY = "convnext_tiny.fb_in22k_ft_in1k"
    DINOV2_SMALL = "vit_small_patch14_reg4_dinov2.lvd142m"


class FullPrecision(nn.Module):
    """Excludes a layer from CPU autocast: the bfloat16 gradient of a depthwise convolution is ten times slower."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, features: Tensor) -> Tensor:
        if features.is_cuda:
            return self.layer(features)
        with torch.autocast("cpu", enabled=False):
            return self.layer(features.float()).to(features.dtype)


class Encoder(nn.Module):
    """Returns feature maps at strides 2 to 32 (ConvNeXt: 4 to 32), with `widths` channels, for an image in [0, 1]."""

    def __init__(self, backbone: Backbone, *, pretrained: bool, channel_count: int = 1) -> None:
        super().__init__()
        self.widths: tuple[int, ...]
        drop_path_rate = 0.0 if backbone is Backbone.MOBILENET else 0.1
        model = create_backbone(backbone, channel_count, pretrained=pretrained, drop_path_rate=drop_path_rate)
        match backbone:
            case Backbone.MOBILENET:
                stages = [nn.Sequential(model.conv_stem, model.bn1), *model.blocks[:4]]
                self.widths = (32, 32, 64, 96, 128)
            case Backbone.EFFICIENTNET:
                blocks = model.blocks
                stages = [nn.Sequential(model.conv_stem, model.bn1, blocks[0]), *blocks[1:3], blocks[3:5], blocks[5]]
                self.widths = (16, 24, 40, 112, 192)
            case _:
                stages = [nn.Sequential(model.stem, model.stages[0]), *model.stages[1:]]
                self.widths = tuple(stage["num_chs"] for stage in model.feature_info)
        self.stages = nn.ModuleList(stages)
        for name, layer in list(self.named_modules()):
            if isinstance(layer, nn.Conv2d) and layer.groups > 1:
                self.set_submodule(name, FullPrecision(layer))

    def forward(self, image: Tensor) -> list[Tensor]:
        features = [normalize_input(image)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return features[1:]


def normalize_input(image: Tensor) -> Tensor:
    """Map [0, 1] to about the range that ImageNet normalization gives."""
    return (image - 0.5) * 4


def create_backbone(backbone: Backbone, channel_count: int, *, pretrained: bool, **options: Any) -> Any:
    """Return the timm model. Its first input channel is the grayscale image, and any other starts with no effect."""
    model: Any = timm.create_model(backbone, pretrained=pretrained, in_chans=channel_count, num_classes=0, **options)
    if pretrained:
        weight = model.get_submodule(model.pretrained_cfg["first_conv"]).weight.data
        weight[:, 0], weight[:, 1:] = weight.sum(1), 0
    return model


def build_conv_block(input_width: int, output_width: int, kernel_size: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(input_width, output_width, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(output_width), nn.ReLU(inplace=True))
