"""The residual block that FP-Better can skip, and the mark of a network that is known well."""

from functools import partial
from typing import Any

from torch import Tensor, nn

RESNET_MODULES = ("torchvision.models.resnet", "timm.models.resnet")
RESNET_BLOCKS = ("BasicBlock", "Bottleneck")


class SkippableBlock(nn.Module):
    """`shortcut(x) + branch(x, *context)`; while inactive, the branch is not run."""

    def __init__(self, branch: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch = branch
        self.shortcut = nn.Identity() if shortcut is None else shortcut
        self.active = True

    def forward(self, x: Tensor, *context: Tensor) -> Tensor:
        out: Tensor = self.shortcut(x)
        return out + self.branch(x, *context) if self.active else out


def mark_built_in(model: nn.Module) -> None:
    """Promises that it always launches the same operations, and that bf16 suits its gradients."""
    vars(model)["is_built_in"] = True


def is_built_in(model: object) -> bool:
    return getattr(model, "is_built_in", False) is True


def residual_blocks(model: nn.Module) -> list[nn.Module]:
    """Those that FP-Better can skip: its own, and those of torchvision's and timm's ResNets."""
    return [
        block
        for block in model.modules()
        if isinstance(block, SkippableBlock)
        or (type(block).__module__ in RESNET_MODULES and type(block).__name__ in RESNET_BLOCKS)
    ]


def set_active(block: nn.Module, active: bool) -> None:
    """A library's block keeps its class and its weights' names, so it is stored as it came."""
    if isinstance(block, SkippableBlock):
        block.active = active
    elif active:
        vars(block).pop("forward", None)
    else:
        vars(block)["forward"] = partial(_shortcut_only, block)


def _shortcut_only(block: Any, x: Tensor) -> Tensor:
    return x if block.downsample is None else block.downsample(x).relu()
