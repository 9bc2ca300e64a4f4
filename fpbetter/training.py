"""The one training loop, which can be saved and continued between epochs."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fpbetter.averaging import Average
from fpbetter.fitness import Scores, validate
from fpbetter.images import AnyImages, batch_count, held_on, training_batches
from fpbetter.launching import check_kernels, faster_forwards, launching
from fpbetter.methods import named_method
from fpbetter.methods.step import Step
from fpbetter.muon import Muon
from fpbetter.precision import trains_in_bf16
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
        self,
        model: nn.Module,
        images: AnyImages,
        recipe: Recipe,
        validation: AnyImages | None = None,
    ) -> None:
        for part in (images, validation):
            if part is not None:
                part.check_range()
        self.model, self.recipe, self.device = model, recipe, device_of(model)
        self.method = named_method(recipe.method)
        watched = max(1, min(recipe.batch_size, len(images) // 8)) if self.method.holds_out else 0
        self.held_out, self.images = images[:watched], held_on(images[watched:], self.device)
        self.validation = None if validation is None else held_on(validation, self.device)
        self.sampler = Sampler(model, recipe)
        if recipe.samples_subnetworks and not self.sampler.blocks:
            raise ValueError(f"{recipe.method} needs a model with at least one SkippableBlock")
        self.optimizer = (Muon if recipe.optimizer == "muon" else torch.optim.SGD)(
            model.parameters(),
            momentum=recipe.momentum,
            weight_decay=recipe.weight_decay,
            foreach=True,
        )
        check_kernels(recipe, self.device.type)
        self.forwards = faster_forwards(self.sampler.blocks, recipe.kernels)
        self.bf16 = trains_in_bf16(model, recipe)
        self.average = Average(model, recipe.averaging) if recipe.averaging else None
        self.memory: dict[str, Any] = {}
        self.history: list[Epoch] = []
        self.best_weights: dict[str, Tensor] = {}

    @property
    def result(self) -> nn.Module:
        """The network that is scored and kept: the model, or the average of its weights."""
        return self.average.model if self.average else self.model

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
            launching(self.forwards),
        ):
            loss, accuracy = self._train_once_through(on_step)
        seconds = time.perf_counter() - start
        scores = self._validate() if math.isfinite(loss) else Scores({}, "non-finite loss")
        early = number / self.recipe.epochs <= self.method.final_from
        unfit = scores.unfit or ("not yet in its final form" if early else None)
        epoch = Epoch(number, loss, accuracy, self.sampler.p_min, seconds, scores.accuracy, unfit)
        if self.history and self.recipe.samples_subnetworks:
            last = self.history[-1]
            self.sampler.adapt(loss_fell=loss < last.loss, accuracy_rose=accuracy > last.accuracy)
        self.history.append(epoch)
        if epoch is best_epoch(self.history):
            self.best_weights = _copied(self.result.state_dict())
        return epoch

    def _train_once_through(self, on_step: OnStep | None) -> tuple[float, float]:
        recipe = self.recipe
        steps = batch_count(len(self.images), recipe.batch_size)
        batches = training_batches(
            self.images,
            recipe.batch_size,
            crop=recipe.crop,
            flip=recipe.flip,
            balance=recipe.balance,
            device=self.device,
        )
        totals = torch.zeros(2, device=self.device)  # read once, so that no step waits for it
        parts = (self.model, recipe, self.sampler, self.optimizer, self.memory, self.held_out)
        self.model.train()
        self.optimizer.zero_grad()
        for index, (x, labels) in enumerate(batches, len(self.history) * steps):
            progress = (index + 0.5) / (steps * recipe.epochs)
            self.optimizer.param_groups[0]["lr"] = recipe.rate_at(progress)
            step = Step(*parts, x, labels, index, progress, self.bf16)
            logits = self.method.train(step).detach()
            if self.average:
                self.average.update(index + 1)
            loss, hits = step.loss(logits, labels) * len(x), (logits.argmax(1) == labels).sum()
            totals += torch.stack([loss, hits])
            if on_step:
                on_step((index + 1) / (steps * recipe.epochs))
        mean_loss, accuracy = (totals / len(self.images)).tolist()
        return mean_loss, accuracy

    def _validate(self) -> Scores:
        if self.validation is None:
            return Scores({})
        return validate(
            self.result,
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
        groups = {
            "last": self.result.state_dict(),
            "best": self.best_weights,
            "live": self.model.state_dict() if self.average else {},
            "momentum": momentum,
            "memory": {k: v for k, v in self.memory.items() if isinstance(v, Tensor)},
        }
        tensors = {
            f"{group}/{name}": tensor
            for group, members in groups.items()
            for name, tensor in members.items()
        }
        history = [asdict(epoch) for epoch in self.history]
        numbers = {k: v for k, v in self.memory.items() if not isinstance(v, Tensor)}
        return _copied(tensors), {"history": history, "p_min": self.sampler.p_min, **numbers}

    def restore(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        self.result.load_state_dict(tensor_group(tensors, "last"))
        if self.average:
            self.model.load_state_dict(tensor_group(tensors, "live"))
        self.memory = {k: v for k, v in values.items() if k not in ("history", "p_min")}
        for name, stored in tensor_group(tensors, "memory").items():
            self.memory[name] = stored.to(self.device, copy=True)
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
    """One part of a `Trainer.state`, such as the `last` or the `best` weights."""
    prefix = f"{group}/"
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def _copied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def train(
    model: nn.Module,
    images: AnyImages,
    recipe: Recipe,
    validation: AnyImages | None = None,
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
