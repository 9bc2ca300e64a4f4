"""From an image file to pixels at the working size."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from moras.errors import InputError

Pixels = NDArray[np.uint8]
DECODING_THREADS = 8


@dataclass(frozen=True)
class Sizing:
    """An image of another size is stretched to this one, or else cut to its central square."""

    height: int
    width: int
    central_share: float | None = None  # of the shorter side

    def apply(self, image: Image.Image) -> Image.Image:
        if image.size == (self.width, self.height):
            return image
        box = None
        if self.central_share:
            x, y, half = image.width / 2, image.height / 2, self.central_share * min(image.size) / 2
            box = (x - half, y - half, x + half, y + half)
        return image.resize((self.width, self.height), Image.Resampling.BILINEAR, box)


def decode(path: str, sizing: Sizing | None = None) -> Pixels:
    """3 x H x W."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from None
    return np.asarray(sizing.apply(image) if sizing else image).transpose(2, 0, 1)


def decode_all(paths: Sequence[str], sizing: Sizing) -> Pixels:
    if sizing.height < 128:  # small images decode faster than threads can take turns
        return np.stack([decode(path, sizing) for path in paths])
    with ThreadPoolExecutor(DECODING_THREADS) as threads:
        return np.stack(list(threads.map(lambda path: decode(path, sizing), paths)))


def resized(pixels: Pixels, sizing: Sizing) -> Pixels:
    """N x C x H x W, a channel at a time."""
    planes = pixels.reshape(-1, *pixels.shape[2:])
    scaled = np.stack([np.asarray(sizing.apply(Image.fromarray(plane))) for plane in planes])
    return scaled.reshape(*pixels.shape[:2], sizing.height, sizing.width)


@dataclass(frozen=True)
class Files:
    """Stands in for an array of pixels that stays on disk."""

    paths: NDArray[np.bytes_]
    sizing: Sizing

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.paths), 3, self.sizing.height, self.sizing.width

    def __getitem__(self, rows: Any) -> "Files":
        return Files(self.paths[rows], self.sizing)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Pixels:
        return decode_all(list(map(os.fsdecode, self.paths.tolist())), self.sizing)

    def arrays(self, name: str) -> dict[str, NDArray[Any]]:
        sizing = [self.sizing.height, self.sizing.width, self.sizing.central_share or 0]
        return {f"{name}/paths": self.paths, f"{name}/sizing": np.array(sizing, float)}

    @classmethod
    def from_arrays(cls, paths: NDArray[Any], sizing: NDArray[Any]) -> "Files":
        return cls(paths, Sizing(int(sizing[0]), int(sizing[1]), float(sizing[2]) or None))
