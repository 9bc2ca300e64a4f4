"""Results as they are printed."""

from pathlib import Path
from typing import Any

from moras import terminal
from moras.evolution.archive import Archive, Finalist


def _place(finalist: Finalist) -> str:
    if finalist.recommended:
        return "yes, recommended"
    return "yes" if finalist.on_front else "no"


def print_front(archive: Archive, candidates: int) -> None:
    source = "by the table" if archive.objectives.settings.table else "on validation images"
    terminal.say(
        f"Finalists of {candidates} candidates, {source} (hypervolume {archive.hypervolume:.3f})"
    )
    if counts := {finalist.trainings for finalist in archive.finalists if finalist.trainings}:
        terminal.say(f"The leaders' figures are means of up to {max(counts)} trainings")
    terminal.table(
        ["name", "f1", "f2", *archive.finalists[0].accuracy, "parameters", "front"],
        (
            [
                finalist.name,
                f"{finalist.f1:.3f}",
                f"{finalist.f2:.2f}",
                *map(terminal.percent, finalist.accuracy.values()),
                f"{finalist.parameters:,}",
                _place(finalist),
            ]
            for finalist in archive.finalists
        ),
    )


def print_evaluation(result: dict[str, Any], folder: Path) -> None:
    terminal.say(
        f"{result['model']} ({folder}), {result['checkpoint']} checkpoint, "
        f"on test images at epsilon {terminal.in_255ths(result['epsilon'])}"
    )
    counts = {"clean": result["images"], **result["attack_images"]}
    rows = [(name, share, counts[name]) for name, share in result["accuracy"].items()]
    rows.append(("worst case", result["worst_case"], result["worst_case_images"]))
    terminal.table(
        ["attack", "accuracy", "images"],
        ([name, terminal.percent(share), f"{count:,}"] for name, share, count in rows),
    )
    if result["autoattack_version"] not in (None, "standard"):
        terminal.say(f"With so few classes, AutoAttack is {result['autoattack_version']}")
