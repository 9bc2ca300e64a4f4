"""Methods that train a thinned network: without some activations, or without some weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fpbetter.attacks import ATTACKS
from fpbetter.methods.single_step import adversarial_training, fgsm_rs
from fpbetter.methods.step import Step

ACTIVATIONS = {"relu", "relu_", "relu6", "hardtanh", "leaky_relu", "gelu", "silu", "elu"}
ACTIVATIONS |= {"hardswish"}
FIRST_DROPOUT, DROPOUT_ENDS = 0.5, 0.5
DRAWS_AN_ACTIVATION = 8
DENSE_SHARE, PRUNED_SHARE = 0.2, 0.8


class AfterActivations(TorchFunctionMode):
    """Unlike a module's hook, this also reaches activations that are called as functions."""

    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.change = change

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        return self.change(out) if getattr(func, "__name__", "") in ACTIVATIONS else out


def keep_by_size(x: Tensor) -> Tensor:
    """Draws each image's activations in proportion to their size, and keeps their expectation."""
    size = x.detach().abs().float()
    typical = size.mean(tuple(range(1, x.ndim)), keepdim=True)
    chance = -torch.expm1(-DRAWS_AN_ACTIVATION * size / (typical + 1e-12))
    return x * torch.where(torch.rand_like(chance) < chance, 1 / chance, 0).to(x.dtype)


def stochastic(step: Step) -> Tensor:
    with AfterActivations(keep_by_size):
        return fgsm_rs(step)


def dropout(step: Step) -> Tensor:
    rate = FIRST_DROPOUT * max(0, 1 - step.progress / DROPOUT_ENDS)
    with AfterActivations(lambda x: F.dropout(x, rate)):
        return adversarial_training(ATTACKS["fgsm"], step)


def ticket(step: Step) -> Tensor:
    """A lottery ticket: train briefly, prune, rewind, and train what is left."""
    memory = step.memory
    weights = {name: weight for name, weight in step.model.named_parameters() if _prunable(weight)}
    if step.index == 0:
        memory |= {f"first/{name}": t.clone() for name, t in step.model.state_dict().items()}
    if step.progress >= DENSE_SHARE and "pruned" not in memory:
        sizes = torch.cat([weight.detach().abs().flatten() for weight in weights.values()])
        threshold = sizes.kthvalue(int(PRUNED_SHARE * len(sizes))).values
        memory |= {f"mask/{name}": weight.abs() > threshold for name, weight in weights.items()}
        step.model.load_state_dict({n: memory.pop(f"first/{n}") for n in step.model.state_dict()})
        step.optimizer.state.clear()
        memory["pruned"] = True
        _apply_masks(weights, memory)
    logits = fgsm_rs(step)
    if "pruned" in memory:
        _apply_masks(weights, memory)
    return logits


def _prunable(weight: Tensor) -> bool:
    return weight.ndim in (2, 4)  # of linear layers and convolutions; not scales or biases


@torch.no_grad()
def _apply_masks(weights: dict[str, Any], memory: dict[str, Any]) -> None:
    for name, weight in weights.items():
        weight.mul_(memory[f"mask/{name}"])
