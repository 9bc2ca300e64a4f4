"""Architectures by name or by genes, and the networks built from them."""

import re
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from fpbetter.blocks import mark_built_in
from fpbetter.plugins import find_plugin, is_plugin
from search_spaces.blueprint import DEFAULT_SPACE, Architecture, Blueprint
from search_spaces.darts import DARTS_CELLS, Darts
from search_spaces.external import External, external_network, is_timm, timm_architecture
from search_spaces.nb201 import Nb201
from search_spaces.references import ALIASES, REFERENCE_NETWORKS
from search_spaces.resnet import ResNet
from search_spaces.space import Space

SPACES: dict[str, Space] = {DEFAULT_SPACE: Darts(), "nb201": Nb201(), "resnet": ResNet()}
PUBLISHED_CELLS = {
    "DARTS": DARTS_CELLS,
    "PDARTS": "2,0,5,1,2,0,3,1,3,1,3,3,3,0,6,4,1,0,4,1,3,0,6,2,0,0,5,1,5,1,6,3",
    "AdvRush": "3,1,3,0,4,0,3,1,3,1,3,0,2,0,3,1,3,0,3,1,2,0,5,2,2,0,1,1,2,0,2,2",
    "RACL": "3,0,3,1,4,0,2,1,3,0,2,3,3,3,2,4,3,0,4,1,1,0,5,1,3,0,4,1,3,2,5,3",
}


def find_space(name: str) -> Space:
    """A built-in space, or a user's as `module:Class`."""
    if name in SPACES:
        return SPACES[name]
    if not is_plugin(name):
        raise ValueError(f"unknown space {name!r}; give {', '.join(SPACES)} or module:Class")
    return _checked_space(name, find_plugin(name))


@cache
def _checked_space(name: str, kind: object) -> Space:
    try:
        if not (isinstance(kind, type) and issubclass(kind, Space)):
            raise TypeError("it is not a subclass of search_spaces.Space")
        space = kind()
        _check_contract(space)
    except Exception as error:  # a user's module can raise anything
        raise ValueError(f"cannot use the space {name}: {type(error).__name__}: {error}") from None
    return space


def _check_contract(space: Space) -> None:
    if not space.choices or not all(isinstance(n, int) and n > 0 for n in space.choices):
        raise TypeError("its choices must be positive integers, one for each gene")
    rng = np.random.default_rng(0)
    genomes = [*space.smallest(), *(space.canonical(space.random(rng)) for _ in range(50))]
    for genes in genomes:
        if type(genes) is not tuple or {type(gene) for gene in genes} != {int}:
            raise TypeError(f"canonical and smallest must give tuples of plain ints, not {genes!r}")
        space.validate(genes)
    if space.default is not None:
        space.validate(space.default)
    features = [np.array(space.features(genes), float) for genes in genomes]
    if {row.shape for row in features} != {(features[0].size or 1,)} or not np.isfinite(
        features
    ).all():
        raise TypeError("features must give the same count of finite numbers for every genome")


def is_genes(text: str) -> bool:
    return "," in text or bool(re.fullmatch(r"[\d\s.]+", text))


def find_architecture(text: str, space: str = DEFAULT_SPACE) -> Architecture:
    """A published cell or reference network, in any letter case, or genes of `space`.

    It may also be `timm:NAME`, which is downloaded, or `module:function`.
    """
    if is_timm(text):
        return timm_architecture(text)
    if is_plugin(text) or ".py:" in text:
        find_plugin(text)
        return Architecture(name=text)
    if is_genes(text):
        found = find_space(space)
        genes = found.parse(text)
        genes = found.canonical(genes) if found.canonical_is_identical else genes
        return Architecture(genes, space=space)
    parse = SPACES[DEFAULT_SPACE].parse
    named = {name: Architecture(parse(cell), "all", name) for name, cell in PUBLISHED_CELLS.items()}
    named |= {name: Architecture(name=name) for name in REFERENCE_NETWORKS}
    for name, architecture in (
        named | {alias: named[name] for alias, name in ALIASES.items()}
    ).items():
        if _plain_spelling(name) == _plain_spelling(text):
            return architecture
    raise ValueError(
        f"unknown architecture {text!r}; give a finalist's name, comma-separated genes, "
        f"timm:NAME, module:function, or one of {', '.join(named)}"
    )


def has_one_size(text: str) -> bool:
    """Whether it names a reference network or an outside one, which no setting resizes."""
    names = map(_plain_spelling, (*REFERENCE_NETWORKS, *ALIASES))
    return ":" in text or _plain_spelling(text) in names


def _plain_spelling(name: str) -> str:
    return re.sub(r"[-_ ]|\.0$", "", name).lower()


class Normalize(nn.Module):
    offset: Tensor
    scale: Tensor

    def __init__(
        self,
        mean: tuple[float, ...],
        std: tuple[float, ...],
        grey: bool = False,
        casts: bool = False,
    ) -> None:
        """With `grey`, it also takes one channel, and repeats it. If a convolution follows, it
        `casts` as autocast would, which saves a pass over the pixels.
        """
        super().__init__()
        self.channels, self.casts = {len(mean), 1} if grey else {len(mean)}, casts
        means, deviations = (torch.tensor(values).view(-1, 1, 1) for values in (mean, std))
        self.register_buffer("offset", -means / deviations, persistent=False)
        self.register_buffer("scale", 1 / deviations, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_tracing() and x.shape[1] not in self.channels:  # one would broadcast
            raise ValueError(f"expected N x {len(self.scale)} x H x W images, not {tuple(x.shape)}")
        x = (x * self.scale).add_(self.offset)
        if self.casts and x.is_cpu and torch.is_autocast_enabled("cpu"):
            return x.to(torch.get_autocast_dtype("cpu"), memory_format=torch.channels_last)
        return x.to(memory_format=torch.channels_last)


def build(blueprint: Blueprint) -> nn.Module:
    """A channels-last network from N x C x H x W floats in [0, 1], of any size, to logits."""
    architecture = blueprint.architecture
    body: nn.Module
    if architecture.is_external:
        body = external_network(blueprint)
    elif architecture.genes is None:
        body = REFERENCE_NETWORKS[str(architecture)](blueprint)
    else:
        space = find_space(architecture.space)
        body = space.network(space.validate(architecture.genes), blueprint)
    is_built_in = not architecture.is_external and architecture.space in SPACES
    network = nn.Sequential(
        Normalize(blueprint.mean, blueprint.std, bool(architecture.config), is_built_in), body
    )
    if is_built_in:
        mark_built_in(network)
    if isinstance(body, External) and not body.takes_channels_last:
        return network
    return network.to(memory_format=torch.channels_last)
