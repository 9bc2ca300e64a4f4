"""The memory that a worker needs for a network."""

from functools import cache

import torch
from torch import nn

from search_spaces.blueprint import Blueprint
from search_spaces.catalog import build
from search_spaces.sizes import count_activations, count_parameters

WORKER_BASE_BYTES = 5e8
# Peak bytes for each pixel of a batch, after the stem, times channels times cells.
CELL_BYTES, DENSE_BYTES = 150, 30
DENSE_WEIGHTS = 150  # for each cell, times the channels squared
HEAD_FEATURES = 64  # for each channel
ACTIVATION_BYTES, WEIGHT_BYTES = 16, 48  # with gradients, momentum and a checkpoint's copies


@cache
def rough_bytes(blueprint: Blueprint, image_shape: tuple[int, ...], batch_size: int) -> float:
    """A worker's likely memory, to decide how many fit before any has run."""
    if blueprint.architecture.genes:
        pixels = image_shape[1] * image_shape[2] / blueprint.stem_stride**2
        space = blueprint.architecture.space
        if space == "resnet" or (space == "darts" and blueprint.skeleton == "dense"):
            weights = DENSE_WEIGHTS * blueprint.channels**2 * blueprint.cells
            weights += HEAD_FEATURES * blueprint.channels * blueprint.hidden_units
            activations = DENSE_BYTES * batch_size * pixels * blueprint.channels * blueprint.cells
            return WORKER_BASE_BYTES + activations + WEIGHT_BYTES * weights
        return (
            WORKER_BASE_BYTES
            + CELL_BYTES * batch_size * pixels * blueprint.channels * blueprint.cells
        )
    # A user's network may hold real tensors.
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu" if blueprint.architecture.is_external else "meta"),
    ):
        return module_bytes(build(blueprint), image_shape, batch_size)


def module_bytes(spare: nn.Module, image_shape: tuple[int, ...], batch_size: int) -> float:
    activations = batch_size * count_activations(spare, image_shape)
    return (
        WORKER_BASE_BYTES + ACTIVATION_BYTES * activations + WEIGHT_BYTES * count_parameters(spare)
    )
