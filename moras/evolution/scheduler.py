"""Keeps a pool busy with a strategy's candidates, and the journal up to date."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from moras.evolution.domain import Domain
from moras.evolution.repeats import next_repeat, repeats_in, results_before_repeats
from moras.evolution.strategies import Strategy
from moras.storage.journal import Candidate, Journal
from moras.workers.pool import Failure, Pool, Task
from search_spaces import Genes


def schedule(
    strategy: Strategy,
    domain: Domain,
    journal: Journal,
    pool: Pool,
    task_for: Callable[[int, Genes, int], Task],
    first: Sequence[Genes] = (),
) -> Iterator[Candidate]:
    """Trains until the budget or the domain is used up, and yields each stored result.

    `task_for` takes the index, the genes, and how often they were asked for before.
    """
    settings, asked = strategy.settings, journal.asked
    budget, seen = settings.budget, Counter[Genes]()
    distinct = max(len(first), budget - repeats_in(settings))

    def start(index: int, genes: Genes) -> None:
        if index not in journal.results:
            pool.submit((index, seen[genes]), task_for(index, genes, seen[genes]))
        seen[genes] += 1

    for stored in enumerate(asked):
        start(*stored)
    unbroken: list[Candidate] = []  # the results up to the first that is missing
    while True:
        while len(unbroken) in journal.results:
            unbroken.append(journal.results[len(unbroken)])
        while pool.has_room and (index := len(asked)) < budget:
            repeats = len(seen) >= distinct
            needed = results_before_repeats(asked) if repeats else strategy.results_needed(index)
            if needed > len(unbroken):
                break
            results, rng = unbroken[:needed], np.random.default_rng([settings.seed, index])
            genes = next_repeat(settings, asked, results) if repeats else None
            genes = genes or domain.choose(
                first[index:] or strategy.proposals(asked, results, rng), seen, rng
            )
            if genes is None:  # no new one is left, so only the repeats are
                distinct = len(seen)
                budget = min(budget, distinct + repeats_in(settings)) if seen and not repeats else 0
                continue
            journal.ask(genes)
            start(index, genes)
        if not pool.unfinished:
            return
        (index, repeat), result = pool.next_result()
        if isinstance(result, Failure):
            result = Candidate(index, asked[index], f"failed: {result.reason}", {}, None, 0)
        journal.tell(replace(result, repeat=repeat))
        yield result
