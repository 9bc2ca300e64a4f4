"""Training methods. Each turns a batch into the logits whose loss is minimised."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from fpbetter.attacks import ATTACKS, Attack, perturb, pgd_steps
from fpbetter.recipe import Recipe
from fpbetter.runtime import fast_logits, frozen
from fpbetter.sampler import Sampler


@dataclass(frozen=True)
class Step:
    """What a method is given. `progress` is the share of the training that is done."""

    model: nn.Module
    recipe: Recipe
    sampler: Sampler
    x: Tensor
    labels: Tensor
    progress: float

    def attacked(self, attack: Attack) -> Tensor:
        # Summed, since a mean's gradient can underflow in half precision.
        loss = partial(F.cross_entropy, reduction="sum", label_smoothing=self.recipe.smoothing)
        model, attack = partial(fast_logits, self.model), replace(attack, loss=loss)
        with frozen(self.model):
            return perturb(model, self.x, self.labels, attack, self.recipe.epsilon)


Method = Callable[[Step], Tensor]


def fp_better(step: Step) -> Tensor:
    """The inner loop of Algorithm 2 in Jia et al.; `Sampler.adapt` is its temporal rule."""
    with step.sampler.subnetwork(step.sampler.draw(step.progress)):
        adversarial = step.attacked(ATTACKS["ffgsm"])
        if step.recipe.update == "subnetwork":
            return fast_logits(step.model, adversarial)
    return fast_logits(step.model, adversarial)


def standard(step: Step) -> Tensor:
    return fast_logits(step.model, step.x)


def adversarial_training(attack: Attack, step: Step) -> Tensor:
    return fast_logits(step.model, step.attacked(attack))


METHODS: dict[str, Method] = {
    "fp-better": fp_better,
    "standard": standard,
    "fgsm-rs": partial(adversarial_training, ATTACKS["ffgsm"]),
}


def named_method(name: str) -> Method:
    if steps := pgd_steps(name):
        attack = Attack(steps, 0.5 if steps == 2 else 0.25, random_start=True)
        return partial(adversarial_training, attack)
    if name not in METHODS:
        raise ValueError(f"unknown method {name!r}; choose from {', '.join(METHODS)}, pgd-K")
    return METHODS[name]
