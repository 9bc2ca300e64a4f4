"""From genes or a name to an `nn.Module`."""

from search_spaces.catalog import Architecture, Blueprint, build, find_architecture
from search_spaces.genome import Genes, canonical, random_genes, validate

__all__ = [
    "Architecture",
    "Blueprint",
    "Genes",
    "build",
    "canonical",
    "find_architecture",
    "random_genes",
    "validate",
]
