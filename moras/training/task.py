"""The one training task, which serves candidates, trials, calibration and retraining."""

import math
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from fpbetter import Epoch, Scores, validate
from fpbetter.state import pack, unpack
from moras.output import terminal
from moras.training.spec import TrainSpec
from moras.workers.pool import Worker
from search_spaces.folding import folded
from search_spaces.sizes import count_parameters

SAVE_SECONDS = 5
TRAINING_SHARE = 0.8  # of a scored training's time, for the progress line


@dataclass(frozen=True)
class Checkpoint:
    content: bytes
    epoch: Epoch | None  # that has just ended; None within one


class Trained(NamedTuple):
    status: str  # "ok", or why the last weights are unfit
    accuracy: dict[str, float]  # of those weights, on validation images
    parameters: int | None
    seconds: float
    history: Sequence[Epoch] = ()
    losses: dict[str, float] | None = None
    channels: int | None = None
    latency: float | None = None
    weights: bytes | None = None  # for a later training to start from

    def describe(self) -> str:
        return terminal.accuracies(self.accuracy) if self.status == "ok" else self.status


@dataclass(frozen=True)
class Train:
    """With `attacks`, the network is scored once, at the end. Otherwise epochs are validated
    and yield checkpoints, which the parent stores and from which any worker can continue.
    """

    spec: TrainSpec
    checkpoint: bytes | None = None
    until: int | None = None  # the step after which it stops, and yields a checkpoint
    attacks: tuple[str, ...] = ()
    worst: bool = False  # also score the share of images that withstand all of the attacks
    stop_when: Callable[[Sequence[Epoch]], bool] = lambda _history: False

    def __call__(self, worker: Worker) -> Generator[Checkpoint, None, Trained]:
        start, model = time.perf_counter(), self.spec.new_model(worker.device)
        trainer = self.spec.trainer(model, worker, validated=not self.attacks)
        if self.checkpoint:
            trainer.restore(*unpack(self.checkpoint))
        history, until = trainer.history, math.inf if self.until is None else self.until

        saved, saved_at = len(history), start

        def report(share: float) -> None:
            epochs = max(0, share * trainer.epochs - saved)
            worker.report(TRAINING_SHARE * share if self.attacks else epochs)

        while not (trainer.finished or trainer.steps_done >= until or self.stop_when(history)):
            epoch = None
            if until < min(trainer.total_steps, (len(history) + 1) * trainer.steps_per_epoch):
                trainer.run_steps(int(until) - trainer.steps_done, report)
            else:
                epoch = trainer.run_epoch(report)
            # Epochs of a few images can take less time than a checkpoint does.
            is_due = epoch and (epoch.eligible or time.perf_counter() > saved_at + SAVE_SECONDS)
            is_due = is_due or len(history) <= saved  # it went back after a collapse
            stops = trainer.finished or self.stop_when(history)
            if trainer.steps_done == until or ((is_due or stops) and not self.attacks):
                yield Checkpoint(pack(*trainer.state()), epoch)
                saved, saved_at = len(history), time.perf_counter()
        parameters = count_parameters(model)  # scoring folds BatchNorm away
        scores = Scores({})
        if self.attacks:
            scores = scored(folded(trainer.result), self.spec, worker, self.attacks, self.worst)
        status = (history[-1].unfit if history else None) or scores.unfit or "ok"
        seconds = round(time.perf_counter() - start, 3)
        return Trained(status, scores.accuracy, parameters, seconds, history)


def scored(
    model: nn.Module,
    spec: TrainSpec,
    worker: Worker,
    attacks: Sequence[str],
    worst: bool,
    images: int | None = None,
) -> Scores:
    """On the first `images` validation images."""
    transferred = worker.arrays.get("transferred")
    return validate(
        model,
        worker.images("val")[:images],
        attacks,
        spec.recipe.threat,
        seed=spec.seed,
        transferred=None if transferred is None else torch.from_numpy(transferred[:images]),
        check_collapse=spec.recipe.claims_robustness,
        worst=worst,
        precision=spec.recipe.precision,
    )
