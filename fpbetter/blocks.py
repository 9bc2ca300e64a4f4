"""The residual block that FP-Better can skip."""

from torch import Tensor, nn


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
