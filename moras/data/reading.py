"""From the rows of a table of images to labelled pixels."""

import math
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import groupby, islice
from typing import Any

import numpy as np

from moras.data.cache import Cached, FileList
from moras.data.capacity import check_fits, total_memory
from moras.data.decoding import (
    Files,
    Sizing,
    at_size,
    count_pages,
    decoded,
    depth_for,
    in_threads,
    survey,
)
from moras.data.labelled import SKETCH_VALUES, Labelled, pixel_hash, sketch
from moras.data.parquet import Cell, encoded
from moras.data.rows import ImageTable
from moras.errors import InputError
from moras.output import terminal

IMAGES_AT_A_TIME, IMAGES_FOR_THE_SIZE = 256, 1000
# A command holds a few copies of the images. Large ones cost far more to train on than to decode.
MAX_MEMORY_SHARE, STREAMED_SIDE = 1 / 6, 200
MAX_KEPT_SIDE, DEFAULT_SIDE = 64, 32
NONE = "none"  # as a flag's value


@dataclass(frozen=True)
class TableOptions:
    labels: tuple[str, ...] | None = None
    image_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    inherited: tuple[str, ...] = ()  # those of the columns that other data had, and this may lack
    classes: tuple[str, ...] | None = None
    split_version: int = 2

    @property
    def is_first_version(self) -> bool:
        return self.split_version == 1


@dataclass(frozen=True)
class ReadOptions(TableOptions):
    sizing: Sizing | None = None
    stream: bool | None = None
    keeps_size: bool = False  # without a `sizing`, images are never resized
    channels: int | None = None
    bit_depth: int | None = None
    near_copies: bool = False

    @property
    def for_table(self) -> TableOptions:
        return TableOptions(*(getattr(self, each.name) for each in fields(TableOptions)))

    def sizing_for(self, sizes: Collection[tuple[int, ...]]) -> Sizing:
        """`sizes` are the distinct heights and widths."""
        if self.sizing:
            return self.sizing
        height, width = min(sizes)
        if len(sizes) == 1 and (self.keeps_size or max(height, width) <= MAX_KEPT_SIDE):
            return Sizing(height, width)
        if self.keeps_size:
            raise InputError(
                f"the images have {len(sizes):,} different sizes, such as {height}x{width}; "
                "give the model's as --image-size"
            )
        return Sizing(DEFAULT_SIDE, DEFAULT_SIDE)


class TableImages:
    """The images that a table lists. Those in files may be cached, or streamed."""

    def __init__(self, table: ImageTable, options: ReadOptions, *, is_own: bool = True) -> None:
        self.table, self.options, self.is_own, self.classes = table, options, is_own, table.classes
        self.rows = {split: table.of(split) for split in table.splits}
        self.images = {s: [row.image for row in rows.values()] for s, rows in self.rows.items()}

    def has(self, split: str) -> bool:
        return split in self.rows

    @property
    def are_files(self) -> bool:
        return bool(self._files)

    @cached_property
    def _files(self) -> dict[str, FileList]:
        of_files = (s for s, own in self.images.items() if all(isinstance(i, str) for i in own))
        return {split: FileList(self.table.root, self.images[split]) for split in of_files}

    @cached_property
    def _surveys(self) -> dict[str, Cached]:
        """All headers are read at once, which shows most bad files long before decoding."""

        def read(images: list[Any]) -> Cached:
            if isinstance(images[0], np.ndarray):
                return {"forms": np.array([[*images[0].shape[1:], 0]]), "paged": np.zeros(0)}
            some = images[:IMAGES_FOR_THE_SIZE] if isinstance(images[0], Cell) else images
            paged = [row for row, image in enumerate(some) if count_pages(image) > 1]
            forms = sorted(set(map(survey, _readable(some))))
            return {"forms": np.array(forms), "paged": np.array(paged, np.int64)}

        return {
            split: self._remembered(split, "survey", partial(read, images))
            for split, images in self.images.items()
        }

    def _remembered(self, split: str, what: object, read: Any) -> Cached:
        files = self._files.get(split)
        return files.remembered([split, what], read) if files else dict(read())

    def sizes(self, place: int = 0) -> set[tuple[int, ...]]:
        """The distinct heights and widths in the split at that place."""
        return {(h, w) for h, w, _ in [*self._surveys.values()][place]["forms"].tolist()}

    @property
    def paged(self) -> list[str]:
        """The files that have more pages than the one that is read."""
        return [self.images[s][row] for s, own in self._surveys.items() for row in own["paged"]]

    @cached_property
    def sizing(self) -> Sizing:
        options, first = self.options, next(iter(self.images.values()))[0]
        # A size is kept for a model from elsewhere, which is scored on the last split.
        sizing = options.sizing_for(self.sizes(-1 if options.keeps_size else 0))
        bits = max(int(own["forms"][:, 2].max()) for own in self._surveys.values())
        channels = options.channels or (len(first) if isinstance(first, np.ndarray) else 3)
        # Only files have ever been scaled by the bits that they use.
        depth = options.bit_depth or depth_for(bits) if self._files else 16
        return replace(sizing, channels=channels, bit_depth=depth)

    def read(self, split: str) -> Labelled:
        """Every file is decoded, also for streaming, so that a broken one shows before training."""
        rows, sizing, listed = self.rows[split], self.sizing, self._files.get(split)
        files = Files(np.array([os.fsencode(origin) for origin in rows]), sizing)
        size, stream = math.prod(files.shape), self.options.stream
        if stream is None:
            stream = size > MAX_MEMORY_SHARE * total_memory() or sizing.height >= STREAMED_SIDE
        if not (stream := bool(stream and listed)):
            check_fits(size, f"the images in {self.table.root}")

        def read() -> Cached:
            if listed and listed.is_large:
                count = f"{len(rows):,} {split} images in {self.table.root}"
                terminal.note(f"Reading {count}; later runs will be quicker")
            return self._decoded(self.images[split], files.shape, keep_pixels=not stream)

        found = self._remembered(split, [sizing, stream, self.is_own], read)
        numbers = {name: number for number, name in enumerate(self.classes)}
        labels = np.array([numbers[row.label] for row in rows.values()], np.int64)
        digests, sketches = found["digests"], found.get("sketches")
        hashes = found["hashes"] if self.is_own and not self.options.is_first_version else digests
        pixels = files if stream else found["pixels"]
        return Labelled(pixels, labels, hashes, digests, files.paths, hashes, sketches).in_order()

    def _decoded(self, images: list[Any], shape: tuple[int, ...], *, keep_pixels: bool) -> Cached:
        sizing, count = self.sizing, len(images)
        found: Cached = {"digests": np.empty(count, np.uint64)}
        found |= {"pixels": np.empty(shape, np.uint8)} if keep_pixels else {}
        if self.is_own:
            found["hashes"] = np.empty(count, np.uint64)
            found["sketches"] = np.empty((count, SKETCH_VALUES), np.uint8)

        def store(row: int, image: Any) -> None:
            whole = image if isinstance(image, np.ndarray) else decoded(image, sizing.bit_depth)
            pixels = at_size(whole, sizing)
            found["digests"][row] = pixel_hash(pixels)
            if keep_pixels:
                found["pixels"][row] = pixels
            if self.is_own:
                found["hashes"][row], found["sketches"][row] = pixel_hash(whole), sketch(whole)

        first = next(_readable(images))
        size = 0 if isinstance(first, np.ndarray) else math.prod(survey(first)[:2])
        numbered = enumerate(_readable(images))
        while some := list(islice(numbered, IMAGES_AT_A_TIME)):
            in_threads(lambda pair: store(*pair), some, size)
        return found


def _readable(images: list[Any]) -> Iterator[Any]:
    for are_cells, own in groupby(images, lambda image: isinstance(image, Cell)):
        yield from (encoded if are_cells else iter)(own)
