"""What a training is of: a network with its recipe."""

from dataclasses import dataclass, fields, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fpbetter import Recipe, Trainer
from fpbetter.batching import scoring_batch_size
from fpbetter.runtime import derive_seed, in_eval_mode, seeded
from moras.data import Labelled
from moras.data.extra import ExtraImages
from moras.settings.declarations import (
    Training,
    TrainingSettings,
)
from moras.workers.pool import Worker
from search_spaces import Architecture, Blueprint, build
from search_spaces.external import at_size, pretrained, timm_config
from search_spaces.memory import rough_bytes
from search_spaces.references import is_residual

LARGER = "larger"  # the shared array with larger copies of the training images, for crops
EVERY_ROW = slice(None)


class Buildable(Protocol):
    def new_model(self, device: str) -> nn.Module: ...


@dataclass(frozen=True)
class TrainSpec:
    """A network, and how to train it."""

    blueprint: Blueprint
    recipe: Recipe
    image_shape: tuple[int, ...]
    seed: int  # the run's
    teacher: Buildable | None = None
    extra: ExtraImages | None = None

    @classmethod
    def of(
        cls, architecture: Architecture, settings: TrainingSettings, images: Labelled, classes: int
    ) -> "TrainSpec":
        values, architecture = settings.model_dump(), at_size(architecture, images.image_shape[1:])
        mean, std = images.channel_statistics()
        if architecture.is_external:  # a user's own network normalises by itself, if at all
            config = {"mean": [0.0] * len(mean), "std": [1.0] * len(std)} | timm_config(
                architecture
            )
            mean, std = tuple(config["mean"]), tuple(config["std"])
        sizes = _fields_of(Blueprint, values | {"classes": classes, "mean": mean, "std": std})
        blueprint = Blueprint(architecture, **sizes)
        return cls(
            blueprint, recipe_of(settings), images.image_shape, settings.seed
        ).for_architecture(architecture)

    def for_architecture(self, architecture: Architecture, repeat: int = 0) -> "TrainSpec":
        seed = derive_seed(self.seed, str(architecture))
        recipe = replace(self.recipe, seed=derive_seed(seed, repeat) if repeat else seed)
        return replace(
            self, blueprint=replace(self.blueprint, architecture=architecture), recipe=recipe
        )

    def resized(self, **sizes: Any) -> "TrainSpec":
        return replace(self, blueprint=replace(self.blueprint, **sizes))

    def with_recipe(self, **changes: Any) -> "TrainSpec":
        return replace(self, recipe=replace(self.recipe, **changes))

    @property
    def bytes_needed(self) -> float:
        return rough_bytes(
            self.blueprint,
            self.image_shape,
            max(self.recipe.batch_size, scoring_batch_size("cpu", self.image_shape)),
        )

    def new_model(self, device: str) -> nn.Module:
        with seeded(self.recipe.seed, torch.device("cpu")):
            model: Any = build(self.blueprint)
            if (architecture := self.blueprint.architecture).config:
                weights = pretrained(architecture, self.blueprint.classes).state_dict()
                model[1].network.load_state_dict(weights)
            if any(map(nn.parameter.is_lazy, model.parameters())):
                with in_eval_mode(model), torch.no_grad():
                    model(torch.zeros(2, *self.image_shape))
        placed: nn.Module = model.to(device)
        return placed

    def trainer(
        self,
        model: nn.Module,
        worker: Worker,
        *,
        validated: bool = False,
        rows: Tensor | slice = EVERY_ROW,
    ) -> Trainer:
        has_larger = self.recipe.warps and f"{LARGER}/labels" in worker.arrays
        return Trainer(
            model,
            worker.images(LARGER if has_larger else "train")[rows],
            self.recipe,
            (worker.images("val") or None) if validated else None,
            size=self.image_shape[1:],
            teacher=self.teacher.new_model(worker.device) if self.teacher else None,
            extra=self.extra,
            distributed=worker.distributed,
        )


def recipe_of(settings: Training) -> Recipe:
    return Recipe(**_fields_of(Recipe, settings.model_dump()))


def _fields_of(kind: Any, values: dict[str, Any]) -> dict[str, Any]:
    return {field.name: values[field.name] for field in fields(kind) if field.name in values}


def lacks_branches(architecture: Architecture | None) -> bool:
    """Whether it is a reference network in which FP-Better has nothing to skip."""
    is_reference = architecture and not (architecture.genes or architecture.is_external)
    return bool(is_reference and not is_residual(str(architecture)))


def method_for(architecture: Architecture | None, method: str) -> str:
    """Where FP-Better has nothing to skip, FGSM-RS with its own defaults takes its place."""
    return (
        "fgsm-rs" if lacks_branches(architecture) and Recipe(method).samples_subnetworks else method
    )
