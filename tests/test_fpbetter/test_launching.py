import copy
from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks.agreement import CHECKS, TOLERANCES
from fpbetter import Recipe, Trainer
from search_spaces import Blueprint, build, find_architecture

RECIPE = Recipe(epsilon=0.1, epochs=1, batch_size=16, precision="fp32", learning_rate=0.01)


def network():
    return build(Blueprint(find_architecture("2,0,5,1," * 8), 10, 4, 2, mean=(0.3,), std=(0.4,)))


def trained(model, images, kernels):
    trainer = Trainer(copy.deepcopy(model), images, replace(RECIPE, kernels=kernels))
    trainer.run_epoch()
    assert not any("forward" in vars(module) for module in trainer.model.modules())
    return trainer.model.state_dict()


def test_capturing_leaves_no_trace_and_each_graph_gets_only_its_kind_of_pass(digits, monkeypatch):
    """An imitation of capturing, with its warm-up and its fixed shapes. No graph is made."""
    captured = []

    def imitation(module, samples, **_options):
        def kind(inputs):
            return [(t.shape, t.requires_grad) for t in (*inputs, *module.parameters())]

        def replay(*inputs):
            assert kind(inputs) == at_capture
            return module(*inputs)

        for _ in range(3):
            module(*samples)
        captured.append(at_capture := kind(samples))
        return replay

    monkeypatch.setattr(torch.cuda, "make_graphed_callables", imitation)
    monkeypatch.setattr("fpbetter.training.check_kernels", lambda *_: None)
    model, images = network(), digits[:200]
    torch.testing.assert_close(trained(model, images, "graphs"), trained(model, images, "eager"))
    assert len(captured) == 2 * 2 * 2  # blocks, passes and batch sizes


def test_compiled_blocks_train_like_eager_ones(digits, monkeypatch):
    graphs = []
    backend = lambda graph, _inputs: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    model, images = network(), digits[:64]
    compiled, eager = (trained(model, images, kernels) for kernels in ("compiled", "eager"))
    torch.testing.assert_close(compiled, eager, atol=2e-3, rtol=0)
    assert 2 <= len(graphs) <= 4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"kernels": "graphs"}, "need a GPU"),
        ({"kernels": "compiled", "method": "fgsm-ga"}, "eager"),
    ],
)
def test_kernels_that_cannot_work_are_refused(digits, changes, cause):
    with pytest.raises(ValueError, match=cause):
        Trainer(network(), digits, replace(RECIPE, **changes))


@pytest.mark.parametrize("factor", [1, -1])
def test_the_gpu_check_sees_a_wrong_gradient_in_the_attacks_pass(monkeypatch, factor):
    def imitation(module, _samples, **_options):
        if factor == 1 or next(module.parameters()).requires_grad:
            return module
        return lambda *inputs: 2 * (out := module(*inputs)).detach() - out

    monkeypatch.setattr(torch.cuda, "make_graphed_callables", imitation)
    assert (CHECKS["graphs against eager"]("cpu") < TOLERANCES["graphs against eager"]) == (
        factor == 1
    )
