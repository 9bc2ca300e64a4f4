"""The leading trials under new seeds, and whether the best of them really beats the default."""

import math
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.stats import t as student

from moras.tuning.study import Params


@dataclass(frozen=True)
class Leader:
    trial: int
    params: Params
    autoattack: list[float]  # on validation images, for each seed; 0 if no model came of it
    clean: float
    training_seconds: float

    @property
    def mean(self) -> float:
        return fmean(self.autoattack)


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
    gains = [a - b for a, b in zip(best.autoattack, default.autoattack, strict=True)]
    of_seeds = float(student.ppf(0.975, len(gains) - 1)) * stdev(gains) / math.sqrt(len(gains))
    of_images = 1.96 * math.sqrt(default.mean * (1 - default.mean) / images)
    gain, noise = fmean(gains), max(of_seeds, of_images)
    return Verdict(ranked, images, gain, noise, within_noise=gain <= noise)
