"""Limits on a candidate's size, checked before it is trained."""

import time
from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache

import numpy as np

from moras.errors import InputError, Stopped
from moras.nas.domain import Domain
from moras.output import terminal
from moras.settings.declarations import SearchSettings
from moras.training.sizes import excess, measured, size_limits
from search_spaces import Architecture, Blueprint, Genes, Space

SAMPLED_FOR_A_SMALL_ONE, MEASURED_A_NOTE = 20, 1000


class Limits:
    def __init__(
        self,
        settings: SearchSettings,
        blueprint: Blueprint,
        shape: tuple[int, ...],
        deadline: float,
    ) -> None:
        self.space, self.blueprint, self.image_shape = settings.space, blueprint, shape
        self.deadline, self.measured = deadline, 0
        self.maxima = size_limits(settings)
        self.sizes = lru_cache(100_000)(self._sizes)

    def _sizes(self, genes: Genes) -> dict[str, int]:
        # Under a tight limit, finding the last networks that fit can take minutes.
        self.measured += 1
        if self.maxima and self.measured % MEASURED_A_NOTE == 0:
            terminal.note(f"{self.measured:,} networks have been checked against the limits")
        if time.monotonic() > self.deadline:
            raise Stopped("the time limit", exit_code=0)
        blueprint = replace(self.blueprint, architecture=Architecture(genes, space=self.space))
        try:
            return measured(blueprint, self.image_shape, flops="flops" in self.maxima)
        except Exception:  # a user's space; its worker meets the same error, and records it
            return {"parameters": 0, "flops": 0}

    def excess(self, genes: Genes) -> str | None:
        return excess(self.sizes(genes), self.maxima) if self.maxima else None

    def domain(self, space: Space, rows: Collection[Genes] | None = None) -> Domain:
        """Refuses limits that no network meets."""
        rng = np.random.default_rng(0)
        if not self.maxima:
            return Domain(space, rows)
        # A user's space may not know its smallest network.
        sample = (space.random(rng) for _ in range(SAMPLED_FOR_A_SMALL_ONE))
        genomes = [space.canonical(genes) for genes in (*space.smallest(), *sample)]
        small = next((genes for genes in genomes if not self.excess(genes)), None)
        if small is None:
            least = min(
                genomes, key=lambda g: max(self.sizes(g)[n] / m for n, m in self.maxima.items())
            )
            raise InputError(
                f"the smallest network {self.excess(least)}; "
                "raise the limit, or lower --channels or --cells"
            )
        if rows is not None and small not in rows and all(map(self.excess, rows)):
            raise InputError("no network in the table is within the limits")
        return Domain(space, rows, lambda genes: not self.excess(genes), small)
