"""The dense layers that the space `resnet` and the skeleton `dense` are made of."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from search_spaces.kernels import PatchConv
from search_spaces.operations import conv_bn

Activation = Callable[[], nn.Module]

UNITS_IN_A_GROUP = 64
INITIAL_GAIN = 0.3  # a branch starts small, so that the network survives its absence


class Stem(nn.Module):
    """Divides the height and the width by `stride`, rounding up, with overlapping patches."""

    def __init__(self, c_in: int, c_out: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        conv = (
            PatchConv(c_in, c_out, stride)
            if stride > 1
            else nn.Conv2d(c_in, c_out, 3, 1, 1, bias=False)
        )
        self.layers = nn.Sequential(conv, nn.BatchNorm2d(c_out))

    def forward(self, x: Tensor) -> Tensor:
        bottom, right = (-side % self.stride for side in x.shape[2:])
        out: Tensor = self.layers(F.pad(x, (0, right, 0, bottom)) if bottom or right else x)
        return out


class HiddenLayer(nn.Module):
    """A linear layer with BatchNorm. Its weights are 1 x 1 kernels, which Muon trains.

    They are in groups of units, since Muon's work grows with the square of a matrix's rows.
    """

    def __init__(self, features: int, units: int) -> None:
        super().__init__()
        sizes = [min(UNITS_IN_A_GROUP, units - done) for done in range(0, units, UNITS_IN_A_GROUP)]
        self.groups = nn.ParameterList(nn.Conv2d(features, size, 1).weight for size in sizes)
        self.norm = nn.BatchNorm1d(units)

    def forward(self, x: Tensor) -> Tensor:
        units = torch.cat([F.linear(x, weight.flatten(1)) for weight in self.groups], 1)
        return F.hardswish(self.norm(units))


class GridHead(nn.Module):
    """A classifier on the features averaged over each square of a `grid` x `grid` grid.

    Unlike global pooling it keeps where a feature is, and unlike flattening it takes any size.
    """

    def __init__(self, width: int, classes: int, grid: int = 4, hidden_units: int = 0) -> None:
        super().__init__()
        self.grid = grid
        features = width * grid**2
        self.hidden = HiddenLayer(features, hidden_units) if hidden_units else nn.Identity()
        self.linear = nn.Linear(hidden_units or features, classes)
        self.divisor = 2 if hidden_units else grid  # so that one learning rate suits every head

    def forward(self, x: Tensor) -> Tensor:
        height, width = map(int, x.shape[2:])
        if height % self.grid or width % self.grid:  # ONNX has no pooling over uneven squares
            x = self._averages(height, x).T @ x @ self._averages(width, x)
        elif (height, width) != (self.grid, self.grid):
            x = F.avg_pool2d(x, (height // self.grid, width // self.grid))
        # In this order, neither the features nor their gradient leave the channels-last layout.
        logits: Tensor = self.linear(self.hidden(x.permute(0, 2, 3, 1).flatten(1)))
        return logits / self.divisor

    def _averages(self, side: int, like: Tensor) -> Tensor:
        """The side x grid matrix that does what adaptive average pooling does along one side."""
        pixels = torch.arange(side, device=like.device)[:, None] * self.grid
        starts = torch.arange(self.grid, device=like.device) * side
        overlaps = ((pixels + self.grid > starts) & (pixels < starts + side)).to(like.dtype)
        return overlaps / overlaps.sum(0)


def branch_end(c_in: int, c_out: int, kernel: int) -> nn.Sequential:
    """A residual branch's last convolution and BatchNorm, whose scale starts small."""
    layers = conv_bn(c_in, c_out, kernel)
    nn.init.constant_(layers.get_parameter("1.weight"), INITIAL_GAIN)
    return layers


def basic_branch(width: int, activation: Activation) -> nn.Module:
    return nn.Sequential(*conv_bn(width, width, 3), activation(), *branch_end(width, width, 3))


def light_branch(width: int, activation: Activation) -> nn.Module:
    """Its second convolution is 1 x 1, which nearly halves the arithmetic."""
    return nn.Sequential(*conv_bn(width, width, 3), activation(), *branch_end(width, width, 1))


class GatedBranch(nn.Module):
    """A gated linear unit (Dauphin et al., 2017), with a 3 x 3 convolution as its gate."""

    def __init__(self, width: int, activation: Activation) -> None:
        super().__init__()
        self.gate = nn.Sequential(*conv_bn(width, width, 3), activation())
        self.value = conv_bn(width, width)
        self.project = branch_end(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.project(self.gate(x) * self.value(x))
        return out


class PlainBlock(nn.Module):
    """A residual block that is never skipped."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = light_branch(width, nn.Hardswish)

    def forward(self, x: Tensor) -> Tensor:
        return F.hardswish(x + self.branch(x))
