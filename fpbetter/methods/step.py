"""What a training method is given, and the moves that methods share."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fpbetter.attacks import ATTACKS, Attack, perturb
from fpbetter.images import AnyImages
from fpbetter.ranks import ALONE, Ranks
from fpbetter.recipe import Recipe
from fpbetter.runtime import frozen
from fpbetter.sampler import Sampler
from fpbetter.threat import Threat


@dataclass(frozen=True)
class Step:
    model: nn.Module
    recipe: Recipe  # resolved
    sampler: Sampler
    optimizer: torch.optim.Optimizer
    memory: dict[str, Any]  # the method's own tensors and numbers; checkpoints keep them
    held_out: AnyImages
    x: Tensor
    labels: Tensor
    index: int
    progress: float  # the share of the training that is done
    bf16: bool = False
    taught: Tensor | None = None  # a teacher's probabilities for the clean images
    rows: Tensor | None = None  # which of the training `images` these are, unless some are extra
    images: int = 0
    epoch: int = 0  # how many are done
    ranks: Ranks = ALONE
    given_threat: Threat | None = None  # in place of the recipe's at this `progress`
    kept: list[bool] | None = None  # the blocks of the subnetwork, if they are already drawn

    @cached_property
    def threat(self) -> Threat:
        return self.given_threat or self.recipe.threat_at(self.progress)

    @property
    def epsilon(self) -> float:
        return self.threat.epsilon

    @property
    def targets(self) -> Tensor:
        """What the weights learn from: the labels, mixed with a teacher's answers if any."""
        if self.taught is None:
            return self.labels
        true = torch.zeros_like(self.taught).scatter_(1, self.labels[:, None], 1)
        return true.lerp(self.taught, self.recipe.teacher_weight)

    def subnetwork(self) -> AbstractContextManager[None]:
        """Inside, the model skips the blocks that FP-Better drew for this step."""
        kept = self.sampler.draw(self.progress) if self.kept is None else self.kept
        return self.sampler.subnetwork(kept)

    def logits(self, x: Tensor) -> Tensor:
        """Pixels and the loss stay in fp32."""
        with torch.autocast(x.device.type, torch.bfloat16, self.bf16, cache_enabled=False):
            logits: Tensor = self.model(x)
        return logits.float()

    def loss(self, logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
        smoothing = self.recipe.smoothing
        return F.cross_entropy(logits, labels, reduction=reduction, label_smoothing=smoothing)

    def noise(self, radius: float = 1) -> Tensor:
        """Uniform within `radius` epsilons."""
        return self.ranks.drawn(lambda batch: self.threat.sample(batch, radius), self.x)

    def coarse_noise(self, radius: float) -> Tensor:
        """Like `noise`, but in 256 levels on a CPU, which draws those ten times as fast."""
        if self.x.device.type != "cpu" or self.threat.norm != "linf":
            return self.noise(radius)

        def draw(batch: Tensor) -> Tensor:
            words = torch.empty(-(-batch.numel() // 8), dtype=torch.int64).random_(-(2**63), None)
            levels = words.view(torch.int8)[: batch.numel()].view(batch.shape).float()
            return levels.add_(0.5).mul_(radius * self.epsilon / 128)

        return self.ranks.drawn(draw, self.x)

    def attacked(self, attack: Attack = ATTACKS["ffgsm"], *, resizable: bool = True) -> Tensor:
        # Summed, since a mean's gradient can underflow in half precision.
        attack = replace(attack, loss=partial(self.loss, reduction="sum"))
        if resizable and self.recipe.step_size:
            attack = replace(attack, step_size=self.recipe.step_size)
        start = self.x + self.noise() if attack.random_start else None
        attack = replace(attack, random_start=False)
        with frozen(self.model):
            return perturb(self.logits, self.x, self.labels, attack, self.threat, start=start)

    def gradient_at(self, x: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        """The logits at `x`, and the loss's gradient there. `options` go to `autograd.grad`."""
        point = x.detach().requires_grad_()
        logits = self.logits(point)
        loss = self.loss(logits, self.labels, "sum")
        return logits, torch.autograd.grad(loss, point, **options)[0]

    def ascent(self, gradient: Tensor, step_size: float = 1) -> Tensor:
        """A signed step of the recipe's size, or else of `step_size` epsilons."""
        return self.threat.step(gradient, self.recipe.step_size or step_size)

    def project(self, moved: Tensor) -> Tensor:
        """The nearest valid images within the ball around the batch's."""
        return self.threat.project(moved, self.x)

    def learn(self, logits: Tensor, penalty: Tensor | float = 0) -> Tensor:
        """Updates the weights, and returns `logits`."""
        (self.loss(logits, self.targets) + penalty).backward()
        self.update()
        return logits

    def update(self) -> None:
        self.ranks.average_gradients(self.model)
        self.optimizer.step()
        self.optimizer.zero_grad()
