"""ResNet-18 for small images, with blocks that FP-Better can skip."""

from itertools import pairwise

from torch import nn

from fpbetter.blocks import SkippableBlock
from search_spaces.operations import conv_bn

WIDTHS = (64, 64, 64, 128, 128, 256, 256, 512, 512)


def _basic_block(c_in: int, c_out: int) -> nn.Module:
    stride = 1 if c_in == c_out else 2
    branch = nn.Sequential(
        *conv_bn(c_in, c_out, 3, stride), nn.ReLU(inplace=True), *conv_bn(c_out, c_out, 3)
    )
    shortcut = None if stride == 1 else conv_bn(c_in, c_out, 1, stride)
    return nn.Sequential(SkippableBlock(branch, shortcut), nn.ReLU())


def resnet18(image_channels: int, classes: int, stem_stride: int) -> nn.Module:
    return nn.Sequential(
        *conv_bn(image_channels, WIDTHS[0], 3, stem_stride),
        nn.ReLU(inplace=True),
        *(_basic_block(c_in, c_out) for c_in, c_out in pairwise(WIDTHS)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(WIDTHS[-1], classes),
    )
