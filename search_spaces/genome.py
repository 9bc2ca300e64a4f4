"""The 32-gene encoding: a normal and a reduction cell, of four nodes with two edges each."""

from itertools import permutations
from typing import NamedTuple

from search_spaces.blueprint import Genes

OPERATIONS = (
    "max_pool_3x3",
    "avg_pool_3x3",
    "identity",
    "sep_conv_3x3",
    "sep_conv_5x5",
    "dil_conv_3x3",
    "dil_conv_5x5",
    "sep_conv_7x7",
)
INPUTS, NODES = 2, 4
# How many values each gene can take.
CHOICES = 2 * tuple(n for node in range(NODES) for n in (len(OPERATIONS), INPUTS + node) * 2)


class Edge(NamedTuple):
    source: int  # 0 and 1 are the two previous cells, and 2 is the first node
    operation: int


Node = tuple[Edge, Edge]


def decode(genes: Genes) -> tuple[list[Node], list[Node]]:
    """The nodes of the normal cell and of the reduction cell."""
    edges = [Edge(*pair) for pair in zip(genes[1::2], genes[0::2], strict=True)]
    nodes = list(zip(edges[0::2], edges[1::2], strict=True))
    return nodes[:NODES], nodes[NODES:]


def loose_ends(nodes: list[Node]) -> list[int]:
    read = {edge.source for node in nodes for edge in node}
    return [state for state in range(INPUTS, INPUTS + NODES) if state not in read]


def canonical(genes: Genes) -> Genes:
    """The one genome that stands for all that differ only in the order of edges or nodes."""
    normal, reduction = decode(genes)
    return _canonical_cell(normal) + _canonical_cell(reduction)


def _canonical_cell(nodes: list[Node]) -> Genes:
    spellings = []
    for order in permutations(range(NODES)):
        renamed = [*range(INPUTS), *(INPUTS + order.index(node) for node in range(NODES))]
        spelling = [sorted((renamed[source], op) for source, op in nodes[old]) for old in order]
        if all(edges[1][0] < INPUTS + place for place, edges in enumerate(spelling)):
            spellings.append(spelling)
    return tuple(gene for edges in min(spellings) for source, op in edges for gene in (op, source))
