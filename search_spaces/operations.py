"""The eight operations of DARTS, less their leading ReLU, which a cell's edges share."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from search_spaces.kernels import AveragePool, DepthwiseConv, join_channels, pixel_grids


def conv_bn(c_in: int, c_out: int, kernel: int = 1, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(c_in, c_out, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(c_out))


class FactorizedReduce(nn.Module):
    """Halves height and width, rounding up, with a 1 x 1 convolution on each of two pixel grids."""

    def __init__(self, c_in: int, c_out: int) -> None:
        super().__init__()
        self.even = nn.Conv2d(c_in, c_out // 2, 1, bias=False)
        self.odd = nn.Conv2d(c_in, c_out - c_out // 2, 1, bias=False)
        self.norm = nn.BatchNorm2d(c_out)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        if height % 2 or width % 2:
            x = F.pad(x, (0, width % 2, 0, height % 2))
        even, odd = pixel_grids(x, 2)
        out: Tensor = self.norm(join_channels([self.even(even), self.odd(odd)]))
        return out


def _separable(kernel: int, channels: int, stride: int) -> nn.Module:
    return nn.Sequential(
        DepthwiseConv(channels, kernel, stride),
        *conv_bn(channels, channels),
        nn.ReLU(inplace=True),
        DepthwiseConv(channels, kernel, 1),
        *conv_bn(channels, channels),
    )


def _dilated(kernel: int, channels: int, stride: int) -> nn.Module:
    depthwise = DepthwiseConv(channels, kernel, stride, dilation=2)
    return nn.Sequential(depthwise, *conv_bn(channels, channels))


def _identity(channels: int, stride: int) -> nn.Module:
    return nn.Identity() if stride == 1 else FactorizedReduce(channels, channels)


# Each takes the number of channels and the stride.
BUILDERS: dict[str, Callable[[int, int], nn.Module]] = {
    "max_pool_3x3": lambda _, stride: nn.MaxPool2d(3, stride, 1),
    "avg_pool_3x3": lambda _, stride: AveragePool(stride),
    "identity": _identity,
    "sep_conv_3x3": partial(_separable, 3),
    "sep_conv_5x5": partial(_separable, 5),
    "dil_conv_3x3": partial(_dilated, 3),
    "dil_conv_5x5": partial(_dilated, 5),
    "sep_conv_7x7": partial(_separable, 7),
}


def follows_relu(operation: nn.Module) -> bool:
    return not isinstance(operation, nn.MaxPool2d | AveragePool | nn.Identity)
