"""The two objectives, both minimised: the clean error, and the attacked errors' mean z-score."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moras.storage.journal import Candidate

CALIBRATION_CANDIDATES = 8
# An attack under which the first candidates happen to tie must not outweigh the others.
DEVIATION_FLOOR = 0.01


@dataclass(frozen=True)
class Objectives:
    mean: dict[str, float]  # of the error under each attack
    deviation: dict[str, float]

    @classmethod
    def calibrated(cls, candidates: Sequence[Candidate], attacks: Sequence[str]) -> "Objectives":
        """From the fit ones among the first eight, or else from the first two that are fit."""
        fit = [candidate for candidate in candidates if candidate.fit]
        early = sum(candidate.index < CALIBRATION_CANDIDATES for candidate in fit)
        sample = fit[: max(early, 2)]
        mean, deviation = {}, {}
        for attack in attacks:
            errors = [1 - candidate.accuracy[attack] for candidate in sample]
            mean[attack] = float(np.mean(errors)) if errors else 0.0
            spread = float(np.std(errors, ddof=1)) if len(errors) > 1 else 0.0
            deviation[attack] = max(spread, DEVIATION_FLOOR)
        return cls(mean, deviation)

    def of(self, accuracy: dict[str, float]) -> tuple[float, float]:
        scores = [
            (1 - accuracy[name] - self.mean[name]) / self.deviation[name] for name in self.mean
        ]
        return 1 - accuracy["clean"], sum(scores) / len(scores)

    @property
    def worst(self) -> tuple[float, float]:
        """The objectives of a model that gets every image wrong."""
        return self.of(dict.fromkeys(["clean", *self.mean], 0.0))

    def matrix(self, candidates: Sequence[Candidate]) -> NDArray[np.float64]:
        """A row each. Unfit rows are finite, since pymoo would rank NaN first."""
        return np.array([self.of(c.accuracy) if c.fit else self.worst for c in candidates])
