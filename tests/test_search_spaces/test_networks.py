import numpy as np
import pytest
import torch
from torch.nn import functional as F

from benchmarks import textbook
from fpbetter import SkippableBlock
from search_spaces import Architecture, Blueprint, build, find_architecture, find_space
from search_spaces.catalog import PUBLISHED_CELLS
from search_spaces.genome import OPERATIONS
from search_spaces.kernels import AveragePool, DilatedDepthwiseConv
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


@pytest.mark.parametrize("skeleton", ["residual", "plain"])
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
    for kernel in (3, 5):
        conv = DilatedDepthwiseConv(6, kernel, stride)
        plain = F.conv2d(x, conv.weight, None, stride, kernel - 1, 2, 6)
        cases.append((conv(x), plain, [x, conv.weight]))
    for fast, plain, inputs in cases:
        direction = torch.randn_like(plain)
        ours, theirs = (
            [out, *torch.autograd.grad(out, inputs, direction)] for out in (fast, plain)
        )
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4)


def test_grey_images_are_not_broadcast_into_a_colour_network():
    with pytest.raises(ValueError, match="N x 3 x H x W"):
        build(Blueprint(find_architecture("DARTS"), 10, 4, 2))(torch.rand(2, 1, 8, 8))
