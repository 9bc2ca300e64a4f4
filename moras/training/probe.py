"""A task that times a few real steps, from which a dry run scales up."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import psutil
import torch

from fpbetter import Recipe, perturb
from fpbetter.attacks import ATTACKS
from fpbetter.batching import CPU_BATCH, scoring_batch_size
from fpbetter.images import batch_count
from fpbetter.runtime import evaluating
from fpbetter.scoring import is_slow, passes
from moras.training.spec import Buildable, TrainSpec
from moras.workers.pool import Worker
from search_spaces.folding import folded

PROBED_STEPS = 4
QUERY_SHARE = 0.5  # of a forward pass's time, when onnxruntime answers an attack's queries

PassTime = tuple[float, float]  # seconds for a batch, which dominate in small ones, and per image


@dataclass(frozen=True)
class Timing:
    setup: float
    step: float
    forward: PassTime
    gradient: PassTime
    host_bytes: int  # without the libraries that it shares with the other workers
    gpu_bytes: int

    def training(self, recipe: Recipe, images: int) -> float:
        size, steps = min(recipe.batch_size, images), batch_count(images, recipe.batch_size)
        epochs = recipe.steps / steps if recipe.steps else recipe.epochs
        return self.setup + epochs * self.step * (steps + images / size) / 2

    def attack(self, name: str, images: int, robust: float) -> float:
        # Short attacks spend most of their steps on images that fall later.
        standing = {"clean": 1, "autoattack": robust, "margin": robust}.get(
            name, min(1.0, 1.15 * robust)
        )
        sizes = (math.ceil(images * standing / CPU_BATCH), images * standing)
        forward, gradient = passes(name)
        queries = forward * (QUERY_SHARE if is_slow(name) else 1)
        return float(
            queries * np.dot(self.forward, sizes) + gradient * np.dot(self.gradient, sizes)
        )


@dataclass(frozen=True)
class Probe:
    spec: Buildable
    steps: int = PROBED_STEPS  # of training; none for a model that is only evaluated
    images: str = "train"

    def __call__(self, worker: Worker) -> Timing:
        start = time.perf_counter()
        model, images = self.spec.new_model(worker.device), worker.images(self.images)
        setup, step = time.perf_counter() - start, 0.0
        if self.steps and isinstance(self.spec, TrainSpec):
            recipe = replace(self.spec.recipe, epochs=1, steps=None, learning_rate=1e-3)
            recipe = replace(recipe, fit_head=False, recover=False)
            size = min(recipe.batch_size, len(images))
            rows, spec = (
                torch.arange(size * self.steps) % len(images),
                replace(self.spec, recipe=recipe),
            )
            # The whole network first, which sets the peak memory and compiles every kernel.
            whole = spec.with_recipe(sampled_share=0)
            warm_up = whole.trainer(model, worker, rows=rows[:size]).run_epoch()
            step = spec.trainer(model, worker, rows=rows).run_epoch().seconds / self.steps
            setup += max(0.0, min(warm_up.seconds - step, step))
        many = max(2, min(64, scoring_batch_size("cpu", images[:1].to("cpu").pixels.shape)))
        batch = images[torch.arange(many) % len(images)].to(worker.device)
        x, labels = batch.floats(), batch.labels
        model = folded(model) if isinstance(self.spec, TrainSpec) else model
        with evaluating(model, seed=0):
            forward = _pass_time(lambda n: model(x[:n]), many)
            gradient = _pass_time(
                lambda n: perturb(model, x[:n], labels[:n], ATTACKS["fgsm"], 0.01), many
            )
        gpu_bytes = torch.cuda.max_memory_reserved() if x.is_cuda else 0
        return Timing(
            setup, step, forward, gradient, psutil.Process().memory_full_info().uss, gpu_bytes
        )


def _pass_time(run: Callable[[int], torch.Tensor], many: int) -> PassTime:
    def seconds(images: int) -> float:
        run(images)
        start = time.perf_counter()
        for _ in range(2):
            run(images).sum().item()  # waits for a GPU
        return (time.perf_counter() - start) / 2

    few = max(1, many // 8)
    of_few, of_many = seconds(few), seconds(many)
    per_image = max(0.0, of_many - of_few) / (many - few)
    return max(0.0, of_few - few * per_image), per_image
