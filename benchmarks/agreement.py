"""How far each faster path on a device is from the plain one. Each function returns that gap."""

import copy
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from fpbetter import Images, Recipe, SkippableBlock, Trainer, outcomes
from fpbetter.launching import compiled_forwards, launching
from fpbetter.runtime import cudnn_mode, device_of, frozen, without_tf32
from moras.data import Dataset
from search_spaces import Blueprint, build, find_architecture
from search_spaces.folding import folded
from search_spaces.layers import GridHead, Stem
from search_spaces.operations import BUILDERS
from search_spaces.resnet import BRANCHES

TOLERANCES = {
    "gradients against the CPU's": 1e-6,
    "fp32 gradients against the CPU's": 0.01,
    "bf16 operations against the CPU's": 0.03,
    "scores against the CPU's": 0.02,
    "bf16 against fp32": 0.25,
    "bf16 attacks against fp32": 0.02,
    "graphs against eager": 0.2,
    "compiled against eager": 0.05,
}


def _digits() -> Images:
    images = Dataset("digits", None).available
    return Images(torch.from_numpy(images.pixels), torch.from_numpy(images.labels))


def _network(cells: int = 3, genes: str = "DARTS") -> torch.nn.Module:
    torch.manual_seed(0)
    return build(Blueprint(find_architecture(genes), 10, 8, cells, mean=(0.3,), std=(0.4,)))


def gradients_against_cpu(device: str, dtype: torch.dtype = torch.float64) -> float:
    gaps = []
    for operation in range(8):
        model = _network(4, f"{operation},0,{operation},1," * 8).double()
        x = torch.rand(4, 1, 17, 20, dtype=torch.float64, requires_grad=True)
        (on_cpu,) = torch.autograd.grad(model(x).square().sum(), x)
        with without_tf32():
            logits = model.to(device, dtype)(x.to(device, dtype))
            (there,) = torch.autograd.grad(logits.square().sum(), x)
        gaps.append(float((there - on_cpu).norm() / on_cpu.norm()))
    return max(gaps)


def bf16_operations_against_cpu(device: str) -> float:
    """Each on its own and without ReLU, since a rounded input flips one and hides the rest."""
    torch.manual_seed(0)
    layers = [make(16, stride) for make in BUILDERS.values() for stride in (1, 2)]
    layers += [Stem(16, 16, 2), *(branch(16, nn.SiLU) for branch in BRANCHES), GridHead(16, 10)]
    gaps = []
    for layer in layers:
        for name in [n for n, part in layer.named_children() if isinstance(part, nn.ReLU)]:
            setattr(layer, name, nn.SiLU())
        x = torch.randn(8, 16, 17, 20).bfloat16().to(memory_format=torch.channels_last)
        sides = []
        for place, dtype in (("cpu", torch.float64), (device, torch.float32)):
            own = copy.deepcopy(layer).to(place, dtype, memory_format=torch.channels_last)
            point = x.to(place, dtype).requires_grad_()
            with (
                cudnn_mode(fast=True),
                torch.autocast(place, torch.bfloat16, dtype == torch.float32),
            ):
                out = own(point).to(dtype)
            slope = torch.arange(out.numel(), device=place).view(out.shape).sin()
            of_x, *of_weights = torch.autograd.grad((out * slope).sum(), [point, *own.parameters()])
            sides.append([_flat([of_x]).cpu(), _flat(of_weights or [of_x]).cpu()])
        gaps.append(_gap(*sides))
    return max(gaps)


def _trained(device: str) -> torch.nn.Module:
    model = _network().to(device)
    recipe = Recipe(epsilon=0.1, epochs=1, batch_size=32, flip=False, crop=False, precision="fp32")
    Trainer(model, _digits(), recipe).run_epoch()
    return model


def scores_against_cpu(device: str) -> float:
    model, images, attacks = _trained(device), _digits()[:256], ["fgsm", "bim"]
    on_cpu = outcomes(copy.deepcopy(model).cpu(), images, attacks, 0.1)
    there = outcomes(folded(model), images, attacks, 0.1)
    return max(float((on_cpu[name] != there[name]).float().mean()) for name in on_cpu)


def _passes(model: torch.nn.Module, kernels: str, *, bf16: bool) -> list[torch.Tensor]:
    """The gradients of attack and training passes, and the statistics that they leave.

    On a GPU they have two batch sizes, each twice, with and without the last block.
    """
    model, device, images = copy.deepcopy(model).train(), device_of(model), _digits()
    blocks = [module for module in model.modules() if isinstance(module, SkippableBlock)]
    steps = [(64, True), (63, True), (64, False), (63, True), (64, True)]
    of_images, of_weights = [], []

    def loss(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, bf16, cache_enabled=False):
            return F.cross_entropy(model(x).float(), labels)

    with launching(compiled_forwards(blocks) if kernels == "compiled" else {}):
        for place, (size, active) in enumerate(steps[:: 1 if device.type == "cuda" else 2]):
            batch, blocks[-1].active = images[64 * place :][:size].to(device), active
            x = batch.floats().requires_grad_()
            with frozen(model):
                of_images.append(_flat(torch.autograd.grad(loss(x, batch.labels), x)))
            loss(x.detach(), batch.labels).backward()
            of_weights.append(_flat(w.grad for w in model.parameters() if w.grad is not None))
            model.zero_grad()
    statistics = (buffer for buffer in model.buffers() if buffer.is_floating_point())
    return [*of_images, *of_weights, _flat(statistics)]


def _flat(tensors) -> torch.Tensor:
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors])


def _gap(plain: list[torch.Tensor], fast: list[torch.Tensor]) -> float:
    return float(
        torch.stack([(b - a).norm() / a.norm() for a, b in zip(plain, fast, strict=True)]).max()
    )


def bf16_against_fp32(device: str) -> float:
    model = _trained(device)
    return _gap(_passes(model, "eager", bf16=False), _passes(model, "eager", bf16=True))


def bf16_attacks_against_fp32(device: str) -> float:
    model, images = folded(_trained(device)), _digits()[:256]
    exact, rough = (
        outcomes(model, images, ["margin"], 0.1, precision=precision)["margin"]
        for precision in ("fp32", "auto")
    )
    return float((exact != rough).float().mean())


def graphs_against_eager(device: str) -> float:
    """Of what eight steps change, five of them replayed. Infinite if no graph was kept."""
    changes = []
    for kernels in ("eager", "graphs"):
        model = _network().to(device)
        start = _flat(model.parameters())
        options = {"steps": 8, "ramp": 1, "sampled_share": 0, "precision": "fp32"}
        recipe = Recipe("fp-better+", 0.1, learning_rate=0.01, kernels=kernels, **options)
        trainer = Trainer(model, _digits(), recipe)
        trainer.run_epoch()
        changes.append([_flat(trainer.result.parameters()) - start])
    return _gap(*changes) if trainer.replayed.graphs.replays else torch.inf


def compiled_against_eager(device: str) -> float:
    """In fp32, since compiling rounds bf16 in other places, which would hide a real gap."""
    model = (_network() if device == "cuda" else _network(1, "2,0,2,1," * 8)).to(device)
    return _gap(*(_passes(model, kernels, bf16=False) for kernels in ("eager", "compiled")))


CHECKS = {
    "gradients against the CPU's": gradients_against_cpu,
    "fp32 gradients against the CPU's": partial(gradients_against_cpu, dtype=torch.float32),
    "bf16 operations against the CPU's": bf16_operations_against_cpu,
    "scores against the CPU's": scores_against_cpu,
    "bf16 against fp32": bf16_against_fp32,
    "bf16 attacks against fp32": bf16_attacks_against_fp32,
    "graphs against eager": graphs_against_eager,
    "compiled against eager": compiled_against_eager,
}
