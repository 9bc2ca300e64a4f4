"""A task that times a few real steps, from which a dry run scales up."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import psutil
import torch

from fpbetter import Trainer, perturb
from fpbetter.attacks import ATTACKS
from fpbetter.runtime import evaluating
from moras.evaluation.networks import Network
from moras.jobs import Job
from moras.workers.pool import Worker
from search_spaces.folding import folded


@dataclass(frozen=True)
class PassTime:
    """Seconds for a batch: a fixed part, which dominates in small ones, and a part per image."""

    fixed: float
    per_image: float

    def of(self, images: float) -> float:
        return self.fixed + self.per_image * images


@dataclass(frozen=True)
class Timing:
    setup: float
    step: float
    forward: PassTime
    gradient: PassTime
    host_bytes: int
    gpu_bytes: int


@dataclass(frozen=True)
class Probe:
    job: Job | Network
    steps: int  # of training; none for a model that is only evaluated
    images: str = "train"

    def __call__(self, worker: Worker) -> Timing:
        start = time.perf_counter()
        model, images = self.job.new_model(worker.device), worker.images(self.images)
        setup, step = time.perf_counter() - start, 0.0
        if self.steps and isinstance(self.job, Job):
            recipe = replace(self.job.recipe, epochs=1, learning_rate=1e-3)
            size = min(recipe.batch_size, len(images))
            batches = images[torch.arange(size * self.steps) % len(images)]
            # The whole network first, which sets the peak memory and compiles every kernel.
            warm_up = Trainer(model, batches[:size], replace(recipe, sampled_share=0)).run_epoch()
            step = Trainer(model, batches, recipe).run_epoch().seconds / self.steps
            setup += max(0.0, min(warm_up.seconds - step, step))
        batch = images[torch.arange(64) % len(images)].to(worker.device)
        x, labels = batch.floats(), batch.labels
        model = folded(model) if isinstance(self.job, Job) else model
        with evaluating(model, seed=0):
            forward = _pass_time(lambda n: model(x[:n]))
            gradient = _pass_time(
                lambda n: perturb(model, x[:n], labels[:n], ATTACKS["fgsm"], 0.01)
            )
        gpu_bytes = torch.cuda.max_memory_reserved() if x.is_cuda else 0
        return Timing(setup, step, forward, gradient, _own_bytes(), gpu_bytes)


def _pass_time(run: Callable[[int], torch.Tensor]) -> PassTime:
    def seconds(images: int) -> float:
        run(images)
        start = time.perf_counter()
        for _ in range(2):
            run(images).sum().item()  # waits for a GPU
        return (time.perf_counter() - start) / 2

    few, many = seconds(8), seconds(64)
    per_image = max(0.0, many - few) / (64 - 8)
    return PassTime(max(0.0, few - 8 * per_image), per_image)


def _own_bytes() -> int:
    """Without the libraries that it shares with the other workers."""
    return int(psutil.Process().memory_full_info().uss)
