"""Each stage's remaining work, in seconds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, groupby, islice
from pathlib import Path

import numpy as np

from moras.costs.probe import Probe, Timing
from moras.costs.scaling import attack_seconds, scored_seconds, side_by_side, training_seconds
from moras.errors import RunError
from moras.evaluation.chunks import ILLUSTRATION, Chunk
from moras.evaluation.plan import Evaluation, planned_chunks
from moras.evolution.archive import FINALISTS
from moras.jobs import Job
from moras.settings import Settings
from moras.stages.calibrating import Calibration
from moras.stages.planning import Context
from moras.stages.retraining import Retraining, team_for
from moras.stages.scorers import TRANSFER_FILE, Trainings
from moras.stages.searching import Search
from moras.storage.journal import Journal
from moras.tasks import MakeTransferImages
from moras.workers.pool import Arrays, Failure
from moras.workers.site import Team
from search_spaces import Architecture, Genes

PROBED_GENOMES, PROBED_STEPS = 8, 4
LOOKUP_SECONDS = 0.1  # choosing a candidate, and counting its parameters
# Attacks only work on the images that still stand, and how many do is unknown before training.
ASSUMED_ROBUST_SHARE = {"digits": 0.7, "cifar10": 0.3}
OTHER_ROBUST_SHARE = 0.15


@dataclass(frozen=True)
class Estimate:
    stage: str
    settings: Settings
    trainings: int
    team: Team
    seconds: float
    timings: list[Timing]


def _measure(probes: Sequence[Probe], context: Context, team: Team, arrays: Arrays) -> list[Timing]:
    with context.site.pool(team, arrays) as pool:
        for number, probe in enumerate(probes):
            pool.submit(number, probe)
        results = dict(pool.next_result() for _ in probes)
    for result in results.values():
        if isinstance(result, Failure):
            raise RunError(f"a timed step failed: {result.reason}")
    return [results[number] for number in range(len(probes))]


def _robust_share(context: Context) -> float:
    return ASSUMED_ROBUST_SHARE.get(context.dataset.name, OTHER_ROBUST_SHARE)


def _source_seconds(task: object, context: Context, team: Team, arrays: Arrays) -> float:
    if not isinstance(task, MakeTransferImages):  # a stored source is only attacked, once
        return 0.0
    (timing,) = _measure([Probe(task.job, PROBED_STEPS)], context, replace(team, workers=1), arrays)
    attack = attack_seconds(timing, "fgsm", len(arrays[f"{task.scored}/labels"]), 1.0)
    return attack + training_seconds(timing, task.job.recipe, len(arrays["train/labels"]))


def _varied(search: Search, job: Job, count: int) -> list[Job]:
    """`job` for genomes like the search's first."""
    genomes: list[Genes] = []
    for index in range(min(count, search.settings.budget)):
        rng = np.random.default_rng([job.seed, index])
        genomes += filter(None, [search.domain.choose(search.first[index:], genomes, rng)])
    return [job.for_architecture(Architecture(g, space=search.settings.space)) for g in genomes]


def _of_candidates(
    stage: str, trainings: Trainings, jobs: list[Job], batches: list[int], team: Team, folder: Path
) -> Estimate:
    """`jobs` stand in turn for those of each batch, which waits for the one before."""
    context, settings, split = (
        trainings.context,
        trainings.resolved.settings,
        trainings.resolved.split,
    )
    timings = _measure([Probe(job, PROBED_STEPS) for job in jobs], context, team, split.arrays())
    scored, robust = {"clean", "fgsm", "pgd", *settings.attacks}, _robust_share(context)
    each = cycle([scored_seconds(t, trainings.job.recipe, split, scored, robust) for t in timings])
    seconds = sum(side_by_side(list(islice(each, size)), team.workers) for size in batches)
    if sum(batches) and "transfer" in settings.attacks and not (folder / TRANSFER_FILE).exists():
        seconds += _source_seconds(trainings.transfer_task, context, team, split.arrays())
    return Estimate(stage, settings, sum(batches), team, seconds, timings)


def of_calibration(calibration: Calibration) -> Estimate:
    jobs, team, folder = list(calibration.missing.values()), calibration.team, calibration.folder
    return _of_candidates("calibrate", calibration.trainings, jobs, [len(jobs)], team, folder.path)


def of_search(search: Search) -> list[Estimate]:
    settings, team, scorer = search.settings, search.team, search.scorer
    left = settings.budget - len(Journal(search.folder.path).results)
    if not isinstance(scorer, Trainings):
        return [Estimate("search", settings, 0, team, left * LOOKUP_SECONDS, [])]
    jobs = _varied(search, scorer.job, min(left, max(PROBED_GENOMES, team.workers)))
    size = (settings.population if settings.strategy == "nsga2" else None) or settings.budget
    batches = [min(size, left - start) for start in range(0, left, size)]
    own = _of_candidates("search", scorer, jobs, batches, team, search.folder.path)
    return [of_calibration(search.calibration), own] if search.calibration else [own]


def stand_ins(model: Retraining, search: Search, count: int = FINALISTS) -> list[Retraining]:
    """The finalists are not known yet, so genomes like the search's first take their place."""
    return [replace(model, job=job) for job in _varied(search, model.job, count)]


def _timings(retrainings: Sequence[Retraining], team: Team, *, training: bool) -> list[Timing]:
    """Retrainings that differ only in their seed are timed once."""
    keys = [replace(r.job, recipe=replace(r.job.recipe, seed=0), seed=0) for r in retrainings]
    distinct = dict(zip(keys, retrainings, strict=True))
    timings: dict[Job, Timing] = {}
    steps = max(PROBED_STEPS, 4 * PROBED_STEPS // max(1, len(distinct))) if training else 0
    for _, members in groupby(distinct.items(), lambda pair: pair[1].resolved.split.fingerprint()):
        jobs, (first, *_) = zip(*members, strict=True)
        # Every worker is kept busy, as it will be.
        probes = [Probe(job, steps) for job in islice(cycle(jobs), max(len(jobs), team.workers))]
        measured = _measure(probes, first.context, team, first.resolved.split.arrays())
        timings |= dict(zip(jobs, measured, strict=False))
    return [timings[key] for key in keys]


def of_epochs(
    stage: str, settings: Settings, left: list[tuple[Retraining, int]], team: Team
) -> Estimate:
    """`left` has each retraining with the number of its epochs that are to come."""
    left = [(retraining, epochs) for retraining, epochs in left if epochs]
    timings, durations = _timings([retraining for retraining, _ in left], team, training=True), []
    for (retraining, epochs), timing in zip(left, timings, strict=True):
        recipe, split = replace(retraining.job.recipe, epochs=1), retraining.resolved.split
        scored, robust = ("clean", *recipe.validation_attacks), _robust_share(retraining.context)
        durations += [scored_seconds(timing, recipe, split, scored, robust)] * epochs
    seconds = side_by_side(durations, min(team.workers, max(1, len(left))))
    return Estimate(stage, settings, len(left), team, seconds, timings)


def of_retrainings(retrainings: Sequence[Retraining], checkpoints: int = 1) -> list[Estimate]:
    settings, site = retrainings[0].settings, retrainings[0].context.site
    left = [(retraining, retraining.stored_progress()[1]) for retraining in retrainings]
    estimates = [of_epochs("retrain", settings, left, team_for(retrainings))]
    finished = [of_evaluation(r.evaluation(), settings) for r in retrainings if r.is_finished]
    estimates += [estimate for estimate in finished if estimate.timings]
    if not (coming := [retraining for retraining in retrainings if not retraining.is_finished]):
        return estimates
    planned = [planned_chunks(r.settings, len(r.scored), site.device) for r in coming]
    chunks = [asked + checks + ([ILLUSTRATION] if checks else []) for asked, checks in planned]
    team = site.team(sum(map(len, chunks)), max(r.bytes_needed for r in coming))
    timings, durations, sources = _timings(coming, team, training=False), [], 0.0
    for retraining, own, timing in zip(coming, chunks, timings, strict=True):
        durations += _chunk_seconds(timing, own * checkpoints, _robust_share(retraining.context))
    if needing := [r for r in coming if "transfer" in r.settings.attacks]:
        first = needing[0]
        task = MakeTransferImages.beside(first.job, first.settings, "test")
        arrays = first.resolved.split.arrays() | first.scored[: settings.test_images].arrays("test")
        trained = sum(not retraining.settings.transfer_from for retraining in needing)
        sources = trained * _source_seconds(task, first.context, team, arrays)
    seconds = sources + side_by_side(sorted(durations, reverse=True), team.workers)
    return [*estimates, Estimate("evaluate", settings, 0, team, seconds, timings)]


def _chunk_seconds(timing: Timing, chunks: list[Chunk], robust: float) -> list[float]:
    return [
        timing.setup
        + sum(
            tries * attack_seconds(timing, name, stop - start, robust)
            for name, tries in {"clean": 1, attack: restarts}.items()
        )
        for attack, start, stop, restarts, _scale in chunks
    ]


def of_evaluation(evaluation: Evaluation, shown: Settings) -> Estimate:
    subject, context, store = evaluation.subject, evaluation.context, evaluation.store()
    missing = [chunk for chunk in evaluation.chunks if not store.has(chunk)]
    team = context.site.team(len(evaluation.chunks), subject.bytes_needed)
    missing += [ILLUSTRATION] if evaluation.checks and not evaluation.illustration.exists() else []
    if not missing:
        return Estimate("evaluate", shown, 0, team, 0.0, [])
    probes = [Probe(subject.network, 0, "test")] * team.workers
    timings = _measure(probes, context, team, evaluation.images[:64].arrays("test"))
    validation = subject.stored.card.validation if subject.stored else {}
    robust = validation.get("pgd-10", 0.0 if validation else _robust_share(context))
    seconds = side_by_side(sorted(_chunk_seconds(timings[0], missing, robust))[::-1], team.workers)
    if any(chunk.attack == "transfer" for chunk in missing):
        task, arrays = evaluation.transfer_source()
        seconds += _source_seconds(task, context, team, arrays)
    return Estimate("evaluate", shown, 0, team, seconds, timings)
