"""How large a network is."""

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode


def count_parameters(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def count_flops(model: nn.Module, image_shape: tuple[int, ...]) -> int:
    """For one image, at two for each multiply-add. Leaves the model in eval mode."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model.eval()(torch.zeros(1, *image_shape))
    return int(counter.get_total_flops())
