"""A training of a second or two on clean images, which shows what an augmentation does."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from fpbetter import Images, Recipe, Trainer
from fpbetter.batching import logits_of
from fpbetter.images import AnyImages, at_size
from fpbetter.runtime import evaluating, seeded
from moras.training.sizes import typical_of
from moras.workers.pool import Worker
from search_spaces import Blueprint, build

STEPS, BATCH, CHANNELS, SIDE, STRIDED_SIDE = 100, 64, 16, 32, 24
TRAINING_IMAGES, VALIDATION_IMAGES = 3200, 1000
BYTES = 8e8  # that its worker needs
RECIPE = Recipe("standard", optimizer="muon", schedule="trapezoid", learning_rate=0.12)
RECIPE = replace(RECIPE, steps=STEPS, batch_size=BATCH, label_smoothing=0.1, kernels="eager")


@dataclass(frozen=True)
class AugmentationTrial:
    """Gives each validation image's loss. All trials start from the same weights and batches."""

    augmentation: dict[str, Any]  # fields of a `Recipe`
    classes: int

    def __call__(self, worker: Worker) -> NDArray[np.float32]:
        train, val = worker.images("train"), worker.images("val")
        channels, *own = val[:1].to("cpu").pixels.shape[1:]
        size = [max(1, round(side * min(1, SIDE / max(own)))) for side in own]
        is_small = min(size) < STRIDED_SIDE
        recipe = replace(RECIPE, crop=not is_small, shift=2, balance=True, **self.augmentation)
        # Zoomed crops are cut from a larger copy, as they will be in the training.
        source = [min(side, round(1.5 * small)) for side, small in zip(own, size, strict=True)]
        train, val = _resized(train, source if recipe.warps else size), _resized(val, size)
        mean, std = (train.pixels.mean().item(),) * channels, (0.25,) * channels
        blueprint = Blueprint(typical_of("resnet"), self.classes, CHANNELS, mean=mean, std=std)
        with seeded(0, torch.device("cpu")):
            model = build(replace(blueprint, stem_stride=1 if is_small else 2)).to(worker.device)
        trainer = Trainer(model, train, recipe, size=size)
        while not trainer.finished:
            trainer.run_epoch()
        val = val.to(worker.device)
        with evaluating(model, seed=0):
            losses = F.cross_entropy(logits_of(model, val.pixels), val.labels, reduction="none")
        return losses.cpu().numpy()


def _resized(images: AnyImages, size: list[int]) -> Images:
    parts = (images[start : start + BATCH].to("cpu") for start in range(0, len(images), BATCH))
    return Images(torch.cat([at_size(part.floats(), size) for part in parts]), images.labels)
