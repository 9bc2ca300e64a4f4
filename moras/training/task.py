"""The one training task, which serves candidates, trials, calibration and retraining."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from safetensors.torch import load, save
from torch import nn

from fpbetter import Epoch, Scores, Trainer, validate
from fpbetter.scoring import mean_losses
from fpbetter.state import copied, pack, unpack
from moras.output import terminal
from moras.training.rungs import IMAGES_FOR_EARLY_ATTACKS, IMAGES_FOR_LOSSES
from moras.training.spec import TrainSpec
from moras.workers.pool import Worker
from search_spaces.folding import folded
from search_spaces.sizes import count_parameters

SECONDS_BETWEEN_EPOCHS, SECONDS_WITHIN_AN_EPOCH = 10, 60  # from a checkpoint to the next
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
    save_seconds: float = SECONDS_WITHIN_AN_EPOCH  # the most between two checkpoints
    stop_when: Callable[[Sequence[Epoch]], bool] = lambda _history: False
    attacks: tuple[str, ...] = ()
    worst: bool = False  # also score the share of images that withstand all of the attacks
    weights: bytes | None = None  # to start from
    is_early: bool = False  # a later rung of a search may train it on

    def __call__(self, worker: Worker) -> Generator[Checkpoint, None, Trained]:
        start, model = time.perf_counter(), self.spec.new_model(worker.device)
        if self.weights:
            model.load_state_dict(load(self.weights))
        trainer = self.spec.trainer(model, worker, validated=not self.attacks)
        if self.checkpoint:
            trainer.restore(*unpack(self.checkpoint))
        yield from self._train(trainer, worker)
        history, parameters = trainer.history, count_parameters(model)
        weights = save(copied(trainer.result.state_dict())) if self.is_early else None
        scores, losses = Scores({}), None
        if self.attacks:
            scores = self._scores(model := folded(trainer.result), worker)
        status = (history[-1].unfit if history else None) or scores.unfit or "ok"
        if status == "ok" and self.is_early:
            images = worker.images("val")[:IMAGES_FOR_LOSSES]
            losses = mean_losses(model, images, self.spec.recipe.threat)
        seconds = round(time.perf_counter() - start, 3)
        return Trained(
            status, scores.accuracy, parameters, seconds, history, losses, weights=weights
        )

    def _train(self, trainer: Trainer, worker: Worker) -> Iterator[Checkpoint]:
        history, first, start = trainer.history, trainer.steps_done, time.perf_counter()
        saved, saved_at = len(history), start

        def report(share: float) -> None:
            epochs = max(0, share * trainer.epochs - saved)
            worker.report(TRAINING_SHARE * share if self.attacks else epochs)

        while not (trainer.finished or self.stop_when(history)):
            pace = (trainer.steps_done - first) / (time.perf_counter() - start)
            count = trainer.ranks.agreed(max(1, int(pace * self.save_seconds)))
            end = min(trainer.total_steps, (len(history) + 1) * trainer.steps_per_epoch)
            epoch, interval = None, self.save_seconds
            if trainer.steps_done + count < end and not self.attacks:
                trainer.run_steps(count, report)
            else:
                epoch, interval = trainer.run_epoch(report), min(interval, SECONDS_BETWEEN_EPOCHS)
            # Epochs of a few images can take less time than a checkpoint does.
            is_due = time.perf_counter() >= saved_at + interval / 2
            # After a collapse, it has gone back.
            is_due |= bool(epoch and (epoch.eligible or len(history) <= saved))
            if (is_due or trainer.finished or self.stop_when(history)) and not self.attacks:
                yield Checkpoint(pack(*trainer.state()), epoch)
                saved, saved_at = len(history), time.perf_counter()

    def _scores(self, model: nn.Module, worker: Worker) -> Scores:
        images = IMAGES_FOR_EARLY_ATTACKS if self.is_early else None
        transferred, recipe = worker.arrays.get("transferred"), self.spec.recipe
        return validate(
            model,
            worker.images("val")[:images],
            self.attacks,
            recipe.threat,
            seed=self.spec.seed,
            transferred=None if transferred is None else torch.from_numpy(transferred[:images]),
            check_collapse=recipe.claims_robustness,
            worst=self.worst,
            precision=recipe.precision,
        )
