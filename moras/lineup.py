"""A run's models side by side: which is recommended, and whether searching paid."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moras import terminal
from moras.evaluation.accuracies import Z_95, headline
from moras.storage.files import read_json, write_json
from moras.storage.model import LINEUP_FILE, ModelCard, merit, read_card, read_history


def write_lineup(
    folder: Path, listed: Sequence[tuple[str, str, Path]], results: Mapping[Path, dict[str, Any]]
) -> Path | None:
    """`listed` has each model's name, role and folder. Returns the best of those with `results`.

    Each entry names the run's own evaluation, which a later one at another epsilon cannot replace.
    Without results, what an earlier run found stays.
    """
    chosen = max(results, key=lambda path: merit(read_card(path).validation), default=None)
    earlier, entries = {entry["folder"]: entry for entry in _entries(folder)}, []
    for name, role, path in listed:
        entry: dict[str, Any] = {"folder": f"models/{path.name}", "evaluation": None}
        entry["recommended"] = path == chosen
        if not results:
            entry = earlier.get(entry["folder"], entry)
        elif results.get(path, {}).get("split") == "test":
            entry["evaluation"] = results[path]["outcomes"].removesuffix(".csv") + ".json"
        entries.append(entry | {"name": name, "role": role})
    write_json(folder / LINEUP_FILE, entries)
    return chosen


def _entries(folder: Path) -> list[dict[str, Any]]:
    return list(read_json(folder / LINEUP_FILE)) if (folder / LINEUP_FILE).exists() else []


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
    def read(
        cls,
        folder: Path,
        name: str,
        role: str,
        evaluation: str | None = "evaluation.json",
        *,
        recommended: bool = False,
    ) -> "Member":
        card = read_card(folder) if (folder / "model.json").exists() else None
        is_scored = evaluation and (folder / evaluation).exists()
        result = read_json(folder / str(evaluation)) if is_scored else None
        return cls(name, role, folder, recommended, read_history(folder), card, result)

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
    return Lineup(
        [
            Member.read(
                folder / e["folder"],
                e["name"],
                e["role"],
                e["evaluation"],
                recommended=e["recommended"],
            )
            for e in _entries(folder)
        ]
    )
