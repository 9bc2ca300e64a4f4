"""A genome's cells, stacked on the plain or the residual skeleton."""

from typing import Literal

import torch
from torch import Tensor, nn

from fpbetter.blocks import SkippableBlock
from search_spaces.genome import INPUTS, NODES, OPERATIONS, Genes, Node, decode, loose_ends
from search_spaces.kernels import join_channels
from search_spaces.operations import BUILDERS, FactorizedReduce, conv_bn, follows_relu

Skeleton = Literal["residual", "plain"]
Concatenate = Literal["loose-ends", "all"]

INITIAL_GAIN = 0.3


class Cell(nn.Module):
    """Takes the two previous cells' outputs after ReLU."""

    def __init__(
        self,
        nodes: list[Node],
        concatenate: Concatenate,
        input_widths: tuple[int, int],
        channels: int,
        *,
        reduces: bool,
        follows_reduction: bool,
    ) -> None:
        super().__init__()
        older_width, newer_width = input_widths
        prepare_older = FactorizedReduce if follows_reduction else conv_bn
        edges = [edge for node in nodes for edge in node]
        self.sources = [edge.source for edge in edges]
        # An input that no edge reads would only cost time and hold weights that never learn.
        self.older = prepare_older(older_width, channels) if 0 in self.sources else nn.Identity()
        self.newer = conv_bn(newer_width, channels) if 1 in self.sources else nn.Identity()
        self.edges = nn.ModuleList(
            BUILDERS[OPERATIONS[operation]](channels, 2 if reduces and source < INPUTS else 1)
            for source, operation in edges
        )
        every_node = list(range(INPUTS, INPUTS + NODES))
        self.outputs = every_node if concatenate == "all" else loose_ends(nodes)
        self.width = channels * len(self.outputs)

    def forward(self, newer: Tensor, older: Tensor) -> Tensor:
        states = [self.older(older), self.newer(newer)]
        rectified: dict[int, Tensor] = {}

        def follow(index: int) -> Tensor:
            edge, source = self.edges[index], self.sources[index]
            if follows_relu(edge) and source not in rectified:
                rectified[source] = states[source].relu()
            out: Tensor = edge(rectified[source] if follows_relu(edge) else states[source])
            return out

        for first in range(0, len(self.edges), 2):
            states.append(follow(first) + follow(first + 1))
        return join_channels([states[i] for i in self.outputs])


class Gained(nn.Module):
    """Scales a cell by a learned factor per channel, so the network survives its absence."""

    def __init__(self, cell: Cell) -> None:
        super().__init__()
        self.cell = cell
        self.gain = nn.Parameter(torch.full((cell.width, 1, 1), INITIAL_GAIN))

    def forward(self, _shortcut_input: Tensor, newer: Tensor, older: Tensor) -> Tensor:
        out: Tensor = self.cell(newer, older)
        return out * self.gain.to(out.dtype)


def _residual(cell: Cell, input_width: int, *, reduces: bool) -> SkippableBlock:
    if not reduces and input_width == cell.width:
        return SkippableBlock(Gained(cell))
    pool = nn.AvgPool2d(2, ceil_mode=True) if reduces else nn.Identity()
    return SkippableBlock(Gained(cell), nn.Sequential(pool, *conv_bn(input_width, cell.width)))


class CellNetwork(nn.Module):
    def __init__(
        self,
        genes: Genes,
        concatenate: Concatenate,
        *,
        skeleton: Skeleton,
        channels: int,
        cells: int,
        stem_stride: int,
        image_channels: int,
        classes: int,
    ) -> None:
        super().__init__()
        normal, reduction = decode(genes)
        reductions = (cells // 3, 2 * cells // 3)
        widths = (3 * channels, 3 * channels)
        self.stem = conv_bn(image_channels, widths[1], 3, stem_stride)
        self.cells = nn.ModuleList()
        for depth in range(cells):
            reduces = depth in reductions
            channels *= 2 if reduces else 1
            cell = Cell(
                reduction if reduces else normal,
                concatenate,
                widths,
                channels,
                reduces=reduces,
                follows_reduction=depth - 1 in reductions,
            )
            plain = skeleton == "plain"
            self.cells.append(cell if plain else _residual(cell, widths[1], reduces=reduces))
            widths = (widths[1], cell.width)
        self.head = nn.Linear(widths[1], classes)

    def forward(self, x: Tensor) -> Tensor:
        x, older = self.stem(x), None
        for cell in self.cells:
            newer = x.relu()
            inputs = (newer, newer if older is None else older)
            x = cell(*inputs) if isinstance(cell, Cell) else cell(x, *inputs)
            older = newer
        # Unlike mean(), this pooling hands back a channels-last gradient.
        logits: Tensor = self.head(nn.functional.avg_pool2d(x, x.shape[2:]).flatten(1))
        return logits
