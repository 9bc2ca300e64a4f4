"""From a list of image files to labelled pixels."""

import os
from collections.abc import Sequence

import numpy as np
import psutil

from moras.data.cache import Cached, FileList
from moras.data.decoding import Files, Sizing, upright_size
from moras.data.labelled import Labelled, pixel_hashes
from moras.output import terminal

BYTES_AT_A_TIME = 20_000_000
# A command holds a few copies of the images. Large ones cost far more to train on than to decode.
MAX_MEMORY_SHARE, STREAMED_SIDE = 1 / 6, 128
MAX_KEPT_SIDE, DEFAULT_SIDE = 64, 32


def default_sizing(sizes: Sequence[Sequence[int]]) -> Sizing:
    """`sizes` are the distinct heights and widths."""
    if len(sizes) == 1 and max(sizes[0]) <= MAX_KEPT_SIDE:
        return Sizing(*sizes[0])
    return Sizing(DEFAULT_SIDE, DEFAULT_SIDE)


def distinct_sizes(listed: FileList) -> list[list[int]]:
    """Reading every header first shows most bad files long before decoding would reach them."""

    def read() -> Cached:
        return {"sizes": np.array(sorted(set(map(upright_size, listed.paths))))}

    return list(listed.remembered("sizes", read)["sizes"].tolist())


def read_files(
    listed: FileList, labels: Sequence[int], sizing: Sizing, stream: bool | None
) -> Labelled:
    """Every file is decoded, also for streaming, so that a broken one shows before any training."""
    files = Files(np.array([os.fsencode(path) for path in listed.paths]), sizing)
    if stream is None:
        too_many = np.prod(files.shape) > MAX_MEMORY_SHARE * psutil.virtual_memory().total
        stream = bool(too_many) or sizing.height >= STREAMED_SIDE

    def read() -> Cached:
        if listed.is_large:
            count = len(listed.paths)
            terminal.note(
                f"Reading {count:,} images in {listed.folder}; later runs will be quicker"
            )
        return _decoded(files, keep_pixels=not stream)

    found = listed.remembered([sizing, stream], read)
    pixels = files if stream else found["pixels"]
    return Labelled.ordered(pixels, np.array(labels, np.int64), files.paths, found["hashes"])


def _decoded(files: Files, *, keep_pixels: bool) -> Cached:
    count, step = files.shape[0], max(1, BYTES_AT_A_TIME // int(np.prod(files.shape[1:])))
    found: Cached = {"hashes": np.empty(count, np.uint64)}
    found |= {"pixels": np.empty(files.shape, np.uint8)} if keep_pixels else {}
    for start in range(0, count, step):
        rows = slice(start, start + step)
        pixels = np.asarray(files[rows])
        found["hashes"][rows] = pixel_hashes(pixels)
        if keep_pixels:
            found["pixels"][rows] = pixels
    return found
