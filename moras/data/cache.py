"""What was read from many image files, remembered until one of them changes."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import PIL
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from moras.errors import InputError
from moras.storage.files import short_hash

Cached = dict[str, NDArray[Any]]

MIN_FILES, MIN_BYTES = 2000, 50_000_000  # less than both is read in about a second
DECODER = f"Pillow {PIL.__version__}, rules 2"  # raise it whenever a file would decode otherwise


class FileList:
    def __init__(self, folder: Path, paths: Sequence[str]) -> None:
        self.folder, self.paths = folder, paths
        try:
            statuses = map(os.stat, paths)
            # The time of the last change of status moves even if a copy keeps the file's own time.
            stamps = np.array([(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses])
        except OSError as error:
            raise InputError(f"cannot read the image {error.filename}: {error.strerror}") from None
        names = os.fsencode("\0".join([DECODER, *paths]))
        self.signature = hashlib.blake2b(names + stamps.tobytes(), digest_size=16).hexdigest()
        self.is_large = len(paths) >= MIN_FILES or stamps[:, 0].sum() >= MIN_BYTES

    def remembered(self, what: object, read: Callable[[], Cached]) -> Cached:
        key = [self.folder.resolve(), what]
        return remembered(key, self.signature, read) if self.is_large else read()


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moras"


def remembered(key: object, signature: str, read: Callable[[], Cached]) -> Cached:
    """A new `signature` replaces what was kept under the `key`."""
    path = cache_home() / short_hash(key) / signature
    with suppress(OSError, SafetensorError):
        return load_file(path)
    found = read()
    with suppress(OSError, SafetensorError):  # without a cache, the next run only starts slower
        _replace(path, found)
    return found


def _replace(path: Path, found: Cached) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for outdated in path.parent.iterdir():
        outdated.unlink()
    partial = path.with_suffix(f".{os.getpid()}")
    try:
        save_file(found, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
