"""A trained network with its BatchNorm folded into the convolutions, which makes scoring faster."""

from itertools import pairwise

from torch import nn
from torch.nn.utils import fuse_conv_bn_eval


def folded(model: nn.Module) -> nn.Module:
    """Changes `model`, which then computes the same in eval mode but can no longer be trained."""
    for layers in list(model.eval().modules()):
        if type(layers) is not nn.Sequential:
            continue
        for place, (conv, norm) in enumerate(pairwise(list(layers))):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                layers[place], layers[place + 1] = fuse_conv_bn_eval(conv, norm), nn.Identity()
    return model
