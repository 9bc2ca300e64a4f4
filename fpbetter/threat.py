"""The threat model: where an attack may move an image, and how it steps there."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

Norm = Literal["linf", "l2"]
DEFAULT_EPSILON = {"linf": 8 / 255, "l2": 0.5}
MAX_EPSILON = {"linf": 1, "l2": 1000}
TINY = 1e-30


def _lengths(batch: "Tensor") -> "Tensor":
    return batch.square().sum((1, 2, 3), keepdim=True).sqrt()


def _unit(batch: "Tensor") -> "Tensor":
    # Scaled first, since the squares of a confident model's gradient would underflow.
    scaled = batch / batch.abs().amax((1, 2, 3), keepdim=True).clamp(min=TINY)
    return scaled / _lengths(scaled).clamp(min=TINY)


@dataclass(frozen=True)
class Threat:
    """The ball of radius `epsilon` around an image. Radii and step sizes are in epsilons."""

    norm: Norm
    epsilon: float

    def __post_init__(self) -> None:
        if self.norm not in MAX_EPSILON:
            raise ValueError(f"norm must be linf or l2, not {self.norm!r}")
        if not 0 <= self.epsilon < (most := MAX_EPSILON[self.norm]):
            usual = "8 / 255" if self.norm == "linf" else "0.5"
            raise ValueError(
                f"epsilon must be at least 0 and below {most}, such as {usual}, not {self.epsilon}"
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

    def per_pixel(self, x: "Tensor") -> float:
        """How far each pixel moves if a perturbation of the full size is spread evenly."""
        return self.epsilon if self.norm == "linf" else float(self.epsilon / x[0].numel() ** 0.5)

    def sample(self, x: "Tensor", radius: float = 1) -> "Tensor":
        """A uniform perturbation for each image."""
        if self.norm == "linf":
            return x.clone().uniform_(-radius * self.epsilon, radius * self.epsilon)
        shares = x.new_empty(len(x), 1, 1, 1).uniform_().pow_(1 / x[0].numel())
        return radius * shares * self.sample_edge(x)

    def sample_edge(self, x: "Tensor") -> "Tensor":
        """A random perturbation of the full size."""
        if self.norm == "linf":
            return self.epsilon * (2 * x.clone().random_(2) - 1)
        return self.epsilon * _unit(x.clone().normal_())

    def step(self, gradient: "Tensor", size: "float | Tensor" = 1) -> "Tensor":
        """The perturbation of that size that climbs the most steeply."""
        direction = gradient.sign() if self.norm == "linf" else _unit(gradient)
        return direction.mul_(size * self.epsilon)

    def clip(self, delta: "Tensor") -> "Tensor":
        """The nearest perturbation within the ball."""
        if self.norm == "linf":
            return delta.clamp(-self.epsilon, self.epsilon)
        return delta * (self.epsilon / _lengths(delta).clamp(min=TINY)).clamp(max=1)

    def project(self, moved: "Tensor", x: "Tensor") -> "Tensor":
        """A valid image within the ball around `x`, as near to `moved` as clipping gets."""
        if self.norm == "linf":
            return moved.clamp(x - self.epsilon, x + self.epsilon).clamp_(0, 1)
        # In this order, no length is spent on pixels that the range would cut off again.
        return (x + self.clip(moved.clamp(0, 1) - x)).clamp_(0, 1)


ThreatOrEpsilon = Threat | float
