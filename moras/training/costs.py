"""From a few timed steps to the seconds of whole trainings and attacks."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

from fpbetter import Recipe
from fpbetter.training import WATCHED_IMAGES
from moras.errors import RunError
from moras.settings.decision import Decision
from moras.settings.declarations import SearchSettings
from moras.training.context import Context
from moras.training.probe import Probe, Timing
from moras.training.rungs import (
    IMAGES_FOR_EARLY_ATTACKS,
    IMAGES_FOR_LOSSES,
    rung_sizes,
    rung_steps,
)
from moras.training.spec import recipe_of
from moras.training.transfer import MakeTransferImages
from moras.workers.hardware import Allocation
from moras.workers.pool import Arrays, Failure, Task

# Attacks only work on the images that still stand, and how many do is unknown before training.
ROBUST_SHARES = {"digits": 0.7, "cifar10": 0.37}
OTHER_ROBUST_SHARE = 0.45


def side_by_side(durations: Sequence[float], workers: int) -> float:
    """When the last ends, if each goes in turn to the worker that is free first."""
    busy_until = [0.0] * workers
    for seconds in durations:
        busy_until[busy_until.index(min(busy_until))] += seconds
    return max(busy_until)


@dataclass(frozen=True)
class Estimate:
    stage: str
    decision: Decision
    trainings: int
    allocation: Allocation
    seconds: float
    timings: list[Timing]


@dataclass(frozen=True)
class Estimator:
    """Times a few steps on the workers that a stage would have."""

    context: Context
    allocation: Allocation

    @property
    def robust_share(self) -> float:
        return ROBUST_SHARES.get(self.context.dataset.name, OTHER_ROBUST_SHARE)

    def measure(self, probes: Sequence[Task], arrays: Arrays) -> list[Timing]:
        with self.context.hardware.pool(self.allocation, arrays) as pool:
            pool.deadline = math.inf  # a stop before the decision is stored would lose it
            for number, probe in enumerate(probes):
                pool.submit(number, probe)
            results = dict(pool.next_result() for _ in probes)
        for result in results.values():
            if isinstance(result, Failure):
                raise RunError(f"a trial of the training failed: {result.reason}")
        return [results[number] for number in range(len(probes))]

    def scoring_seconds(self, timing: Timing, attacks: Iterable[str], images: int) -> float:
        return sum(timing.attack(name, images, self.robust_share) for name in {"clean", *attacks})

    def validation_seconds(self, timing: Timing, recipe: Recipe, images: int) -> float:
        """Without validation images, it watches some training images for a collapse."""
        images = images or WATCHED_IMAGES * recipe.recover
        return self.scoring_seconds(timing, recipe.validation_attacks, images)

    def search_seconds(
        self, timings: Sequence[Timing], settings: SearchSettings, done: int = 0
    ) -> float:
        """Of all but the first `done` trainings. A rung or generation waits for the one before."""
        recipe, seconds, train = recipe_of(settings), 0.0, settings.train_images or 0
        lengths, val = rung_steps(recipe, train, settings.rungs), settings.val_images
        for rung, (count, steps) in enumerate(zip(rung_sizes(settings), lengths, strict=True)):
            is_last = rung == settings.rungs - 1
            images = val if is_last else min(val, IMAGES_FOR_EARLY_ATTACKS)
            share = 1 / (1 - recipe.clean_share / 2) if rung else 1  # all batches are attacked
            each = cycle(
                share * timing.training(replace(recipe, steps=steps), train)
                + self.scoring_seconds(timing, ["fgsm", "pgd", *settings.attacks], images)
                + timing.attack("fgsm", 0 if is_last else min(val, IMAGES_FOR_LOSSES), 1)
                for timing in timings
            )
            left, done = max(0, count - done), max(0, done - count)
            size = min(left, left if rung else settings.at_once)
            for start in range(0, left, size or 1):
                durations = list(islice(each, min(size, left - start)))
                seconds += side_by_side(durations, self.allocation.workers)
        return seconds

    def source_seconds(self, task: object, arrays: Arrays) -> float:
        if not isinstance(task, MakeTransferImages):  # a stored source is only attacked, once
            return 0.0
        (timing,) = self.measure([Probe(task.spec)], arrays)
        attack = timing.attack("fgsm", len(arrays[f"{task.scored}/labels"]), 1.0)
        return attack + timing.training(task.spec.recipe, len(arrays["train/labels"]))
