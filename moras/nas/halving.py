"""Successive halving: many candidates train briefly, and the best of each rung train on.

Every rung is a whole schedule of the learning rate, which starts from the weights that the rung
before ended with. So each score is that of a finished model, and a collapse shows at once.
"""

from collections import Counter
from collections.abc import Sequence

from moras.nas.candidates import Candidate
from moras.nas.objectives import Objectives, best_first
from moras.settings.declarations import SearchSettings
from moras.training.rungs import rung_sizes
from search_spaces import Genes, find_space


def rungs_of(asked: Sequence[Genes]) -> list[int]:
    """A genome's first training is of rung 0, its second of rung 1, and so on."""
    seen, rungs = Counter[Genes](), []
    for genes in asked:
        rungs.append(seen[genes])
        seen[genes] += 1
    return rungs


def has_room(settings: SearchSettings, rung: int, rungs: Sequence[int]) -> bool:
    """What a larger budget adds has rungs of its own, so that its candidates can be named too."""
    start = max((i for i in range(1, len(rungs)) if rungs[i - 1] > rungs[i] == 0), default=0)
    sizes = rung_sizes(settings.model_copy(update={"budget": settings.budget - start}))
    return rungs[start:].count(rung) < sizes[rung]


def promoted(
    settings: SearchSettings, rung: int, asked: Sequence[Genes], results: Sequence[Candidate]
) -> Genes | None:
    """The best that has finished the rung before `rung`, and has not gone on yet."""
    finished = [candidate for candidate in results if candidate.rung == rung - 1 and candidate.fit]
    if not finished:
        return None
    values = Objectives.calibrated(results, settings).steering(finished)
    ranked, trainings = [finished[row].genes for row in best_first(values)], Counter(asked)
    if settings.with_default:  # so that a finalist has had to beat it at full length
        ranked.sort(key=lambda genes: genes != find_space(settings.space).default)
    return next((genes for genes in ranked if trainings[genes] == rung), None)


def furthest(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Each genome's last training."""
    return list({c.genes: c for c in sorted(candidates, key=lambda c: c.rung)}.values())
