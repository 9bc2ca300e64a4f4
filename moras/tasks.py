"""The work that workers do. Each task is a pure function of its fields and the shared images."""

import time
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load
from torch import nn

from fpbetter import Epoch, Recipe, Trainer, outcomes, train, transfer_images, validate
from fpbetter.runtime import derive_seed, seeded
from fpbetter.scoring import passes, scoring_batch_size
from moras.data import Labelled
from moras.settings import RetrainSettings, SearchSettings
from moras.storage.checkpoint import pack, unpack
from moras.storage.evaluations import Chunk
from moras.storage.journal import Candidate
from moras.workers.pool import Worker
from search_spaces import Architecture, Blueprint, build, find_architecture
from search_spaces.sizes import count_parameters

WORKER_BASE_BYTES = 5e8
# Peak bytes for each pixel of a batch, after the stem, times channels times cells.
ACTIVATION_BYTES = 150
GRADIENT_PASS_COST = 2.5  # in forward passes


@dataclass(frozen=True)
class Job:
    """A network, and how to train it."""

    blueprint: Blueprint
    recipe: Recipe
    seed: int  # the run's

    @classmethod
    def of(
        cls,
        architecture: Architecture,
        settings: SearchSettings | RetrainSettings,
        images: Labelled,
        classes: int,
    ) -> "Job":
        values = settings.model_dump()
        mean, std = images.channel_statistics()
        sizes = _fields_of(Blueprint, values)
        blueprint = Blueprint(architecture, classes, mean=mean, std=std, **sizes)
        recipe = Recipe(**_fields_of(Recipe, values))
        return cls(blueprint, recipe, settings.seed).for_architecture(architecture)

    def for_architecture(self, architecture: Architecture, repeat: int = 0) -> "Job":
        seed = derive_seed(self.seed, str(architecture))
        recipe = replace(self.recipe, seed=derive_seed(seed, repeat) if repeat else seed)
        return Job(replace(self.blueprint, architecture=architecture), recipe, self.seed)

    def new_model(self, device: str) -> nn.Module:
        with seeded(self.recipe.seed, torch.device("cpu")):
            return build(self.blueprint).to(device)


def _fields_of(kind: Any, values: dict[str, Any]) -> dict[str, Any]:
    return {field.name: values[field.name] for field in fields(kind) if field.name in values}


def rough_bytes(blueprint: Blueprint, images: Labelled, batch_size: int) -> float:
    """A worker's likely memory, to decide how many fit before any has run."""
    pixels: float = images.pixels[0, 0].size / blueprint.stem_stride**2
    size = blueprint.channels * blueprint.cells if blueprint.architecture.genes else 64
    return WORKER_BASE_BYTES + ACTIVATION_BYTES * max(batch_size, 128) * pixels * size


def attack_cost(attack: str) -> float:
    """In forward passes, for an image that withstands it."""
    forward, gradient = passes(attack)
    return forward + GRADIENT_PASS_COST * gradient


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
        transferred = worker.arrays.get("transferred")
        scores = validate(
            model,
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
            count_parameters(model),
            round(time.perf_counter() - start, 3),
        )


@dataclass(frozen=True)
class MakeTransferImages:
    """Trains the DARTS cell normally, at the job's size, and attacks it on the images `scored`."""

    job: Job
    scored: str

    @classmethod
    def beside(cls, job: Job, epochs: int, scored: str) -> "MakeTransferImages":
        source = job.for_architecture(find_architecture("DARTS"))
        recipe = replace(
            source.recipe,
            method="standard",
            epochs=epochs,
            schedule="triangular",
            learning_rate=0.1,
            label_smoothing=0,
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
        trainer = Trainer(model, worker.images("train"), recipe, worker.images("val"))
        if self.checkpoint:
            trainer.restore(*unpack(self.checkpoint))
        done = len(trainer.history)
        epoch = trainer.run_epoch(lambda share: worker.report(share * recipe.epochs - done))
        return pack(*trainer.state()), epoch


@dataclass(frozen=True)
class AttackChunk:
    """Whether each test image of a chunk withstands one attack, or is right clean."""

    blueprint: Blueprint
    weights: bytes
    epsilon: float
    seed: int
    chunk: Chunk
    transfer: str  # the name of the shared array with this model's transferred images

    def __call__(self, worker: Worker) -> list[bool]:
        model = build(self.blueprint).to(worker.device)
        model.load_state_dict(load(self.weights))
        attack, start, stop = self.chunk
        rows = slice(start, stop)
        batches = max(1, (stop - start) / scoring_batch_size(model))
        spent, most = 0.0, batches * attack_cost(attack)

        def report_pass(_model: nn.Module, inputs: tuple[torch.Tensor]) -> None:
            nonlocal spent
            spent += GRADIENT_PASS_COST if inputs[0].requires_grad else 1
            worker.report(min(1, spent / most))

        model.register_forward_pre_hook(report_pass)
        transferred = worker.arrays.get(self.transfer)
        results = outcomes(
            model,
            worker.images("test")[rows],
            [] if attack == "clean" else [attack],
            self.epsilon,
            seed=derive_seed(self.seed, start),
            transferred=None if transferred is None else torch.from_numpy(transferred[rows]),
        )
        return results[attack].tolist()
