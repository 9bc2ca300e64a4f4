"""An evaluation's figures, from each image's outcomes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moras.evaluation.checks import Outcomes
from moras.evaluation.result import Accuracies, ClassAccuracy, interval


def _share(right: NDArray[np.bool_]) -> float | None:
    return int(right.sum()) / len(right) if len(right) else None


def accuracy_figures(
    asked: Outcomes,
    added: Outcomes,
    checked: Outcomes,
    labels: NDArray[Any],
    classes: Sequence[str],
) -> Accuracies:
    """`added` is what masked gradients called for, and `checked` the checks within epsilon."""
    rights = {name: np.array(each) for name, each in (asked | added).items()}
    unbroken = rights["clean"].copy()
    for right in rights.values():
        unbroken[: len(right)] &= right
    worst = unbroken[: min(map(len, rights.values()))].copy()
    for each in checked.values():
        unbroken[: len(each)] &= each
    bounded = rights | {"worst_case": worst, "unbroken": unbroken}
    return Accuracies(
        images=len(unbroken),
        accuracy={name: float(rights[name].mean()) for name in asked},
        added_accuracy={name: float(rights[name].mean()) for name in added},
        attack_images={name: len(right) for name, right in rights.items() if name != "clean"},
        worst_case=float(worst.mean()),
        worst_case_images=len(worst),
        unbroken=float(unbroken.mean()),
        intervals={name: interval(int(r.sum()), len(r)) for name, r in bounded.items()},
        per_class=[
            ClassAccuracy(
                name,
                images=int((own := labels == number).sum()),
                clean=_share(rights["clean"][own]),
                worst_case=_share(worst[own[: len(worst)]]),
                worst_case_images=int(own[: len(worst)].sum()),
            )
            for number, name in enumerate(classes)
        ],
    )
