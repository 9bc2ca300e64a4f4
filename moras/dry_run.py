"""What a command would cost, scaled up from a few steps timed on the workers that it would use."""

import json
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import psutil

from fpbetter import Recipe
from fpbetter.images import batch_count
from fpbetter.scoring import passes
from moras import terminal
from moras.data import Split
from moras.errors import RunError
from moras.evolution.archive import FINALISTS
from moras.probe import Probe, Timing
from moras.settings import Settings
from moras.stages.evaluating import Evaluation, chunks_of
from moras.stages.planning import Context
from moras.stages.retraining import Retraining
from moras.stages.scorers import TRANSFER_FILE, Trainings
from moras.stages.searching import Search
from moras.storage.evaluations import Chunk
from moras.storage.journal import Journal
from moras.tasks import Job, MakeTransferImages
from moras.workers.pool import Arrays, Failure
from moras.workers.site import Team
from search_spaces import Architecture, Genes

PROBED_GENOMES, PROBED_STEPS = 8, 4
SCORING_BATCH = 128
LOOKUP_SECONDS = 0.1  # choosing a candidate, and counting its parameters
# Attacks only work on the images that still stand, and how many do is unknown before training.
ASSUMED_ROBUST_SHARE = {"digits": 0.7, "cifar10": 0.3, "cifar100": 0.15}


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


def _training_seconds(timing: Timing, recipe: Recipe, images: int) -> float:
    size = min(recipe.batch_size, images)
    steps = batch_count(images, recipe.batch_size)
    return timing.setup + recipe.epochs * timing.step * (steps + images / size) / 2


def _attack_seconds(timing: Timing, attack: str, images: int, robust: float) -> float:
    def through(count: float, forward: int, gradient: int) -> float:
        batches = max(1, math.ceil(count / SCORING_BATCH))
        size = count / batches
        return batches * (forward * timing.forward.of(size) + gradient * timing.gradient.of(size))

    if attack in ("clean", "transfer"):
        return through(images, 1, 0)
    # Short attacks spend most of their steps on images that fall later.
    standing = robust if attack == "autoattack" else min(1.0, 1.15 * robust)
    return through(images * standing, *passes(attack))


def _scored_seconds(
    timing: Timing, recipe: Recipe, split: Split, attacks: Iterable[str], robust: float
) -> float:
    """A training, and then its scoring on the validation images."""
    scoring = sum(_attack_seconds(timing, attack, len(split.val), robust) for attack in attacks)
    return _training_seconds(timing, recipe, len(split.train)) + scoring


def _side_by_side(durations: Sequence[float], workers: int) -> float:
    """When the last ends, if each goes in turn to the worker that is free first."""
    busy_until = [0.0] * workers
    for seconds in durations:
        busy_until[busy_until.index(min(busy_until))] += seconds
    return max(busy_until)


def _source_seconds(
    task: MakeTransferImages, context: Context, team: Team, arrays: Arrays
) -> float:
    (timing,) = _measure([Probe(task.job, PROBED_STEPS)], context, replace(team, workers=1), arrays)
    attack = _attack_seconds(timing, "fgsm", len(arrays[f"{task.scored}/labels"]), 1.0)
    return attack + _training_seconds(timing, task.job.recipe, len(arrays["train/labels"]))


def _varied(search: Search, job: Job, count: int) -> list[Job]:
    """`job` for genomes like the search's first."""
    genomes: list[Genes] = []
    for index in range(min(count, search.settings.budget)):
        rng = np.random.default_rng([job.seed, index])
        genomes += filter(None, [search.domain.choose(search.first[index:], genomes, rng)])
    return [job.for_architecture(Architecture(g, space=search.settings.space)) for g in genomes]


def of_search(search: Search) -> Estimate:
    settings, team, scorer = search.settings, search.team, search.scorer
    left = settings.budget - len(Journal(search.folder.path).results)
    if not isinstance(scorer, Trainings):
        return Estimate("search", settings, 0, team, left * LOOKUP_SECONDS, [])
    split, recipe = search.resolved.split, scorer.job.recipe
    jobs = _varied(search, scorer.job, max(PROBED_GENOMES, team.workers))
    probes = [Probe(job, PROBED_STEPS) for job in jobs]
    timings = _measure(probes, search.context, team, split.arrays())
    robust = ASSUMED_ROBUST_SHARE[settings.dataset]
    scored = {"clean", "fgsm", "pgd", *settings.attacks}
    each = [_scored_seconds(timing, recipe, split, scored, robust) for timing in timings]
    durations = [each[index % len(each)] for index in range(left)]
    together = (settings.population if settings.strategy == "nsga2" else None) or settings.budget
    generations = (durations[i : i + together] for i in range(0, left, together))
    seconds = sum(_side_by_side(generation, team.workers) for generation in generations)
    has_source = (search.folder.path / TRANSFER_FILE).exists()
    if left and "transfer" in settings.attacks and not has_source:
        seconds += _source_seconds(scorer.transfer_task, search.context, team, split.arrays())
    return Estimate("search", settings, left, team, seconds, timings)


def of_retraining(retraining: Retraining) -> list[Estimate]:
    return _of_models(retraining, [retraining.job], retraining.stored_progress()[1])


def of_finalists(stand_in: Retraining, search: Search) -> list[Estimate]:
    """The finalists are not known yet, so four random genomes take their place."""
    jobs = _varied(search, stand_in.job, FINALISTS)
    return _of_models(stand_in, jobs, stand_in.settings.epochs)


def _of_models(retraining: Retraining, jobs: list[Job], epochs: int) -> list[Estimate]:
    settings, split, context = retraining.settings, retraining.resolved.split, retraining.context
    team, robust = retraining.team(len(jobs)), ASSUMED_ROBUST_SHARE[settings.dataset]
    probes = [Probe(job, 4 * PROBED_STEPS // len(jobs)) for job in jobs]
    timings = _measure(probes, context, team, split.arrays())
    one_epoch = replace(retraining.job.recipe, epochs=1)
    scored = ("clean", *one_epoch.validation_attacks)
    epoch = [_scored_seconds(timing, one_epoch, split, scored, robust) for timing in timings]
    seconds = _side_by_side(epoch * epochs, team.workers)
    training = Estimate("retrain", settings, len(jobs) if epochs else 0, team, seconds, timings)
    if retraining.is_finished:
        return [training, of_evaluation(retraining.evaluation())]
    chunks = chunks_of(settings, context)
    team = retraining.team(len(chunks) * len(jobs))
    estimate = _of_chunks(jobs, chunks, settings, context, team, robust)
    if "transfer" in settings.attacks:
        task = MakeTransferImages.beside(retraining.job, settings.transfer_epochs, "test")
        arrays = split.arrays() | context.dataset.test[: chunks[0].stop].arrays("test")
        source = len(jobs) * _source_seconds(task, context, team, arrays)
        estimate = replace(estimate, seconds=estimate.seconds + source)
    return [training, estimate]


def of_evaluation(evaluation: Evaluation) -> Estimate:
    card, settings, store = evaluation.model.card, evaluation.settings, evaluation.store()
    missing = [chunk for chunk in evaluation.chunks if not store.has(chunk)]
    job, team = Job(card.blueprint, Recipe(), 0), evaluation.team(len(evaluation.chunks))
    robust = card.validation.get("pgd-10", 0.0)
    estimate = _of_chunks([job], missing, settings, evaluation.context, team, robust)
    if any(chunk.attack == "transfer" for chunk in missing):
        task, arrays = evaluation.transfer_source()
        source = _source_seconds(task, evaluation.context, team, arrays)
        estimate = replace(estimate, seconds=estimate.seconds + source)
    return estimate


def _of_chunks(
    jobs: list[Job],
    chunks: list[Chunk],
    settings: Settings,
    context: Context,
    team: Team,
    robust: float,
) -> Estimate:
    probes = [Probe(jobs[i % len(jobs)], 0, "test") for i in range(max(len(jobs), team.workers))]
    timings = _measure(probes, context, team, context.dataset.test[:64].arrays("test"))
    durations = [
        timing.setup
        + sum(_attack_seconds(timing, name, stop - start, robust) for name in {"clean", attack})
        for timing in timings[: len(jobs)]
        for attack, start, stop in chunks
    ]
    seconds = _side_by_side(sorted(durations, reverse=True), team.workers)
    return Estimate("evaluate", settings, 0, team, seconds, timings)


def report(context: Context, measure: Callable[[], Sequence[Estimate]]) -> None:
    start_up = time.time() - psutil.Process().create_time()  # imports, and reading the images
    context.site.deadline = math.inf  # the time limit is the real run's
    estimates = measure()
    printed: list[Settings] = []
    for estimate in estimates:
        if estimate.settings not in printed:
            printed.append(estimate.settings)
            terminal.say(f"Settings of {estimate.stage}:")
            for name, value in estimate.settings.model_dump(mode="json").items():
                terminal.say(f"  {name} = {json.dumps(value)}")
    # The server that workers are forked from holds about as much again as this process.
    own_bytes = 2 * psutil.Process().memory_info().rss
    terminal.table(
        ["stage", "trainings", "workers", "threads", "time", "memory", "GPU memory a worker"],
        (_row(estimate, own_bytes) for estimate in estimates),
    )
    # Start-up counts twice, roughly, since the workers' server imports torch too.
    seconds = 2 * start_up + sum(estimate.seconds for estimate in estimates)
    trainings = sum(estimate.trainings for estimate in estimates)
    terminal.say(
        f"In all, {trainings} training(s) and about {terminal.duration(seconds)}. "
        "Nothing was stored; to start, run the same command without --dry-run"
    )


def _row(estimate: Estimate, own_bytes: int) -> list[str]:
    team, timings = estimate.team, estimate.timings
    host = own_bytes + team.workers * max((timing.host_bytes for timing in timings), default=0)
    gpu = max((timing.gpu_bytes for timing in timings), default=0)
    counts = map(str, (estimate.trainings, team.workers, team.threads))
    memory = [f"{host / 1e9:.1f} GB", f"{gpu / 1e9:.1f} GB" if gpu else "-"]
    return [estimate.stage, *counts, terminal.duration(estimate.seconds), *memory]
