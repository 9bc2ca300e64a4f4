"""A network with its recipe, and the memory that training it takes."""

from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any

import torch
from torch import nn

from fpbetter import Recipe
from fpbetter.runtime import derive_seed, seeded
from fpbetter.scoring import CPU_BATCH
from moras.data import Labelled
from moras.settings import RetrainSettings, SearchSettings, TuneSettings
from search_spaces import Architecture, Blueprint, build
from search_spaces.sizes import count_activations, count_parameters

WORKER_BASE_BYTES = 5e8
# Peak bytes for each pixel of a batch, after the stem, times channels times cells.
CELL_BYTES = 150
ACTIVATION_BYTES, WEIGHT_BYTES = 16, 48  # with gradients, momentum and a checkpoint's copies


@dataclass(frozen=True)
class Job:
    """A network, and how to train it."""

    blueprint: Blueprint
    recipe: Recipe
    seed: int  # the run's

    @classmethod
    def of(
        cls,
        architecture: Architecture,
        settings: SearchSettings | RetrainSettings | TuneSettings,
        images: Labelled,
        classes: int,
    ) -> "Job":
        values = settings.model_dump()
        mean, std = images.channel_statistics()
        sizes = _fields_of(Blueprint, values)
        blueprint = Blueprint(architecture, classes, mean=mean, std=std, **sizes)
        recipe = Recipe(**_fields_of(Recipe, values))
        return cls(blueprint, recipe, settings.seed).for_architecture(architecture)

    def for_architecture(self, architecture: Architecture, repeat: int = 0) -> "Job":
        seed = derive_seed(self.seed, str(architecture))
        recipe = replace(self.recipe, seed=derive_seed(seed, repeat) if repeat else seed)
        return Job(replace(self.blueprint, architecture=architecture), recipe, self.seed)

    def new_model(self, device: str) -> nn.Module:
        with seeded(self.recipe.seed, torch.device("cpu")):
            return build(self.blueprint).to(device)


def _fields_of(kind: Any, values: dict[str, Any]) -> dict[str, Any]:
    return {field.name: values[field.name] for field in fields(kind) if field.name in values}


@cache
def rough_bytes(blueprint: Blueprint, image_shape: tuple[int, ...], batch_size: int) -> float:
    """A worker's likely memory, to decide how many fit before any has run."""
    images = max(batch_size, CPU_BATCH)
    if blueprint.architecture.genes:
        pixels = image_shape[1] * image_shape[2] / blueprint.stem_stride**2
        return (
            WORKER_BASE_BYTES + CELL_BYTES * images * pixels * blueprint.channels * blueprint.cells
        )
    with torch.device("meta"):
        return module_bytes(build(blueprint), image_shape, batch_size)


def module_bytes(spare: nn.Module, image_shape: tuple[int, ...], batch_size: int) -> float:
    activations = max(batch_size, CPU_BATCH) * count_activations(spare, image_shape)
    return (
        WORKER_BASE_BYTES + ACTIVATION_BYTES * activations + WEIGHT_BYTES * count_parameters(spare)
    )
