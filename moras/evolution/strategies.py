"""How the next candidate is chosen.

A choice depends only on the seed, the genes asked for so far and a prefix of the results. So
neither the order in which trainings finish nor a restart can change it.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Protocol

import numpy as np
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.core.population import Population
from pymoo.core.problem import Problem
from pymoo.operators.crossover.sbx import SBX
from pymoo.operators.mutation.pm import PM
from pymoo.operators.repair.rounding import RoundingRepair

from moras.evolution.objectives import Objectives
from moras.settings import SearchSettings
from moras.storage.journal import Candidate
from search_spaces import Genes, random_genes
from search_spaces.genome import CHOICES

MATINGS_BEFORE_RANDOM = 100


class Strategy(Protocol):
    def results_needed(self, index: int) -> int:
        """How many results, from the first on, candidate `index` is chosen from."""

    def proposals(self, index: int, results: Sequence[Candidate]) -> Iterator[Genes]:
        """Genomes without end; the first that is new to the search is trained."""


def default_lag(workers: int) -> int:
    return max(8, 2 * workers)


def _at_random(rng: np.random.Generator) -> Iterator[Genes]:
    while True:
        yield random_genes(rng)


class RandomSearch:
    def __init__(self, settings: SearchSettings) -> None:
        assert settings.lag
        self.seed, self.lag = settings.seed, settings.lag

    def results_needed(self, index: int) -> int:
        return max(0, index - self.lag + 1)

    def proposals(self, index: int, results: Sequence[Candidate]) -> Iterator[Genes]:
        return _at_random(np.random.default_rng([self.seed, index]))


class Nsga2:
    """Algorithm 1 of Liu and Jin, with the operators of their code."""

    def __init__(self, settings: SearchSettings) -> None:
        assert settings.population
        self.seed, self.size, self.attacks = settings.seed, settings.population, settings.attacks
        upper = np.array(CHOICES) - 1
        self.problem = Problem(n_var=len(CHOICES), n_obj=2, n_ieq_constr=1, xl=0, xu=upper)
        # Without rounding from floats, pymoo truncates and genes drift towards 0.
        rounded = {"vtype": float, "repair": RoundingRepair()}
        self.algorithm = NSGA2(
            pop_size=self.size,
            crossover=SBX(eta=15, prob=0.9, **rounded),
            mutation=PM(eta=3, prob=1.0, prob_var=1 / len(CHOICES), **rounded),
            eliminate_duplicates=False,
        )
        self._parents: dict[int, Population] = {}

    def results_needed(self, index: int) -> int:
        return index - index % self.size

    def proposals(self, index: int, results: Sequence[Candidate]) -> Iterator[Genes]:
        rng = np.random.default_rng([self.seed, index])
        if not any(candidate.fit for candidate in results):
            return _at_random(rng)
        if len(results) not in self._parents:
            self._parents = {len(results): self.survivors(results)}
        return chain(self._offspring(self._parents[len(results)], rng), _at_random(rng))

    def survivors(self, results: Sequence[Candidate]) -> Population:
        """Each generation joins its parents, and the better half by rank and crowding stays."""
        everyone = Population.new(
            X=np.array([candidate.genes for candidate in results]),
            F=Objectives.calibrated(results, self.attacks).matrix(results),
            G=np.array([[0.0 if candidate.fit else 1.0] for candidate in results]),
        )
        parents, rng = everyone[:0], np.random.default_rng(self.seed)
        for start in range(0, len(results), self.size):
            joined = Population.merge(parents, everyone[start : start + self.size])
            parents = self.algorithm.survival.do(
                self.problem, joined, n_survive=self.size, random_state=rng
            )
        return parents

    def _offspring(self, parents: Population, rng: np.random.Generator) -> Iterator[Genes]:
        self.algorithm.random_state = rng  # its tournament breaks ties with this
        for _ in range(MATINGS_BEFORE_RANDOM):
            children = self.algorithm.mating.do(
                self.problem, parents, 2, algorithm=self.algorithm, random_state=rng
            )
            yield from map(tuple, children.get("X").astype(int).tolist())


STRATEGIES: dict[str, type[Nsga2 | RandomSearch]] = {"nsga2": Nsga2, "random": RandomSearch}
