import copy

import pytest
import torch
from helpers import read

from benchmarks.agreement import TOLERANCES, kernels_against_eager
from fpbetter import Recipe, Trainer, outcomes
from search_spaces import Blueprint, build, find_architecture

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_a_gpu_scores_as_the_cpu_does(trained, digits):
    on_cpu = outcomes(trained, digits[:256], ["fgsm", "bim"], 0.1)
    on_gpu = outcomes(copy.deepcopy(trained).cuda(), digits[:256], ["fgsm", "bim"], 0.1)
    assert all((on_cpu[name] != on_gpu[name]).sum() <= 2 for name in on_cpu)


def test_no_training_step_waits_for_the_gpu(digits):
    model = build(Blueprint(find_architecture("DARTS"), 10, 8, 3, mean=(0.3,), std=(0.4,))).cuda()
    trainer = Trainer(model, digits, Recipe(epsilon=0.1, epochs=2))
    trainer.run_epoch()  # cuDNN's tuning does wait
    try:
        epoch = trainer.run_epoch(lambda done: torch.cuda.set_sync_debug_mode(2 if done < 1 else 0))
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert epoch.loss < trainer.history[0].loss


@pytest.mark.parametrize("kernels", ["graphs", "compiled"])
def test_faster_kernels_train_like_eager_ones(kernels):
    assert kernels_against_eager("cuda", kernels) < TOLERANCES[f"{kernels} against eager"]


def test_the_whole_pipeline_runs_on_a_gpu(moras):
    sizes = ["--budget", 4, "--retrain.epochs", 4, "--test-images", 16]
    moras("run", "--dataset", "digits", "--device", "cuda", *sizes, "--out", "r")
    assert read("r/finalists.json")[0]["accuracy"]["clean"] > 0.8


@pytest.mark.parametrize("operation", range(8))
def test_every_operations_gradient_matches_the_cpus(operation):
    model = build(
        Blueprint(find_architecture(f"{operation},0,{operation},1," * 8), 10, 8, 4)
    ).double()
    x = torch.rand(4, 3, 17, 20, dtype=torch.float64, requires_grad=True)
    (on_cpu,) = torch.autograd.grad(model(x).square().sum(), x)
    (on_gpu,) = torch.autograd.grad(model.cuda()(x.cuda()).square().sum(), x)
    torch.testing.assert_close(on_gpu, on_cpu)
