"""Where training and attacks may run in bf16."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from fpbetter.blocks import is_built_in
from fpbetter.recipe import Precision, Recipe
from fpbetter.runtime import device_of, evaluating


def has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def cpu_has_bf16() -> bool:
    return has_onednn() and torch.cpu._is_avx512_bf16_supported()


def trains_in_bf16(model: nn.Module, recipe: Recipe, image_shape: Sequence[int] = ()) -> bool:
    device = device_of(model).type
    if recipe.precision == "fp32":
        return False
    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # On a CPU, the bf16 gradients of torch's own grouped convolutions are slow, and some are wrong.
    # Compiling turns every grouped convolution into torch's own.
    own = (layer for layer in model.modules() if type(layer) is nn.Conv2d)
    is_safe = recipe.kernels != "compiled" and all(layer.groups == 1 for layer in own)
    if not (device == "cpu" and cpu_has_bf16() and is_safe):
        return False
    return not (image_shape and _has_tiny_maps(model, image_shape))


def attacks_in_bf16(model: nn.Module, precision: Precision, image_shape: Sequence[int]) -> bool:
    return is_built_in(model) and trains_in_bf16(model, Recipe(precision=precision), image_shape)


def _has_tiny_maps(model: nn.Module, image_shape: Sequence[int]) -> bool:
    """oneDNN's bf16 gradients are garbage where a padded convolution is strided or wide, and
    its input is no larger than its padding.
    """
    found = []

    def look(layer: Any, inputs: tuple[torch.Tensor]) -> None:
        found.append(min(inputs[0].shape[2:]) <= max(layer.kernel_size) // 2)

    convolutions = (layer for layer in model.modules() if type(layer) is nn.Conv2d)
    with ExitStack() as hooks:
        watched = [c for c in convolutions if max(c.stride) > 1 or max(c.kernel_size) > 3]
        for layer in watched:
            hooks.enter_context(layer.register_forward_pre_hook(look))
        if watched:
            with evaluating(model, seed=0):
                model(torch.zeros(2, *image_shape))
    return any(found)
