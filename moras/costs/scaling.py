"""From a few timed steps to the seconds of whole trainings and attacks."""

import math
from collections.abc import Iterable, Sequence

from fpbetter import Recipe
from fpbetter.images import batch_count
from fpbetter.scoring import CPU_BATCH, passes
from moras.costs.probe import Timing
from moras.data import Split
from moras.evaluation.chunks import is_slow

QUERY_SHARE = 0.5  # of a forward pass's time, when onnxruntime answers an attack's queries


def training_seconds(timing: Timing, recipe: Recipe, images: int) -> float:
    size = min(recipe.batch_size, images)
    steps = batch_count(images, recipe.batch_size)
    return timing.setup + recipe.epochs * timing.step * (steps + images / size) / 2


def attack_seconds(timing: Timing, attack: str, images: int, robust: float) -> float:
    if not images:
        return 0.0

    def through(count: float, forward: float, gradient: int) -> float:
        batches = max(1, math.ceil(count / CPU_BATCH))
        size = count / batches
        return batches * (forward * timing.forward.of(size) + gradient * timing.gradient.of(size))

    if attack == "clean":
        return through(images, 1, 0)
    # Short attacks spend most of their steps on images that fall later.
    standing = robust if attack == "autoattack" else min(1.0, 1.15 * robust)
    forward, gradient = passes(attack)
    return through(images * standing, forward * (QUERY_SHARE if is_slow(attack) else 1), gradient)


def scored_seconds(
    timing: Timing, recipe: Recipe, split: Split, attacks: Iterable[str], robust: float
) -> float:
    """A training, and then its scoring on the validation images."""
    scoring = sum(attack_seconds(timing, attack, len(split.val), robust) for attack in attacks)
    return training_seconds(timing, recipe, len(split.train)) + scoring


def side_by_side(durations: Sequence[float], workers: int) -> float:
    """When the last ends, if each goes in turn to the worker that is free first."""
    busy_until = [0.0] * workers
    for seconds in durations:
        busy_until[busy_until.index(min(busy_until))] += seconds
    return max(busy_until)
