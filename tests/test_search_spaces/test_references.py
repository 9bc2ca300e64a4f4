import pytest
import torch

from fpbetter import Images, Recipe, SkippableBlock, Trainer
from fpbetter.methods import METHODS
from search_spaces import Blueprint, build, find_architecture
from search_spaces.references import CALIBRATION_NETWORKS, REFERENCE_NETWORKS, is_residual
from search_spaces.sizes import count_parameters


@pytest.mark.parametrize("name", REFERENCE_NETWORKS)
def test_every_weight_learns_at_odd_sizes_and_residual_branches_can_be_skipped(name):
    with torch.device("meta"):  # shapes and gradients, without gigabytes of weights
        model = build(Blueprint(find_architecture(name), 7, mean=(0.5,), std=(1,)))
        logits = model(torch.rand(2, 1, 9, 12))
    assert logits.shape == (2, 7)
    logits.sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
    assert any(isinstance(m, SkippableBlock) for m in model.modules()) == is_residual(name)


@pytest.mark.parametrize(
    ("name", "classes", "stride", "parameters"),
    [
        ("ResNet-18", 10, 1, 11_173_962),
        ("ResNet-50", 1000, 4, 25_557_032),
        ("PreActResNet-18", 10, 1, 11_172_170),
        ("WRN-34", 10, 1, 46_160_474),
    ],
)
def test_well_known_parameter_counts(name, classes, stride, parameters):
    with torch.device("meta"):
        model = build(Blueprint(find_architecture(name), classes, stem_stride=stride))
    assert count_parameters(model) == parameters


def test_there_are_eighteen_to_calibrate_with():
    assert len(CALIBRATION_NETWORKS) == 18


@pytest.mark.parametrize("name", ["MobileNet-V2", "ShuffleNet-V2-x0.5"])
def test_every_method_trains_a_reference_network(name):
    model = build(Blueprint(find_architecture(name), 3))
    images = Images(torch.rand(5, 3, 8, 8), torch.arange(5) % 3)
    for method in METHODS:
        recipe = Recipe(method, epochs=1, replays=1, learning_rate=1e-4)
        if is_residual(name) or not recipe.samples_subnetworks:
            before = [weight.clone() for weight in model.parameters()]
            assert Trainer(model, images, recipe).run_epoch().loss < 100
            assert not all(map(torch.equal, before, model.parameters()))
