"""What a search needs to know of a space of architectures."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from numbers import Integral

import numpy as np
from torch import nn

from search_spaces.blueprint import Blueprint, Genes


class Space(ABC):
    """A subclass gives `choices` and `network`. The other methods only make a search better."""

    choices: Sequence[int]  # how many values each gene can take
    # False where `canonical` also joins networks that are merely alike; `--arch` then keeps genes.
    canonical_is_identical = True
    default: Genes | None = None  # the best genome that is known without a search

    @abstractmethod
    def network(self, genes: Genes, blueprint: Blueprint) -> nn.Module:
        """A module from normalised N x C x H x W images to logits."""

    def canonical(self, genes: Genes) -> Genes:
        """The one genome that stands for all with this network, so that it is trained once."""
        return genes

    def features(self, genes: Genes) -> Sequence[float]:
        """Numbers that describe the network, from which the surrogate predicts its accuracy."""
        pairs = zip(genes, self.choices, strict=True)
        return [*genes, *(gene == value for gene, count in pairs for value in range(count))]

    def smallest(self) -> list[Genes]:
        """Genomes among which is the smallest network, for limits on the size."""
        return [(0,) * len(self.choices)]

    def graphs(self, genes: Genes) -> dict[str, list[tuple[str, str, str]]]:
        """For drawings: each cell's edges as (from, to, operation), in the order of computing."""
        return {}

    def random(self, rng: np.random.Generator) -> Genes:
        return tuple(rng.integers(self.choices).tolist())

    def validate(self, genes: Sequence[object]) -> Genes:
        if len(genes) != len(self.choices):
            raise ValueError(f"a genome has {len(self.choices)} genes, not {len(genes)}")
        checked = []
        for position, (gene, count) in enumerate(zip(genes, self.choices, strict=True), 1):
            if isinstance(gene, bool) or not isinstance(gene, Integral):
                raise ValueError(f"gene {position} is {gene!r}, which is not an integer")
            if not 0 <= int(gene) < count:
                raise ValueError(f"gene {position} is {gene}, out of range 0..{count - 1}")
            checked.append(int(gene))
        return tuple(checked)

    def parse(self, text: str) -> Genes:
        """Comma-separated genes, bare or as a JSON list; or a digit each, if none goes past 9."""
        words = [word.strip() for word in text.strip("[], ").split(",")]
        if len(words) == 1 and words[0].isdecimal() and max(self.choices) <= 10:
            words = list(words[0])
        return self.validate([int(w) if w.removeprefix("-").isdecimal() else w for w in words])
