"""NAS-Bench-201 (Dong and Yang, 2020): an operation on each of a four-node cell's six edges."""

from functools import cache
from itertools import product

from torch import Tensor, nn

from search_spaces.blueprint import Blueprint, Genes
from search_spaces.kernels import AveragePool
from search_spaces.operations import conv_bn
from search_spaces.skeleton import GlobalPool, wrap_cell
from search_spaces.space import Space

NONE, SKIP, CONV_1X1, CONV_3X3, POOL = OPERATIONS = range(5)
CONVOLUTIONS, LAYERS = (CONV_1X1, CONV_3X3), (CONV_1X1, CONV_3X3, POOL)
EDGES = ((0, 1), (0, 2), (1, 2), (0, 3), (1, 3), (2, 3))
PATHS = ((3,), (0, 4), (1, 5), (0, 2, 5))  # the edges of each way from input to output
STAGES = 3
# The benchmark sorts its terms as text, so its classes depend on the order of these names.
NAMES = {POOL: "avg_pool_3x3", CONV_1X1: "nor_conv_1x1", CONV_3X3: "nor_conv_3x3"}


class Nb201(Space):
    choices = (len(OPERATIONS),) * len(EDGES)
    canonical_is_identical = False  # a class may hold one shared convolution, or two separate ones

    def network(self, genes: Genes, blueprint: Blueprint) -> nn.Module:
        width = blueprint.channels
        layers = list(conv_bn(blueprint.image_channels, width, 3, blueprint.stem_stride))
        for stage in range(STAGES):
            if stage:
                layers.append(Reduction(width))
                width *= 2
            for _ in range(stage, blueprint.cells, STAGES):
                layers.append(wrap_cell(Cell(genes, width), blueprint.skeleton, width, width))
        head = nn.Linear(width, blueprint.classes)
        return nn.Sequential(*layers, nn.BatchNorm2d(width), nn.ReLU(), GlobalPool(), head)

    def canonical(self, genes: Genes) -> Genes:
        return _representatives()[genes]

    def features(self, genes: Genes) -> list[float]:
        genes = live(genes)
        ways = [[genes[edge] for edge in path] for path in PATHS]
        paths = [tuple(op for op in way if op != SKIP) for way in ways if NONE not in way]
        small, large = map(genes.count, CONVOLUTIONS)
        values: list[float] = [gene == op for gene in genes for op in OPERATIONS[1:]]
        values += [*map(genes.count, OPERATIONS[1:]), small + large, small + 9 * large]
        values += [len(paths), paths.count(())]
        for counted in (*zip(LAYERS), CONVOLUTIONS, LAYERS):
            depths = [sum(op in counted for op in path) for path in paths] or [0]
            values += [min(depths), max(depths), depths.count(0)]
        values += [sum(p[end] == op for p in paths if p) for end in (0, -1) for op in LAYERS]
        return values + [paths.count(p) for n in (1, 2) for p in product(LAYERS, repeat=n)]

    def graphs(self, genes: Genes) -> dict[str, list[tuple[str, str, str]]]:
        nodes, labels = ("in", "1", "2", "out"), ("", "skip", "conv 1x1", "conv 3x3", "avg 3x3")
        edges = zip(EDGES, live(genes), strict=True)
        return {"cell": [(nodes[a], nodes[b], labels[op]) for (a, b), op in edges if op != NONE]}

    def smallest(self) -> list[Genes]:
        return [(NONE, NONE, NONE, SKIP, NONE, NONE)]


def live(genes: Genes) -> Genes:
    """Without the edges that lie on no path from the input to the output."""
    used = {edge for path in PATHS if all(genes[edge] for edge in path) for edge in path}
    return tuple(gene if edge in used else NONE for edge, gene in enumerate(genes))


def _formula(genes: Genes) -> str:
    """What the cell computes; genomes with the same formula make one of the 6,466 classes."""
    terms: list[list[str]] = [["0"], [], [], []]
    for (source, target), op in zip(EDGES, genes, strict=True):
        value = "+".join(sorted(terms[source]))
        if op == NONE or value == "#":
            terms[target].append("#")
        else:
            terms[target].append(value if op == SKIP else f"({value})@{NAMES[op]}")
    return "+".join(sorted(terms[-1]))


@cache
def _representatives() -> dict[Genes, Genes]:
    """Each class is named by its member with the most live layers, then the fewest edges."""
    formulas = {genes: _formula(genes) for genes in product(OPERATIONS, repeat=len(EDGES))}

    def preference(genes: Genes) -> tuple[int, int]:
        return -sum(op in LAYERS for op in live(genes)), -genes.count(NONE)

    first: dict[str, Genes] = {}
    return {g: first.setdefault(formulas[g], g) for g in sorted(formulas, key=preference)}


def _relu_conv_bn(c_in: int, c_out: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.ReLU(), *conv_bn(c_in, c_out, kernel, stride))


def _operation(op: int, width: int) -> nn.Module:
    if op in CONVOLUTIONS:
        return _relu_conv_bn(width, width, 1 if op == CONV_1X1 else 3)
    return AveragePool(1) if op == POOL else nn.Identity()


class Cell(nn.Module):
    def __init__(self, genes: Genes, width: int) -> None:
        super().__init__()
        used = {ends: op for ends, op in zip(EDGES, live(genes), strict=True) if op != NONE}
        self.ends = list(used)
        self.edges = nn.ModuleList(_operation(op, width) for op in used.values())

    def forward(self, x: Tensor) -> Tensor:
        nodes = {0: x}
        for (source, target), edge in zip(self.ends, self.edges, strict=True):
            out = edge(nodes[source])
            nodes[target] = nodes[target] + out if target in nodes else out
        return nodes[3] if self.ends else x * 0  # attacks still need a gradient


class Reduction(nn.Module):
    """The fixed residual block between two stages."""

    def __init__(self, width: int) -> None:
        super().__init__()
        wider = 2 * width
        self.branch = nn.Sequential(
            _relu_conv_bn(width, wider, 3, 2), _relu_conv_bn(wider, wider, 3)
        )
        projection = nn.Conv2d(width, wider, 1, bias=False)
        self.shortcut = nn.Sequential(nn.AvgPool2d(2, ceil_mode=True), projection)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.shortcut(x) + self.branch(x)
        return out
