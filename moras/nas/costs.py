"""What the remaining work of a search or a calibration costs."""

from itertools import cycle, islice

import numpy as np

from moras.nas.calibration import Calibration
from moras.nas.candidates import SearchJournal
from moras.nas.scorers import TRANSFER_FILE, Trainings
from moras.nas.stage import Search
from moras.training.costs import Estimate, Estimator, side_by_side
from moras.training.probe import Probe
from moras.training.spec import TrainSpec
from moras.workers.hardware import Allocation
from search_spaces import Architecture, Genes

PROBED_GENOMES = 8
LOOKUP_SECONDS = 0.1  # choosing a candidate, and counting its parameters


def sample_specs(search: Search, spec: TrainSpec, count: int) -> list[TrainSpec]:
    """`spec` for genomes like the search's first."""
    genomes: list[Genes] = []
    for index in range(min(count, search.settings.budget)):
        rng = np.random.default_rng([spec.seed, index])
        genomes += filter(None, [search.domain.choose(search.first[index:], genomes, rng)])
    return [spec.for_architecture(Architecture(g, space=search.settings.space)) for g in genomes]


def _of_candidates(
    stage: str, setup: Trainings, specs: list[TrainSpec], batches: list[int], allocation: Allocation
) -> Estimate:
    """`specs` stand in turn for those of each batch, which waits for the one before."""
    estimator, settings, split = Estimator(setup.context, allocation), setup.settings, setup.split
    timings = estimator.measure([Probe(spec) for spec in specs], split.arrays())
    scored = {"clean", "fgsm", "pgd", *settings.attacks}
    each = cycle([estimator.scored_seconds(t, setup.spec.recipe, split, scored) for t in timings])
    seconds = sum(side_by_side(list(islice(each, size)), allocation.workers) for size in batches)
    has_source = (setup.folder.path / TRANSFER_FILE).exists()
    if sum(batches) and "transfer" in settings.attacks and not has_source:
        seconds += estimator.source_seconds(setup.transfer_task, split.arrays())
    return Estimate(stage, settings, sum(batches), allocation, seconds, timings)


def calibration_cost(calibration: Calibration) -> Estimate:
    specs = list(calibration.missing.values())
    return _of_candidates("calibrate", calibration, specs, [len(specs)], calibration.allocation)


def search_costs(search: Search) -> list[Estimate]:
    settings, allocation, scorer = search.settings, search.allocation, search.scorer
    left = settings.budget - len(SearchJournal(search.folder.path).results)
    if not isinstance(scorer, Trainings):
        return [Estimate("search", settings, 0, allocation, left * LOOKUP_SECONDS, [])]
    specs = sample_specs(search, scorer.spec, min(left, max(PROBED_GENOMES, allocation.workers)))
    size = (settings.population if settings.strategy == "nsga2" else None) or settings.budget
    batches = [min(size, left - start) for start in range(0, left, size)]
    own = _of_candidates("search", scorer, specs, batches, allocation)
    return [calibration_cost(search.calibration), own] if search.calibration else [own]
