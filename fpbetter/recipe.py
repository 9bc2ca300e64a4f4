"""Everything that decides how a network is trained."""

from dataclasses import dataclass
from typing import Literal, get_args, get_origin, get_type_hints

import numpy as np

from fpbetter.attacks import check_epsilon

# The authors' code leaves 0.5 on the true class of ten.
AUTHORS_LABEL_SMOOTHING = 0.556
PLAIN_EXTRAS = {
    "optimizer": "sgd",
    "averaging": 0.0,
    "ramp": 0.0,
    "noise": 1.0,
    "logit_penalty": 0.0,
}
PLUS_EXTRAS = PLAIN_EXTRAS | {"optimizer": "muon", "averaging": 0.9995, "ramp": 0.3, "noise": 2.0}
RATE_DROPS = {"steps": (100 / 110, 105 / 110), "thirds": (1 / 3, 2 / 3)}


@dataclass(frozen=True)
class Recipe:
    """The defaults are FP-Better's for CIFAR-10. docs/fpbetter.md explains each field."""

    method: str = "fp-better"
    epsilon: float = 8 / 255
    epochs: int = 110
    batch_size: int = 128
    learning_rate: float = 0.1
    schedule: Literal["steps", "thirds", "triangular"] = "steps"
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
    spatial: bool = True
    step_size: float | None = None
    replays: int = 8
    balance: bool = False
    precision: Literal["auto", "fp32"] = "auto"
    kernels: Literal["eager", "graphs", "compiled"] = "eager"
    # These default to what the method does.
    optimizer: str | None = None
    averaging: float | None = None
    ramp: float | None = None
    noise: float | None = None
    logit_penalty: float | None = None

    def __post_init__(self) -> None:
        check_epsilon(self.epsilon)
        defaults = PLUS_EXTRAS if self.method == "fp-better+" else PLAIN_EXTRAS
        for name, default in defaults.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, default)
        for name, hint in get_type_hints(type(self)).items():
            if get_origin(hint) is Literal and getattr(self, name) not in get_args(hint):
                raise ValueError(f"{name} is one of {get_args(hint)}, not {getattr(self, name)!r}")
        if self.optimizer not in ("sgd", "muon"):
            raise ValueError(f"optimizer is sgd or muon, not {self.optimizer!r}")
        if self.epochs < 1 or self.replays < 1 or self.batch_size < 2:
            raise ValueError("epochs and replays must be at least 1, and batch_size at least 2")
        for name in ("p_min", "mu", "sampled_share", "averaging", "ramp"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} must lie in 0..1")

    @property
    def smoothing(self) -> float:
        if self.label_smoothing is not None:
            return self.label_smoothing
        follows_authors = self.method == "fp-better" and self.variant == "code"
        return AUTHORS_LABEL_SMOOTHING if follows_authors else 0.0

    @property
    def samples_subnetworks(self) -> bool:
        return self.method in ("fp-better", "fp-better+")

    @property
    def claims_robustness(self) -> bool:
        """Standard training does not, so it is judged on clean images and cannot collapse."""
        return self.method != "standard"

    @property
    def validation_attacks(self) -> tuple[str, ...]:
        return ("fgsm", "pgd-10") if self.claims_robustness else ()

    def epsilon_at(self, progress: float) -> float:
        return self.epsilon * min(1, progress / self.ramp) if self.ramp else self.epsilon

    def rate_at(self, progress: float) -> float:
        """The learning rate when `progress`, from 0 to 1, of the training is done."""
        if self.schedule == "triangular":
            return float(np.interp(progress, (0, 0.4, 1), (0, self.learning_rate, 0)))
        drops = sum(progress >= share for share in RATE_DROPS[self.schedule])
        return self.learning_rate * 0.1**drops
