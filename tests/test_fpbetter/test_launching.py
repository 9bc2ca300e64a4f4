import copy
import gc
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from fpbetter import Recipe, Trainer
from fpbetter.graphs import MAX_GRAPHS, RECORDERS, CudaRecorder, Graphs
from search_spaces import Blueprint, build, find_architecture

RECIPE = Recipe(epsilon=0.1, epochs=1, batch_size=16, precision="fp32", learning_rate=0.01)


def network():
    return build(Blueprint(find_architecture("2,0,5,1," * 8), 10, 4, 2, mean=(0.3,), std=(0.4,)))


def trained(model, images, kernels):
    trainer = Trainer(copy.deepcopy(model), images, replace(RECIPE, kernels=kernels))
    trainer.run_epoch()
    assert not any("forward" in vars(module) for module in trainer.model.modules())
    return trainer.model.state_dict()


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


@pytest.fixture
def cpu_records(monkeypatch):
    """A recorder whose replay is the work itself."""
    recorder = SimpleNamespace(aside=nullcontext, capture=lambda work: work)
    monkeypatch.setitem(RECORDERS, "cpu", lambda _device: recorder)


def test_only_work_that_comes_back_gets_a_graph_up_to_a_limit(cpu_records):
    graphs, count = Graphs(torch.device("cpu"), "Counting"), torch.zeros(1)
    kinds = ["rare"] * 2 + list(range(MAX_GRAPHS + 5)) * 4
    for kind in kinds:
        graphs.run(kind, lambda: count.add_(1), lambda: [[count]])
    assert list(graphs.replays) == list(range(MAX_GRAPHS))
    assert count == len(kinds)


def test_by_default_only_a_built_in_network_without_a_teacher_is_replayed(cpu_records, digits):
    recipe = replace(RECIPE, steps=100)
    assert Trainer(network(), digits, recipe).replayed
    assert not Trainer(torch.nn.Sequential(network()), digits, recipe).replayed
    assert not Trainer(network(), digits, recipe, teacher=network()).replayed
    with pytest.raises(ValueError, match="teacher"):
        Trainer(network(), digits, replace(recipe, kernels="graphs"), teacher=network())


def test_a_spoilt_capture_leaves_torch_as_it_was(monkeypatch):
    cuda = MagicMock(mem_get_info=lambda _: (1, 1), memory_reserved=lambda _: 0)
    cuda.memory_allocated = cuda.max_memory_allocated = lambda _: 0
    cuda.CUDAGraph().capture_end.side_effect = [RuntimeError("spoilt"), None]
    monkeypatch.setattr("fpbetter.graphs.torch", MagicMock(cuda=cuda))
    monkeypatch.setattr("fpbetter.graphs._side_stream", lambda _device: None)
    with pytest.raises(RuntimeError, match="spoilt"):
        CudaRecorder(torch.device("cuda")).capture(lambda: None)
    assert cuda.CUDAGraph().capture_end.call_count == 2  # the second one frees the generator
    cuda.set_sync_debug_mode.assert_called_with(cuda.get_sync_debug_mode())
    cuda.stream().__exit__.assert_called_once()
    assert gc.isenabled()


def test_nothing_is_captured_without_room_for_a_graph_beside_eager_work(monkeypatch):
    cuda = MagicMock(mem_get_info=lambda _: (4, 10), memory_reserved=lambda _: 6)
    cuda.memory_allocated, cuda.max_memory_allocated = lambda _: 1, lambda _: 6
    monkeypatch.setattr("fpbetter.graphs.torch", MagicMock(cuda=cuda))
    with pytest.raises(MemoryError):
        CudaRecorder(torch.device("cuda")).capture(lambda: None)
    cuda.CUDAGraph.assert_not_called()
