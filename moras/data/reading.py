"""Reads a list of image files once, and remembers the result until one of them changes."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import psutil
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from moras import terminal
from moras.data.decoding import Files, Sizing
from moras.data.labelled import Labelled, pixel_hashes
from moras.storage.files import short_hash

Decoded = dict[str, np.typing.NDArray[Any]]

BYTES_AT_A_TIME = 20_000_000
FEWEST_FILES_CACHED = 2000
# A command holds a few copies of the images. Large ones cost far more to train on than to decode.
MOST_OF_MEMORY, STREAMED_SIDE = 1 / 6, 128


def read_files(
    folder: Path, paths: Sequence[str], labels: Sequence[int], sizing: Sizing, stream: bool | None
) -> Labelled:
    """Every file is decoded, also for streaming, so that a broken one shows before any training."""
    files = Files(np.array([os.fsencode(path) for path in paths]), sizing)
    if stream is None:
        too_many = np.prod(files.shape) > MOST_OF_MEMORY * psutil.virtual_memory().total
        stream = bool(too_many) or sizing.height >= STREAMED_SIDE
    cache = _cache_folder() / short_hash([folder.resolve(), sizing, stream]) / _signature(paths)
    try:
        found = load_file(cache)
    except (OSError, SafetensorError):
        if len(paths) >= FEWEST_FILES_CACHED:
            terminal.note(f"Reading {len(paths):,} images in {folder}; later runs will be quicker")
        found = _decoded(files, keep_pixels=not stream)
        if len(paths) >= FEWEST_FILES_CACHED:
            _remember(cache, found)
    pixels = files if stream else found["pixels"]
    return Labelled.ordered(pixels, np.array(labels, np.int64), found["hashes"])


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moras"


def _signature(paths: Sequence[str]) -> str:
    """The time of the last change of status moves even if a copy keeps the file's own time."""
    digest = hashlib.blake2b(PIL.__version__.encode(), digest_size=16)
    for path in paths:
        status = os.stat(path)  # noqa: PTH116  (several times quicker than Path)
        digest.update(repr((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()


def _decoded(files: Files, *, keep_pixels: bool) -> Decoded:
    count, step = files.shape[0], max(1, BYTES_AT_A_TIME // int(np.prod(files.shape[1:])))
    found: Decoded = {"hashes": np.empty(count, np.uint64)}
    found |= {"pixels": np.empty(files.shape, np.uint8)} if keep_pixels else {}
    for start in range(0, count, step):
        rows = slice(start, start + step)
        pixels = np.asarray(files[rows])
        found["hashes"][rows] = pixel_hashes(pixels)
        if keep_pixels:
            found["pixels"][rows] = pixels
    return found


def _remember(cache: Path, found: Decoded) -> None:
    with suppress(OSError, SafetensorError):  # without a cache, the next run only starts slower
        cache.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for outdated in cache.parent.iterdir():
            outdated.unlink()
        partial = cache.with_suffix(f".{os.getpid()}")
        try:
            save_file(found, partial)
            partial.replace(cache)
        finally:
            partial.unlink(missing_ok=True)
