"""FGSM, BIM, PGD, FFGSM and C&W: signed steps inside the epsilon-ball."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fpbetter.threat import Threat, ThreatOrEpsilon

Classifier = Callable[[Tensor], Tensor]
Loss = Callable[[Tensor, Tensor], Tensor]


class NonFiniteError(ArithmeticError):
    """A model gave NaN or infinity. No attack can move such a model, so it would look robust."""


def require_finite(values: Tensor, what: str = "logits") -> Tensor:
    # Several times quicker than a mask.
    if values.numel() and not values.detach().abs().amax().isfinite():
        raise NonFiniteError(f"non-finite {what}")
    return values


def is_right(logits: Tensor, labels: Tensor) -> Tensor:
    return require_finite(logits).argmax(1) == labels


def leads_of_rivals(logits: Tensor, labels: Tensor) -> Tensor:
    true = labels[:, None]
    return (logits - logits.gather(1, true)).scatter(1, true, -torch.inf)


def log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """Rises with each image's cross-entropy, so its gradient has the same signs.

    Unlike that gradient, this one does not round to zero when the model is very confident.
    """
    return leads_of_rivals(logits, labels).logsumexp(1).sum()


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    return leads_of_rivals(logits, labels).amax(1).sum()


def targeted_margin(logits: Tensor, pairs: Tensor) -> Tensor:
    """`pairs` holds each image's label and its target."""
    return logits.gather(1, pairs).diff().sum()


@dataclass(frozen=True)
class Attack:
    steps: int
    step_size: float  # in epsilons
    random_start: bool
    loss: Loss = log_odds
    decays: bool = False  # the step falls to 0 along a cosine

    def size_at(self, step: int) -> float:
        share = (1 + math.cos(math.pi * step / self.steps)) / 2 if self.decays else 1
        return self.step_size * share


ATTACKS = {
    "fgsm": Attack(1, 1.0, random_start=False),
    "bim": Attack(7, 0.25, random_start=False),
    "pgd": Attack(7, 0.25, random_start=True),
    "ffgsm": Attack(1, 1.25, random_start=True),
    "cw": Attack(20, 0.25, random_start=True, loss=margin),
}


def count_in(name: str, family: str) -> int | None:
    """K, if the name is `family-K`."""
    match = re.fullmatch(rf"{family}-([1-9][0-9]{{0,4}})", name)
    return int(match[1]) if match else None


def pgd_steps(name: str) -> int | None:
    return count_in(name, "pgd")


def named_attack(name: str) -> Attack:
    if steps := pgd_steps(name):
        return Attack(steps, 0.25, random_start=True)
    if name not in ATTACKS:
        raise ValueError(f"unknown attack {name!r}; choose from {', '.join(ATTACKS)}, pgd-K")
    return ATTACKS[name]


def with_gradient(logits: Tensor, x: Tensor) -> Tensor:
    """A model that cuts the gradient off gets one of zero, so other attacks get their turn."""
    return logits + 0 * x.sum() if x.requires_grad and not logits.requires_grad else logits


def logits_and_gradient(
    model: Classifier, loss: Loss, x: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    point = x.detach().requires_grad_()
    with torch.enable_grad():
        logits = with_gradient(model(point), point)
        (gradient,) = torch.autograd.grad(loss(logits, labels), point, materialize_grads=True)
    return logits.detach(), gradient


def starting_point(
    x: Tensor, attack: Attack, threat: Threat, start: Tensor | None = None
) -> Tensor:
    start = x + threat.sample(x) if attack.random_start else start
    return x.clone() if start is None else threat.project(start, x)


def perturb(
    model: Classifier,
    x: Tensor,
    labels: Tensor,
    attack: Attack,
    epsilon: ThreatOrEpsilon,
    *,
    start: Tensor | None = None,
) -> Tensor:
    """The attack's last iterate, as training needs it. Scoring goes through a `Victim`."""
    threat = Threat.of(epsilon)
    point = starting_point(x, attack, threat, start)
    for step in range(attack.steps):
        _, gradient = logits_and_gradient(model, attack.loss, point, labels)
        point = threat.project(point + threat.step(gradient, attack.size_at(step)), x)
    return point
