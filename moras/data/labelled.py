"""Images with labels, in an order that depends on their content alone."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn import functional as F

from moras.data.decoding import Files, Pixels, as_image

MAX_VALUES_SAMPLED = 8_000_000
SKETCH_SIDE, COLOUR_SIDE = 16, 2
SKETCH_VALUES = SKETCH_SIDE**2 + 3 * COLOUR_SIDE**2


def pixel_hash(image: Pixels) -> int:
    return int.from_bytes(hashlib.blake2b(image.tobytes(), digest_size=8).digest(), "little")


def sketch(image: Pixels) -> NDArray[np.uint8]:
    """A thumbnail. Its colour is coarser than its brightness, since JPEG keeps less of colour."""
    small = as_image(image).resize((SKETCH_SIDE, SKETCH_SIDE), Image.Resampling.HAMMING)
    colours = small.reduce(SKETCH_SIDE // COLOUR_SIDE).convert("RGB")
    return np.frombuffer(small.convert("L").tobytes() + colours.tobytes(), np.uint8)


@dataclass(frozen=True)
class Labelled:
    pixels: Pixels | Files  # N x C x H x W
    labels: NDArray[np.int64]
    hashes: NDArray[np.uint64]  # that name the images; of a user's own, at their own size
    digests: NDArray[np.uint64]  # of each image's pixels at the working size
    origins: NDArray[np.bytes_]  # each image's file or place in an array, if it has one
    groups: NDArray[np.uint64]  # the same for copies of one image
    sketches: NDArray[np.uint8] | None = None  # of a user's own images, from their own size

    @classmethod
    def ordered(cls, pixels: Pixels, labels: NDArray[np.int64]) -> "Labelled":
        hashes = np.fromiter(map(pixel_hash, pixels), np.uint64)
        return cls(pixels, labels, hashes, hashes, np.zeros(len(labels), "S1"), hashes).in_order()

    def in_order(self) -> "Labelled":
        return self[self.order()]

    def order(self) -> NDArray[np.int64]:
        """Shuffles by hash, then deals the classes out so that every prefix is stratified.

        File names, file order and format therefore never change a split or a result.
        """
        by_class = np.lexsort((self.hashes, self.groups, self.labels))  # copies are neighbours
        labels, counts = self.labels[by_class], np.bincount(self.labels)
        rank = np.arange(len(labels)) - (counts.cumsum() - counts)[labels]
        return by_class[np.argsort((rank + 0.5) / counts[labels], kind="stable")]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | NDArray[Any]) -> "Labelled":
        own = {name: each[rows] for name, each in vars(self).items() if each is not None}
        if not isinstance(own["pixels"], Files):
            own["pixels"] = np.ascontiguousarray(own["pixels"])
        return replace(self, **own)

    @property
    def image_shape(self) -> tuple[int, ...]:
        return tuple(self.pixels.shape[1:])

    def named(self, names: Sequence[str]) -> "Labelled":
        """Those of these images that `hex_hashes` gave the `names`, in that order."""
        rows: dict[str, list[int]] = {}
        for row, name in enumerate(self.hex_hashes()):
            rows.setdefault(name, []).append(row)
        return self[np.array([rows[name].pop(0) for name in names if rows.get(name)], np.int64)]

    def at(self, origins: NDArray[np.bytes_]) -> "Labelled":
        """Those of these images that have the `origins`, in that order."""
        order, origins = self.origins.argsort(), origins[np.isin(origins, self.origins)]
        return self[order[self.origins.searchsorted(origins, sorter=order)]]

    def hex_hashes(self) -> list[str]:
        """Each image's name in result files. The prefix keeps spreadsheets from seeing numbers."""
        return [f"h{digest:016x}" for digest in self.hashes.tolist()]

    def fingerprint(self) -> str:
        content = self.digests.tobytes() + self.labels.astype("<i8").tobytes()
        return hashlib.blake2b(content, digest_size=8).hexdigest()

    def thumbnails(self, side: int) -> NDArray[np.float32]:
        """N x C x H x W on the 0..255 scale, averaged down to at most `side` pixels a side."""
        size = [min(side, own) for own in self.image_shape[1:]]
        batches = (torch.tensor(pixels, dtype=torch.float32) for pixels in self.batches())
        return torch.cat([F.adaptive_avg_pool2d(x, (size[0], size[1])) for x in batches]).numpy()

    def batches(self) -> Iterator[Pixels]:
        step = max(1, MAX_VALUES_SAMPLED // math.prod(self.image_shape))
        return (np.asarray(self.pixels[i : i + step]) for i in range(0, len(self), step))

    def channel_statistics(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Each channel's mean and deviation on the 0..1 scale, from the first images."""
        count = max(1, min(2000, MAX_VALUES_SAMPLED // math.prod(self.image_shape)))
        sample = np.asarray(self.pixels[:count]) / 255
        mean, std = sample.mean((0, 2, 3)), np.maximum(sample.std((0, 2, 3)), 0.01)
        return tuple(mean.round(4).tolist()), tuple(std.round(4).tolist())

    def arrays(self, name: str) -> dict[str, NDArray[Any]]:
        """For a pool to share; `Worker.images` takes the same name."""
        if isinstance(self.pixels, Files):
            return self.pixels.arrays(name) | {f"{name}/labels": self.labels}
        return {f"{name}/pixels": self.pixels, f"{name}/labels": self.labels}
