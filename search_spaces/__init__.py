"""From genes or a name to an `nn.Module`."""

from search_spaces.blueprint import Architecture, Blueprint, Genes
from search_spaces.catalog import build, find_architecture, find_space
from search_spaces.skeleton import wrap_cell
from search_spaces.space import Space

__all__ = [
    "Architecture",
    "Blueprint",
    "Genes",
    "Space",
    "build",
    "find_architecture",
    "find_space",
    "wrap_cell",
]
