"""Results as they are printed."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from moras import terminal
from moras.evolution.archive import Archive, Finalist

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
    images = "test" if result["split"] == "test" else "validation"
    terminal.say(
        f"{result['model']} ({folder}), {result['checkpoint']} checkpoint, "
        f"on {images} images at epsilon {terminal.in_255ths(result['epsilon'])}"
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


def _values(params: dict[str, float]) -> list[str]:
    return [f"{value:.4g}" for value in params.values()]


def print_trials(trials: list["Trial"]) -> None:
    terminal.say("Trials, on validation images; trial 0 has the default values")
    terminal.table(
        ["trial", *trials[0].params, "pgd-10", "state", "training"],
        (
            [
                str(trial.index),
                *_values(trial.params),
                terminal.percent(trial.value),
                trial.state,
                terminal.duration(trial.seconds),
            ]
            for trial in trials
        ),
    )


def print_verdict(verdict: "Verdict | None", best: dict[str, float]) -> None:
    named = ", ".join(f"{name} {value:.4g}" for name, value in best.items())
    if verdict is None:
        terminal.say(f"Best: {named}. No trial was repeated, so its lead may be noise")
        return
    seeds = len(verdict.leaders[0].autoattack)
    terminal.say(
        f"The leaders under {seeds} new seeds; AutoAttack on {verdict.images} validation images"
    )
    terminal.table(
        ["trial", *best, "clean", "autoattack", "training"],
        (
            [
                str(leader.trial),
                *_values(leader.params),
                terminal.percent(leader.clean),
                terminal.spread(leader.autoattack),
                terminal.duration(leader.training_seconds),
            ]
            for leader in verdict.leaders
        ),
    )
    gain = f"{100 * verdict.gain:.1f} ± {100 * verdict.noise:.1f} points over the default"
    if verdict.leaders[0].trial == 0:
        terminal.say(f"Best: the default, {named}. Tuning gained nothing")
    elif verdict.within_noise:
        terminal.say(f"Best: {named}, by {gain}. That gain is within noise")
    else:
        terminal.say(f"Best: {named}, by {gain}")
