"""What an evaluation's remaining work costs."""

from collections.abc import Sequence

from moras.evaluation.chunks import ILLUSTRATION, Chunk, evaluation_workers
from moras.evaluation.plan import Evaluation, planned_chunks
from moras.settings.decision import Decision
from moras.settings.declarations import ModelSettings
from moras.training.costs import Estimate, Estimator, side_by_side
from moras.training.probe import Probe, Timing
from moras.workers.hardware import Allocation


def chunk_seconds(timing: Timing, chunk: Chunk, robust: float) -> float:
    runs, images = {"clean": 1, chunk.attack: chunk.restarts}, chunk.stop - chunk.start
    return timing.setup + sum(n * timing.attack(name, images, robust) for name, n in runs.items())


def planned_seconds(
    planned: Sequence[tuple[ModelSettings, int, Timing]], estimator: Estimator, bytes_each: float
) -> tuple[float, Allocation]:
    """For models that are not trained yet. Each comes with the number of its test images."""
    hardware, durations, every = estimator.context.hardware, [], []
    for settings, images, timing in planned:
        asked, checks = planned_chunks(settings, images, hardware.device)
        chunks = [*asked, *checks, *[ILLUSTRATION] * bool(checks)]
        durations += [chunk_seconds(timing, chunk, estimator.robust_share) for chunk in chunks]
        every += chunks
    allocation = evaluation_workers(hardware, every, bytes_each)
    return side_by_side(sorted(durations, reverse=True), allocation.workers), allocation


def evaluation_cost(evaluation: Evaluation, shown: Decision) -> Estimate:
    target, context, store = evaluation.target, evaluation.context, evaluation.store()
    missing = [chunk for chunk in evaluation.chunks if not store.has(chunk)]
    allocation = evaluation_workers(context.hardware, evaluation.chunks, target.bytes_needed)
    missing += [ILLUSTRATION] if evaluation.checks and not evaluation.is_illustrated else []
    if not missing:
        return Estimate("evaluate", shown, 0, allocation, 0.0, [])
    probes = [Probe(target.network, 0, "test")] * allocation.workers
    estimator = Estimator(context, allocation)
    timings = estimator.measure(probes, evaluation.images[:64].arrays("test"))
    validation = target.stored.card.validation if target.stored else {}
    robust = validation.get("pgd-10", 0.0 if validation else estimator.robust_share)
    durations = sorted((chunk_seconds(timings[0], c, robust) for c in missing), reverse=True)
    seconds = side_by_side(durations, allocation.workers)
    if any(chunk.attack == "transfer" for chunk in missing):
        seconds += estimator.source_seconds(*evaluation.transfer_source())
    return Estimate("evaluate", shown, 0, allocation, seconds, timings)
