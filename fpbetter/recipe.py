"""Everything that decides how a network is trained."""

from dataclasses import dataclass
from typing import Literal, get_args, get_origin, get_type_hints

import numpy as np

from fpbetter.attacks import check_epsilon

# The authors' code leaves 0.5 on the true class of ten.
AUTHORS_LABEL_SMOOTHING = 0.556


@dataclass(frozen=True)
class Recipe:
    """The defaults are FP-Better's for CIFAR-10. docs/fpbetter.md explains each field."""

    method: str = "fp-better"
    epsilon: float = 8 / 255
    epochs: int = 110
    batch_size: int = 128
    learning_rate: float = 0.1
    schedule: Literal["steps", "triangular"] = "steps"
    momentum: float = 0.9
    weight_decay: float = 5e-4
    crop: bool = True
    flip: bool = True
    label_smoothing: float | None = None
    variant: Literal["code", "paper"] = "code"
    update: Literal["subnetwork", "whole"] = "subnetwork"
    p_min: float = 0.5
    mu: float = 0.04
    sampled_share: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        check_epsilon(self.epsilon)
        for name, hint in get_type_hints(type(self)).items():
            if get_origin(hint) is Literal and getattr(self, name) not in get_args(hint):
                raise ValueError(f"{name} is one of {get_args(hint)}, not {getattr(self, name)!r}")
        if self.epochs < 1 or self.batch_size < 2:
            raise ValueError("epochs must be at least 1, and batch_size at least 2")
        if not all(0 <= share <= 1 for share in (self.p_min, self.mu, self.sampled_share)):
            raise ValueError("p_min, mu and sampled_share must lie in 0..1")

    @property
    def smoothing(self) -> float:
        if self.label_smoothing is not None:
            return self.label_smoothing
        follows_authors = self.method == "fp-better" and self.variant == "code"
        return AUTHORS_LABEL_SMOOTHING if follows_authors else 0.0

    @property
    def samples_subnetworks(self) -> bool:
        return self.method == "fp-better"

    @property
    def claims_robustness(self) -> bool:
        """Standard training does not, so it is judged on clean images and cannot collapse."""
        return self.method != "standard"

    @property
    def validation_attacks(self) -> tuple[str, ...]:
        return ("fgsm", "pgd-10") if self.claims_robustness else ()

    def rate_at(self, progress: float) -> float:
        """The learning rate when `progress`, from 0 to 1, of the training is done."""
        if self.schedule == "triangular":
            return float(np.interp(progress, (0, 0.4, 1), (0, self.learning_rate, 0)))
        drops = (progress >= 100 / 110) + (progress >= 105 / 110)
        return self.learning_rate * 0.1**drops
