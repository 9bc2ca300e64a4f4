"""A run's models side by side: which is recommended, and whether searching paid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moras import terminal
from moras.evaluation.accuracies import Z_95, headline
from moras.storage.files import read_json, write_json
from moras.storage.model import LINEUP_FILE, ModelCard, merit, read_card, read_history


def write_lineup(
    folder: Path, listed: Sequence[tuple[str, str, Path]], usable: Sequence[Path] | None
) -> Path | None:
    """`listed` has each model's name, role and folder. Returns the best of the `usable` ones."""
    chosen = max(usable or (), key=lambda path: merit(read_card(path).validation), default=None)
    entries = [
        {"name": name, "role": role, "folder": f"models/{path.name}", "recommended": path == chosen}
        for name, role, path in listed
    ]
    write_json(folder / LINEUP_FILE, entries)
    return chosen


@dataclass(frozen=True)
class Member:
    name: str
    role: str
    folder: Path
    recommended: bool
    history: list[dict[str, Any]]
    card: ModelCard | None
    evaluation: dict[str, Any] | None

    @classmethod
    def read(cls, folder: Path, name: str, role: str, *, recommended: bool = False) -> "Member":
        card = read_card(folder) if (folder / "model.json").exists() else None
        scored = folder / "evaluation.json"
        evaluation = read_json(scored) if scored.exists() else None
        return cls(name, role, folder, recommended, read_history(folder), card, evaluation)

    def row(self) -> dict[str, str]:
        row = {"model": self.name, "role": self.role + ", recommended" * self.recommended}
        row["epochs"] = str(len(self.history))
        row["training"] = terminal.duration(sum(epoch["seconds"] for epoch in self.history))
        if self.card:
            row["parameters"] = f"{self.card.parameters:,}"
            scores = self.card.validation
            row |= {
                f"val {n}": terminal.percent(scores[n]) for n in ("clean", "pgd-10") if n in scores
            }
        if self.evaluation:
            row["test clean"] = terminal.percent(self.evaluation["accuracy"]["clean"])
            row["test worst case"] = terminal.percent(headline(self.evaluation).share)
        return row


@dataclass(frozen=True)
class Lineup:
    members: list[Member]

    @property
    def recommended(self) -> Member | None:
        return next((member for member in self.members if member.recommended), None)

    def rows(self) -> list[dict[str, str]]:
        return [member.row() for member in self.members]

    def conclusions(self) -> list[str]:
        if not (best := self.recommended):
            return []
        reason = "it has the best sum of clean and PGD-10 accuracy on validation images"
        if not (best.card and best.card.validation):
            reason = "with no validation images, it is the search's first"
        return [f"Recommended: {best.name} in {best.folder}; {reason}.", *self.verdict()]

    def verdict(self) -> list[str]:
        """Each side is chosen on validation images, and only those two meet on test images."""
        sides = []
        for role in ("finalist", "baseline"):
            scored = [
                (merit(m.card.validation), m.name, headline(m.evaluation))
                for m in self.members
                if m.role == role and m.card and m.evaluation
            ]
            if not scored:
                return []
            sides.append(max(scored, key=lambda each: each[0])[1:])
        (finalist, ours), (baseline, theirs) = sides
        gain = ours.share - theirs.share
        noise = Z_95 * math.sqrt(sum(s.share * (1 - s.share) / s.images for s in (ours, theirs)))
        outcome = "Searching paid" if gain > 0 else "Searching did not pay"
        if abs(gain) <= noise:
            outcome = "That is within noise, so searching has not been shown to pay"
        return [
            f"In the worst case, the best finalist ({finalist}) is {100 * gain:+.1f} ± "
            f"{100 * noise:.1f} points from the best baseline ({baseline}), with one seed. "
            f"{outcome}."
        ]


def read_lineup(folder: Path) -> Lineup:
    entries = read_json(folder / LINEUP_FILE) if (folder / LINEUP_FILE).exists() else []
    return Lineup(
        [
            Member.read(folder / e["folder"], e["name"], e["role"], recommended=e["recommended"])
            for e in entries
        ]
    )
