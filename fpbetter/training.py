"""The one training loop, which can be saved and continued between epochs."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fpbetter.fitness import Scores, validate
from fpbetter.images import Images, batch_count, training_batches
from fpbetter.methods import Step, named_method
from fpbetter.recipe import Recipe
from fpbetter.runtime import cudnn_mode, derive_seed, device_of, seeded
from fpbetter.sampler import Sampler

OnStep = Callable[[float], None]


class UnfitError(RuntimeError):
    """No epoch gave a usable model."""


@dataclass(frozen=True)
class Epoch:
    """`loss` and `accuracy` are on the batches as they were trained on."""

    number: int
    loss: float
    accuracy: float
    p_min: float
    seconds: float
    validation: dict[str, float]
    unfit: str | None


class Trainer:
    """Trains `model` in place, on the device that it is on."""

    def __init__(
        self, model: nn.Module, images: Images, recipe: Recipe, validation: Images | None = None
    ) -> None:
        for part in (images, validation):
            if part is not None:
                part.check_range()
        self.model, self.recipe = model, recipe
        self.device = device_of(model)
        self.images = images.to(self.device)
        self.validation = None if validation is None else validation.to(self.device)
        self.method = named_method(recipe.method)
        self.sampler = Sampler(model, recipe)
        if recipe.samples_subnetworks and not self.sampler.blocks:
            raise ValueError("fp-better needs a model with at least one SkippableBlock")
        self.optimizer = torch.optim.SGD(
            model.parameters(),
            momentum=recipe.momentum,
            weight_decay=recipe.weight_decay,
            foreach=True,
        )
        self.history: list[Epoch] = []
        self.best_weights: dict[str, Tensor] = {}

    @property
    def finished(self) -> bool:
        diverged = bool(self.history) and not math.isfinite(self.history[-1].loss)
        return diverged or len(self.history) >= self.recipe.epochs

    def run_epoch(self, on_step: OnStep | None = None) -> Epoch:
        """`on_step` receives the share of the whole training that is done."""
        start, number = time.perf_counter(), len(self.history) + 1
        # Seeding each epoch leaves no random state to store.
        with (
            seeded(derive_seed(self.recipe.seed, number), self.device),
            cudnn_mode(fast=True),
            torch.enable_grad(),
        ):
            loss, accuracy = self._train_once_through(on_step)
        seconds = time.perf_counter() - start
        scores = self._validate() if math.isfinite(loss) else Scores({}, "non-finite loss")
        p_min = self.sampler.p_min
        epoch = Epoch(number, loss, accuracy, p_min, seconds, scores.accuracy, scores.unfit)
        if self.history and self.recipe.samples_subnetworks:
            last = self.history[-1]
            self.sampler.adapt(loss_fell=loss < last.loss, accuracy_rose=accuracy > last.accuracy)
        self.history.append(epoch)
        if epoch is best_epoch(self.history):
            self.best_weights = _copied(self.model.state_dict())
        return epoch

    def _train_once_through(self, on_step: OnStep | None) -> tuple[float, float]:
        recipe = self.recipe
        steps = batch_count(len(self.images), recipe.batch_size)
        batches = training_batches(
            self.images, recipe.batch_size, crop=recipe.crop, flip=recipe.flip
        )
        totals = torch.zeros(2, device=self.device)  # read once, so that no step waits for it
        self.model.train()
        for index, (x, labels) in enumerate(batches, len(self.history) * steps):
            progress = (index + 0.5) / (steps * recipe.epochs)
            self.optimizer.param_groups[0]["lr"] = recipe.rate_at(progress)
            self.optimizer.zero_grad()
            logits = self.method(Step(self.model, recipe, self.sampler, x, labels, progress))
            loss = F.cross_entropy(logits, labels, label_smoothing=recipe.smoothing)
            loss.backward()
            self.optimizer.step()
            totals += torch.stack([loss.detach() * len(x), (logits.argmax(1) == labels).sum()])
            if on_step:
                on_step((index + 1) / (steps * recipe.epochs))
        self.optimizer.zero_grad()
        mean_loss, accuracy = (totals / len(self.images)).tolist()
        return mean_loss, accuracy

    def _validate(self) -> Scores:
        if self.validation is None:
            return Scores({})
        return validate(
            self.model,
            self.validation,
            self.recipe.validation_attacks,
            self.recipe.epsilon,
            seed=self.recipe.seed,
            check_collapse=self.recipe.claims_robustness,
        )

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Tensors and plain values from which `restore` continues exactly."""
        momentum = {
            name: buffer
            for name, weight in self.model.named_parameters()
            if (buffer := self.optimizer.state[weight].get("momentum_buffer")) is not None
        }
        groups = {"last": self.model.state_dict(), "best": self.best_weights, "momentum": momentum}
        tensors = {
            f"{group}/{name}": tensor
            for group, members in groups.items()
            for name, tensor in members.items()
        }
        history = [asdict(epoch) for epoch in self.history]
        return _copied(tensors), {"history": history, "p_min": self.sampler.p_min}

    def restore(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        self.model.load_state_dict(tensor_group(tensors, "last"))
        self.best_weights = tensor_group(tensors, "best")
        weights = dict(self.model.named_parameters())
        for name, stored in tensor_group(tensors, "momentum").items():
            buffer = torch.empty_like(weights[name]).copy_(stored)
            self.optimizer.state[weights[name]]["momentum_buffer"] = buffer
        self.history = [Epoch(**epoch) for epoch in values["history"]]
        self.sampler.p_min = values["p_min"]


def best_epoch(history: list[Epoch]) -> Epoch | None:
    """The fit epoch with the best validation PGD-10, then clean, accuracy; the later of equals."""
    return max(
        (epoch for epoch in reversed(history) if not epoch.unfit),
        key=lambda epoch: [epoch.validation.get(name, 0) for name in ("pgd-10", "clean")],
        default=None,
    )


def tensor_group(tensors: dict[str, Tensor], group: str) -> dict[str, Tensor]:
    """The `last` weights, the `best` weights or the `momentum` of a `Trainer.state`."""
    prefix = f"{group}/"
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def _copied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def train(
    model: nn.Module,
    images: Images,
    recipe: Recipe,
    validation: Images | None = None,
    on_step: OnStep | None = None,
) -> list[Epoch]:
    """Leaves `model` in eval mode at its best epoch on `validation`, or else at its last."""
    trainer = Trainer(model, images, recipe, validation)
    while not trainer.finished:
        trainer.run_epoch(on_step)
    last = trainer.history[-1]
    if not trainer.best_weights or (validation is None and last.unfit):
        raise UnfitError(last.unfit)
    model.load_state_dict(trainer.best_weights)
    model.eval()
    return trainer.history
