"""A moving average of a network's weights and BatchNorm statistics."""

import torch
from torch import Tensor, nn

from fpbetter.blocks import is_built_in
from fpbetter.runtime import copy_of


class EMA:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model, self.decay = copy_of(model), decay
        self._source, self._live, self._averaged = model, _floats(model), _floats(self.model)

    def share(self, steps_done: int) -> float:
        """Of the live weights, in the next average."""
        # Early on it spans the last tenth of the steps; a fixed decay would cling to the start.
        return 1 - min(self.decay, steps_done / (steps_done + 9))

    def update(self, share: float | Tensor) -> None:
        if not is_built_in(self._source):  # a user's layer may assign its tensors anew
            self._live, self._averaged = _floats(self._source), _floats(self.model)
        if isinstance(share, Tensor):  # which `_foreach_lerp_` would read on the host
            gaps = torch._foreach_sub(self._live, self._averaged)
            torch._foreach_add_(self._averaged, torch._foreach_mul(gaps, share))
        else:
            torch._foreach_lerp_(self._averaged, self._live, share)


def _floats(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
