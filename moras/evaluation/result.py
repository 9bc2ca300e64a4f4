"""An evaluation's result, as programs get it and as evaluation.json stores it."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from moras.output import terminal
from moras.storage.files import FORMAT, read_versioned
from moras.storage.folder import Result


@dataclass(frozen=True)
class ClassAccuracy:
    name: str
    images: int
    clean: float | None
    worst_case: float | None
    worst_case_images: int


@dataclass(frozen=True)
class Checks:
    images: int
    accuracy: dict[str, float]
    curve: dict[float, float]  # accuracy under PGD-20, by epsilon
    signs: list[str]  # of masked gradients


Z_95 = 1.959964


def interval(right: int, count: int) -> tuple[float, float]:
    """Wilson's 95% interval, which stays honest near 0 and 1."""
    centre = (right + Z_95**2 / 2) / (count + Z_95**2)
    half = Z_95 * math.sqrt(right * (count - right) / count + Z_95**2 / 4) / (count + Z_95**2)
    return max(0.0, centre - half), min(1.0, centre + half)


class Accuracy(NamedTuple):
    name: str
    share: float
    interval: tuple[float, float]
    images: int


@dataclass(frozen=True, kw_only=True)
class Accuracies:
    """docs/files.md explains each field. The earliest files lack those that have defaults."""

    images: int
    accuracy: dict[str, float]
    added_accuracy: dict[str, float] = field(default_factory=dict)
    attack_images: dict[str, int]
    worst_case: float
    worst_case_images: int
    unbroken: float = 1.0
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    per_class: list[ClassAccuracy] = field(default_factory=list)

    @property
    def headline(self) -> Accuracy:
        """The lower of the worst cases, each of which bounds the truth from above."""
        return self.figures()[-1]

    def figures(self) -> list[Accuracy]:
        counts = {"clean": self.images, **self.attack_images}
        rows = [(n, share, counts[n]) for n, share in (self.accuracy | self.added_accuracy).items()]
        rows.append(("worst case", self.worst_case, self.worst_case_images))
        # The images that the costliest attack saw may be easier than the rest, or fall to a check.
        if self.unbroken < self.worst_case:
            rows.append(("unbroken by anything", self.unbroken, self.images))
        return [Accuracy(name, share, interval(round(share * n), n), n) for name, share, n in rows]

    def rows(self) -> list[dict[str, str]]:
        return [
            {"attack": name, "accuracy": terminal.percent(share)}
            | {"95% interval": f"{100 * low:.1f} to {100 * high:.1f}", "images": f"{count:,}"}
            for name, share, (low, high), count in self.figures()
        ]


@dataclass(frozen=True, kw_only=True)
class EvaluationResult(Accuracies, Result):
    model: str
    epsilon: float
    checkpoint: str | None
    split: str = "test"
    restarts: int = 1
    checks: Checks | None = None
    illustration: str | None = None
    autoattack_version: str | None
    transfer_source: str | None = None
    seed: int
    weights: str
    dataset: str
    image_size: int | None = None
    transfer_from: str | None = None
    data: str
    hardware: str
    libraries: dict[str, str]
    outcomes: str = ""

    @classmethod
    def of(cls, folder: Path, stored: dict[str, Any]) -> "EvaluationResult":
        if checks := stored.get("checks"):
            curve = {point["epsilon"]: point["accuracy"] for point in checks["curve"]}
            stored = stored | {"checks": checks | {"curve": curve}}
        return TypeAdapter(cls).validate_python(stored | {"folder": folder})

    @classmethod
    def read(cls, folder: Path, file: str = "evaluation.json") -> "EvaluationResult":
        return cls.of(folder, read_versioned(folder / file))

    def as_json(self) -> dict[str, Any]:
        values: dict[str, Any] = {"format": FORMAT} | asdict(self)
        del values["folder"]
        if self.checks:
            curve = [{"epsilon": e, "accuracy": share} for e, share in self.checks.curve.items()]
            values["checks"]["curve"] = curve
        return values

    @property
    def split_name(self) -> str:
        return "test" if self.split == "test" else "validation"

    def notes(self) -> list[str]:
        notes = []
        if self.checks and self.checks.signs:
            notes.append(
                f"The gradients look masked: {'; '.join(self.checks.signs)}. So attacks that need "
                "none count in the worst case. Trust only that figure, and only as an upper bound."
            )
        elif self.checks:
            notes.append(f"No sign of masked gradients, on {self.checks.images} images.")
        if self.autoattack_version not in (None, "standard"):
            notes.append(f"With so few classes, AutoAttack is {self.autoattack_version}.")
        return notes

    def print(self) -> None:
        checkpoint = f" {self.checkpoint} checkpoint," if self.checkpoint else ""
        terminal.say(
            f"{self.model} ({self.folder}),{checkpoint} "
            f"on {self.split_name} images at epsilon {terminal.in_255ths(self.epsilon)}"
        )
        terminal.print_rows(self.rows())
        for note in self.notes():
            terminal.say(note)
