"""NSGA-II's selection and mating, from pymoo's operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.core.mutation import Mutation
from pymoo.core.population import Population
from pymoo.core.problem import Problem
from pymoo.operators.crossover.sbx import SBX
from pymoo.operators.crossover.ux import UniformCrossover
from pymoo.operators.mutation.pm import PM
from pymoo.operators.repair.rounding import RoundingRepair

from moras.nas.candidates import Candidate
from search_spaces import Genes, Space

REDRAWN_GENES = 1.5  # in a child, on average


class _Redraw(Mutation):  # type: ignore[misc]
    def _do(self, problem: Problem, X: NDArray[Any], random_state: Any, **_: Any) -> NDArray[Any]:
        redrawn = random_state.random(X.shape) < REDRAWN_GENES / problem.n_var
        return np.where(redrawn, random_state.integers(problem.xu.astype(int) + 1, size=X.shape), X)


class Breeder:
    def __init__(self, space: Space, size: int, crossover: Any, mutation: Any) -> None:
        upper = np.array(space.choices) - 1
        self.size = size
        self.problem = Problem(n_var=len(upper), n_obj=2, n_ieq_constr=1, xl=0, xu=upper)
        self.algorithm = NSGA2(
            size, crossover=crossover, mutation=mutation, eliminate_duplicates=False
        )

    @classmethod
    def of_the_paper(cls, space: Space, size: int) -> "Breeder":
        # Without rounding from floats, pymoo truncates and genes drift towards 0.
        rounded = {"vtype": float, "repair": RoundingRepair()}
        mutation = PM(eta=3, prob=1.0, prob_var=1 / len(space.choices), **rounded)
        return cls(space, size, SBX(eta=15, prob=0.9, **rounded), mutation)

    @classmethod
    def categorical(cls, space: Space, size: int) -> "Breeder":
        """Treats a gene's values as unordered, which operations are."""
        return cls(space, size, UniformCrossover(), _Redraw())

    def survivors(self, joined: Population, rng: np.random.Generator) -> Population:
        """The best by rank and crowding."""
        survival = self.algorithm.survival
        return survival.do(self.problem, joined, n_survive=self.size, random_state=rng)

    def offspring(self, parents: Population, count: int, rng: np.random.Generator) -> list[Genes]:
        self.algorithm.random_state = rng  # its tournament breaks ties with this
        children = self.algorithm.mating.do(
            self.problem, parents, count, algorithm=self.algorithm, random_state=rng
        )
        return list(map(tuple, children.get("X").astype(int).tolist()))


def population_of(candidates: Sequence[Candidate], objectives: NDArray[np.float64]) -> Population:
    """Unfit candidates violate a constraint."""
    return Population.new(
        X=np.array([candidate.genes for candidate in candidates]),
        F=objectives,
        G=np.array([[0.0 if candidate.fit else 1.0] for candidate in candidates]),
    )
