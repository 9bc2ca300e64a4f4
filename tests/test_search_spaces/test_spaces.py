from itertools import product

import numpy as np
import pytest
import torch

from fpbetter import SkippableBlock
from search_spaces import Architecture, Blueprint, build, find_architecture, find_space
from search_spaces.catalog import SPACES
from search_spaces.sizes import count_flops, count_parameters

NB201 = find_space("nb201")


def network(name, genes, skeleton="residual", cells=5):
    return build(Blueprint(Architecture(genes, space=name), 7, 4, cells, skeleton))


@pytest.mark.parametrize("name", SPACES)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("skeleton", ["dense", "residual"])
def test_every_space_gives_networks_that_learn_at_any_size(name, seed, skeleton):
    space = find_space(name)
    genes = space.canonical(space.random(np.random.default_rng(seed)))
    assert space.canonical(genes) == space.validate(genes) == space.parse(str(list(genes)))
    assert len(space.features(genes)) == len(space.features(space.smallest()[0]))
    model = network(name, genes, skeleton)
    blocks = sum(isinstance(module, SkippableBlock) for module in model.modules())
    assert blocks > 0 if name == "resnet" else blocks == 5  # its genes give the depth
    for size in [(33, 33), (20, 36), (3, 1)]:
        model(torch.rand(2, 3, *size)).square().sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.parametrize("name", SPACES)
@pytest.mark.parametrize("skeleton", ["dense", "residual", "plain"])
def test_no_neighbour_of_the_smallest_genomes_is_smaller(name, skeleton):
    space = find_space(name)
    sizes = {genes: count_parameters(network(name, genes, skeleton)) for genes in space.smallest()}
    least = min(sizes, key=sizes.get)
    for place, count in enumerate(space.choices):
        changed = (*least[:place], (least[place] + count - 1) % count, *least[place + 1 :])
        assert count_parameters(network(name, changed, skeleton)) >= sizes[least]


def test_nb201_has_the_benchmarks_sizes_and_classes():
    published = Blueprint(find_architecture("334131", "nb201"), 10, 16, 15, "plain")
    assert count_parameters(build(published)) == 802_426
    assert len({NB201.canonical(genes) for genes in product(range(5), repeat=6)}) == 6466


def test_nb201_genes_given_by_a_user_keep_their_own_network():
    shared = (3, 0, 1, 0, 1, 1)  # one convolution, reaching the output twice
    assert NB201.canonical(shared) != shared == find_architecture("301011", "nb201").genes


def test_a_cell_with_no_path_can_still_be_attacked():
    x = torch.rand(2, 3, 8, 8, requires_grad=True)
    network("nb201", (3, 3, 3, 0, 0, 0), "plain")(x).sum().backward()
    assert not x.grad.any()


def test_flops_count_two_for_a_multiply_add():
    assert count_flops(torch.nn.Conv2d(3, 5, 3, padding=1), (3, 8, 8)) == 2 * 3 * 5 * 9 * 64
