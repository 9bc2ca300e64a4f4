"""What the remaining work of a search or a calibration costs."""

import numpy as np

from moras.nas.calibration import Calibration
from moras.nas.candidates import SearchJournal
from moras.nas.scorers import TRANSFER_FILE, Trainings
from moras.nas.stage import Search
from moras.training.costs import Estimate, Estimator, side_by_side
from moras.training.probe import Probe
from moras.training.sizes import sized
from search_spaces import Architecture, Genes

PROBED_GENOMES = 8
LOOKUP_SECONDS = 0.1  # choosing a candidate, and counting its parameters


def likely_networks(search: Search, count: int) -> list[Architecture]:
    """Like the search's first, to stand for its candidates or its finalists."""
    genomes: list[Genes] = []
    for index in range(min(count, search.settings.budget)):
        rng = np.random.default_rng([search.settings.seed, index])
        genomes += filter(None, [search.domain.choose(search.first[index:], genomes, rng)])
    return [Architecture(genes, space=search.settings.space) for genes in genomes]


def _source_seconds(setup: Trainings, estimator: Estimator) -> float:
    if "transfer" not in setup.settings.attacks or (setup.folder.path / TRANSFER_FILE).exists():
        return 0.0
    return estimator.source_seconds(setup.transfer_task, setup.split.arrays())


def calibration_cost(own: Calibration) -> Estimate:
    specs, split, estimator = (
        own.missing.values(),
        own.split,
        Estimator(own.context, own.allocation),
    )
    timings = estimator.measure([Probe(spec) for spec in specs], own.arrays())
    each = [
        timing.training(own.spec.recipe, len(split.train))
        + estimator.scoring_seconds(timing, ["fgsm", "pgd", *own.settings.attacks], len(split.val))
        for timing in timings
    ]
    seconds = side_by_side(each, estimator.allocation.workers)
    seconds += _source_seconds(own, estimator) if specs else 0
    return Estimate("calibrate", own.decision, len(specs), estimator.allocation, seconds, timings)


def search_costs(search: Search) -> list[Estimate]:
    settings, allocation, scorer = search.settings, search.allocation, search.scorer
    left = settings.budget - len(SearchJournal(search.folder.path).results)
    if not isinstance(scorer, Trainings):
        return [Estimate("search", scorer.decision, 0, allocation, left * LOOKUP_SECONDS, [])]
    networks = likely_networks(search, min(left, max(PROBED_GENOMES, allocation.workers)))
    estimator = Estimator(scorer.context, allocation)
    probes = [Probe(sized(scorer.spec.for_architecture(each), settings)) for each in networks]
    timings, seconds = estimator.measure(probes, scorer.arrays()), 0.0
    if timings:
        seconds = estimator.search_seconds(timings, settings, settings.budget - left)
        seconds += _source_seconds(scorer, estimator)
    own = Estimate("search", scorer.decision, left, allocation, seconds, timings)
    return [calibration_cost(search.calibration), own] if search.calibration else [own]
