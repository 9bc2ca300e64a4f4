"""Images and labels in an .npz file, under the names that such files commonly use."""

import math
import re
import zipfile
import zlib
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moras.data.capacity import total_memory
from moras.data.decoding import Pixels
from moras.data.rows import MAX_IMAGES, as_text, is_number, missing_labels
from moras.data.split_names import SPELLINGS, split_named
from moras.errors import InputError, one_line

ROLES = dict.fromkeys(("images", "image", "x", "data", "arr_0"), "images")
ROLES |= dict.fromkeys(("labels", "label", "y", "target", "targets", "arr_1"), "labels")
DATA_NAMES = r"(x|y|images|labels)_|.*_(x|y|images|labels)$"
CLASS_KEYS = ("classes", "class_names")
MAX_MEMORY_SHARE, MIN_PIXELS, FLOAT_SLACK = 1 / 3, 4, 1e-6


def read_arrays(path: Path) -> tuple[dict[str, dict[str, list[Any]]], list[str]]:
    """The columns that go with each array of images, and the classes if the file names them."""
    (keys, arrays), tables = _load(path), {}
    named = next((arrays.pop(key) for key in CLASS_KEYS if key in arrays), np.zeros(0))
    classes = list(map(as_text, named.ravel().tolist()))
    if len(set(classes)) < len(classes):
        raise InputError(f"two classes in {path} have the same name")
    for split, (x, y) in keys.items():
        pixels = as_pixels(arrays.pop(x), x)
        labels = list(map(str, as_labels(arrays.pop(y), y, len(pixels))))
        tables[x] = {"image": list(pixels), "label": labels}
        tables[x] |= {"split": [split] * len(pixels)} if [*keys] != ["train"] else {}
        for name, array in arrays.items():  # such as groups, or groups_train
            if array.size == len(pixels) and (len(keys) == 1 or split_named(name) == split):
                own = name if len(keys) == 1 else re.sub(f"_?{SPELLINGS[split]}_?", "", name)
                tables[x].setdefault(own, list(map(as_text, array.ravel().tolist())))
    if len({len(columns["image"][0]) for columns in tables.values()}) > 1:
        raise InputError(f"the splits in {path} differ in their number of channels")
    labels = [*{label for columns in tables.values() for label in columns["label"]}]
    return tables, classes if all(map(is_number, {*labels} - missing_labels(labels))) else []


def _load(path: Path) -> tuple[dict[str, tuple[str, str]], dict[str, NDArray[Any]]]:
    """Each split's names of images and labels, and all arrays that are not pickled."""
    name = ""
    if path.suffix.lower() == ".mat":
        return _load_matlab(path)
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_MEMORY_SHARE * total_memory():
            raise InputError(f"{path} holds {size / 1e9:.0f} GB, over a third of the memory")
        with np.load(path, allow_pickle=False) as file:
            keys, arrays = keys_by_split(file.files, path), {}
            for name in {*CLASS_KEYS, *chain(*keys.values())}.intersection(file.files):
                arrays[name] = np.asarray(file[name])
            for other in set(file.files) - arrays.keys():
                with suppress(ValueError):
                    arrays[other] = np.asarray(file[other])
    except InputError:
        raise
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise InputError(f"{name} in {path} is pickled; save it with .astype(str)") from None
        raise InputError(f"cannot read {path} as an .npz file ({one_line(error)})") from None
    return keys, arrays


def _load_matlab(path: Path) -> tuple[dict[str, tuple[str, str]], dict[str, NDArray[Any]]]:
    from scipy.io import loadmat

    try:
        arrays = {name: a for name, a in loadmat(path).items() if not name.startswith("__")}
    except Exception as error:  # a damaged file can raise anything
        raise InputError(f"cannot read {path} as a MATLAB file ({one_line(error)})") from None
    cells = {
        n: np.array([c.item() for c in a.flat])
        for n, a in arrays.items()
        if n in CLASS_KEYS and a.dtype == object
    }
    return keys_by_split(list(arrays), path), arrays | cells


def keys_by_split(names: list[str], path: Path) -> dict[str, tuple[str, str]]:
    found: dict[tuple[str, str], str] = {}
    for name in sorted(names, key=lambda name: not split_named(name)):
        split = split_named(name)
        rest = re.sub(SPELLINGS[split], "", name.lower()).strip("_") if split else name.lower()
        if rest in ROLES:
            found.setdefault((split or "train", ROLES[rest]), name)
        elif name == "arr_2":  # which of four unnamed arrays are the test's is anyone's guess
            found.clear()
            break
    used = {*found.values(), *CLASS_KEYS}
    ignored = [name for name in names if name not in used and re.match(DATA_NAMES, name.lower())]
    if found and ignored:
        raise InputError(f"the array {ignored[0]} in {path} would be ignored; rename or remove it")
    for (split, role), name in found.items():
        if (split, "labels" if role == "images" else "images") not in found:
            raise InputError(f"the array {name} has no partner of images or labels")
    if not found:
        raise InputError(
            f"{path} needs the arrays images and labels, or x_train, y_train and the like; "
            f"it has {', '.join(names) or 'none'}"
        )
    return {
        s: (found[s, "images"], found[s, "labels"]) for s in SPELLINGS if (s, "images") in found
    }


def as_pixels(array: NDArray[Any], name: str) -> Pixels:
    """N x C x H x W, from that, N x H x W x C, N x H x W, SVHN's H x W x C x N or flat squares."""
    shape = array.shape
    if array.ndim == 2 and (side := math.isqrt(shape[1])) ** 2 == shape[1]:
        array = array.reshape(len(array), side, side)
    elif array.ndim == 4 and shape[2] in (1, 3) and not {shape[1], shape[3]} & {1, 3}:
        array = array.transpose(3, 2, 0, 1)
    if array.ndim == 3:
        array = array[:, None]
    elif array.ndim == 4 and array.shape[1] not in (1, 3):
        array = array.transpose(0, 3, 1, 2)
    if array.ndim != 4 or array.shape[1] not in (1, 3) or min(array.shape[2:]) < MIN_PIXELS:
        raise InputError(
            f"{name} has the shape {shape}, not that of images with 1 or 3 channels "
            f"and at least {MIN_PIXELS} pixels a side"
        )
    if not 0 < len(array) <= MAX_IMAGES or array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold 1 to {MAX_IMAGES:,} images, as numbers")
    white, (low, high) = (255 if array.dtype.kind in "iu" else 1), (array.min(), array.max())
    if array.dtype.kind == "f" and high > 2 and np.array_equal(array, array.round()):
        white = 255  # as scikit-learn's fetch_openml gives them
    if not -FLOAT_SLACK <= low <= high <= white + FLOAT_SLACK:
        raise InputError(
            f"{name} ranges from {low:g} to {high:g}, but pixels are integers in 0..255 or floats "
            "in 0..1, and not normalised"
        )
    return (array if white == 255 else (array * np.float32(255)).round()).astype(np.uint8)


def as_labels(array: NDArray[Any], name: str, count: int) -> list[Any]:
    has_columns = array.ndim == 2 and len(array) == count and array.shape[1] > 1
    if has_columns and array.dtype.kind in "biuf":
        if not (np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all()):
            raise InputError(f"{name} has the shape {array.shape}, but its rows are not one-hot")
        array = array.argmax(1)
    if array.shape not in ((count,), (count, 1), (1, count)):
        raise InputError(f"{name} has the shape {array.shape}, not one label for {count:,} images")
    values = array.ravel().tolist()
    if array.dtype.kind in "SU" or any(isinstance(value, str) for value in values):
        return list(map(as_text, values))
    known = np.array([value for value in values if value is not None and value == value])
    if known.dtype.kind not in "biuf" or not np.all(np.isfinite(known) & (known == known // 1)):
        raise InputError(f"{name} must hold integers or class names")
    return [int(value) if value is not None and value == value else "" for value in values]
