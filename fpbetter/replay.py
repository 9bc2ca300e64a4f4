"""A whole training step as a CUDA graph: one for each pattern of skipped blocks."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fpbetter.graphs import Graphs, Groups
from fpbetter.images import Images
from fpbetter.threat import Threat


class Varying(NamedTuple):
    """All that differs between the steps of one phase of a training, except for the batch."""

    rate: float | Tensor
    threat: Threat
    averaged_share: float | Tensor  # of the new weights, in their moving average
    kept: list[bool] | None = None  # the blocks, if they are drawn before the step


@dataclass(frozen=True)
class ThreatOnDevice(Threat):
    """Its epsilon is a tensor, so that a graph follows a ramp."""

    epsilon: Any

    def __post_init__(self) -> None:
        """The recipe has checked the range."""

    def sample(self, x: Tensor, radius: float = 1) -> Tensor:
        if self.norm == "linf":  # `uniform_` takes only plain numbers
            return x.clone().uniform_(-radius, radius).mul_(self.epsilon)
        return super().sample(x, radius)


class ReplayedSteps:
    """Puts each step's batch and numbers into the tensors that the graphs read."""

    def __init__(
        self, models: list[nn.Module], optimizer: torch.optim.Optimizer, device: torch.device
    ) -> None:
        self.models, self.optimizer, self.graphs = models, optimizer, Graphs(device, "Training")
        self._numbers = [torch.zeros((), device=device) for _ in range(3)]
        self._totals = torch.zeros(3, device=device)
        self._batch: Images | None = None
        self._phase: Hashable = None

    def run(
        self,
        learn: Callable[[Images, Varying], Tensor],
        batch: Images,
        varying: Varying,
        phase: Hashable,
    ) -> Tensor:
        """What `learn` returns. A phase never comes back, so a new one frees the old graphs."""
        if phase != self._phase:
            self._phase = phase
            self.graphs.clear()
        if self._batch is None:
            self._batch = Images(batch.pixels.clone(), batch.labels.clone())
        fixed = self._batch
        fixed.pixels.copy_(batch.pixels)
        fixed.labels.copy_(batch.labels)
        rate, epsilon, share = self._numbers
        rate.fill_(varying.rate)
        epsilon.fill_(varying.threat.epsilon)
        share.fill_(varying.averaged_share)
        on_device = Varying(rate, ThreatOnDevice(varying.threat.norm, epsilon), share, varying.kept)

        def work() -> None:
            self.optimizer.zero_grad()  # a capture that failed may have left some
            self._totals.add_(learn(fixed, on_device))

        self._totals.zero_()
        self.graphs.run(tuple(varying.kept or ()), work, self._results)
        return self._totals

    def _results(self) -> Groups:
        states = [value for state in self.optimizer.state.values() for value in state.values()]
        groups = [[self._totals], list(filter(torch.is_tensor, states))]
        for model in self.models:
            groups += [list(model.parameters()), list(model.buffers())]
        return groups
