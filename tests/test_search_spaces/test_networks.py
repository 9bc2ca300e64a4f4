from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks import textbook
from fpbetter import SkippableBlock
from search_spaces import Architecture, Blueprint, build, find_architecture, find_space
from search_spaces.catalog import PUBLISHED_CELLS
from search_spaces.folding import folded
from search_spaces.genome import OPERATIONS
from search_spaces.kernels import AveragePool, DepthwiseConv
from search_spaces.operations import BUILDERS
from search_spaces.sizes import count_parameters

SIZES = [(28, 28), (30, 30), (33, 33), (20, 36), (3, 1)]


def test_published_parameter_counts():
    def count(name):
        return count_parameters(build(Blueprint(find_architecture(name), 10, 36, 20, "plain")))

    assert count("DARTS") == 3_349_342
    assert (round(count("AdvRush") / 1e6, 1), round(count("RACL") / 1e6, 1)) == (4.2, 3.6)


@pytest.mark.parametrize("seed", range(4))
def test_the_plain_skeleton_computes_what_the_yardstick_does(seed):
    genes = list(find_space("darts").random(np.random.default_rng(seed)))
    genes[1], genes[3], genes[17], genes[19] = 0, 1, 0, 1  # the yardstick keeps unread inputs
    blueprint = Blueprint(Architecture(tuple(genes)), 10, 4, 5, "plain", 1, (0,) * 3, (1,) * 3)
    ours, theirs = build(blueprint).double(), textbook.CellNet(genes, 4, 5, 10).double()
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        mine.data.copy_(other)
    x = torch.rand(4, 3, 16, 16, dtype=torch.float64, requires_grad=True)
    results = []
    for model in (ours, theirs):
        logits = model(x)
        results.append(
            [logits, *torch.autograd.grad(logits.square().sum(), [x, *model.parameters()])]
        )
    for mine, other in zip(*results, strict=True):
        torch.testing.assert_close(mine, other)


@pytest.mark.parametrize("skeleton", ["dense", "residual", "plain"])
@pytest.mark.parametrize("operation", range(len(OPERATIONS)))
def test_every_operation_works_at_every_size(operation, skeleton):
    genes = tuple(gene for source in (0, 1, 0, 2, 1, 3, 0, 1) for gene in (operation, source)) * 2
    model = build(Blueprint(Architecture(genes), 7, 3, 4, skeleton))
    for size in SIZES:
        logits = model(torch.rand(2, 3, *size))
        assert logits.shape == (2, 7)
        logits.sum().backward()


@pytest.mark.parametrize("name", [*PUBLISHED_CELLS, "ResNet-18", "3,0," * 16, "3,1," * 16])
def test_every_weight_learns_and_every_branch_can_be_skipped(name):
    model = build(Blueprint(find_architecture(name), 5, 4, 5, stem_stride=2, mean=(0.5,), std=(1,)))
    x = torch.rand(2, 1, 17, 17)
    model(x).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
    blocks = [module for module in model.modules() if isinstance(module, SkippableBlock)]
    assert len(blocks) == (8 if name == "ResNet-18" else 5)
    model.zero_grad()
    for block in blocks:
        block.active = False
    model(x).sum().backward()
    assert all(weight.grad is None for block in blocks for weight in block.branch.parameters())


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("stride", [1, 2])
def test_fast_kernels_equal_torchs_own(size, stride):
    x = torch.randn(3, 6, *size).contiguous(memory_format=torch.channels_last).requires_grad_()
    pooled = F.avg_pool2d(x, 3, stride, 1, count_include_pad=False)
    cases = [(AveragePool(stride)(x), pooled, [x])]
    for kernel, dilation in ((3, 1), (5, 1), (7, 1), (3, 2), (5, 2)):
        conv = DepthwiseConv(6, kernel, stride, dilation)
        plain = F.conv2d(x, conv.weight, None, stride, conv.padding, dilation, 6)
        cases.append((conv(x), plain, [x, conv.weight]))
    for fast, plain, inputs in cases:
        direction = torch.randn_like(plain)
        ours, theirs = (
            [out, *torch.autograd.grad(out, inputs, direction)] for out in (fast, plain)
        )
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4)


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="needs bf16")
@pytest.mark.parametrize(("channels", "side"), [(8, 16), (16, 32), (24, 9)])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("name", OPERATIONS[1:])
def test_every_operations_gradients_in_bf16_are_near_those_in_fp32(name, stride, channels, side):
    operation = BUILDERS[name](channels, stride).to(memory_format=torch.channels_last)
    x = torch.randn(8, channels, side, side).bfloat16().to(memory_format=torch.channels_last)
    gradients = []
    for bf16 in (False, True):
        point = (x if bf16 else x.float()).clone().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, bf16):
            out = operation(point).float()
        direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
        filters = [weight for weight in operation.parameters() if weight.ndim == 4]
        gradients.append(torch.autograd.grad(out, [point, *filters], direction))
    for exact, rough in zip(*gradients, strict=True):
        assert (rough - exact).norm() < 0.15 * exact.norm()


@pytest.mark.parametrize("name", ["DARTS", "ResNet-18", "PreActResNet-18", "MobileNet-V2"])
def test_folding_changes_no_logit(name):
    model, x = build(Blueprint(find_architecture(name), 5, 4, 3)), torch.rand(8, 3, 16, 16)
    model(x)  # so that the statistics are not the initial ones
    before, weights = model.eval()(x), len(model.state_dict())
    torch.testing.assert_close(folded(model)(x), before, atol=1e-4, rtol=1e-4)
    assert len(model.state_dict()) < weights


def test_layers_that_cannot_be_folded_stay():
    conv, norm = partial(nn.Conv2d, 3, 3, 1), partial(nn.BatchNorm2d, 3)
    layers = [conv(), norm(track_running_stats=False), nn.utils.spectral_norm(conv()), norm()]
    assert list(folded(nn.Sequential(*layers))) == layers


def test_a_network_works_under_torchs_function_transforms():
    model = build(Blueprint(find_architecture("DARTS"), 10, 4, 3)).eval()
    x = torch.rand(2, 3, 8, 8, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    torch.testing.assert_close(torch.func.grad(lambda x: model(x).sum())(x), expected)


def test_grey_images_are_not_broadcast_into_a_colour_network():
    with pytest.raises(ValueError, match="N x 3 x H x W"):
        build(Blueprint(find_architecture("DARTS"), 10, 4, 2))(torch.rand(2, 1, 8, 8))
