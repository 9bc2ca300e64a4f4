"""A candidate's work for a worker: sizing it, training one rung of it, and scoring it."""

import time
from collections.abc import Generator
from dataclasses import dataclass

from fpbetter.runtime import derive_seed
from moras.errors import InputError
from moras.settings.declarations import SearchSettings
from moras.training.rungs import rung_steps
from moras.training.sizes import common_cost, sized, within_latency
from moras.training.spec import TrainSpec
from moras.training.task import Checkpoint, Train, Trained
from moras.workers.pool import Worker
from search_spaces.cost import step_cost
from search_spaces.latency import measure_latency

# Times Muon's learning rate, in the first rung. At the usual one, slow starters rank too low.
FIRST_RATE = 2


@dataclass(frozen=True)
class TrainCandidate:
    spec: TrainSpec  # at the settings' own sizes
    settings: SearchSettings
    rung: int = 0
    weights: bytes | None = None  # after the rung before; without them, it starts from the first
    channels: int | None = None  # as an earlier training measured them, with the `latency`
    latency: float | None = None

    def __call__(self, worker: Worker) -> Generator[Checkpoint, None, Trained]:
        start, settings, weights = time.perf_counter(), self.settings, self.weights
        try:
            spec, latency = self._sized()
        except InputError:
            return Trained("over the limits at any width", {}, None, 0)
        for rung in range(self.rung if weights else 0, self.rung + 1):
            trained = yield from Train(
                self._of_rung(spec, rung, len(worker.images("train"))),
                attacks=settings.attacks,
                worst=settings.objective == "worst",
                weights=weights,
                is_early=rung < settings.rungs - 1,
            )(worker)
            weights = trained.weights
        seconds, channels = round(time.perf_counter() - start, 3), spec.blueprint.channels
        return trained._replace(seconds=seconds, history=(), channels=channels, latency=latency)

    def _sized(self) -> tuple[TrainSpec, float | None]:
        spec, limit = sized(self.spec, self.settings), self.settings.max_latency
        if self.channels and self.latency:
            return spec.resized(channels=self.channels), self.latency
        spec = within_latency(spec, limit) if limit else spec
        is_needed = limit or self.settings.objective == "latency"
        return spec, measure_latency(spec.blueprint, spec.image_shape) if is_needed else None

    def _of_rung(self, spec: TrainSpec, rung: int, images: int) -> TrainSpec:
        settings = self.settings
        if settings.rungs == 1 and not settings.equal_cost:
            return spec
        steps = rung_steps(spec.recipe, images, settings.rungs)[rung]
        if settings.equal_cost:  # one that a limit has narrowed gets more steps for the same cost
            own = step_cost(spec.blueprint, spec.image_shape)
            steps = max(1, round(steps * common_cost(self.spec) / own))
        # All candidates get the same batches, so that less of a difference is luck.
        spec = spec.with_recipe(steps=steps, seed=derive_seed(spec.seed, rung))
        if rung:
            return spec.with_recipe(clean_share=0, ramp=0, fit_head=False)
        if settings.rungs > 1 and spec.recipe.resolved.optimizer == "muon":
            return spec.with_recipe(learning_rate=FIRST_RATE * spec.recipe.learning_rate)
        return spec
