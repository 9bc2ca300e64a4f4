"""Keeps a pool busy with a strategy's candidates, and the journal up to date."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from moras.nas.candidates import Candidate, SearchJournal
from moras.nas.domain import Domain
from moras.nas.repeats import next_repeat, repeats_in, results_before_repeats
from moras.nas.strategies import Strategy
from moras.training.driver import Assignment, drive
from moras.training.task import Trained
from moras.workers.pool import Failure, Pool, Task
from search_spaces import Genes

Starts = Sequence[Genes]
TaskFor = Callable[[Genes, int], Task]


def schedule(
    strategy: Strategy,
    domain: Domain,
    journal: SearchJournal,
    pool: Pool,
    task_for: TaskFor,
    first: Starts = (),
) -> Iterator[Trained]:
    """Trains until the budget or the domain is used up, and yields each stored result.

    `task_for` takes the genes, and how often they were asked for before.
    """
    work = _assignments(strategy, domain, journal, task_for, first)
    for (index, repeat), result in drive(pool, work):
        if isinstance(result, Failure):
            result = Trained(f"failed: {result.reason}", {}, None, 0)
        journal.tell(Candidate(index, journal.asked[index], *result[:4], repeat))
        yield result


def _assignments(
    strategy: Strategy, domain: Domain, journal: SearchJournal, task: TaskFor, first: Starts
) -> Iterator[Assignment | None]:
    """Those that were asked for before a stop, and then the strategy's next."""
    settings, asked = strategy.settings, journal.asked
    budget, seen, index = settings.budget, Counter[Genes](), 0
    distinct = max(len(first), budget - repeats_in(settings))
    while index < max(budget, len(asked)):
        if index == len(asked):
            repeats = len(seen) >= distinct
            needed = results_before_repeats(asked) if repeats else strategy.results_needed(index)
            while (results := journal.first(needed)) is None:
                yield None
            rng = np.random.default_rng([settings.seed, index])
            genes = next_repeat(settings, asked, results) if repeats else None
            genes = genes or domain.choose(
                first[index:] or strategy.proposals(asked, results, rng), seen, rng
            )
            if genes is None:  # no new one is left, so only the repeats are
                distinct = len(seen)
                budget = min(budget, distinct + repeats_in(settings)) if seen and not repeats else 0
                continue
            journal.ask(genes)
        repeat = seen[asked[index]]
        if index not in journal.results:
            yield Assignment((index, repeat), task(asked[index], repeat))
        seen[asked[index]] += 1
        index += 1
