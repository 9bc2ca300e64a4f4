"""The residual wrapper that lets FP-Better skip a cell of any space."""

import torch
from torch import Tensor, nn

from fpbetter.blocks import SkippableBlock
from search_spaces.blueprint import Skeleton
from search_spaces.layers import INITIAL_GAIN, PlainBlock
from search_spaces.operations import conv_bn


class Gained(nn.Module):
    """Scales a cell by a learned factor per channel, so the network survives its absence."""

    def __init__(self, cell: nn.Module, width: int) -> None:
        super().__init__()
        self.cell = cell
        self.gain = nn.Parameter(torch.full((width, 1, 1), INITIAL_GAIN))

    def forward(self, x: Tensor, *own_inputs: Tensor) -> Tensor:
        out: Tensor = self.cell(*own_inputs or (x,))
        return out * self.gain.to(out.dtype)


class DenseUnit(nn.Module):
    """A skippable cell, and the plain residual block that follows it."""

    def __init__(self, cell: SkippableBlock, width: int) -> None:
        super().__init__()
        self.cell, self.block = cell, PlainBlock(width)

    def forward(self, x: Tensor, *own_inputs: Tensor) -> Tensor:
        out: Tensor = self.block(self.cell(x, *own_inputs))
        return out


def wrap_cell(
    cell: nn.Module, skeleton: Skeleton, width_in: int, width_out: int, *, reduces: bool = False
) -> nn.Module:
    """`shortcut(x) + gain * cell(x)` on the residual skeleton, and the bare cell on the plain one.

    The dense skeleton adds a plain residual block after that sum. A cell that `reduces` halves the
    height and the width, rounding up.
    """
    if skeleton == "plain":
        return cell
    shortcut = _shortcut(skeleton, width_in, width_out, reduces=reduces)
    block = SkippableBlock(Gained(cell, width_out), shortcut)
    return DenseUnit(block, width_out) if skeleton == "dense" else block


def _shortcut(skeleton: Skeleton, width_in: int, width_out: int, *, reduces: bool) -> nn.Module:
    if not reduces and width_in == width_out:
        return nn.Identity()
    if reduces and skeleton == "dense":
        return conv_bn(width_in, width_out, 3, 2)
    pool = nn.AvgPool2d(2, ceil_mode=True) if reduces else nn.Identity()
    return nn.Sequential(pool, *conv_bn(width_in, width_out))


class GlobalPool(nn.Module):
    """Unlike mean(), this hands back a channels-last gradient."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.avg_pool2d(x, x.shape[2:]).flatten(1)
