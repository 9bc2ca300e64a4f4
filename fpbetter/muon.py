"""The Muon optimiser for convolutions, with steps in proportion to the weights."""

from typing import Any

import torch
from torch import Tensor

STEP_FOR_A_RATE = 0.25  # a step's length, as a share of its weights' own, over the learning rate
MIN_NORM = 0.1  # or a layer that starts at zero would stay there
# Each round of this odd polynomial takes a matrix's singular values nearer to 1.
ROUNDS, LINEAR, CUBIC, QUINTIC = 4, 3.4445, -4.775, 2.0315


class Muon(torch.optim.SGD):
    """Convolutions follow their orthogonalised momentum and keep their norm; the rest is SGD."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        by_shape: dict[torch.Size, list[Tensor]] = {}  # so that a cell network needs few kernels
        for weight in group["params"]:
            if weight.ndim == 4 and weight.grad is not None:
                by_shape.setdefault(weight.shape, []).append(weight)
        for weights in by_shape.values():
            self._turn(weights, group["lr"] * STEP_FOR_A_RATE, group["momentum"])
        super().step()

    def _turn(self, weights: list[Any], step: float, momentum: float) -> None:
        gradients, buffers = [weight.grad for weight in weights], []
        for weight in weights:
            if "momentum_buffer" not in self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
            buffers.append(self.state[weight]["momentum_buffer"])
            weight.grad = None  # which hides it from SGD
        torch._foreach_mul_(buffers, momentum)
        torch._foreach_add_(buffers, gradients)
        ahead = torch._foreach_add(gradients, buffers, alpha=momentum)  # Nesterov's
        old = torch.stack(weights).flatten(2)
        norms = old.norm(dim=(1, 2), keepdim=True).clamp_(min=MIN_NORM)
        new = norms * _unit(old / norms - step * orthogonalised(torch.stack(ahead).flatten(2)))
        torch._foreach_copy_(weights, new.reshape(-1, *weights[0].shape).unbind())


def _unit(matrices: Tensor) -> Tensor:
    unit: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    return unit


def orthogonalised(matrices: Tensor) -> Tensor:
    """Each with a norm of 1, and its singular values made nearly equal."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x = _unit(matrices)
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=CUBIC, alpha=QUINTIC), x, beta=LINEAR)
    return _unit(x)
