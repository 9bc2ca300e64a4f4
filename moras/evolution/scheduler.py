"""Keeps a pool busy with a strategy's candidates, and the journal up to date."""

from collections.abc import Callable, Iterator

from moras.evolution.strategies import Strategy
from moras.storage.journal import Candidate, Journal
from moras.workers.pool import Failure, Pool, Task
from search_spaces import Genes, canonical


def schedule(
    strategy: Strategy,
    journal: Journal,
    budget: int,
    pool: Pool,
    task_for: Callable[[int, Genes], Task],
) -> Iterator[Candidate]:
    """Trains until the journal holds `budget` results, and yields each once it is stored."""
    seen = set(journal.asked)
    for index, genes in enumerate(journal.asked):
        if index not in journal.results:
            pool.submit(index, task_for(index, genes))
    unbroken: list[Candidate] = []  # the results up to the first that is missing
    while len(journal.results) < budget:
        while len(unbroken) in journal.results:
            unbroken.append(journal.results[len(unbroken)])
        while pool.has_room and (index := len(journal.asked)) < budget:
            needed = strategy.results_needed(index)
            if needed > len(unbroken):
                break
            proposals = map(canonical, strategy.proposals(index, unbroken[:needed]))
            genes = next(genes for genes in proposals if genes not in seen)
            seen.add(genes)
            journal.ask(genes)
            pool.submit(index, task_for(index, genes))
        index, result = pool.next_result()
        if isinstance(result, Failure):
            result = Candidate(index, journal.asked[index], f"failed: {result.reason}", {}, None, 0)
        journal.tell(result)
        yield result
