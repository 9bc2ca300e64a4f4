"""A model as people write them, made into what every attack expects: fp32 images to fp32 logits."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fpbetter.attacks import log_odds
from fpbetter.batching import scoring_batch_size
from fpbetter.runtime import evaluating
from moras.data import Labelled
from search_spaces.external import logits_in

PROBED_IMAGES = 32
DRAWS_TO_SHOW_RANDOMNESS, MIN_IMAGES_TO_SHOW_A_RANGE, TINY = 4, 8, 1e-30


@dataclass(frozen=True)
class Quirks:
    dtype: torch.dtype = torch.float32  # that its input must have
    batch_size: int | None = None  # if it takes no other
    gives_probabilities: bool = False
    has_gradients: bool = True
    is_random: bool = False
    device: str | None = None  # if it holds tensors that stay there wherever it is moved


class Adapter(nn.Module):
    def __init__(self, model: nn.Module, quirks: Quirks) -> None:
        super().__init__()
        self.quirks = quirks
        if hasattr(model, "training"):
            self.model = model
        else:  # a frozen TorchScript module, which has no mode to set
            vars(self)["model"] = model

    def train(self, mode: bool = True) -> Self:
        with suppress(
            NotImplementedError, AttributeError, RuntimeError
        ):  # an exported module keeps the mode that it had then
            self.model.train(mode)
        return self

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            (x := x.view_as(x)).register_hook(_finite)
        scores = self.scores(x if self.quirks.has_gradients else x.detach())
        is_binary = scores.shape[1] == 1
        if self.quirks.gives_probabilities:  # whose gradients vanish where the model is sure
            scores = torch.cat([1 - scores, scores], 1) if is_binary else scores
            return (scores + TINY).log()
        return torch.cat([torch.zeros_like(scores), scores], 1) if is_binary else scores

    def scores(self, x: Tensor) -> Tensor:
        if not len(x):  # as Square asks once every image has fallen
            return self.scores(x.new_zeros(1, *x.shape[1:]))[:0]
        if not (size := self.quirks.batch_size):
            return self._called(x)
        padded = torch.cat([x, x[:1].expand(-len(x) % size, -1, -1, -1)])
        return torch.cat([self._called(batch) for batch in padded.split(size)])[: len(x)]

    def _called(self, x: Tensor) -> Tensor:
        # A copy, since many a model normalises its input in place.
        out: Any = self.model(
            x.to(
                self.quirks.device or x.device,
                self.quirks.dtype,
                copy=True,
                memory_format=torch.contiguous_format,
            )
        )
        return logits_in(out, x).float()


def _finite(gradient: Tensor) -> Tensor:
    """A square root has no finite gradient at a black pixel. It counts as steep as any other."""
    steepest = gradient.nan_to_num(0, 0, 0).abs().amax()
    return gradient.nan_to_num().clamp(-steepest, steepest)


def first_images(images: Labelled) -> torch.Tensor:
    count = max(
        MIN_IMAGES_TO_SHOW_A_RANGE,
        min(PROBED_IMAGES, scoring_batch_size("cpu", images.image_shape)),
    )
    return torch.tensor(np.asarray(images[:count].pixels)) / 255


def quirks_on(device: str, model: nn.Module, x: Tensor) -> Quirks:
    """On the CPU, so that this process takes none of a GPU's memory, unless the model insists."""
    try:
        return find_quirks(model, x)
    except RuntimeError as error:
        if device == "cpu" or not re.search("device|cuda|Input type", str(error)):
            raise
    return find_quirks(model.to(device), x, device)


def find_quirks(model: nn.Module, x: Tensor, device: str | None = None) -> Quirks:
    """Tries the model on some images, and raises its own error if it cannot take them."""
    quirks = Quirks(batch_size=_fixed_batch_size(model), device=device)
    with evaluating(Adapter(model, quirks), seed=0):
        try:
            scores = Adapter(model, quirks).scores(x)
        except RuntimeError:
            dtypes = [weight.dtype for weight in model.parameters() if weight.is_floating_point()]
            quirks = replace(quirks, dtype=dtypes[0] if dtypes else quirks.dtype)
            scores = Adapter(model, quirks).scores(x)
        again = (Adapter(model, quirks).scores(x) for _ in range(DRAWS_TO_SHOW_RANDOMNESS))
        tolerance = 1e-4 * float(scores.abs().max())
        is_random = any(float((other - scores).abs().max()) > tolerance for other in again)
        quirks = replace(
            quirks, gives_probabilities=_are_probabilities(scores), is_random=is_random
        )
        return replace(quirks, has_gradients=_has_gradients(Adapter(model, quirks), x[:4]))


def _fixed_batch_size(model: nn.Module) -> int | None:
    """torch.export fixes it unless it is told otherwise."""
    graphs = (part.graph for part in model.modules() if isinstance(part, torch.fx.GraphModule))
    nodes = (node for graph in graphs for node in graph.nodes)
    example = next((node.meta.get("val") for node in nodes if node.op == "placeholder"), None)
    return example.shape[0] if torch.is_tensor(example) and type(example.shape[0]) is int else None


def _are_probabilities(scores: Tensor) -> bool:
    if scores.min() < 0 or scores.max() > 1:
        return False
    if scores.shape[1] == 1:
        return len(scores) >= MIN_IMAGES_TO_SHOW_A_RANGE
    return bool(((scores.sum(1) - 1).abs() < 0.02).all())


def _has_gradients(model: Adapter, x: Tensor) -> bool:
    point = x.clone().requires_grad_()
    try:
        with torch.enable_grad():
            logits = model(point)
            (gradient,) = torch.autograd.grad(log_odds(logits, logits.argmax(1)), point)
    except RuntimeError:  # it detaches, or leaves torch altogether
        return False
    return bool(gradient.any() or model.quirks.gives_probabilities)
