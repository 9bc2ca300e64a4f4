"""A network's size: its width at equal cost, and the limits that it must meet."""

from bisect import bisect_left
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import torch

from moras.errors import InputError, one_line
from moras.settings.declarations import Training
from moras.training.spec import TrainSpec
from search_spaces import Architecture, Blueprint, build, find_space
from search_spaces.cost import WIDTHS, at_cost, step_cost
from search_spaces.latency import measure_latency
from search_spaces.sizes import count_flops, count_parameters

MIN_CHANNELS = 2
NO_LIMITS = dict.fromkeys(("max_parameters", "max_flops", "max_latency", "max_channels"))
LATENCY_MARGIN = 0.97  # so that a second measurement meets the limit too


def size_limits(settings: Training) -> dict[str, int]:
    given = {"parameters": settings.max_parameters, "flops": settings.max_flops}
    return {name: limit for name, limit in given.items() if limit}


def measured(blueprint: Blueprint, image_shape: tuple[int, ...], *, flops: bool) -> dict[str, int]:
    with torch.random.fork_rng(devices=[]):
        model = build(blueprint)
    counted = count_flops(model, image_shape) if flops else 0
    return {"parameters": count_parameters(model), "flops": counted}


def inference_cost(blueprint: Blueprint, image_shape: tuple[int, ...]) -> dict[str, float]:
    """The FLOPs and the latency for one image."""
    cost: dict[str, float] = {}
    with suppress(Exception):  # a user's network may not export
        cost["flops"] = measured(blueprint, image_shape, flops=True)["flops"]
        cost["latency"] = measure_latency(blueprint, image_shape)
    return cost


def size_cells(parameters: int | None, flops: int | None, latency: float | None) -> dict[str, str]:
    """For a row of a table."""
    return {
        "parameters": f"{parameters:,}" if parameters else "",
        "MFLOPs": f"{flops / 1e6:,.{2 if flops < 1e7 else 0}f}" if flops else "",
        "latency": f"{latency:g} ms" if latency else "",
    }


def excess(sizes: Mapping[str, int], limits: Mapping[str, int]) -> str | None:
    for name, limit in limits.items():
        if sizes[name] > limit:
            return f"has {sizes[name]:,} {name} at these sizes, over --max-{name} {limit:,}"
    return None


def excess_of(spec: TrainSpec, limits: Mapping[str, int]) -> str | None:
    return excess(measured(spec.blueprint, spec.image_shape, flops="flops" in limits), limits)


def typical_of(name: str) -> Architecture:
    space = find_space(name)
    return Architecture(space.default or space.smallest()[0], space=name)


def smallest_of(name: str) -> Architecture:
    return Architecture(find_space(name).smallest()[0], space=name)


def common_cost(spec: TrainSpec) -> float:
    """Of a step of the space's default network, at the spec's sizes."""
    default = typical_of(spec.blueprint.architecture.space)
    return step_cost(replace(spec.blueprint, architecture=default), spec.image_shape)


def sized(spec: TrainSpec, settings: Training) -> TrainSpec:
    """At equal cost, if the settings say so, and within their limits."""
    if spec.blueprint.architecture.genes:
        if settings.equal_cost:
            blueprint = at_cost(spec.blueprint, spec.image_shape, common_cost(spec))
            spec = replace(spec, blueprint=blueprint)
        if settings.max_channels and settings.max_channels < spec.blueprint.channels:
            spec = spec.resized(channels=settings.max_channels)
    limits = size_limits(settings)
    return _narrowed(spec, limits) if limits else spec


def within_latency(spec: TrainSpec, limit: float) -> TrainSpec:
    """It is timed, so the caller stores the width."""

    def problem(trial: TrainSpec) -> str | None:
        try:
            latency = measure_latency(trial.blueprint, trial.image_shape)
        except Exception as error:  # a user's network may not export
            raise InputError(f"cannot measure the latency in ONNX: {one_line(error)}") from None
        is_slow = latency > LATENCY_MARGIN * limit
        return (
            f"takes {latency:g} ms, too near or over --max-latency {limit:g}" if is_slow else None
        )

    if not (found := problem(spec)):
        return spec
    # Each is tried, since onnxruntime is much faster at some widths than at slightly smaller ones.
    for width in (*WIDTHS[::-1], MIN_CHANNELS) if spec.blueprint.architecture.genes else ():
        if width < spec.blueprint.channels and not problem(trial := spec.resized(channels=width)):
            return trial
    raise InputError(f"{spec.blueprint.architecture} {found}, and cannot be made small enough")


def _narrowed(spec: TrainSpec, limits: Mapping[str, int]) -> TrainSpec:
    """With as many of its cells, and then of its channels, as the limits allow."""
    if not (problem := excess_of(spec, limits)):
        return spec
    own = spec.blueprint
    widths = range(own.channels, MIN_CHANNELS - 1, -1)
    for cells in range(own.cells, 0, -1) if own.architecture.genes else ():
        trials = [spec.resized(channels=width, cells=cells) for width in widths]
        place = bisect_left(trials, True, key=lambda trial: not excess_of(trial, limits))
        if place < len(trials):
            return trials[place]
    raise InputError(f"{own.architecture} {problem}, and cannot be made small enough")
