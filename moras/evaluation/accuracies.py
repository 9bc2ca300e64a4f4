"""An evaluation's figures, from each image's outcomes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moras.evaluation.checks import Outcomes
from moras.evaluation.result import Accuracies, ClassAccuracy, interval


def _share(right: NDArray[np.bool_]) -> float | None:
    return int(right.sum()) / len(right) if len(right) else None


def standing(outcomes: Outcomes, count: int) -> NDArray[np.bool_]:
    """Which of the first `count` images none of these attacks broke."""
    right = np.ones(count, bool)
    for each in outcomes.values():
        right[: len(each)] &= np.array(each[:count], bool)
    return right


def attacked_images(asked: Outcomes) -> int:
    """An image that no attack has seen must not count as robust."""
    return max(len(each) for name, each in asked.items() if name != "clean")


def accuracy_figures(
    asked: Outcomes,
    added: Outcomes,
    worst: NDArray[np.bool_],
    labels: NDArray[np.int64],
    classes: Sequence[str],
) -> Accuracies:
    """`added` is what masked gradients called for, and `worst` the images that nothing broke."""
    rights = {name: np.array(each) for name, each in (asked | added).items()}
    bounded, counts = rights | {"worst_case": worst, "unbroken": worst}, np.bincount(labels)
    return Accuracies(
        images=len(labels),
        accuracy={name: float(rights[name].mean()) for name in asked},
        added_accuracy={name: float(rights[name].mean()) for name in added},
        attack_images={name: len(right) for name, right in rights.items() if name != "clean"},
        worst_case=float(worst.mean()),
        worst_case_images=len(worst),
        unbroken=float(worst.mean()),
        largest_class=classes[int(counts.argmax())],
        largest_class_share=float(counts.max() / len(labels)),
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
