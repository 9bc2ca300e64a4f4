"""Everything that decides how a network is trained."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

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

    @property
    def smoothing(self) -> float:
        if self.label_smoothing is not None:
            return self.label_smoothing
        follows_authors = self.method == "fp-better" and self.variant == "code"
        return AUTHORS_LABEL_SMOOTHING if follows_authors else 0.0

    def rate_at(self, progress: float) -> float:
        """The learning rate when `progress`, from 0 to 1, of the training is done."""
        if self.schedule == "triangular":
            return float(np.interp(progress, (0, 0.4, 1), (0, self.learning_rate, 0)))
        drops = (progress >= 100 / 110) + (progress >= 105 / 110)
        return self.learning_rate * 0.1**drops
