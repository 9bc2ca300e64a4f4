"""Equivalent forms of the layers that torch runs slowly on a CPU in channels-last layout."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight


def _will_backpropagate(x: Tensor) -> bool:
    """A traced, compiled or transformed graph gets torch's own operations."""
    return (
        x.requires_grad
        and not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and not torch._C._are_functorch_transforms_active()
    )


def _uses_onednn(x: Tensor) -> bool:
    """Without it, as on a Mac, these forms are slower than torch's own."""
    onednn = torch.backends.mkldnn
    return x.device.type == "cpu" and onednn.is_available() and bool(onednn.enabled)


def _as_autocast(x: Tensor) -> Tensor:
    """A function's own backward pass runs outside autocast, so its inputs are cast beforehand."""
    return x.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else x


def _grid(x: Tensor, offset: int) -> Tensor:
    return x[:, :, offset::2, offset::2]


def _spread(grids: tuple[Tensor, ...], shape: torch.Size) -> Tensor:
    """Puts `pixel_grids` back in place, with zeros between them."""
    count, channels, height, width = shape
    whole = grids[0].new_zeros(count, height, width, channels).permute(0, 3, 1, 2)
    for offset, grid in enumerate(grids):
        _grid(whole, offset).copy_(grid)
    return whole


class _PixelGrids(torch.autograd.Function):
    """The gradient of slices would be several channels-first tensors of zeros, and their sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, count: int) -> tuple[Tensor, ...]:
        ctx.shape = x.shape
        return tuple(_grid(x, i).clone(memory_format=torch.channels_last) for i in range(count))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _spread(gradients, ctx.shape), None


def pixel_grids(x: Tensor, count: int) -> tuple[Tensor, ...]:
    """The even pixels and, if `count` is 2, the odd ones."""
    if not _will_backpropagate(x):
        return tuple(_grid(x, offset) for offset in range(count))
    grids: tuple[Tensor, ...] = _PixelGrids.apply(x, count)
    return grids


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


def _padding(weight: Tensor, dilation: int) -> int:
    return dilation * (weight.shape[2] // 2)


def _convolve(x: Tensor, weight: Tensor, stride: int, dilation: int) -> Tensor:
    return F.conv2d(x, weight, None, stride, _padding(weight, dilation), dilation, len(weight))


class _Depthwise(torch.autograd.Function):
    """oneDNN's forward pass is always fast, so both gradients are posed as one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int, dilation: int) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.shape, ctx.stride, ctx.dilation = x.shape, stride, dilation
        return _convolve(x, weight, stride, dilation)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (x, weight), stride, dilation = ctx.saved_tensors, ctx.stride, ctx.dilation
        spread = gradient if stride == 1 else _spread((gradient,), ctx.shape)
        of_x = _convolve(spread, weight.flip(2, 3), 1, dilation)
        of_weight = None if x is None else _weight_gradient(x, weight, gradient, stride, dilation)
        return of_x, of_weight, None, None


def _weight_gradient(
    x: Tensor, weight: Tensor, gradient: Tensor, stride: int, dilation: int
) -> Tensor:
    count, channels, height, width = x.shape
    kernel, padding = weight.shape[2], _padding(weight, dilation)
    if padding == 1:  # the only size at which oneDNN's own is fast
        own: Tensor = conv2d_weight(x, weight.shape, gradient, stride, 1, 1, channels)
        return own
    # Each channel of each image is correlated with its own output gradient.
    planes = x.permute(2, 3, 0, 1).reshape(1, height, width, -1).permute(0, 3, 1, 2)
    filters = gradient.reshape(-1, 1, *gradient.shape[2:])
    each = F.conv2d(planes, filters, None, dilation, padding, stride, count * channels)
    return each[..., :kernel, :kernel].reshape(count, *weight.shape).sum(0)


def depthwise(x: Tensor, weight: Tensor, stride: int, dilation: int = 1) -> Tensor:
    """Padded so that only the stride changes the size. Stride and dilation are 1 or 2."""
    if not _will_backpropagate(x) or not _uses_onednn(x):
        return _convolve(x, weight, stride, dilation)
    if stride == dilation == 2:  # it reads only the even pixels, where it is not dilated
        (x,), stride, dilation = pixel_grids(x, 1), 1, 1
    x = _as_autocast(x)
    out: Tensor = _Depthwise.apply(x, weight.to(x.dtype), stride, dilation)
    return out


class DepthwiseConv(nn.Conv2d):
    def __init__(self, channels: int, kernel: int, stride: int, dilation: int = 1) -> None:
        padding = dilation * (kernel // 2)
        super().__init__(channels, channels, kernel, stride, padding, dilation, channels, False)

    def forward(self, x: Tensor) -> Tensor:
        return depthwise(x, self.weight, self.stride[0], self.dilation[0])


class AveragePool(nn.Module):
    """3 x 3 average pooling that does not count the padding, as a depthwise convolution.

    GPUs need this form too: in torch releases from before July 2026, padded channels-last pooling
    gives wrong gradients on CUDA, which would weaken every attack.
    """

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        if x.device.type == "cpu" and not torch.compiler.is_compiling() and not _uses_onednn(x):
            return F.avg_pool2d(x, 3, self.stride, 1, count_include_pad=False)
        ones, plane = x.new_ones(x.shape[1], 1, 3, 3), x.new_ones(1, *x.shape[2:], x.shape[1])
        counts = depthwise(plane.permute(0, 3, 1, 2), ones, self.stride)
        return depthwise(x, ones, self.stride).div_(counts)


class _InputGradientByShuffle(torch.autograd.Function):
    """oneDNN is slow at a strided gradient with few channels, so it is posed as a forward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return F.conv2d(x, weight, bias, weight.shape[2] - 2, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        (width, channels), stride = weight.shape[:2], weight.shape[2] - 2
        # Each pixel of a patch gets its gradient from a 2 x 2 kernel.
        kernels = F.pad(weight, (0, stride - 2) * 2).reshape(width, channels, 2, stride, 2, stride)
        kernels = kernels.flip(2, 4).permute(1, 3, 5, 0, 2, 4).reshape(-1, width, 2, 2)
        patches = F.conv2d(gradient, kernels, None, 1, 1).contiguous()
        count, _, rows, columns = patches.shape
        # Channels first, like the images: with three channels last, every later operation is slow.
        pixels = patches.new_empty(count, channels, rows, stride, columns, stride)
        for place, part in enumerate(patches.unflatten(1, (channels, stride, stride)).unbind(3)):
            pixels[..., place] = part.transpose(2, 3)
        of_x = pixels.view(count, channels, rows * stride, -1)[..., 1 : 1 - stride, 1 : 1 - stride]
        of_weight = None if x is None else conv2d_weight(x, weight.shape, gradient, stride, 1)
        return of_x, of_weight, gradient.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None


class PatchConv(nn.Conv2d):
    """Its patches overlap by two pixels. The images' sides must be multiples of the stride."""

    def __init__(self, c_in: int, c_out: int, stride: int) -> None:
        super().__init__(c_in, c_out, stride + 2, stride, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if not _will_backpropagate(x) or not _uses_onednn(x):
            return super().forward(x)
        x = _as_autocast(x)
        bias = None if self.bias is None else self.bias.to(x.dtype)  # a folded BatchNorm's
        out: Tensor = _InputGradientByShuffle.apply(x, self.weight.to(x.dtype), bias)
        return out
