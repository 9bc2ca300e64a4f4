"""Which genomes a search may train: those of its space that are within its limits."""

import math
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, product

from numpy.random import Generator

from search_spaces import Genes, Space

MAX_LISTED_GENOMES = 1_000_000
DRAWS = 1000  # before what is left of a space is listed, or else taken to be nothing
SHRUNK = range(10, 100)  # which of the genomes that turn out too large are shrunk


def is_listable(space: Space) -> bool:
    return math.prod(space.choices) <= MAX_LISTED_GENOMES


@dataclass(frozen=True)
class Domain:
    space: Space
    rows: Collection[Genes] | None = None  # of a table
    fits: Callable[[Genes], bool] = lambda _genes: True
    small: Genes = ()  # a genome that fits, if some do not

    def choose(
        self, proposals: Iterable[Genes], seen: Container[Genes], rng: Generator
    ) -> Genes | None:
        """The first proposal that is new and allowed, else a random one; None if none is left."""

        def is_open(genes: Genes) -> bool:
            return genes not in seen and (self.rows is None or genes in self.rows)

        genomes = map(self.space.canonical, chain(proposals, self._at_random(rng)))
        for rejected, genes in enumerate(filter(is_open, genomes)):
            if self.fits(genes):
                return genes
            if rejected in SHRUNK and is_open(shrunk := self._shrunk(genes, rng)):
                return shrunk
        return None

    def _at_random(self, rng: Generator) -> Iterator[Genes]:
        for _ in range(DRAWS):
            yield self.space.random(rng)
        if is_listable(self.space):
            genomes = list(product(*map(range, self.space.choices)))
            yield from (genomes[row] for row in rng.permutation(len(genomes)))

    def _shrunk(self, genes: Genes, rng: Generator) -> Genes:
        """Takes genes from the small genome, in a random order; bisection finds how few will do."""
        turns = rng.permutation(len(genes))
        too_few, enough, best = 0, len(genes), self.small
        while enough - too_few > 1:
            taken = (too_few + enough) // 2
            mixed = (self.small[i] if turn < taken else genes[i] for i, turn in enumerate(turns))
            if self.fits(trial := self.space.canonical(tuple(mixed))):
                enough, best = taken, trial
            else:
                too_few = taken
        return best
