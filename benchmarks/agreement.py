"""How far each faster path on a device is from the plain one. Each function returns that gap."""

import copy
from functools import partial

import torch

from fpbetter import Images, Recipe, Trainer, outcomes
from moras.data import Dataset
from search_spaces import Blueprint, build, find_architecture
from search_spaces.folding import folded

TOLERANCES = {
    "gradients against the CPU's": 1e-6,
    "scores against the CPU's": 0.02,
    "bf16 against fp32": 0.1,
    "graphs against eager": 0.05,
    "compiled against eager": 0.05,
}


def _digits() -> Images:
    images = Dataset("digits", None).available
    return Images(torch.from_numpy(images.pixels), torch.from_numpy(images.labels))


def _network(cells: int = 3, genes: str = "DARTS") -> torch.nn.Module:
    torch.manual_seed(0)
    return build(Blueprint(find_architecture(genes), 10, 8, cells, mean=(0.3,), std=(0.4,)))


def gradients_against_cpu(device: str) -> float:
    gaps = []
    for operation in range(8):
        model = _network(4, f"{operation},0,{operation},1," * 8).double()
        x = torch.rand(4, 1, 17, 20, dtype=torch.float64, requires_grad=True)
        (on_cpu,) = torch.autograd.grad(model(x).square().sum(), x)
        (there,) = torch.autograd.grad(model.to(device)(x.to(device)).square().sum(), x)
        gaps.append(float((there - on_cpu).norm() / on_cpu.norm()))
    return max(gaps)


def _trained(device: str, **changes: object) -> tuple[torch.nn.Module, float]:
    model = _network().to(device)
    recipe = Recipe(epsilon=0.1, epochs=1, batch_size=32, flip=False, label_smoothing=0, **changes)
    return model, Trainer(model, _digits(), recipe).run_epoch().loss


def scores_against_cpu(device: str) -> float:
    model, images, attacks = _trained(device)[0], _digits()[:256], ["fgsm", "bim"]
    on_cpu = outcomes(copy.deepcopy(model).cpu(), images, attacks, 0.1)
    there = outcomes(folded(model), images, attacks, 0.1)
    return max(float((on_cpu[name] != there[name]).float().mean()) for name in on_cpu)


def bf16_against_fp32(device: str) -> float:
    half, full = (_trained(device, precision=precision)[1] for precision in ("auto", "fp32"))
    return abs(half - full) / full


def kernels_against_eager(device: str, kernels: str) -> float:
    """In what a few small steps do to the weights, and to BatchNorm's statistics."""
    start, moves = _network(1, "2,0,5,1," * 8).to(device), []
    for each in ("eager", kernels):
        model = copy.deepcopy(start)
        recipe = Recipe(
            epsilon=0, epochs=1, batch_size=32, learning_rate=1e-3, kernels=each, precision="fp32"
        )
        Trainer(model, _digits()[:128], recipe).run_epoch()
        moves.append(
            [
                _flat(kind(model)) - _flat(kind(start))
                for kind in (torch.nn.Module.parameters, torch.nn.Module.buffers)
            ]
        )
    return max(float((b - a).norm() / a.norm()) for a, b in zip(*moves, strict=True))


def _flat(tensors) -> torch.Tensor:
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors])


CHECKS = {
    "gradients against the CPU's": gradients_against_cpu,
    "scores against the CPU's": scores_against_cpu,
    "bf16 against fp32": bf16_against_fp32,
    "graphs against eager": partial(kernels_against_eager, kernels="graphs"),
    "compiled against eager": partial(kernels_against_eager, kernels="compiled"),
}
