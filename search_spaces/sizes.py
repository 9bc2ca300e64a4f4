"""How large a network is."""

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode


def count_parameters(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def count_activations(model: nn.Module, image_shape: tuple[int, ...]) -> int:
    """What its convolutions put out for one image. It hooks the model, so pass a spare one."""
    sizes: list[int] = []
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_hook(lambda _module, _inputs, out: sizes.append(out.numel()))
    with torch.no_grad():
        model.eval()(torch.zeros(1, *image_shape))
    return sum(sizes)


def count_flops(model: nn.Module, image_shape: tuple[int, ...]) -> int:
    """For one image, at two for each multiply-add. Leaves the model in eval mode."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model.eval()(torch.zeros(1, *image_shape))
    return int(counter.get_total_flops())
