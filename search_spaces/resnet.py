"""Residual networks of dense convolutions, whose genes describe the whole body."""

from typing import NamedTuple

import numpy as np
from torch import nn

from fpbetter.blocks import SkippableBlock
from search_spaces.blueprint import Blueprint, Genes
from search_spaces.layers import GatedBranch, GridHead, Stem, basic_branch, light_branch
from search_spaces.operations import conv_bn
from search_spaces.space import Space

STRIDES = (1, 2)  # times the blueprint's, which suits the size of the images
STAGE_COUNTS = (2, 3, 4)
# The first stage has the most pixels, so its blocks cost the most, and it may have none.
DEPTHS = ((0, 1, 2), (1, 2, 3), (1, 2, 3), (1, 2, 3))
WIDTHS = (0.75, 1, 1.5)  # times the blueprint's channels, doubled at each stage
BRANCHES = (light_branch, GatedBranch, basic_branch)
ACTIVATIONS = (nn.Hardswish, nn.SiLU, nn.ReLU)  # the first is nearly SiLU, in a third of the time
GRIDS = (1, 2, 4)
# A GPU has time for a long training, in which depth pays.
DEEP = (0, 1, 1, 1, 1, 1, 1, 1, 0, 0, 2, 0, 2)
FIRST_STAGE_GENE, GENES_PER_STAGE = 2, 2


class Stage(NamedTuple):
    depth: int
    width: float  # as a multiple of the blueprint's channels


def decode_stages(genes: Genes) -> list[Stage]:
    depths, widths = genes[FIRST_STAGE_GENE::2], genes[FIRST_STAGE_GENE + 1 :: 2]
    return [
        Stage(DEPTHS[place][depths[place]], WIDTHS[widths[place]] * 2**place)
        for place in range(STAGE_COUNTS[genes[1]])
    ]


class ResNet(Space):
    choices = (
        len(STRIDES),
        len(STAGE_COUNTS),
        *(count for depths in DEPTHS for count in (len(depths), len(WIDTHS))),
        len(BRANCHES),
        len(ACTIVATIONS),
        len(GRIDS),
    )
    default = (0, 1, 0, 1, 0, 1, 0, 1, 0, 0, 0, 0, 2)

    def network(self, genes: Genes, blueprint: Blueprint) -> nn.Module:
        branch, activation, grid = BRANCHES[genes[-3]], ACTIVATIONS[genes[-2]], GRIDS[genes[-1]]
        stride = STRIDES[genes[0]] * blueprint.stem_stride
        layers: list[nn.Module] = []
        c_in = blueprint.image_channels
        for stage in decode_stages(genes):
            width = round(stage.width * blueprint.channels)
            entry = conv_bn(c_in, width, 3, 2) if layers else Stem(c_in, width, stride)
            layers += [entry, activation()]
            for _ in range(stage.depth):
                layers += [SkippableBlock(branch(width, activation)), activation()]
            c_in = width
        return nn.Sequential(
            *layers, GridHead(c_in, blueprint.classes, grid, blueprint.hidden_units)
        )

    def canonical(self, genes: Genes) -> Genes:
        """The genes of stages that the network lacks are 0."""
        used = genes[: FIRST_STAGE_GENE + GENES_PER_STAGE * STAGE_COUNTS[genes[1]]]
        return (*used, *[0] * (len(genes) - len(used) - 3), *genes[-3:])

    def features(self, genes: Genes) -> list[float]:
        stages, stride = decode_stages(genes), STRIDES[genes[0]]
        depths, widths = np.array(stages).T
        weights = (2 * depths + 0.5) * widths**2
        pixels = 1 / (stride * 2.0 ** np.arange(len(stages))) ** 2
        sizes = np.log([weights.sum(), weights @ pixels, widths[-1], pixels[-1]])
        return [*super().features(self.canonical(genes)), depths.sum(), *sizes]
