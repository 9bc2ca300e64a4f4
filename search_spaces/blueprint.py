"""The plain values that describe a network."""

from dataclasses import dataclass
from typing import Literal

Genes = tuple[int, ...]
Skeleton = Literal["dense", "residual", "plain"]
Concatenate = Literal["loose-ends", "all"]

DEFAULT_SPACE = "darts"


@dataclass(frozen=True)
class Architecture:
    """Either a genome of a space, with the rule for its cells' outputs, or a named network."""

    genes: Genes | None = None
    concatenate: Concatenate = "loose-ends"
    name: str | None = None
    space: str = DEFAULT_SPACE
    config: str | None = None  # of a network from timm, as JSON, so that it is rebuilt offline

    @property
    def is_external(self) -> bool:
        """Whether it is `timm:NAME` or a user's `module:function`."""
        return ":" in (self.name or "")

    @property
    def plugin(self) -> str:
        """The name of the user's code that builds it, if any does."""
        return self.name if self.name and self.is_external and not self.config else self.space

    def __str__(self) -> str:
        """What `find_architecture` takes back, given the same space."""
        return self.name or ",".join(map(str, self.genes or ()))


@dataclass(frozen=True)
class Blueprint:
    """All that decides a network but its weights. Reference networks have their own sizes."""

    architecture: Architecture
    classes: int = 10
    channels: int = 16
    cells: int = 5
    skeleton: Skeleton = "residual"
    stem_stride: int = 1
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)  # one for each channel of the images
    std: tuple[float, ...] = (0.25, 0.25, 0.25)
    hidden_units: int = 0  # before the classifier, in the space resnet and on the dense skeleton

    @property
    def image_channels(self) -> int:
        return len(self.mean)
