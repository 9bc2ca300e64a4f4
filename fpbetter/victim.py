"""A model under attack: the loop that steps each image until the fp32 model gets it wrong."""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fpbetter.attacks import (
    Attack,
    Classifier,
    Loss,
    NonFiniteError,
    leads_of_rivals,
    logits_and_gradient,
    starting_point,
)
from fpbetter.batching import batches_of, has_fixed_shapes, in_batches
from fpbetter.graphs import RECORDERS, Graphs
from fpbetter.threat import TINY, Threat

# The images that still stand are packed anew after so many steps. That waits for a GPU, and after
# steps in bf16 it needs a pass in fp32.
STEPS_ON_A_GPU, STEPS_IN_BF16 = 10, 3


class Slots(NamedTuple):
    """A batch under attack. Steps change it in place, so that they can be replayed."""

    x: Tensor
    goals: Tensor  # each image's label, and then its target if it has one
    point: Tensor
    worst: Tensor  # the iterate at which a wrong class had the largest lead
    lead: Tensor  # that lead, which is negative for as long as the image stands
    checksum: Tensor  # not finite if some logit or gradient was not
    size: Tensor  # of the next step, in epsilons


def _step(model: Classifier, loss: Loss, threat: Threat, slots: Slots) -> None:
    labels = slots.goals[:, 0]
    logits, gradient = logits_and_gradient(model, loss, slots.point, slots.goals.squeeze(1))
    is_right = logits.argmax(1) == labels  # which decides a tie
    lead = leads_of_rivals(logits, labels).amax(1) - TINY * is_right
    is_worse = (lead > slots.lead)[:, None, None, None]
    slots.worst.copy_(torch.where(is_worse, slots.point, slots.worst))
    slots.lead.clamp_(min=lead)
    slots.checksum.add_(logits.mean() + gradient.mean())
    slots.point.copy_(threat.project(slots.point + threat.step(gradient, slots.size), slots.x))


class Victim:
    """The model must be in eval mode. With `bf16`, attacks take their gradients in that
    precision. With `replays`, their steps become CUDA graphs on a GPU.
    """

    def __init__(
        self, model: Classifier, batch_size: int, *, bf16: bool = False, replays: bool = False
    ) -> None:
        self.model, self.batch_size, self.bf16, self.replays = model, batch_size, bf16, replays
        self._slots: dict[Hashable, Slots] = {}
        self._graphs: Graphs | None = None

    def logits(self, x: Tensor) -> Tensor:
        """In fp32."""
        return in_batches(self.model, self.batch_size, x)

    def _bf16_logits(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
            return self.model(x).float()

    def attacked(
        self,
        x: Tensor,
        labels: Tensor,
        attack: Attack,
        threat: Threat,
        targets: Tensor | None = None,
        *,
        in_fp32: bool = False,
    ) -> Tensor:
        """For each image, an iterate that the fp32 model gets wrong, or else the last one."""
        bf16 = self.bf16 and not in_fp32
        goals = labels[:, None] if targets is None else torch.stack([labels, targets], 1)
        adversarial = starting_point(x, attack, threat)
        rows, checksum = torch.arange(len(x), device=x.device), x.new_zeros(())
        interval = STEPS_ON_A_GPU if has_fixed_shapes(x) else STEPS_IN_BF16 if bf16 else 1
        for first in range(0, attack.steps, interval):
            steps, parts = range(first, min(first + interval, attack.steps)), []
            for padded, count in batches_of(rows, self.batch_size, x):
                slots = self._filled(*(t.index_select(0, padded) for t in (x, goals, adversarial)))
                for step in steps:
                    slots.size.fill_(attack.size_at(step))
                    self._run(slots, attack.loss, threat, bf16)
                parts.append([t[:count].clone() for t in (slots.point, slots.worst, slots.lead)])
                checksum += slots.checksum
            point, worst, lead = map(torch.cat, zip(*parts, strict=True))
            fallen = self._fooled_in_fp32(worst, lead, labels[rows]) if bf16 else lead >= 0
            adversarial[rows] = torch.where(fallen[:, None, None, None], worst, point)
            if not len(rows := _standing(rows, fallen, checksum)):
                break
        return adversarial

    def _filled(self, x: Tensor, goals: Tensor, point: Tensor) -> Slots:
        lead = x.new_full((len(x),), -torch.inf)
        new = Slots(x, goals, point, point.clone(), lead, x.new_zeros(()), x.new_zeros(()))
        if not (self.replays and x.device.type in RECORDERS):
            return new
        self._graphs = self._graphs or Graphs(x.device, "Attacking")
        # A graph reads and writes the very tensors that it was captured with.
        slots = self._slots.setdefault((x.shape, goals.shape), new)
        for slot, content in zip(slots, new, strict=True):
            slot.copy_(content)
        return slots

    def _run(self, slots: Slots, loss: Loss, threat: Threat, bf16: bool) -> None:
        work = partial(_step, self._bf16_logits if bf16 else self.model, loss, threat, slots)
        if self._graphs:
            kind = (slots.x.shape, slots.goals.shape, loss, threat, bf16)
            scratch = (slots.worst, slots.lead, slots.checksum)
            self._graphs.run(kind, work, lambda: [[slots.point]], scratch)
        else:
            work()

    def _fooled_in_fp32(self, worst: Tensor, lead: Tensor, labels: Tensor) -> Tensor:
        """An image that only the bf16 model gets wrong is attacked further."""
        if has_fixed_shapes(worst):  # picking out the suspects would wait for the GPU
            return self.logits(worst).argmax(1) != labels
        fooled = lead >= 0
        if len(suspects := fooled.nonzero()[:, 0]):
            fooled[suspects] = self.logits(worst[suspects]).argmax(1) != labels[suspects]
        return fooled


def _standing(rows: Tensor, fallen: Tensor, checksum: Tensor) -> Tensor:
    """The rows that have not fallen, at the cost of one wait for the device."""
    count, is_finite = torch.stack([(~fallen).sum(), checksum.isfinite().long()]).tolist()
    if not is_finite:
        raise NonFiniteError("non-finite logits or gradients")
    return rows[fallen.int().argsort(stable=True)[:count]]
