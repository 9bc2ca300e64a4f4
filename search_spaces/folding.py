"""A trained network with its BatchNorm folded into the convolutions, which makes scoring faster."""

from itertools import pairwise
from typing import TypeGuard, TypeVar

from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from search_spaces.external import External
from search_spaces.kernels import PatchConv

L = TypeVar("L", bound=nn.Module)


def _is_plain(layer: nn.Module, kind: type[L]) -> TypeGuard[L]:
    return type(layer) is kind and not layer._forward_pre_hooks and not layer._forward_hooks


def folded(model: nn.Module) -> nn.Module:
    """Changes `model`, which then computes the same in eval mode but can no longer be trained."""
    if any(isinstance(part, External) for part in model.modules()):  # it may use a layer twice
        return model.eval()
    for layers in list(model.eval().modules()):
        if type(layers) is not nn.Sequential:
            continue
        for place, (conv, norm) in enumerate(pairwise(list(layers))):
            if (
                (_is_plain(conv, nn.Conv2d) or _is_plain(conv, PatchConv))
                and _is_plain(norm, nn.BatchNorm2d)
                and norm.track_running_stats
            ):
                layers[place], layers[place + 1] = fuse_conv_bn_eval(conv, norm), nn.Identity()
    return model
