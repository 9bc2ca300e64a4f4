"""A genome's cells, stacked on the plain or the residual skeleton."""

from torch import Tensor, nn

from search_spaces.blueprint import Blueprint, Concatenate, Genes
from search_spaces.genome import INPUTS, NODES, OPERATIONS, Node, decode, loose_ends
from search_spaces.kernels import join_channels
from search_spaces.operations import BUILDERS, FactorizedReduce, conv_bn, follows_relu
from search_spaces.skeleton import GlobalPool, wrap_cell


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
        unweighted: dict[tuple[type, int], Tensor] = {}

        def follow(index: int) -> Tensor:
            """Edges from one source share their ReLU, and equal poolings share all."""
            edge, source = self.edges[index], self.sources[index]
            if not follows_relu(edge):
                if (key := (type(edge), source)) not in unweighted:
                    unweighted[key] = edge(states[source])
                return unweighted[key]
            if source not in rectified:
                rectified[source] = states[source].relu()
            out: Tensor = edge(rectified[source])
            return out

        for first in range(0, len(self.edges), 2):
            states.append(follow(first) + follow(first + 1))
        return join_channels([states[i] for i in self.outputs])


class CellNetwork(nn.Module):
    def __init__(self, genes: Genes, blueprint: Blueprint) -> None:
        super().__init__()
        channels, cells, skeleton = blueprint.channels, blueprint.cells, blueprint.skeleton
        normal, reduction = decode(genes)
        reductions = (cells // 3, 2 * cells // 3)
        widths = (3 * channels, 3 * channels)
        self.stem = conv_bn(blueprint.image_channels, widths[1], 3, blueprint.stem_stride)
        self.cells = nn.ModuleList()
        for depth in range(cells):
            reduces = depth in reductions
            channels *= 2 if reduces else 1
            cell = Cell(
                reduction if reduces else normal,
                blueprint.architecture.concatenate,
                widths,
                channels,
                reduces=reduces,
                follows_reduction=depth - 1 in reductions,
            )
            self.cells.append(wrap_cell(cell, skeleton, widths[1], cell.width, reduces=reduces))
            widths = (widths[1], cell.width)
        self.pool, self.head = GlobalPool(), nn.Linear(widths[1], blueprint.classes)

    def forward(self, x: Tensor) -> Tensor:
        x, older = self.stem(x), None
        for cell in self.cells:
            newer = x.relu()
            inputs = (newer, newer if older is None else older)
            x = cell(*inputs) if isinstance(cell, Cell) else cell(x, *inputs)
            older = newer
        logits: Tensor = self.head(self.pool(x))
        return logits
