"""What a report is made of. Every string here is plain text, which the template escapes."""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from matplotlib.figure import Figure

from moras.output import figures

Draw = Callable[[Figure], None]


@dataclass(frozen=True)
class Picture:
    """An image element, in which an SVG can neither run nor load anything."""

    svg: bytes
    caption: str
    wide: bool = False

    @classmethod
    def drawn(cls, folder: Path, name: str, caption: str, draw: Draw, wide: bool = False) -> Self:
        return cls(figures.save(folder, name, draw), caption, wide)

    @property
    def address(self) -> str:
        return f"data:image/svg+xml;base64,{base64.b64encode(self.svg).decode()}"


@dataclass(frozen=True)
class Section:
    title: str
    texts: Sequence[str] = ()
    rows: Sequence[Mapping[str, str]] = ()
    pictures: Sequence[Picture] = ()
    folded: bool = False  # a long table starts closed


@dataclass(frozen=True)
class Opening:
    title: str
    texts: Sequence[str] = ()
    numbers: Sequence[tuple[str, str, str]] = ()  # each with a label above and a remark below
    warning: str | None = None


@dataclass(frozen=True)
class Content:
    opening: Opening
    sections: list[Section] = field(default_factory=list)
