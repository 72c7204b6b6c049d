"""The large U-Nets that are distilled into the shipped models. They are too slow to serve."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from train.networks.encoders import Backbone, build_conv_block, create_backbone, normalize_input

TEACHER_BACKBONES = (Backbone.CONVNEXT_TINY, Backbone.DINOV2_SMALL)
# (rows, columns) of the encoder's input, by the number of input channels: 1 on X-ray and 3 on CT.
CONVNEXT_SIZES = {1: (256, 256), 3: (288, 384)}
VIT_SIZE, VIT_BLOCK_INDICES = 280, [5, 8, 11]
STEM_WIDTHS, DECODER_WIDTHS = (24, 48, 64), (32, 64, 128, 192)
INITIAL_LOGIT = -3.0


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(build_conv_block(width, width), build_conv_block(width, width)[:2])

    def forward(self, features: Tensor) -> Tensor:
        return (features + self.layers(features)).relu()


class TeacherUNet(nn.Module):
    """Takes an input of any size, and returns logits at half that size, like the U-Nets that it teaches.

    A convolutional stem supplies the fine feature maps that the pretrained encoder lacks.
    """

    def __init__(self, channel_count: int, class_count: int, backbone: Backbone, *, pretrained: bool) -> None:
        super().__init__()
        self.is_vit = backbone is Backbone.DINOV2_SMALL
        self.encoder_size = (VIT_SIZE, VIT_SIZE) if self.is_vit else CONVNEXT_SIZES[channel_count]
        options = {"img_size": VIT_SIZE} if self.is_vit else {}
        self.encoder = create_backbone(backbone, channel_count, pretrained=pretrained, drop_path_rate=0.2, **options)
        stem_widths: tuple[int, ...] = STEM_WIDTHS if self.is_vit else STEM_WIDTHS[:1]
        self.stem = _build_stem(channel_count, stem_widths, (0, 1, 1))
        encoder_widths = [stage["num_chs"] for stage in self.encoder.feature_info]
        if self.is_vit:
            encoder_widths = [encoder_widths[0] * len(VIT_BLOCK_INDICES)]
        *skip_widths, bottom_width = *stem_widths, *encoder_widths
        widths = DECODER_WIDTHS[: len(skip_widths)]
        self.skips = nn.ModuleList(build_conv_block(a, b, 1) for a, b in zip(skip_widths, widths, strict=True))
        self.projections = nn.ModuleList(
            build_conv_block(a, b, 1) for a, b in zip((*widths[1:], bottom_width), widths, strict=True)
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(build_conv_block(width, width), build_conv_block(width, width)) for width in widths
        )
        self.head = nn.Conv2d(widths[0], class_count, 1)
        self.head.state_dict()["bias"].fill_(INITIAL_LOGIT)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        maps = [normalize_input(image)]
        resized = functional.interpolate(maps[0], self.encoder_size, mode="bilinear")
        for stage in self.stem:
            maps.append(stage(maps[-1]))
        if self.is_vit:
            blocks = self.encoder.forward_intermediates(resized, VIT_BLOCK_INDICES, norm=True, intermediates_only=True)
            maps.append(torch.cat(blocks, dim=1))
        else:
            maps += self.encoder.forward_intermediates(resized, intermediates_only=True)
        _, *skip_maps, features = maps
        for level in reversed(range(len(self.blocks))):
            skip = self.skips[level](skip_maps[level])
            upsampled = functional.interpolate(self.projections[level](features), skip.shape[2:], mode="bilinear")
            features = self.blocks[level](upsampled + skip)
        return (self.head(features),)


def _build_stem(channel_count: int, widths: tuple[int, ...], depths: tuple[int, ...]) -> nn.ModuleList:
    """Each stage is a convolution of stride 2 and `depth` residual blocks."""
    return nn.ModuleList(
        nn.Sequential(build_conv_block(input_width, width, stride=2), *(ResidualBlock(width) for _ in range(depth)))
        for input_width, width, depth in zip((channel_count, *widths), widths, depths, strict=False)
    )
