"""Extra training images, which may be far more than the memory holds."""

import math
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fpbetter import Images
from moras.data.arrays import CLASS_KEYS, as_labels, as_pixels, keys_by_split
from moras.data.cache import MIN_FILES, Cached, remembered
from moras.data.copies import Sketches
from moras.data.dataset import Dataset
from moras.data.decoding import Sizing, resized, with_channels
from moras.data.labelled import Labelled, pixel_hash, sketch
from moras.errors import InputError, one_line
from moras.output import terminal
from moras.storage.files import short_hash

MAX_DRAWS, READ_AT_A_TIME, COMPARED_AT_A_TIME = 1000, 500, 50_000


@dataclass(frozen=True)
class StoredRows:
    """An array inside an uncompressed .npz file. Rows are read, so no page of it stays mapped."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str

    def __getitem__(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        found = np.empty((len(rows), *self.shape[1:]), self.dtype)
        with self.path.open("rb", buffering=0) as file:
            for row, place in zip(rows.tolist(), found, strict=True):
                file.seek(self.offset + row * place.nbytes)
                file.readinto(place.data.cast("B"))
        return found


@dataclass(frozen=True, eq=False)
class ExtraImages:
    pixels: Any  # whatever gives images for an array of rows
    labels: NDArray[np.int16]  # -1 for images that are never drawn
    sizing: Sizing
    fingerprint: str

    def __call__(self, count: int) -> Images:
        """Random ones, by torch's generator."""
        rows = np.zeros(0, np.int64)
        for _ in range(MAX_DRAWS):
            drawn = torch.randint(len(self.labels), (count - len(rows),)).numpy()
            if len(rows := np.r_[rows, drawn[self.labels[drawn] >= 0]]) == count:
                pixels = as_pixels(np.asarray(self.pixels[rows]), "the extra images")
                pixels = resized(with_channels(pixels, self.sizing.channels), self.sizing)
                pixels = np.ascontiguousarray(pixels)
                return Images(torch.from_numpy(pixels), torch.from_numpy(self.labels[rows]))
        raise InputError("nearly all of the extra images are held out, or of other classes")


@dataclass(frozen=True)
class ExtraData:
    pixels: Any
    labels: NDArray[np.int16]  # places among the training's classes, or -1
    fingerprint: str
    read: Labelled | None = None  # unless the images are left where they lie

    def sketches(self) -> Iterator[Sketches]:
        """A part at a time, in the images' order."""
        if self.read is not None:
            yield Sketches.of(self.read)._replace(labels=self.labels.astype(np.int64))
            return
        for start in range(0, len(self.labels), COMPARED_AT_A_TIME):
            rows = np.arange(start, min(start + COMPARED_AT_A_TIME, len(self.labels)))
            batches = np.array_split(rows, -(-len(rows) // READ_AT_A_TIME))
            images = (i for b in batches for i in as_pixels(self.pixels[b], "the extra images"))
            hashes, values = zip(*((pixel_hash(i), sketch(i)) for i in images), strict=True)
            labels = self.labels[rows].astype(np.int64)
            yield Sketches(labels, np.array(hashes, np.uint64), np.array(values))


def open_extra(path: Path, sizing: Sizing, classes: list[str], found: list[str]) -> ExtraData:
    """`found` are all classes of the training's data, also those that --classes leaves out."""
    if not path.exists():
        raise InputError(f"the extra data {path} does not exist")
    pixels, labels, names, fingerprint, read = _in_place(path) or _read(path, sizing)
    if not set(found) >= set(names):  # then plain numbers are places among the data's classes
        names = [found[int(n)] if n.isdecimal() and int(n) < len(found) else n for n in names]
    numbers = dict.fromkeys([*found, ""], -1) | {name: n for n, name in enumerate(classes)}
    if unknown := set(names) - numbers.keys():
        raise InputError(f"the extra data has the label {min(unknown)}, which is no class of yours")
    return ExtraData(
        pixels, np.array([numbers[n] for n in names], np.int16)[labels], fingerprint, read
    )


@lru_cache(4)
def extra_images(path: Path, dataset: Dataset, val_images: int) -> ExtraImages:
    """Less the validation and test images, and near copies of those."""
    val, (channels, *size) = dataset.split(None, val_images).val, dataset.test.image_shape
    sizing = Sizing(size[0], size[1], channels=channels)
    data = open_extra(path, sizing, dataset.classes, dataset.found_classes)
    is_large = len(data.labels) >= MIN_FILES

    def compare() -> Cached:
        if is_large:
            terminal.note(f"Looking for held-out images among {len(data.labels):,} extra ones")
        held_out = Sketches.of(val, dataset.test)
        return {"held": np.concatenate([part.among(held_out) for part in data.sketches()])}

    signature = short_hash([data.fingerprint, val.fingerprint(), dataset.test.fingerprint()])
    key = ["extra", path, dataset.folder.resolve(), dataset.classes, sizing, val_images]
    held = (remembered(key, signature, compare) if is_large else compare())["held"]
    if held.any():
        terminal.note(f"Leaving out {held.sum():,} extra images that are copies of held-out ones")
    extra = ExtraImages(
        data.pixels, np.where(held, np.int16(-1), data.labels), sizing, data.fingerprint
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        extra(64)  # so that too few usable images show now
    return extra


# The images, each one's place among the labels' names, those names, and the rest of `ExtraData`.
Found = tuple[Any, NDArray[Any], list[str], str, Labelled | None]


def _read(path: Path, sizing: Sizing) -> Found:
    data = Dataset(str(path), None, sizing=sizing, channels=sizing.channels)
    for note in data.images.table.notes:
        terminal.note(note)
    images = data.part("train")
    # In the order of the working size, which a stored training's draws depend on.
    images = images[replace(images, hashes=images.digests, groups=images.digests).order()]
    return images.pixels, images.labels, data.classes, images.fingerprint(), images


def _in_place(path: Path) -> Found | None:
    """None unless it is an .npz file whose images can be read where they lie."""
    if not path.is_file() or not zipfile.is_zipfile(path):
        return None
    try:
        with np.load(path, allow_pickle=False) as file, path.open("rb") as raw:
            x, y = keys_by_split(file.files, path).get("train") or (None, None)
            if not x or (member := file.zip.getinfo(f"{x}.npy")).compress_type:
                return None
            # A member's data follows its local header, which ends with two texts of given lengths.
            raw.seek(member.header_offset + 26)
            raw.seek(int(np.frombuffer(raw.read(4), "<u2").sum()), 1)
            np.lib.format.read_magic(raw)
            shape, is_transposed, dtype = np.lib.format.read_array_header_1_0(raw)
            if is_transposed or dtype.hasobject or not math.prod(shape) or len(shape) < 2:
                return None
            values, places = np.unique(as_labels(file[y], str(y), shape[0]), return_inverse=True)
            named = next((file[key].astype(str) for key in CLASS_KEYS if key in file), None)
            if named is not None and values.dtype.kind == "i":
                values = named[values]
            names = values.astype(str).tolist()
            checksums = short_hash([(each.filename, each.CRC) for each in file.zip.infolist()])
            return StoredRows(path, raw.tell(), shape, dtype.str), places, names, checksums, None
    except InputError:
        raise
    except (OSError, ValueError, IndexError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path} as an .npz file ({one_line(error)})") from None
