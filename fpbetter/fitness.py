"""Validation scores, and whether they describe a usable model."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fpbetter.attacks import NonFiniteError, pgd_steps
from fpbetter.images import AnyImages
from fpbetter.recipe import Precision
from fpbetter.scoring import outcomes, predictions
from fpbetter.threat import ThreatOrEpsilon

ONE_CLASS_SHARE = 0.98


@dataclass(frozen=True)
class Scores:
    accuracy: dict[str, float]
    unfit: str | None = None  # the reason, if the model must not be chosen


def has_collapsed(fgsm: float, pgd: float) -> bool:
    """Catastrophic overfitting: the model has learned to defeat one step, but not several."""
    return pgd < fgsm / 2 and fgsm - pgd > 0.10


def is_collapsing(fgsm: float, pgd: float) -> bool:
    """An earlier sign than `has_collapsed`. In a sound training, the two are a few points apart."""
    return pgd < 0.75 * fgsm and fgsm - pgd > 0.10


def balanced_accuracy(right: Tensor, labels: Tensor) -> float:
    """The share that is right; on uneven classes, the mean of each class's share."""
    _, classes, counts = labels.cpu().unique(return_inverse=True, return_counts=True)
    if counts.max() <= 1.1 * counts.min() + 1:
        return int(right.sum()) / len(right)
    return float((classes.bincount(right.double()) / counts).mean())


def validate(
    model: nn.Module,
    images: AnyImages,
    attacks: Sequence[str],
    epsilon: ThreatOrEpsilon,
    *,
    seed: int = 0,
    transferred: Tensor | None = None,
    check_collapse: bool = True,
    worst: bool = False,
    precision: Precision = "fp32",
) -> Scores:
    """Accuracy, clean and under `attacks`. The collapse check adds FGSM and PGD if needed.

    `worst` adds the share of images that withstand all of `attacks`, under that name.
    """
    pgd = next((name for name in attacks if (pgd_steps(name) or 0) >= 7), "pgd")
    needed = list(dict.fromkeys([*attacks, "fgsm", pgd] if check_collapse else attacks))
    try:
        results = outcomes(
            model, images, needed, epsilon, seed=seed, transferred=transferred, precision=precision
        )
    except NonFiniteError as error:
        return Scores({}, str(error))
    if worst:
        results["worst"] = torch.stack([results[name] for name in attacks]).all(0)
        attacks = [*attacks, "worst"]
    accuracy = {name: balanced_accuracy(right, images.labels) for name, right in results.items()}
    unfit = None
    if _predicts_one_class(model, images, results["clean"]):
        unfit = "predicts one class"
    elif check_collapse and has_collapsed(accuracy["fgsm"], accuracy[pgd]):
        unfit = "collapsed: robust to FGSM but not to PGD"
    return Scores({name: accuracy[name] for name in ("clean", *attacks)}, unfit)


def _predicts_one_class(model: nn.Module, images: AnyImages, right: Tensor) -> bool:
    """Each class counts alike, or a model that is right about a rare class would be caught too."""
    labels = images.labels.cpu()
    counts = labels.bincount()
    if (classes := int(counts.count_nonzero())) < 2:
        return False
    weights = 1 / (counts[labels] * classes)
    # Right answers in several classes usually settle it, without another pass.
    hits = labels.bincount(weights * right)
    if hits.sum() - hits.max() >= 1 - ONE_CLASS_SHARE:
        return False
    return bool(predictions(model, images).bincount(weights).max() > ONE_CLASS_SHARE)
