"""The limits on a network's size, and the sizes at which a network meets them."""

from bisect import bisect_left
from dataclasses import replace

import torch

from moras.errors import InputError
from moras.settings.declarations import Training
from moras.training.spec import TrainSpec
from search_spaces import Blueprint, build
from search_spaces.sizes import count_flops, count_parameters

MIN_CHANNELS = 2


def size_limits(settings: Training) -> dict[str, int]:
    given = {"parameters": settings.max_parameters, "flops": settings.max_flops}
    return {name: limit for name, limit in given.items() if limit}


def measured(blueprint: Blueprint, image_shape: tuple[int, ...], *, flops: bool) -> dict[str, int]:
    with torch.random.fork_rng(devices=[]):
        model = build(blueprint)
    counted = count_flops(model, image_shape) if flops else 0
    return {"parameters": count_parameters(model), "flops": counted}


def excess(sizes: dict[str, int], limits: dict[str, int]) -> str | None:
    for name, limit in limits.items():
        if sizes[name] > limit:
            return f"has {sizes[name]:,} {name} at these sizes, over --max-{name} {limit:,}"
    return None


def excess_of(spec: TrainSpec, limits: dict[str, int]) -> str | None:
    return excess(measured(spec.blueprint, spec.image_shape, flops="flops" in limits), limits)


def narrowed(spec: TrainSpec, settings: Training) -> TrainSpec:
    """With as many of its cells, and then of its channels, as the limits allow."""
    limits, own = size_limits(settings), spec.blueprint
    if not limits or not (problem := excess_of(spec, limits)):
        return spec

    def resized(channels: int, cells: int) -> TrainSpec:
        return replace(spec, blueprint=replace(own, channels=channels, cells=cells))

    widths = range(own.channels, MIN_CHANNELS - 1, -1)
    for cells in range(own.cells, 0, -1) if own.architecture.genes else ():
        place = bisect_left(widths, True, key=lambda w: not excess_of(resized(w, cells), limits))
        if place < len(widths):
            return resized(widths[place], cells)
    raise InputError(f"{own.architecture} {problem}, and cannot be made small enough")
