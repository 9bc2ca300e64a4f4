"""Architectures by name or by genes, and the networks built from them."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from search_spaces.cells import CellNetwork, Concatenate, Skeleton
from search_spaces.genome import Genes, canonical, parse, validate
from search_spaces.resnet import resnet18

PUBLISHED_CELLS = {
    "DARTS": "3,0,3,1,3,0,3,1,3,1,2,0,2,0,5,2,0,0,0,1,2,2,0,1,0,0,2,2,2,2,0,1",
    "PDARTS": "2,0,5,1,2,0,3,1,3,1,3,3,3,0,6,4,1,0,4,1,3,0,6,2,0,0,5,1,5,1,6,3",
    "AdvRush": "3,1,3,0,4,0,3,1,3,1,3,0,2,0,3,1,3,0,3,1,2,0,5,2,2,0,1,1,2,0,2,2",
    "RACL": "3,0,3,1,4,0,2,1,3,0,2,3,3,3,2,4,3,0,4,1,1,0,5,1,3,0,4,1,3,2,5,3",
}
REFERENCE_NETWORKS = {"ResNet-18": resnet18}


@dataclass(frozen=True)
class Architecture:
    """Either a genome, with the rule for its cells' outputs, or a reference network."""

    genes: Genes | None = None
    concatenate: Concatenate = "loose-ends"
    name: str | None = None

    def __str__(self) -> str:
        """What `find_architecture` takes back."""
        return self.name or ",".join(map(str, self.genes or ()))


@dataclass(frozen=True)
class Blueprint:
    """All that decides a network but its weights. Reference networks have their own sizes."""

    architecture: Architecture
    classes: int = 10
    channels: int = 16
    cells: int = 5
    skeleton: Skeleton = "residual"
    stem_stride: int = 1
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)  # one for each channel of the images
    std: tuple[float, ...] = (0.25, 0.25, 0.25)


def find_architecture(text: str) -> Architecture:
    """A published cell or reference network, in any letter case, or comma-separated genes."""
    if "," in text or re.fullmatch(r"[\d\s.]+", text):
        return Architecture(canonical(parse(text)))
    named = {name: Architecture(parse(cell), "all", name) for name, cell in PUBLISHED_CELLS.items()}
    named |= {name: Architecture(name=name) for name in REFERENCE_NETWORKS}
    for name, architecture in named.items():
        if _plain_spelling(name) == _plain_spelling(text):
            return architecture
    raise ValueError(
        f"unknown architecture {text!r}; give {', '.join(named)}, "
        "a finalist's name or 32 comma-separated genes"
    )


def _plain_spelling(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()


class Normalize(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_tracing() and x.shape[1] != len(self.mean):  # one would broadcast
            raise ValueError(f"expected N x {len(self.mean)} x H x W images, not {tuple(x.shape)}")
        return ((x - self.mean) / self.std).to(memory_format=torch.channels_last)


def build(blueprint: Blueprint) -> nn.Module:
    """A channels-last network from N x C x H x W floats in [0, 1], of any size, to logits."""
    architecture, image_channels = blueprint.architecture, len(blueprint.mean)
    if architecture.genes is None:
        builder = REFERENCE_NETWORKS[str(architecture)]
        body = builder(image_channels, blueprint.classes, blueprint.stem_stride)
    else:
        body = CellNetwork(
            validate(architecture.genes),
            architecture.concatenate,
            skeleton=blueprint.skeleton,
            channels=blueprint.channels,
            cells=blueprint.cells,
            stem_stride=blueprint.stem_stride,
            image_channels=image_channels,
            classes=blueprint.classes,
        )
    network = nn.Sequential(Normalize(blueprint.mean, blueprint.std), body)
    return network.to(memory_format=torch.channels_last)
