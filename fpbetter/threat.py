"""The threat model: where an attack may move an image, and how it steps there."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Threat:
    """The ball of radius `epsilon` around an image. Radii and step sizes are in epsilons."""

    norm: Literal["linf"]
    epsilon: float

    def __post_init__(self) -> None:
        if self.norm != "linf":
            raise ValueError(f"norm must be linf, not {self.norm!r}")
        if not 0 <= self.epsilon < 1:
            raise ValueError(
                f"epsilon must be at least 0 and below 1, such as 8 / 255, not {self.epsilon}"
            )

    @classmethod
    def of(cls, threat: "Threat | float") -> "Threat":
        """A bare number is the epsilon of an L-infinity ball."""
        return threat if isinstance(threat, Threat) else cls("linf", threat)

    @property
    def key(self) -> object:
        """Names it in a cache key. A bare epsilon stands for L-infinity there too."""
        return self.epsilon if self.norm == "linf" else [self.norm, self.epsilon]

    def scaled(self, factor: float) -> "Threat":
        return replace(self, epsilon=self.epsilon * factor)

    def sample(self, x: "Tensor", radius: float = 1) -> "Tensor":
        """A uniform perturbation for each image."""
        return x.clone().uniform_(-radius * self.epsilon, radius * self.epsilon)

    def sample_edge(self, x: "Tensor") -> "Tensor":
        """A random perturbation of the full size."""
        return self.epsilon * (2 * x.clone().random_(2) - 1)

    def step(self, gradient: "Tensor", size: float = 1) -> "Tensor":
        """The perturbation of that size that climbs the most steeply."""
        return gradient.sign().mul_(size * self.epsilon)

    def clip(self, delta: "Tensor") -> "Tensor":
        """The nearest perturbation within the ball."""
        return delta.clamp(-self.epsilon, self.epsilon)

    def project(self, moved: "Tensor", x: "Tensor") -> "Tensor":
        """The nearest valid image within the ball around `x`."""
        return moved.clamp(x - self.epsilon, x + self.epsilon).clamp_(0, 1)


ThreatOrEpsilon = Threat | float
