"""A moving average of a network's weights and BatchNorm statistics."""

import copy

import torch
from torch import Tensor, nn


class EMA:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model, self.decay = copy.deepcopy(model), decay
        self._live, self._averaged = _floats(model), _floats(self.model)

    def update(self, steps_done: int) -> None:
        # Early on it spans the last tenth of the steps; a fixed decay would cling to the start.
        decay = min(self.decay, steps_done / (steps_done + 9))
        torch._foreach_lerp_(self._averaged, self._live, 1 - decay)


def _floats(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
