"""Images and labels in an .npz file, under the names that such files commonly use."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from moras.data.decoding import Pixels, Sizing, resized
from moras.data.folders import MOST_CLASSES, MOST_IMAGES, SPLIT_NAMES
from moras.data.labelled import Labelled
from moras.data.reading import default_sizing
from moras.errors import InputError, one_line

Arrays = Mapping[str, NDArray[Any]]

PAIRS = (("images", "labels"), ("x", "y"), ("data", "labels"), ("arr_0", "arr_1"))
MOST_OF_MEMORY, FEWEST_PIXELS, FLOAT_SLACK = 1 / 3, 4, 1e-6


class ArrayFile:
    def __init__(self, path: Path, sizing: Sizing | None) -> None:
        self.path, self.arrays = path, _load(path)
        self.keys = _keys_by_split(self.arrays)
        if not self.keys:
            raise InputError(
                f"{path} needs the arrays images and labels, or x_train, y_train and the like; "
                f"it has {', '.join(self.arrays) or 'none'}"
            )
        self.pixels = {s: as_pixels(self.arrays.pop(x), x) for s, (x, _) in self.keys.items()}
        labels = {
            split: as_labels(self.arrays[key], key, len(self.pixels[split]))
            for split, (_, key) in self.keys.items()
        }
        if len({pixels.shape[1] for pixels in self.pixels.values()}) > 1:
            raise InputError(f"the splits in {path} differ in their number of channels")
        self.sizing = sizing or default_sizing([next(iter(self.pixels.values())).shape[2:]])
        self.classes, values = self._classes(next(iter(labels.values())))
        numbers = {value: number for number, value in enumerate(values)}
        for split, own in labels.items():
            if unknown := set(own) - numbers.keys():
                key = self.keys[split][1]
                raise InputError(f"{key} has the label {min(unknown)!r}, which is no known class")
        self.labels = {
            s: np.array([numbers[v] for v in own], np.int64) for s, own in labels.items()
        }
        if empty := set(range(len(values))) - set(self.labels.get("train", range(len(values)))):
            raise InputError(f"the class {self.classes[min(empty)]} has no training images")

    def _classes(self, labels: list[Any]) -> tuple[list[str], list[Any]]:
        """Their names, and the label that stands for each."""
        named = self.arrays.get("classes", self.arrays.get("class_names"))
        values = sorted(set(labels))
        if named is not None and not isinstance(labels[0], str):
            values = list(range(named.size))
        else:
            named = np.array(values)
        if len(values) > MOST_CLASSES:
            raise InputError(f"there are {len(values):,} classes; the limit is {MOST_CLASSES:,}")
        names = _texts(named)
        if len(set(names)) < len(names):
            raise InputError(f"two classes in {self.path} have the same name")
        return names, values

    def has(self, split: str) -> bool:
        return split in self.keys

    def read(self, split: str) -> Labelled:
        pixels, key = self.pixels[split], self.keys[split][0]
        origins = np.array([f"{key}[{row}]".encode() for row in range(len(pixels))])
        return Labelled.ordered(resized(pixels, self.sizing), self.labels[split], origins)


def _load(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MOST_OF_MEMORY * psutil.virtual_memory().total:
            raise ValueError(f"its {size / 1e9:.0f} GB are over a third of the memory")
        with np.load(path, allow_pickle=False) as file:
            arrays = {name: file[name] for name in file.files}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path} as an .npz file ({one_line(error)})") from None
    return {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}


def _keys_by_split(arrays: Arrays) -> dict[str, tuple[str, str]]:
    spelled = {name.lower(): name for name in arrays}
    found: dict[str, tuple[str, str]] = {}
    for split, names in SPLIT_NAMES.items():
        forms = [form for name in names for form in (f"{{}}_{name}", f"{name}_{{}}")]
        for form in forms + (["{}"] if split == "train" else []):
            for images, labels in ((form.format(x), form.format(y)) for x, y in PAIRS):
                if images in spelled and labels in spelled:
                    found.setdefault(split, (spelled[images], spelled[labels]))
    paired = {key for pair in found.values() for key in pair}
    for name in arrays if found else ():
        words = set(name.lower().split("_"))
        is_split = any(words.intersection(names) for names in SPLIT_NAMES.values())
        if is_split and words & {"x", "y", "images", "labels"} and name not in paired:
            raise InputError(f"the array {name} has no partner of images or labels")
    return found


def as_pixels(array: NDArray[Any], name: str) -> Pixels:
    """N x C x H x W, from that, N x H x W x C or N x H x W."""
    shape = array.shape
    if array.ndim == 3:
        array = array[:, None]
    elif array.ndim == 4 and shape[1] not in (1, 3):
        array = array.transpose(0, 3, 1, 2)
    if array.ndim != 4 or array.shape[1] not in (1, 3) or min(array.shape[2:]) < FEWEST_PIXELS:
        raise InputError(
            f"{name} has the shape {shape}, not that of images with 1 or 3 channels "
            f"and at least {FEWEST_PIXELS} pixels a side"
        )
    if not 0 < len(array) <= MOST_IMAGES or array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold 1 to {MOST_IMAGES:,} images, as numbers")
    white, (low, high) = (255 if array.dtype.kind in "iu" else 1), (array.min(), array.max())
    if not -FLOAT_SLACK <= low <= high <= white + FLOAT_SLACK:
        raise InputError(
            f"{name} ranges from {low:g} to {high:g}, but pixels are integers in 0..255 or floats "
            "in 0..1, and not normalised"
        )
    return (array if white == 255 else (array * np.float32(255)).round()).astype(np.uint8)


def as_labels(array: NDArray[Any], name: str, count: int) -> list[Any]:
    if array.shape not in ((count,), (count, 1)):
        raise InputError(f"{name} has the shape {array.shape}, not one label for {count:,} images")
    if array.dtype.kind in "SU":
        return _texts(array)
    if array.dtype.kind not in "biuf" or not np.all(np.isfinite(array) & (array == array // 1)):
        raise InputError(f"{name} must hold integers or class names")
    return list(array.ravel().astype(np.int64).tolist())


def _texts(array: NDArray[Any]) -> list[str]:
    values = array.ravel().tolist()
    return [v.decode(errors="backslashreplace") if isinstance(v, bytes) else str(v) for v in values]
