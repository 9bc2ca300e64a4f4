"""The trainings that workers do. Each is a pure function of its fields and the shared images."""

import time
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from fpbetter import Epoch, Trainer, train, transfer_images, validate
from moras.jobs import Job
from moras.settings import Shared
from moras.storage.checkpoint import pack, unpack
from moras.storage.journal import Candidate
from moras.workers.pool import Worker
from search_spaces import find_architecture
from search_spaces.folding import folded
from search_spaces.sizes import count_parameters


@dataclass(frozen=True)
class TrainCandidate:
    index: int
    job: Job
    attacks: tuple[str, ...]
    worst: bool

    def __call__(self, worker: Worker) -> Candidate:
        start, recipe = time.perf_counter(), self.job.recipe
        model = self.job.new_model(worker.device)
        trainer = Trainer(model, worker.images("train"), recipe)
        while not trainer.finished:
            trainer.run_epoch(lambda share: worker.report(0.8 * share))  # scoring is the rest
        transferred, parameters = worker.arrays.get("transferred"), count_parameters(model)
        scores = validate(
            folded(trainer.result),
            worker.images("val"),
            self.attacks,
            recipe.epsilon,
            seed=self.job.seed,
            transferred=None if transferred is None else torch.from_numpy(transferred),
            check_collapse=recipe.claims_robustness,
            worst=self.worst,
        )
        return Candidate(
            self.index,
            self.job.blueprint.architecture.genes or (),
            trainer.history[-1].unfit or scores.unfit or "ok",
            scores.accuracy,
            parameters,
            round(time.perf_counter() - start, 3),
        )


@dataclass(frozen=True)
class MakeTransferImages:
    """Trains a source normally, at the job's size, and attacks it on the images `scored`."""

    job: Job
    scored: str

    @classmethod
    def beside(cls, job: Job, settings: Shared, scored: str) -> "MakeTransferImages":
        source = job.for_architecture(find_architecture(settings.transfer_source))
        recipe = replace(
            source.recipe,
            method="standard",
            epochs=settings.transfer_epochs,
            schedule="triangular",
            learning_rate=0.1,
            label_smoothing=0,
            averaging=0,
            kernels="eager",
            optimizer="sgd",
        )
        return cls(replace(source, recipe=recipe), scored)

    def __call__(self, worker: Worker) -> NDArray[np.float32]:
        model, recipe = self.job.new_model(worker.device), self.job.recipe
        train(model, worker.images("train"), recipe, on_step=worker.report)
        return transfer_images(model, worker.images(self.scored), recipe.epsilon).numpy()


@dataclass(frozen=True)
class TrainEpoch:
    """From one checkpoint to the next, so that the parent stores it and any worker continues."""

    job: Job
    checkpoint: bytes | None

    def __call__(self, worker: Worker) -> tuple[bytes, Epoch]:
        model, recipe = self.job.new_model(worker.device), self.job.recipe
        validation = worker.images("val")
        trainer = Trainer(model, worker.images("train"), recipe, validation or None)
        if self.checkpoint:
            trainer.restore(*unpack(self.checkpoint))
        done = len(trainer.history)
        epoch = trainer.run_epoch(lambda share: worker.report(share * recipe.epochs - done))
        return pack(*trainer.state()), epoch
