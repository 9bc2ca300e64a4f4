"""An evaluation's figures, from each image's outcomes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moras.evaluation.checks import Outcomes

Z_95 = 1.959964


def interval(right: int, count: int) -> tuple[float, float]:
    """Wilson's 95% interval, which stays honest near 0 and 1."""
    centre = (right + Z_95**2 / 2) / (count + Z_95**2)
    half = Z_95 * math.sqrt(right * (count - right) / count + Z_95**2 / 4) / (count + Z_95**2)
    return max(0.0, centre - half), min(1.0, centre + half)


def _share(right: NDArray[np.bool_]) -> float | None:
    return int(right.sum()) / len(right) if len(right) else None


def accuracy_figures(
    asked: Outcomes,
    added: Outcomes,
    checked: Outcomes,
    labels: NDArray[np.int64],
    classes: Sequence[str],
) -> dict[str, Any]:
    """`added` is what masked gradients called for, and `checked` the checks within epsilon."""
    rights = {name: np.array(each) for name, each in (asked | added).items()}
    unbroken = rights["clean"].copy()
    for right in rights.values():
        unbroken[: len(right)] &= right
    worst = unbroken[: min(map(len, rights.values()))].copy()
    for each in checked.values():
        unbroken[: len(each)] &= each
    bounded = rights | {"worst_case": worst, "unbroken": unbroken}
    return {
        "images": len(unbroken),
        "accuracy": {name: _share(rights[name]) for name in asked},
        "added_accuracy": {name: _share(rights[name]) for name in added},
        "attack_images": {name: len(right) for name, right in rights.items() if name != "clean"},
        "worst_case": _share(worst),
        "worst_case_images": len(worst),
        "unbroken": _share(unbroken),
        "intervals": {name: interval(int(r.sum()), len(r)) for name, r in bounded.items()},
        "per_class": [
            {
                "name": name,
                "images": int((own := labels == number).sum()),
                "clean": _share(rights["clean"][own]),
                "worst_case": _share(worst[own[: len(worst)]]),
                "worst_case_images": int(own[: len(worst)].sum()),
            }
            for number, name in enumerate(classes)
        ],
    }


class Accuracy(NamedTuple):
    name: str
    share: float
    interval: tuple[float, float]
    images: int


def headline(result: dict[str, Any]) -> Accuracy:
    """The lower of the worst cases, each of which bounds the truth from above."""
    return accuracy_rows(result)[-1]


def accuracy_rows(result: dict[str, Any]) -> list[Accuracy]:
    """Each figure of a stored result, with its interval and its number of images."""
    counts = {"clean": result["images"], **result["attack_images"]}
    shares = result["accuracy"] | result.get("added_accuracy", {})
    rows = [(name, share, counts[name]) for name, share in shares.items()]
    rows.append(("worst case", result["worst_case"], result["worst_case_images"]))
    # The images that the costliest attack saw may be easier than the rest, or fall to a check.
    if result.get("unbroken", 1) < result["worst_case"]:
        rows.append(("unbroken by anything", result["unbroken"], result["images"]))
    return [Accuracy(name, share, interval(round(share * n), n), n) for name, share, n in rows]
