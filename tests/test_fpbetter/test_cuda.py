import pytest
import torch
from helpers import read

from benchmarks.agreement import CHECKS, TOLERANCES
from fpbetter import Recipe, Trainer
from fpbetter.graphs import Graphs
from search_spaces import Blueprint, build, find_architecture

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", CHECKS)
def test_each_path_agrees_with_the_plain_one(name):
    assert CHECKS[name]("cuda") < TOLERANCES[name]


@pytest.mark.parametrize("kernels", ["eager", "graphs"])
def test_no_training_step_waits_for_the_gpu(digits, kernels):
    model = build(Blueprint(find_architecture("DARTS"), 10, 8, 3, mean=(0.3,), std=(0.4,))).cuda()
    trainer = Trainer(model, digits, Recipe(epsilon=0.1, epochs=2, p_min=1, kernels=kernels))
    trainer.run_epoch()  # cuDNN's tuning and the capture do wait
    try:
        epoch = trainer.run_epoch(lambda done: torch.cuda.set_sync_debug_mode(2 if done < 1 else 0))
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert (epoch.number, epoch.unfit) == (2, None)
    assert kernels == "eager" or trainer.replayed.graphs.replays


def test_work_that_cannot_be_captured_goes_on_eagerly():
    graphs, total = Graphs(torch.device("cuda", 0), "Adding"), torch.zeros(1, device="cuda")
    for _ in range(5):
        graphs.run(
            "kind", lambda: total.add_(1 + 0 * torch.rand_like(total).item()), lambda: [[total]]
        )
    assert (graphs.has_failed, total.item()) == (True, 5)


def test_the_whole_pipeline_runs_on_a_gpu(moras):
    sizes = ["--budget", 4, "--retrain.epochs", 4, "--test-images", 16]
    sizes += ["--retrain.attacks", "pgd-10,margin", "--no-checks"]
    moras("run", "--dataset", "digits", "--device", "cuda", *sizes, "--out", "r")
    assert read("r/finalists.json")[0]["accuracy"]["clean"] > 0.8
