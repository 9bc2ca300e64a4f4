import pytest
import torch
from helpers import read

from benchmarks.agreement import CHECKS, TOLERANCES
from fpbetter import Recipe, Trainer
from search_spaces import Blueprint, build, find_architecture

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", CHECKS)
def test_each_path_agrees_with_the_plain_one(name):
    assert CHECKS[name]("cuda") < TOLERANCES[name]


def test_no_training_step_waits_for_the_gpu(digits):
    model = build(Blueprint(find_architecture("DARTS"), 10, 8, 3, mean=(0.3,), std=(0.4,))).cuda()
    trainer = Trainer(model, digits, Recipe(epsilon=0.1, epochs=2))
    trainer.run_epoch()  # cuDNN's tuning does wait
    try:
        epoch = trainer.run_epoch(lambda done: torch.cuda.set_sync_debug_mode(2 if done < 1 else 0))
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert (epoch.number, epoch.unfit) == (2, None)


def test_the_whole_pipeline_runs_on_a_gpu(moras):
    sizes = ["--budget", 4, "--retrain.epochs", 4, "--test-images", 16]
    sizes += ["--retrain.attacks", "pgd-10,margin", "--no-checks"]
    moras("run", "--dataset", "digits", "--device", "cuda", *sizes, "--out", "r")
    assert read("r/finalists.json")[0]["accuracy"]["clean"] > 0.8
