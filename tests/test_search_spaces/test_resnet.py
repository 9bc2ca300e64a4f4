import onnxruntime
import pytest
import torch

from fpbetter import SkippableBlock
from fpbetter.muon import Muon
from search_spaces import Architecture, Blueprint, build, find_architecture, find_space
from search_spaces.folding import folded
from search_spaces.kernels import PatchConv
from search_spaces.sizes import count_parameters

SPACE = find_space("resnet")
FOUR_STAGES = (0, 2, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0)


def network(genes, channels=4):
    return build(Blueprint(Architecture(genes, space="resnet"), 7, channels))


def changed(genes, place, value):
    return (*genes[:place], value, *genes[place + 1 :])


def test_the_default_network_keeps_its_size():
    assert SPACE.canonical(SPACE.validate(SPACE.default)) == SPACE.default
    assert count_parameters(network(SPACE.default, 32)) == 313_383


@pytest.mark.parametrize("place", range(len(SPACE.choices)))
def test_every_value_of_a_gene_gives_another_network_with_other_features(place):
    genomes = [changed(FOUR_STAGES, place, value) for value in range(SPACE.choices[place])]
    assert len({repr(network(genes)) for genes in genomes}) == len(genomes)
    assert len({tuple(SPACE.features(genes)) for genes in genomes}) == len(genomes)
    assert len({SPACE.canonical(genes) for genes in genomes}) == len(genomes)


def test_the_genes_of_missing_stages_do_not_count():
    two_stages = changed(FOUR_STAGES, 1, 0)
    canonical = SPACE.canonical(two_stages)
    assert canonical == (0, 0, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0)
    assert repr(network(canonical)) == repr(network(two_stages))
    assert SPACE.features(canonical) == SPACE.features(two_stages)


def test_every_block_can_be_skipped():
    model = network(FOUR_STAGES, channels=2)
    blocks = [module for module in model.modules() if isinstance(module, SkippableBlock)]
    assert len(blocks) == 7
    for block in blocks:
        block.active = False
    model(torch.rand(2, 3, 9, 9)).sum().backward()
    assert all(weight.grad is None for block in blocks for weight in block.parameters())


@pytest.mark.parametrize("kind", range(SPACE.choices[-3]))
def test_every_batchnorm_is_folded_and_no_logit_changes(kind):
    model, x = network(changed(SPACE.default, 10, kind)), torch.rand(8, 3, 16, 16)
    model(x)  # so that the statistics are not the initial ones
    before = model.eval()(x)
    torch.testing.assert_close(folded(model)(x), before, atol=1e-4, rtol=1e-4)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules())


@pytest.mark.parametrize(
    ("architecture", "size"),
    [(Architecture(SPACE.default, space="resnet"), (8, 8)), (find_architecture("DARTS"), (37, 20))],
)
def test_onnx_agrees_where_the_heads_grid_does_not_divide_the_map(architecture, size):
    model = build(Blueprint(architecture, 7, 4, 1, "dense", 2)).eval()
    x = torch.rand(3, 3, *size)
    program = torch.onnx.export(model, (x[:2],), dynamic_shapes=({0: "batch"},), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (logits,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), model(x), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("stride", [2, 3, 4, 8])
@pytest.mark.parametrize(("channels", "patches"), [(1, (4, 4)), (3, (3, 5))])
def test_the_stems_gradients_equal_torchs_own(channels, patches, stride):
    conv, size = PatchConv(channels, 5, stride), [stride * count for count in patches]
    x = torch.randn(2, channels, *size, requires_grad=True)
    outputs = conv(x), torch.nn.functional.conv2d(x, conv.weight, None, stride, 1)
    ours, theirs = (torch.autograd.grad(out.sin().sum(), (x, conv.weight)) for out in outputs)
    torch.testing.assert_close(ours, theirs)


def test_folding_the_stem_changes_no_gradient():
    model = build(Blueprint(Architecture(SPACE.default, space="resnet"), 7, 4, stem_stride=2))
    x = torch.rand(8, 3, 16, 16, requires_grad=True)
    model(x)  # moves BatchNorm's statistics
    before = torch.autograd.grad(model.eval()(x).square().sum(), x)
    torch.testing.assert_close(torch.autograd.grad(folded(model)(x).square().sum(), x), before)


def test_muon_trains_every_group_of_the_hidden_layer():
    model = build(Blueprint(Architecture(SPACE.default, space="resnet"), 7, 4, hidden_units=100))
    groups = list(model[1][-1].hidden.groups)
    before = [weight.detach().clone() for weight in groups]
    model(torch.rand(8, 3, 16, 16)).square().sum().backward()
    Muon(model.parameters(), lr=0.4, momentum=0.9).step()
    assert [len(weight) for weight in groups] == [64, 36]
    for old, new in zip(before, groups, strict=True):
        assert new.norm().item() == pytest.approx(old.norm().item())
        assert ((new - old).norm() / old.norm()).item() == pytest.approx(0.1, rel=0.05)
