"""What a tuning found: its trials, its leaders, and whether the best really beats the default."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.stats import t as student

from moras.output import terminal
from moras.tuning.study import Params, Trial


@dataclass(frozen=True)
class Leader:
    trial: int
    params: Params
    autoattack: list[float]  # on validation images, for each seed; 0 if no model came of it
    clean: float
    training_seconds: float
    worst_case: list[float] | None = None  # likewise; format 1 had AutoAttack alone

    @property
    def scores(self) -> list[float]:
        return self.worst_case or self.autoattack

    @property
    def mean(self) -> float:
        return fmean(self.scores)


@dataclass(frozen=True)
class Verdict:
    leaders: list[Leader]  # the best first
    images: int
    gain: float  # of the best over the default
    noise: float  # half the width of that gain's 95% interval
    within_noise: bool


def verdict_on(leaders: list[Leader], images: int) -> Verdict:
    """Noise is from the seeds or from the choice of images, whichever is larger."""
    ranked = sorted(leaders, key=lambda leader: (-leader.mean, leader.trial))
    best, default = ranked[0], min(leaders, key=lambda leader: leader.trial)
    gains = [a - b for a, b in zip(best.scores, default.scores, strict=True)]
    of_seeds = float(student.ppf(0.975, len(gains) - 1)) * stdev(gains) / math.sqrt(len(gains))
    of_images = 1.96 * math.sqrt(default.mean * (1 - default.mean) / images)
    gain, noise = fmean(gains), max(of_seeds, of_images)
    return Verdict(ranked, images, gain, noise, within_noise=gain <= noise)


def _values(params: dict[str, float]) -> dict[str, str]:
    return {name: f"{value:.4g}" for name, value in params.items()}


def trial_rows(trials: Sequence[Trial]) -> list[dict[str, str]]:
    return [
        {
            "trial": str(trial.index),
            **_values(trial.params),
            "pgd-10": terminal.percent(trial.value),
        }
        | {"state": trial.state, "training": terminal.duration(trial.seconds)}
        for trial in trials
    ]


def leader_rows(verdict: Verdict) -> list[dict[str, str]]:
    return [
        {"trial": str(leader.trial), **_values(leader.params)}
        | {
            "clean": terminal.percent(leader.clean),
            "worst case": terminal.spread(leader.scores),
        }
        | {"training": terminal.duration(leader.training_seconds)}
        for leader in verdict.leaders
    ]


def leaders_heading(verdict: Verdict) -> str:
    seeds = len(verdict.leaders[0].autoattack)
    return f"The leaders under {seeds} new seeds, on {verdict.images} validation images"


def conclusion(verdict: Verdict | None, best: dict[str, float]) -> str:
    named = ", ".join(f"{name} {value}" for name, value in _values(best).items())
    if verdict is None:
        return f"Best: {named}. No trial was repeated, so its lead may be noise"
    if verdict.leaders[0].trial == 0:
        return f"Best: the default, {named}. Tuning gained nothing"
    gain = f"{100 * verdict.gain:.1f} ± {100 * verdict.noise:.1f} points over the default"
    caveat = ". That gain is within noise" if verdict.within_noise else ""
    return f"Best: {named}, by {gain}{caveat}"


def print_verdict(verdict: Verdict | None, best: dict[str, float]) -> None:
    if verdict:
        terminal.say(leaders_heading(verdict))
        terminal.print_rows(leader_rows(verdict))
    terminal.say(conclusion(verdict, best))
