"""Labelled images held as one uint8 tensor or read as needed, and augmented a batch at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, cycle, pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

OVERHANG = 0.1  # how far a crop may reach past the edge, as a share of half the side
MIN_BALANCED = 10  # a smaller class is drawn less, or its few images would be learnt by heart


@dataclass(frozen=True)
class Images:
    """`pixels` is N x C x H x W, as uint8 or as floats in [0, 1]; `labels` is N integers."""

    pixels: Tensor
    labels: Tensor

    def __post_init__(self) -> None:
        if self.pixels.ndim != 4 or self.labels.shape != self.pixels.shape[:1]:
            raise ValueError(
                "expected N x C x H x W pixels and N labels, "
                f"not {tuple(self.pixels.shape)} and {tuple(self.labels.shape)}"
            )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | Tensor) -> "Images":
        return Images(self.pixels[rows], self.labels[rows])

    def to(self, device: torch.device | str) -> "Images":
        return Images(self.pixels.to(device), self.labels.to(device, torch.int64))

    def check_range(self) -> None:
        """Attacks clip to [0, 1], so normalised images would give plausible but wrong figures."""
        if len(self) == 0:
            raise ValueError("there are no images")
        if (
            self.pixels.dtype != torch.uint8
            and not 0 <= self.pixels.min() <= self.pixels.max() <= 1
        ):
            raise ValueError(
                "pixels must be uint8, or floats in [0, 1]; normalise inside the model"
            )

    def floats(self) -> Tensor:
        return (
            self.pixels.float().div_(255)
            if self.pixels.dtype == torch.uint8
            else self.pixels.float()
        )


@dataclass(frozen=True)
class Stream:
    """Images that are read a batch at a time: `read` turns some `rows` into their pixels."""

    read: Callable[[Tensor], Tensor]
    rows: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | Tensor) -> "Stream":
        return Stream(self.read, self.rows[rows], self.labels[rows])

    def to(self, device: torch.device | str) -> Images:
        return Images(self.read(self.rows), self.labels).to(device)

    def check_range(self) -> None:
        self[:64].to("cpu").check_range()


AnyImages = Images | Stream


def held_on(images: AnyImages, device: torch.device) -> AnyImages:
    return images if isinstance(images, Stream) else images.to(device)


def batch_count(images: int, batch_size: int) -> int:
    # BatchNorm cannot train on a single image.
    return max(1, min(math.ceil(images / batch_size), images // 2))


def epoch_batches(
    images: AnyImages, batch_size: int, *, balance: bool = False, one_size: bool = False
) -> Sequence[Tensor]:
    """The rows of each batch of a shuffled epoch. With `balance`, each class is as likely.

    Batches are even, since a small last one would skew BatchNorm. With `one_size`, those that are
    one image short get one of the first batch's.
    """
    if balance:
        counts = images.labels.bincount().clamp_(min=MIN_BALANCED)
        order = torch.multinomial(1 / counts[images.labels], len(images), replacement=True)
    else:
        order = torch.randperm(len(images), device=images.labels.device)
    batches = order.tensor_split(batch_count(len(images), batch_size))
    if not one_size:
        return batches
    first = batches[0]
    spare = cycle(first.split(1))
    return [rows if len(rows) == len(first) else torch.cat([rows, next(spare)]) for rows in batches]


def augment(x: Tensor, *, crop: bool, flip: bool, shift: int | None = None) -> Tensor:
    """Shifts each image by up to `shift` pixels or an eighth of its side, and mirrors half."""
    count, _, height, width = x.shape
    margin = (shift or min(height, width) // 8) if crop else 0
    top, left = torch.randint(2 * margin + 1, (2, count), device=x.device)
    if margin:  # whole windows are quicker to move than single pixels
        windows = F.pad(x, (margin,) * 4).unfold(2, height, 1).unfold(3, width, 1)
        x = windows[torch.arange(count, device=x.device), :, top, left]
    if not flip:
        return x
    return torch.where(torch.rand(count, 1, 1, 1, device=x.device) < 0.5, x.flip(3), x)


def warp(x: Tensor, size: Sequence[int], *, zoom: float, turn: float, flip: bool) -> Tensor:
    """A zoomed and turned crop of each image, at the `size`. `turn` is in degrees."""
    count = len(x)
    scale, angle, right, down, side = torch.rand(5, count, device=x.device)
    scale, angle = zoom + (1 - zoom) * scale, (2 * angle - 1) * math.radians(turn)
    right, down = ((2 * share - 1) * (1 + OVERHANG - scale) for share in (right, down))
    side = torch.where(side < 0.5, -1, 1) if flip else torch.ones_like(side)
    cos, sin, aspect = scale * angle.cos(), scale * angle.sin(), size[0] / size[1]
    rows = [cos * side, -sin * aspect, right, sin * side / aspect, cos, down]
    shape = [count, x.shape[1], *size]
    grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), shape, align_corners=False)
    return F.grid_sample(x, grid, padding_mode="reflection", align_corners=False).clamp_(0, 1)


def recolour(x: Tensor, jitter: float) -> Tensor:
    """Scales each image's brightness, contrast and saturation by up to `jitter`."""
    brightness, contrast, saturation = 1 + jitter * (
        2 * torch.rand(3, len(x), 1, 1, 1, device=x.device) - 1
    )
    x = x.mean((1, 2, 3), keepdim=True).lerp(x, contrast)
    return x.mean(1, keepdim=True).lerp(x, saturation).mul_(brightness).clamp_(0, 1)


def at_size(x: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(x.shape[2:]) == tuple(size):
        return x
    return F.interpolate(x, tuple(size), mode="bilinear", antialias=True).clamp_(0, 1)


def loaded(images: AnyImages, batches: Sequence[Tensor], device: torch.device) -> Iterator[Images]:
    """Each batch on the device. A stream's next one is read while this one is in use."""
    if not isinstance(images, Stream):
        yield from (images[rows].to(device) for rows in batches)
        return
    with ThreadPoolExecutor(1) as reader:
        reads = (reader.submit(images[rows].to, "cpu") for rows in batches)
        for current, _following in pairwise(chain(reads, [None])):
            assert current
            yield current.result().to(device)
