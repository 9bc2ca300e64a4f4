"""How a training launches its kernels: one by one, as CUDA graphs, or compiled."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fpbetter.blocks import SkippableBlock, is_built_in
from fpbetter.graphs import RECORDERS
from fpbetter.methods import named_method
from fpbetter.recipe import Recipe
from fpbetter.runtime import device_of

Forward = Callable[..., Tensor]
# All blocks share one function, which is compiled for each block, pass and batch size.
MAX_COMPILATIONS = 2048
MIN_STEPS_FOR_GRAPHS = 50  # a shorter training would not repay their capture


class _Original(nn.Module):
    """A branch's own forward, while the compiled one has taken its place."""

    def __init__(self, branch: nn.Module) -> None:
        super().__init__()
        self.branch = branch

    def forward(self, *inputs: Tensor) -> Any:
        return type(self.branch).forward(self.branch, *inputs)


def check_kernels(recipe: Recipe, device: str, *, is_alone: bool = True) -> None:
    """A training is alone if it has neither a teacher nor other ranks."""
    if recipe.kernels in ("auto", "eager"):
        return
    has_penalty = recipe.kernels == "compiled" and recipe.logit_penalty
    if not named_method(recipe.method).replayable or has_penalty:
        raise ValueError(f"{recipe.method} with these settings runs only with eager kernels")
    if recipe.kernels == "graphs" and device not in RECORDERS:
        raise ValueError("CUDA graphs need a GPU")
    if recipe.kernels == "graphs" and not is_alone:
        raise ValueError("CUDA graphs work with neither a teacher nor several ranks")


def uses_graphs(model: nn.Module, recipe: Recipe, steps: int, *, is_alone: bool) -> bool:
    if recipe.kernels != "auto":
        return recipe.kernels == "graphs"
    is_possible = device_of(model).type in RECORDERS and named_method(recipe.method).replayable
    return is_possible and is_alone and is_built_in(model) and steps >= MIN_STEPS_FOR_GRAPHS


def compiled_forwards(blocks: Sequence[nn.Module]) -> dict[nn.Module, Forward]:
    """Each branch is a unit, so a skipped one costs nothing."""
    config = torch._dynamo.config
    config.recompile_limit = config.accumulated_recompile_limit = MAX_COMPILATIONS
    # Otherwise torch 2.10 and 2.11 reuse the attack's graph, and the branches never learn.
    config.skip_tensor_guards_with_matching_dict_tags = False
    branches = (block.branch for block in blocks if isinstance(block, SkippableBlock))
    return {branch: torch.compile(_Original(branch), dynamic=False) for branch in branches}


@contextmanager
def launching(forwards: dict[nn.Module, Forward]) -> Iterator[None]:
    """Outside, the model is as it was: scoring, copying and storing it meet nothing compiled."""
    for branch, forward in forwards.items():
        vars(branch)["forward"] = forward
    try:
        yield
    finally:
        for branch in forwards:
            del vars(branch)["forward"]
