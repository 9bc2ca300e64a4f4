"""What the remaining epochs and evaluations of retrainings cost."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, groupby, islice

from moras.evaluation.costs import evaluation_cost, planned_seconds
from moras.retraining.stage import Retraining, allocation_for
from moras.settings.decision import Decision
from moras.training.costs import Estimate, Estimator, side_by_side
from moras.training.probe import PROBED_STEPS, Probe, Timing
from moras.training.spec import TrainSpec
from moras.training.transfer import MakeTransferImages
from moras.workers.hardware import Allocation


def _timings(
    retrainings: Sequence[Retraining], allocation: Allocation, *, training: bool
) -> list[Timing]:
    """Retrainings that differ only in their seed are timed once."""
    keys = [replace(r.spec, recipe=replace(r.spec.recipe, seed=0), seed=0) for r in retrainings]
    distinct = dict(zip(keys, retrainings, strict=True))
    timings: dict[TrainSpec, Timing] = {}
    steps = max(PROBED_STEPS, 4 * PROBED_STEPS // max(1, len(distinct))) if training else 0
    for _, members in groupby(distinct.items(), lambda pair: pair[1].split.fingerprint()):
        specs, (first, *_) = zip(*members, strict=True)
        # Every worker is kept busy, as it will be.
        count = max(len(specs), allocation.workers)
        probes = [Probe(spec, steps) for spec in islice(cycle(specs), count)]
        measured = Estimator(first.context, allocation).measure(probes, first.arrays())
        timings |= dict(zip(specs, measured, strict=False))
    return [timings[key] for key in keys]


def epochs_cost(
    stage: str, decision: Decision, left: list[tuple[Retraining, int]], allocation: Allocation
) -> Estimate:
    """`left` has each retraining with the number of its epochs that are to come."""
    left = [(retraining, epochs) for retraining, epochs in left if epochs]
    timings, durations = _timings([r for r, _ in left], allocation, training=True), []
    for (retraining, epochs), timing in zip(left, timings, strict=True):
        recipe, split, total = retraining.spec.recipe, retraining.split, retraining.settings.epochs
        scoring = Estimator(retraining.context, allocation).validation_seconds(
            timing, recipe, len(split.val)
        )
        whole = timing.training(recipe, len(split.train))
        whole += scoring * min(recipe.validations or total, total)
        durations += [whole / total] * epochs
    seconds = side_by_side(durations, min(allocation.workers, max(1, len(left))))
    return Estimate(stage, decision, len(left), allocation, seconds, timings)


def retraining_costs(retrainings: Sequence[Retraining], checkpoints: int = 1) -> list[Estimate]:
    decision, hardware = retrainings[0].decision, retrainings[0].context.hardware
    left = [(retraining, retraining.epochs_left()) for retraining in retrainings]
    estimates = [epochs_cost("retrain", decision, left, allocation_for(retrainings))]
    finished = [evaluation_cost(r.evaluation(), decision) for r in retrainings if r.is_finished]
    estimates += [estimate for estimate in finished if estimate.timings]
    if not (coming := [retraining for retraining in retrainings if not retraining.is_finished]):
        return estimates
    first, need = coming[0], max(retraining.spec.bytes_needed for retraining in coming)
    estimator = Estimator(first.context, hardware.allocate(hardware.cores, need))
    timings = _timings(coming, estimator.allocation, training=False)
    planned = [(r.settings, len(r.scored), t) for r, t in zip(coming, timings, strict=True)]
    seconds, allocation = planned_seconds(planned * checkpoints, estimator, need)
    if "transfer" in first.settings.attacks and not first.settings.transfer_from:
        task = MakeTransferImages.beside(first.spec, first.settings, "test")
        arrays = first.split.arrays() | first.scored[: first.settings.test_images].arrays("test")
        seconds += len(coming) * estimator.source_seconds(task, arrays)
    return [*estimates, Estimate("evaluate", decision, 0, allocation, seconds, timings)]
