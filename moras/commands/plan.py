"""What the command line and the Python API both get from a command."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from moras.costs.estimates import Estimate
from moras.stages.planning import Context

R = TypeVar("R")


@dataclass(frozen=True)
class Plan(Generic[R]):
    context: Context
    costs: Callable[[], Sequence[Estimate]]
    carry_out: Callable[[], R]
    next_step: Callable[[R], Sequence[object]] = lambda _result: ()  # a command's words
