"""Equivalent forms of the layers that torch runs slowly on a CPU in channels-last layout."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def _will_backpropagate(x: Tensor) -> bool:
    # A traced or exported graph gets torch's own operations.
    return x.requires_grad and not torch.jit.is_tracing() and not torch.compiler.is_exporting()


def every_other_pixel(x: Tensor, offset: int = 0) -> Tensor:
    # Sliced as N x H x W x C, or the gradient would come back channels-first.
    return x.permute(0, 2, 3, 1)[:, offset::2, offset::2].contiguous().permute(0, 3, 1, 2)


class _Concatenate(torch.autograd.Function):
    """`torch.cat` hands back strided gradients, on which BatchNorm is several times slower."""

    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        ctx.widths = [part.shape[1] for part in parts]
        return torch.cat(parts, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        parts = gradient.split(ctx.widths, 1)
        return tuple(part.contiguous(memory_format=torch.channels_last) for part in parts)


def join_channels(parts: list[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return _Concatenate.apply(*parts) if _will_backpropagate(parts[0]) else torch.cat(parts, 1)


class _DilatedDepthwise(torch.autograd.Function):
    """oneDNN has a fast kernel only for the forward pass, so both gradients are posed as one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _dilated(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        x_gradient = _dilated(gradient, weight.flip(2, 3))
        if x is None:
            return x_gradient, None
        # Each channel of each image is correlated with its own output gradient.
        count, channels, height, width = x.shape
        planes = x.permute(2, 3, 0, 1).reshape(1, height, width, -1).permute(0, 3, 1, 2)
        filters = gradient.reshape(-1, 1, height, width)
        each = F.conv2d(planes, filters, None, 2, weight.shape[2] - 1, groups=count * channels)
        return x_gradient, each.reshape(count, *weight.shape).sum(0)


def _dilated(x: Tensor, weight: Tensor) -> Tensor:
    return F.conv2d(x, weight, None, 1, weight.shape[2] - 1, dilation=2, groups=len(weight))


class DilatedDepthwiseConv(nn.Conv2d):
    """A depthwise convolution with dilation 2 and stride 1 or 2."""

    def __init__(self, channels: int, kernel: int, stride: int) -> None:
        super().__init__(channels, channels, kernel, stride, kernel - 1, 2, channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if x.device.type != "cpu" or not _will_backpropagate(x) or torch.is_autocast_enabled("cpu"):
            return super().forward(x)
        if self.stride[0] == 2:  # it reads only the even pixels, where it is not dilated
            padding = self.kernel_size[0] // 2
            return F.conv2d(every_other_pixel(x), self.weight, None, 1, padding, 1, self.groups)
        out: Tensor = _DilatedDepthwise.apply(x, self.weight)
        return out


class AveragePool(nn.Module):
    """3 x 3 average pooling that does not count the padding, as a depthwise convolution.

    GPUs need this form too: in torch releases from before July 2026, padded channels-last pooling
    gives wrong gradients on CUDA, which would weaken every attack.
    """

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        channels = x.shape[1]
        ones = x.new_ones(channels, 1, 3, 3)
        sums = F.conv2d(x, ones, None, self.stride, 1, groups=channels)
        plane = torch.ones_like(x[:1])
        return sums.div_(F.conv2d(plane, ones, None, self.stride, 1, groups=channels))
