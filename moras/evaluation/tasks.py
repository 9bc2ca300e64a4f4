"""An evaluation's work for the workers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fpbetter import Images, Threat, outcomes, transfer_images
from fpbetter.landscape import loss_landscape
from fpbetter.runtime import derive_seed, evaluating
from fpbetter.scoring import adversarial_images, is_slow, predictions, scoring_batch_size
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

    def __call__(self, worker: Worker) -> dict[str, NDArray[Any]]:
        model = self.network.new_model(worker.device)
        images = worker.images("test")[:ILLUSTRATED_IMAGES].to(worker.device)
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

    def __call__(self, worker: Worker) -> list[bool]:
        model, chunk = self.network.new_model(worker.device), self.chunk
        if (
            is_slow(chunk.attack)
            and worker.device == "cpu"
            and isinstance(self.network, StoredNetwork)
        ):
            model = Queried(model)
        rows = slice(chunk.start, chunk.stop)
        batches = max(1, (chunk.stop - chunk.start) / scoring_batch_size(model))
        spent, most = 0.0, batches * chunk.image_cost

        def report_pass(_model: nn.Module, inputs: tuple[torch.Tensor]) -> None:
            nonlocal spent
            spent += GRADIENT_PASS_COST if inputs[0].requires_grad else 1
            worker.report(min(1, spent / most))

        if not isinstance(model, torch.jit.ScriptModule):  # which takes no hooks
            model.register_forward_pre_hook(report_pass)
        transferred = worker.arrays.get(self.transfer)
        results = outcomes(
            model,
            worker.images("test")[rows],
            [] if chunk.attack == "clean" else [chunk.attack],
            self.threat.scaled(chunk.scale),
            seed=derive_seed(self.seed, chunk.start),
            transferred=None if transferred is None else torch.from_numpy(transferred[rows]),
            restarts=chunk.restarts,
        )
        return results[chunk.attack].tolist()
