"""The Muon optimiser for convolutions, with steps in proportion to the weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fpbetter.sgd import SGD

STEP_FOR_A_RATE = 0.25  # a step's length, as a share of its weights' own, over the learning rate
MIN_NORM = 0.1  # or a layer that starts at zero would stay there
# Each round of this odd polynomial takes a matrix's singular values nearer to 1.
ROUNDS, LINEAR, CUBIC, QUINTIC = 4, 3.4445, -4.775, 2.0315


class Muon(SGD):
    """Convolutions follow their orthogonalised momentum and keep their norm; the rest is SGD."""

    dtype = torch.float32  # of the orthogonalisation, which is rough anyway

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

    def _turn(self, weights: list[Any], step: float | Tensor, momentum: float) -> None:
        gradients = [weight.grad for weight in weights]
        buffers = self.updated_momenta(weights, gradients, momentum)
        for weight in weights:
            weight.grad = None  # which hides it from SGD
        ahead = torch._foreach_add(gradients, buffers, alpha=momentum)  # Nesterov's
        old, direction = _matrices(weights), orthogonalised(_matrices(ahead), self.dtype)
        norms = _norms(old).clamp_(min=MIN_NORM)
        new = old.addcmul_(direction * -step, norms)
        new *= norms / (_norms(new) + 1e-12)
        outputs, inputs, height, width = weights[0].shape
        kernels = new.view(-1, outputs, height, width, inputs).permute(0, 1, 4, 2, 3)
        torch._foreach_copy_(weights, kernels.unbind())


def _matrices(kernels: Sequence[Tensor]) -> Tensor:
    """A row for each output. In this order, channels-last kernels need no reshuffling."""
    return torch.stack([kernel.permute(0, 2, 3, 1) for kernel in kernels]).flatten(2)


def _norms(matrices: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    return norms


def _unit(matrices: Tensor) -> Tensor:
    return matrices / (_norms(matrices) + 1e-12)


def orthogonalised(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Each with a norm of 1, and its singular values made nearly equal."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT, dtype).mT
    x = _unit(matrices).to(dtype)
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=CUBIC, alpha=QUINTIC), x, beta=LINEAR)
    return _unit(x.to(matrices.dtype))
