"""An evaluation's work for the workers."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fpbetter import Images, Threat, outcomes, transfer_images
from fpbetter.batching import limit_batch_size, scoring_batch_size
from fpbetter.images import AnyImages
from fpbetter.landscape import loss_landscape
from fpbetter.randomized import randomized_outcomes
from fpbetter.runtime import derive_seed, device_of, evaluating
from fpbetter.scoring import (
    LeftTheBall,
    adversarial_images,
    is_slow,
    predictions,
)
from moras.evaluation.checks import PGD
from moras.evaluation.chunks import GRADIENT_PASS_COST, Chunk
from moras.evaluation.networks import Network, StoredNetwork
from moras.evaluation.queries import Queried
from moras.workers.pool import Worker

ILLUSTRATED_IMAGES, EXAMPLES = 32, 6


@dataclass(frozen=True)
class AttackStoredSource:
    """The transfer attack's images, from a model that is already trained."""

    network: Network
    threat: Threat

    def __call__(self, worker: Worker) -> NDArray[np.float32]:
        model = self.network.new_model(worker.device)
        return transfer_images(model, worker.images("test"), self.threat).numpy()


@dataclass(frozen=True)
class Illustrate:
    """The loss landscape, and a few images before and after an attack."""

    network: Network
    threat: Threat
    batch_size: int | None = None

    def __call__(self, worker: Worker) -> dict[str, NDArray[Any]]:
        model = limit_batch_size(self.network.new_model(worker.device), self.batch_size)
        images = worker.images("test")[:ILLUSTRATED_IMAGES].to(worker.device)
        images = images[: scoring_batch_size(device_of(model).type, images.pixels.shape)]
        x, labels = images.floats(), images.labels
        with evaluating(model, seed=0):
            attacked = adversarial_images(model, x, labels, PGD, self.threat)
        before, after = (predictions(model, Images(p, labels)) for p in (x, attacked))
        right = before == labels.cpu()
        # First those that the attack turned, then those that withstood it.
        rows = (right.int() + (right & (after != before))).argsort(descending=True, stable=True)
        parts = {"clean": x, "attacked": attacked, "labels": labels}
        parts |= {"before": before, "after": after}
        parts = {name: part.cpu()[rows[:EXAMPLES]] for name, part in parts.items()}
        parts["losses"] = loss_landscape(model, images, self.threat)
        return {name: part.contiguous().numpy() for name, part in parts.items()}


@dataclass(frozen=True)
class AttackChunk:
    """Whether each test image of a chunk withstands one attack, or is right clean."""

    network: Network
    threat: Threat
    seed: int
    chunk: Chunk
    transfer: str  # the name of the shared array with this model's transferred images
    batch_size: int | None = None
    reuses_memory = True

    def __call__(self, worker: Worker) -> tuple[list[bool], bool]:
        """Also says whether a user's attack had to be clipped to the ball."""
        model, chunk = self.network.new_model(worker.device), self.chunk
        if (
            is_slow(chunk.attack)
            and worker.device == "cpu"
            and isinstance(self.network, StoredNetwork)
        ):
            model = Queried(model)
        limit_batch_size(model, self.batch_size)
        images = worker.images("test")[chunk.start : chunk.stop]
        shape = images[:1].to("cpu").pixels.shape
        batches = max(1, len(images) / scoring_batch_size(device_of(model).type, shape))
        spent, most = 0.0, batches * chunk.image_cost

        def report_pass(_model: nn.Module, inputs: tuple[torch.Tensor]) -> None:
            nonlocal spent
            spent += GRADIENT_PASS_COST if inputs[0].requires_grad else 1
            worker.report(min(1, spent / most))

        model.register_forward_pre_hook(report_pass)
        with warnings.catch_warnings(record=True, action="always", category=LeftTheBall) as caught:
            right = self._outcomes(model, images, worker)
        return right.tolist(), any(each.category is LeftTheBall for each in caught or ())

    def _outcomes(self, model: nn.Module, images: AnyImages, worker: Worker) -> torch.Tensor:
        transferred = worker.arrays.get(self.transfer)
        attack, start, stop, restarts, scale, precision = self.chunk
        threat = self.threat.scaled(scale)
        moved = None if transferred is None else torch.from_numpy(transferred[start:stop])
        if self.network.quirks.is_random:
            seeds = [derive_seed(self.seed, row) for row in range(start, stop)]
            return randomized_outcomes(model, images, attack, threat, seeds, restarts, moved)
        attacks, seed = [] if attack == "clean" else [attack], derive_seed(self.seed, start)
        # Every attack starts from the clean outcomes, and a model's weights decide those.
        key = isinstance(self.network, StoredNetwork) and (self.network.fingerprint(), start, stop)
        results = outcomes(
            model,
            images,
            attacks,
            threat,
            seed=seed,
            transferred=moved,
            restarts=restarts,
            precision=precision,
            clean=worker.known.get(key),
        )
        if key:
            worker.known[key] = results["clean"]
        return results[attack]
