"""The one training loop, which can be saved and continued after any step."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fpbetter.attacks import Classifier
from fpbetter.ema import EMA
from fpbetter.fitness import Scores, is_collapsing, validate
from fpbetter.head import fit_head
from fpbetter.images import (
    AnyImages,
    Images,
    at_size,
    augment,
    batch_count,
    epoch_batches,
    held_on,
    loaded,
    recolour,
    warp,
)
from fpbetter.launching import check_kernels, compiled_forwards, launching, uses_graphs
from fpbetter.methods import RECOVERY_STEPS, named_method
from fpbetter.methods.step import Step
from fpbetter.muon import Muon
from fpbetter.precision import trains_in_bf16
from fpbetter.ranks import ALONE, Ranks
from fpbetter.recipe import Recipe
from fpbetter.replay import ReplayedSteps, Varying
from fpbetter.runtime import (
    cudnn_mode,
    derive_seed,
    device_of,
    random_state,
    seeded,
    set_random_state,
)
from fpbetter.sampler import Sampler
from fpbetter.sgd import SGD
from fpbetter.state import (
    Tensors,
    by_kind,
    copied,
    flattened,
    optimizer_state,
    restore_optimizer,
    tensor_group,
)

DIVERGED = "non-finite loss"
WATCHED_IMAGES = 128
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
    eligible: bool = True  # False if its validation was left out, so that it cannot be the best
    collapse: int | None = None  # the epoch that had collapsed, if this one is trained anew


@dataclass
class _OpenEpoch:
    """How far the epoch under way has come."""

    steps: int = 0
    seconds: float = 0.0
    totals: Tensor = field(default_factory=lambda: torch.zeros(3))  # loss, hits and images
    random_state: Tensors = field(default_factory=dict)


class Trainer:
    """Trains `model` in place, on the device that it is on.

    A recipe that zooms may get `images` larger than the `size` that the model takes.
    `teacher` maps a batch to logits, and `extra` draws so many extra images. With `distributed`,
    each rank of torch's process group makes this trainer with the same arguments.
    """

    def __init__(
        self,
        model: nn.Module,
        images: AnyImages,
        recipe: Recipe,
        validation: AnyImages | None = None,
        *,
        size: Sequence[int] | None = None,
        teacher: Classifier | None = None,
        extra: Callable[[int], Images] | None = None,
        distributed: bool = False,
    ) -> None:
        for part in (images, validation):
            if part is not None:
                part.check_range()
        recipe = recipe.resolved
        self.model, self.recipe, self.device = model, recipe, device_of(model)
        self.method = named_method(recipe.method)
        watched = _held_out_images(recipe, len(images))
        _, channels, *own_size = images[:1].to("cpu").pixels.shape
        self.size, self.teacher = size or own_size, teacher
        self.extra, self.ranks = extra, Ranks.of_the_group() if distributed else ALONE
        self.images = held_on(images[watched:], self.device)
        self.held_out = self._at_size(images[:watched]) if watched else images[:0]
        self.validation = None if validation is None else held_on(validation, self.device)
        self.sampler = Sampler(model, recipe)
        if recipe.method == "fp-better" and not self.sampler.blocks:
            raise ValueError(f"{recipe.method} needs a model with at least one SkippableBlock")
        self.steps_per_epoch, self.epochs = epoch_sizes(recipe, len(images))
        self.total_steps = recipe.steps or self.steps_per_epoch * self.epochs
        is_alone = teacher is None and self.ranks.count == 1
        check_kernels(recipe, self.device.type, is_alone=is_alone)
        replays = uses_graphs(model, recipe, self.total_steps, is_alone=is_alone)
        self.optimizer = optimizer_for(model, recipe, capturable=replays)
        self.forwards = (
            compiled_forwards(self.sampler.blocks) if recipe.kernels == "compiled" else {}
        )
        self.bf16 = trains_in_bf16(model, recipe, (channels, *self.size))
        if self.bf16 and isinstance(self.optimizer, Muon):
            self.optimizer.dtype = torch.bfloat16
        self.ema = EMA(model, recipe.averaging) if recipe.averaging else None
        models = list(dict.fromkeys([model, self.result]))
        self.replayed = ReplayedSteps(models, self.optimizer, self.device) if replays else None
        self.memory: dict[str, Any] = {}
        self.history: list[Epoch] = []
        self.best_weights: Tensors = {}
        self.collapse: int | None = None  # the epoch whose collapse was recovered from
        self._may_recover = recipe.recover and recipe.claims_robustness and self.method.can_collapse
        self._first_weights = copied(model.state_dict()) if self._may_recover else {}
        self._open = _OpenEpoch()

    def _at_size(self, images: AnyImages) -> Images:
        loaded = images.to(self.device)
        return Images(at_size(loaded.floats(), self.size), loaded.labels)

    @property
    def result(self) -> nn.Module:
        """The network that is scored and kept: the model, or the average of its weights."""
        return self.ema.model if self.ema else self.model

    @property
    def finished(self) -> bool:
        diverged = bool(self.history) and not math.isfinite(self.history[-1].loss)
        return diverged or len(self.history) >= self.epochs

    @property
    def steps_done(self) -> int:
        return min(self.total_steps, len(self.history) * self.steps_per_epoch + self._open.steps)

    def run_epoch(self, on_step: OnStep | None = None) -> Epoch:
        """Ends the epoch under way. `on_step` gets the share of the whole training that is done."""
        self.run_steps(self.steps_per_epoch, on_step)
        number, seconds = len(self.history) + 1, self._open.seconds
        loss, accuracy = (self._open.totals[:2] / self._open.totals[2]).tolist()
        self._open = _OpenEpoch()
        is_due = is_validated(number, self.epochs, self.recipe.validations)
        scores = Scores({}, None if math.isfinite(loss) else DIVERGED)
        if is_due and not scores.unfit:
            scores = self.ranks.agreed(self._validate())
            if self.ranks.agreed(self._is_collapsing(scores)):
                self._recover(number)
                return self.run_epoch(on_step)
        early = number / self.epochs <= self.method.final_from
        unfit = scores.unfit or ("not yet in its final form" if early else None)
        figures = (loss, accuracy, self.sampler.p_min, seconds, scores.accuracy)
        epoch = Epoch(number, *figures, unfit, is_due, self.collapse)
        if self.history and self.recipe.samples_subnetworks:
            last = self.history[-1]
            self.sampler.adapt(loss_fell=loss < last.loss, accuracy_rose=accuracy > last.accuracy)
        self.history.append(epoch)
        if epoch is best_epoch(self.history, self.recipe.clean_weight):
            self.best_weights = copied(self.result.state_dict())
        return epoch

    def _is_collapsing(self, scores: Scores) -> bool:
        """Until epsilon has reached its full size, a network is not meant to withstand it."""
        is_ramping = (
            self.steps_done + self.steps_per_epoch < (self.recipe.ramp or 0) * self.total_steps
        )
        if not self._may_recover or self.collapse or is_ramping:
            return False
        if self.validation is None:  # a collapse shows on training images too
            sample = self._at_size(self.images[:WATCHED_IMAGES])
            scores = validate(self.result, sample, ("fgsm", "pgd-10"), self.recipe.threat)
        return is_collapsing(*(scores.accuracy.get(name, 0) for name in ("fgsm", "pgd-10")))

    def _recover(self, number: int) -> None:
        """Goes back to the best epoch so far, or else to the start."""
        best = best_epoch(self.history, self.recipe.clean_weight)
        del self.history[best.number if best else 0 :]
        for model in (self.model, self.result):
            model.load_state_dict(self.best_weights or self._first_weights)
        self.optimizer.state.clear()
        self.memory, self.collapse = {}, number

    def run_steps(self, count: int, on_step: OnStep | None = None) -> None:
        """Trains `count` steps, or to the end of the epoch, which `run_epoch` then validates."""
        start, recipe, epoch = time.perf_counter(), self.recipe, self._open
        # It is read once, so that no step waits for it. The ranks' totals are added up then.
        totals = (epoch.totals * (self.ranks.rank == 0)).to(self.device)
        self.model.train()
        self.optimizer.zero_grad()
        with (
            seeded(derive_seed(recipe.seed, len(self.history) + 1), self.device),
            cudnn_mode(fast=True),
            torch.enable_grad(),
            launching(self.forwards),
        ):
            if (recipe.fit_head or recipe.method == "linear-probe") and not self.steps_done:
                with torch.random.fork_rng(devices=[]):
                    fit_head(self.model, self.images, self.size)
                self.result.load_state_dict(self.model.state_dict())
            batches = epoch_batches(
                self.images,
                recipe.batch_size,
                balance=recipe.balance,
                one_size=self.device.type != "cpu",
            )
            if epoch.random_state:
                set_random_state(epoch.random_state, self.device)
            batches = batches[epoch.steps :][: min(count, self.total_steps - self.steps_done)]
            for rows, batch in zip(batches, loaded(self.images, batches, self.device), strict=True):
                totals += self._step(batch, rows)
                epoch.steps += 1
                if on_step:
                    on_step(self.steps_done / self.total_steps)
            epoch.random_state = random_state(self.device)
        epoch.totals = self.ranks.summed(totals).cpu()
        for model in dict.fromkeys([self.model, self.result]):
            self.ranks.average_statistics(model)
        epoch.seconds += time.perf_counter() - start

    def _step(self, batch: Images, rows: Tensor) -> Tensor:
        """Returns the batch's summed loss, how many of its images were right, and its size."""
        recipe, progress = self.recipe, self._progress
        if self.ranks.count > 1 and self.device.type == "cpu":  # dropout draws there, and unevenly
            torch.set_rng_state(self.ranks.agreed(torch.get_rng_state()))
        batch = self._with_extra(batch)
        share = self.ema.share(self.steps_done + 1) if self.ema else 0
        varying = Varying(recipe.rate_at(progress), recipe.threat_at(progress), share)
        if not self.replayed:
            return self._learn(batch, varying, None if self.extra else rows)
        if recipe.samples_subnetworks and not self._is_recovering:
            varying = varying._replace(kept=self.sampler.draw(progress))
        phase = (self.collapse, progress < recipe.clean_share, progress < recipe.sampled_share)
        return self.replayed.run(self._learn, batch, varying, phase)

    @property
    def _progress(self) -> float:
        return (self.steps_done + 0.5) / self.total_steps

    @property
    def _is_recovering(self) -> bool:
        return bool(self.collapse) and self._progress >= self.recipe.clean_share

    def _learn(self, batch: Images, varying: Varying, rows: Tensor | None = None) -> Tensor:
        """The part of a step that a CUDA graph holds. It must never wait for the device."""
        recipe, method, ranks = self.recipe, self.method, self.ranks.sharing(len(batch))
        if self._is_recovering:
            method, recipe = named_method(f"pgd-{RECOVERY_STEPS}"), self._recovery_recipe
        self.optimizer.param_groups[0]["lr"] = varying.rate
        x, labels = map(ranks.part, self._augmented(batch))
        with torch.no_grad():
            taught = self.teacher(x).float().softmax(1) if self.teacher else None
        parts = (self.model, recipe, self.sampler, self.optimizer, self.memory, self.held_out)
        step = Step(
            *parts,
            x,
            labels,
            self.steps_done,
            self._progress,
            self.bf16,
            taught,
            rows=None if rows is None else ranks.part(rows).to(self.device),
            images=len(self.images),
            epoch=len(self.history),
            ranks=ranks,
            given_threat=varying.threat,
            kept=varying.kept,
        )
        logits = method.train(step).detach()
        if self.ema:
            self.ema.update(varying.averaged_share)
        loss, hits = step.loss(logits, labels) * len(x), (logits.argmax(1) == labels).sum()
        return torch.stack([loss, hits, torch.full_like(hits, len(x))])

    def _with_extra(self, batch: Images) -> Images:
        if not self.extra:
            return batch
        extra = self.extra(max(1, round(self.recipe.extra_share * len(batch)))).to(self.device)
        own = batch[len(extra) :]
        x = torch.cat([at_size(extra.floats(), batch.pixels.shape[2:]), own.floats()])
        return Images(x, torch.cat([extra.labels, own.labels]))

    def _augmented(self, batch: Images) -> tuple[Tensor, Tensor]:
        recipe, labels = self.recipe, batch.labels
        if recipe.warps:
            x = warp(
                batch.floats(), self.size, zoom=recipe.zoom, turn=recipe.turn, flip=recipe.flip
            )
        else:  # bytes are quicker to move than floats
            moved = augment(batch.pixels, crop=recipe.crop, flip=recipe.flip, shift=recipe.shift)
            x = Images(moved, labels).floats()
        return recolour(x, recipe.jitter) if recipe.jitter else x, labels

    @cached_property
    def _recovery_recipe(self) -> Recipe:
        return replace(self.recipe, step_size=None)

    def _validate(self) -> Scores:
        if self.validation is None:
            return Scores({})
        return validate(
            self.result,
            self.validation,
            self.recipe.validation_attacks,
            self.recipe.threat,
            seed=self.recipe.seed,
            check_collapse=self.recipe.claims_robustness,
            precision=self.recipe.precision,
        )

    def state(self) -> tuple[Tensors, dict[str, Any]]:
        """Tensors and plain values from which `restore` continues exactly."""
        groups = {
            "last": self.result.state_dict(),
            "best": self.best_weights,
            "live": self.model.state_dict() if self.ema else {},
            "random": self._open.random_state,
        }
        values: dict[str, Any] = {
            "history": [asdict(epoch) for epoch in self.history],
            "p_min": self.sampler.p_min,
        }
        values["collapse"] = self.collapse
        values["open_epoch"] = [self._open.steps, self._open.seconds, self._open.totals.tolist()]
        groups["memory"], values["memory"] = by_kind(self.memory)
        optimizer = optimizer_state(self.optimizer, self.model)
        groups["optimizer"], values["optimizer"] = by_kind(optimizer)
        return copied(flattened(groups)), values

    def restore(self, tensors: Tensors, values: dict[str, Any]) -> None:
        self.result.load_state_dict(tensor_group(tensors, "last"))
        if self.ema:
            self.model.load_state_dict(tensor_group(tensors, "live"))
        self.best_weights = tensor_group(tensors, "best")
        self.memory = copy.deepcopy(values["memory"])
        for name, stored in tensor_group(tensors, "memory").items():
            self.memory[name] = stored.to(self.device, copy=True)
        optimizer = values["optimizer"] | tensor_group(tensors, "optimizer")
        restore_optimizer(self.optimizer, self.model, optimizer)
        if self.replayed:  # its graphs hold the optimiser's old tensors
            self.replayed.graphs.clear()
        self.history = [Epoch(**epoch) for epoch in values["history"]]
        self.sampler.p_min, self.collapse = values["p_min"], values.get("collapse")
        steps, seconds, totals = values["open_epoch"]
        self._open = _OpenEpoch(
            steps, seconds, torch.tensor(totals), tensor_group(tensors, "random")
        )


def optimizer_for(
    model: nn.Module, recipe: Recipe, *, capturable: bool = False
) -> torch.optim.Optimizer:
    weights, decay = model.parameters(), recipe.weight_decay
    if recipe.optimizer == "adamw":
        adamw = torch.optim.AdamW(weights, weight_decay=decay, fused=True, capturable=capturable)
        # It would warn of the eager steps that come before a capture.
        vars(adamw)["_warned_capturable_if_run_uncaptured"] = True
        return adamw
    kind = Muon if recipe.optimizer == "muon" else SGD
    return kind(weights, momentum=recipe.momentum, weight_decay=decay, foreach=True)


def _held_out_images(recipe: Recipe, images: int) -> int:
    holds_out = named_method(recipe.method).holds_out
    return max(1, min(recipe.batch_size, images // 8)) if holds_out else 0


def epoch_sizes(recipe: Recipe, images: int) -> tuple[int, int]:
    """The steps in an epoch, and the number of epochs. With `steps`, the last may be shorter."""
    steps = batch_count(images - _held_out_images(recipe, images), recipe.batch_size)
    return steps, math.ceil(recipe.steps / steps) if recipe.steps else recipe.epochs


def is_validated(number: int, epochs: int, validations: int) -> bool:
    return not validations or number * validations // epochs > (number - 1) * validations // epochs


def best_epoch(history: list[Epoch], clean_weight: float = 0) -> Epoch | None:
    """The fit epoch with the best validation PGD-10, then clean, accuracy; the later of equals."""

    def merit(epoch: Epoch) -> tuple[float, float]:
        robust, clean = (epoch.validation.get(name, 0) for name in ("pgd-10", "clean"))
        return robust + clean_weight * clean, clean

    fit = (epoch for epoch in reversed(history) if epoch.eligible and not epoch.unfit)
    return max(fit, key=merit, default=None)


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
