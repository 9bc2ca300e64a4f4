"""What a search has found: its front, that front's hypervolume, and the named finalists."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pymoo.indicators.hv import HV
from pymoo.util.nds.non_dominated_sorting import NonDominatedSorting

from moras.evolution.objectives import Objectives
from moras.storage.journal import Candidate
from search_spaces import Genes

FINALISTS = 4


@dataclass(frozen=True)
class Finalist:
    name: str
    genes: Genes
    f1: float
    f2: float
    accuracy: dict[str, float]
    on_front: bool
    recommended: bool
    index: int
    parameters: int | None


@dataclass(frozen=True)
class Archive:
    objectives: Objectives
    hypervolume: float
    finalists: list[Finalist]


def archive_of(candidates: Sequence[Candidate], attacks: Sequence[str], family: str) -> Archive:
    """The finalists are the front by ascending f2, filled up to four from the next fronts."""
    objectives = Objectives.calibrated(candidates, attacks)
    fit = [candidate for candidate in candidates if candidate.fit]
    if not fit:
        return Archive(objectives, 0.0, [])
    values = objectives.matrix(fit)
    fronts = [
        sorted(front.tolist(), key=lambda row: (values[row, 1], row))
        for front in NonDominatedSorting().do(values, n_stop_if_ranked=FINALISTS)
    ]
    front = fronts[0]
    chosen = [row for rows in fronts for row in rows][: max(FINALISTS, len(front))]

    def clean_plus_worst(row: int) -> float:
        accuracy = fit[row].accuracy
        return accuracy["clean"] + min(accuracy[attack] for attack in attacks)

    recommended = max(front, key=clean_plus_worst)
    finalists = [
        Finalist(
            name=f"{family}-{place}",
            genes=fit[row].genes,
            f1=float(values[row, 0]),
            f2=float(values[row, 1]),
            accuracy=fit[row].accuracy,
            on_front=place <= len(front),
            recommended=row == recommended,
            index=fit[row].index,
            parameters=fit[row].parameters,
        )
        for place, row in enumerate(chosen, 1)
    ]
    # No point lies past the worst possible one, so pymoo drops none.
    hypervolume = HV(ref_point=np.array(objectives.worst))(values[front])
    return Archive(objectives, float(hypervolume), finalists)
