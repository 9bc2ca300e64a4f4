"""Finds image classifiers that stay accurate under adversarial attack."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import nn

__all__ = ["load"]


def load(folder: str | Path, checkpoint: Literal["best", "last"] = "best") -> "nn.Module":
    """A stored model, in eval mode on the CPU: N x C x H x W floats in [0, 1] to logits."""
    from moras.storage.model import StoredModel  # imported late, so that --help needs no torch

    return StoredModel.open(Path(folder), checkpoint).module()
