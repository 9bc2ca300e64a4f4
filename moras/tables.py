"""Results as they are printed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moras import terminal
from moras.evaluation.accuracies import accuracy_rows
from moras.evolution.archive import Archive, Finalist
from moras.formats import cells_of

if TYPE_CHECKING:  # Optuna is slow to import
    from moras.tuning.study import Trial
    from moras.tuning.verdict import Verdict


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
    print_rows(finalist_rows(archive))


def finalist_rows(archive: Archive) -> list[dict[str, str]]:
    return [
        {"name": finalist.name, "f1": f"{finalist.f1:.3f}", "f2": f"{finalist.f2:.2f}"}
        | {name: terminal.percent(share) for name, share in finalist.accuracy.items()}
        | {"parameters": f"{finalist.parameters:,}" if finalist.parameters else ""}
        | {"front": _place(finalist)}
        for finalist in archive.finalists
    ]


def evaluation_rows(result: dict[str, Any]) -> list[dict[str, str]]:
    return [
        {
            "attack": name,
            "accuracy": terminal.percent(share),
            "95% interval": f"{100 * low:.1f} to {100 * high:.1f}",
            "images": f"{count:,}",
        }
        for name, share, (low, high), count in accuracy_rows(result)
    ]


def evaluation_notes(result: dict[str, Any]) -> list[str]:
    notes = []
    if checks := result.get("checks"):
        if not checks["signs"]:
            notes.append(f"No sign of masked gradients, on {checks['images']} images.")
        else:
            notes.append(
                f"The gradients look masked: {'; '.join(checks['signs'])}. So attacks that need "
                "none count in the worst case. Trust only that figure, and only as an upper bound."
            )
    if result["autoattack_version"] not in (None, "standard"):
        notes.append(f"With so few classes, AutoAttack is {result['autoattack_version']}.")
    return notes


def print_rows(rows: Sequence[Mapping[str, str]]) -> None:
    header, *cells = cells_of(rows)
    terminal.table(header, cells)


def print_evaluation(result: dict[str, Any], folder: Path) -> None:
    images = "test" if result["split"] == "test" else "validation"
    checkpoint = f" {result['checkpoint']} checkpoint," if result["checkpoint"] else ""
    terminal.say(
        f"{result['model']} ({folder}),{checkpoint} "
        f"on {images} images at epsilon {terminal.in_255ths(result['epsilon'])}"
    )
    print_rows(evaluation_rows(result))
    for note in evaluation_notes(result):
        terminal.say(note)


def print_references(
    networks: list[dict[str, Any]], statistics: dict[str, tuple[float, float]]
) -> None:
    terminal.say("Reference networks, on validation images")
    names = ["clean", *statistics]
    rows = [
        [n["name"], n["method"], *(terminal.percent(n["accuracy"][name]) for name in names)]
        if n["status"] == "ok"
        else [n["name"], n["method"], f"left out: {n['status']}"]
        for n in networks
    ]
    for place, label in enumerate(("mean error", "deviation")):
        rows.append([label, "", "", *(terminal.percent(s[place]) for s in statistics.values())])
    terminal.table(["network", "method", *names], rows)


def _values(params: dict[str, float]) -> dict[str, str]:
    return {name: f"{value:.4g}" for name, value in params.items()}


def trial_rows(trials: Sequence["Trial"]) -> list[dict[str, str]]:
    return [
        {
            "trial": str(trial.index),
            **_values(trial.params),
            "pgd-10": terminal.percent(trial.value),
        }
        | {"state": trial.state, "training": terminal.duration(trial.seconds)}
        for trial in trials
    ]


def print_trials(trials: list["Trial"]) -> None:
    terminal.say("Trials, on validation images; trial 0 has the default values")
    print_rows(trial_rows(trials))


def leader_rows(verdict: "Verdict") -> list[dict[str, str]]:
    return [
        {"trial": str(leader.trial), **_values(leader.params)}
        | {
            "clean": terminal.percent(leader.clean),
            "autoattack": terminal.spread(leader.autoattack),
        }
        | {"training": terminal.duration(leader.training_seconds)}
        for leader in verdict.leaders
    ]


def leaders_heading(verdict: "Verdict") -> str:
    seeds = len(verdict.leaders[0].autoattack)
    return f"The leaders under {seeds} new seeds; AutoAttack on {verdict.images} validation images"


def conclusion(verdict: "Verdict | None", best: dict[str, float]) -> str:
    named = ", ".join(f"{name} {value}" for name, value in _values(best).items())
    if verdict is None:
        return f"Best: {named}. No trial was repeated, so its lead may be noise"
    if verdict.leaders[0].trial == 0:
        return f"Best: the default, {named}. Tuning gained nothing"
    gain = f"{100 * verdict.gain:.1f} ± {100 * verdict.noise:.1f} points over the default"
    return f"Best: {named}, by {gain}" + (". That gain is within noise" * verdict.within_noise)


def print_verdict(verdict: "Verdict | None", best: dict[str, float]) -> None:
    if verdict:
        terminal.say(leaders_heading(verdict))
        print_rows(leader_rows(verdict))
    terminal.say(conclusion(verdict, best))
