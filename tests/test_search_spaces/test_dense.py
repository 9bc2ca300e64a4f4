import pytest
import torch
from torch import nn

from fpbetter import SkippableBlock
from search_spaces import Architecture, Blueprint, build, find_architecture, wrap_cell
from search_spaces.layers import GridHead, Stem
from search_spaces.sizes import count_flops, count_parameters


def dense(architecture, channels=8, cells=3):
    return build(Blueprint(architecture, 7, channels, cells, "dense", 2))


def skippable(model):
    return [module for module in model.modules() if isinstance(module, SkippableBlock)]


@pytest.mark.parametrize(("channels", "cells"), [(2, 1), (3, 2), (5, 3), (2, 4), (7, 5), (2, 20)])
def test_any_size_gives_that_many_skippable_cells_and_every_weight_learns(channels, cells):
    model = dense(find_architecture("DARTS"), channels, cells)
    assert len(skippable(model)) == cells
    model(torch.rand(2, 3, 19, 33)).square().sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.parametrize("cells", [2, 3, 5])
def test_both_cells_of_the_genome_are_used(cells):
    pooling, separable = (0, 0, 0, 1) * 4, (3, 0, 3, 1) * 4
    plain, *changed = (
        count_parameters(dense(Architecture(genes), cells=cells))
        for genes in (pooling + pooling, separable + pooling, pooling + separable)
    )
    assert min(changed) > plain


def test_the_trunk_does_most_of_the_arithmetic_and_works_without_the_cells():
    model = dense(find_architecture("DARTS"), 32)
    whole = count_flops(model, (3, 32, 32))
    for block in skippable(model):
        block.active = False
    assert 0.75 * whole < count_flops(model, (3, 32, 32)) < whole


@pytest.mark.parametrize("stride", [1, 2])
def test_a_wrapped_cell_gets_its_own_inputs_and_can_be_skipped(stride):
    cell = nn.Conv2d(2, 6, 3, stride, 1)
    wrapped = wrap_cell(cell, "dense", 4, 6, reduces=stride == 2)
    x, own = torch.rand(2, 4, 7, 5), torch.rand(2, 2, 7, 5, requires_grad=True)
    assert wrapped(x, own).shape == cell(own).shape
    assert torch.autograd.grad(wrapped(x, own).sum(), own)[0].any()
    (block,) = skippable(wrapped)
    block.active = False
    assert torch.autograd.grad(wrapped(x, own).sum(), own, allow_unused=True) == (None,)


@pytest.mark.parametrize("stride", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("size", [(1, 1), (8, 8), (7, 13)])
def test_the_stem_rounds_up_and_reads_every_pixel(stride, size):
    x = torch.rand(2, 1, *size, requires_grad=True)
    out = Stem(1, 4, stride).eval()(x)
    assert out.shape[2:] == tuple(-(-side // stride) for side in size)
    assert torch.autograd.grad(out.sum(), x)[0].all()


def test_the_head_knows_where_a_feature_is_at_any_size():
    head, x = GridHead(3, 5, 4), torch.rand(2, 3, 4, 4)
    larger = x.repeat_interleave(3, 2).repeat_interleave(2, 3)
    torch.testing.assert_close(head(larger), head(x))
    assert not torch.allclose(head(x.flip(2)), head(x), atol=1e-3)
