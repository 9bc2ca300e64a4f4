"""A genome's cells as thin branches beside a trunk of dense convolutions."""

from torch import Tensor, nn
from torch.nn import functional as F

from fpbetter.blocks import SkippableBlock
from search_spaces.blueprint import Blueprint, Concatenate, Genes
from search_spaces.cells import Cell
from search_spaces.genome import Node, decode
from search_spaces.layers import GridHead, PlainBlock, Stem, branch_end
from search_spaces.operations import conv_bn

# Depthwise operations do little arithmetic for their time, so a cell is kept thin.
TRUNK_TO_CELL_WIDTH, MIN_CELL_WIDTH = 8, 8


class ThinCell(nn.Module):
    """A cell with a fraction of the trunk's width, and a 1 x 1 convolution back to that width."""

    def __init__(
        self, nodes: list[Node], concatenate: Concatenate, c_in: int, *, reduces: bool
    ) -> None:
        super().__init__()
        c_out = 2 * c_in if reduces else c_in
        width = max(MIN_CELL_WIDTH, c_out // TRUNK_TO_CELL_WIDTH)
        self.cell = Cell(
            nodes, concatenate, (c_in, c_in), width, reduces=reduces, follows_reduction=False
        )
        self.project = branch_end(self.cell.width, c_out, 1)

    def forward(self, newer: Tensor, older: Tensor) -> Tensor:
        out: Tensor = self.project(self.cell(newer, older))
        return out


def _layout(cells: int) -> list[str]:
    """The layers after the stem. There are two reductions, however few cells there are."""
    normal = max(cells - 2, 1) if cells > 1 else 0
    first = "reduction" if cells > 2 else "shortcut"
    layers = []
    # Cells cost the least on the smallest maps, so the last stage gets the odd one.
    for entry, count in ((first, normal // 2), ("reduction", normal - normal // 2)):
        layers += [entry, *(["block", "normal"] * count or ["block"])]
    return layers


class DenseCellNetwork(nn.Module):
    def __init__(self, genes: Genes, blueprint: Blueprint) -> None:
        super().__init__()
        normal, reduction = decode(genes)
        width, concatenate = blueprint.channels, blueprint.architecture.concatenate
        self.stem = Stem(blueprint.image_channels, width, blueprint.stem_stride)
        self.layers = nn.ModuleList()
        for kind in _layout(blueprint.cells):
            layer: nn.Module
            if kind == "block":
                layer = PlainBlock(width)
            elif kind == "normal":
                layer = SkippableBlock(ThinCell(normal, concatenate, width, reduces=False))
            else:
                layer = conv_bn(width, 2 * width, 3, 2)
                if kind == "reduction":
                    cell = ThinCell(reduction, concatenate, width, reduces=True)
                    layer = SkippableBlock(cell, layer)
                width *= 2
            self.layers.append(layer)
        self.head = GridHead(width, blueprint.classes, hidden_units=blueprint.hidden_units)

    def forward(self, x: Tensor) -> Tensor:
        older = x = F.hardswish(self.stem(x))
        for layer in self.layers:
            if isinstance(layer, PlainBlock):
                older, x = x, layer(x)
            else:
                x = F.hardswish(layer(x, older) if isinstance(layer, SkippableBlock) else layer(x))
                older = x
        logits: Tensor = self.head(x)
        return logits
