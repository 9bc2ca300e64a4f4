"""Images from Python objects. They are stored as an .npz or a Parquet file, so that the run can be
continued, and its models evaluated, like any other."""

import hashlib
import io
import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from fpbetter.runtime import seeded
from moras.data.arrays import as_labels, as_pixels
from moras.data.columns import IMAGE_NAMES, LABEL_NAMES, is_named
from moras.data.decoding import as_image, in_8_bits
from moras.data.folders import is_image
from moras.data.split_names import split_named
from moras.data.tables import as_cell
from moras.errors import InputError, one_line
from moras.storage.files import write_bytes
from moras.storage.folder import RUNS


def stored_as_file(data: Any) -> Path:
    splits = _by_split(data)
    names = splits.pop("classes", None)
    if isinstance(names, Mapping):
        raise InputError("classes is a list of names, in the order of the labels 0, 1, 2 and so on")
    if not splits or splits.keys() - {"train", "val", "test"}:
        raise InputError(f"a data set's keys are train, val, test and classes, not {list(data)}")
    for split, part in splits.items():
        own = _classes_of(part)
        if names is not None and own is not None and list(own) != list(names):
            raise InputError(f"the {split} Dataset has other classes than the rest")
        names = own if names is None else names
    parts = {split: _items(part, split) for split, part in splits.items()}
    if any(isinstance(part, list) for part in parts.values()):
        return _stored_as_parquet(parts, names)
    arrays, digest = {}, hashlib.blake2b(digest_size=5)
    for split, (images, labels) in parts.items():
        pixels = arrays[f"x_{split}"] = as_pixels(images, f"the array of {split} images")
        checked = as_labels(labels, f"the array of {split} labels", len(pixels))
        arrays[f"y_{split}"] = np.array(checked)
    arrays |= {} if names is None else {"classes": np.array(list(map(str, names)))}
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.shape}".encode() + array.tobytes())
    path = RUNS / "data" / f"arrays-{digest.hexdigest()}.npz"
    if not zipfile.is_zipfile(path):  # absent, or cut short
        content = io.BytesIO()
        np.savez(content, **arrays)  # type: ignore[arg-type]
        write_bytes(path, content.getvalue())
    return path


def _by_split(data: Any) -> dict[str, Any]:
    if isinstance(data, Mapping):
        return {split_named(str(name)) or name: part for name, part in data.items()}
    parts = data if isinstance(data, tuple) else ()
    if len(parts) == 2 and all(isinstance(part, tuple) and len(part) == 2 for part in parts):
        return {"train": parts[0], "test": parts[1]}  # as Keras's load_data returns them
    return {"train": data}


def _stored_as_parquet(parts: dict[str, Any], names: Any) -> Path:
    import pyarrow  # slow to import
    from pyarrow import parquet

    if not all(isinstance(rows, list) for rows in parts.values()):
        raise InputError("the splits' rows differ in their form; give all of them the same keys")
    has_splits = [*parts] != ["train"]
    rows = [row | ({"split": s} if has_splits else {}) for s, own in parts.items() for row in own]
    keys = dict.fromkeys(key for row in rows for key in row)
    table = pyarrow.table({key: [row.get(key) for row in rows] for key in keys})
    if names is not None:
        features = {
            key: {"names": [*map(str, names)]} for key in keys if is_named(key, LABEL_NAMES)
        }
        about = json.dumps({"info": {"features": features}})
        table = table.replace_schema_metadata({"huggingface": about})
    parquet.write_table(table, content := io.BytesIO())
    digest = hashlib.blake2b(content.getvalue(), digest_size=5).hexdigest()
    write_bytes(path := RUNS / "data" / f"table-{digest}.parquet", content.getvalue())
    return path


def _classes_of(part: Any) -> Any:
    if isinstance(features := getattr(part, "features", None), Mapping):  # Hugging Face's
        own = (f for key, f in features.items() if is_named(key, LABEL_NAMES))
        return getattr(next(own, None), "names", None)
    is_subset = isinstance(part, torch.utils.data.Subset)
    classes = _classes_of(part.dataset) if is_subset else getattr(part, "classes", None)
    return None if hasattr(part, "iloc") else classes  # a DataFrame's would be a column


def _item(row: Any) -> Any:
    """An image and its label or, of a row that says more, its cells."""
    if isinstance(row, Mapping):
        keys = [k for n in (IMAGE_NAMES, LABEL_NAMES) for k in row if is_named(str(k), n)]
        if not len(keys) == len(row) == 2 or isinstance(row[keys[0]], str | os.PathLike):
            return _cells(row)
        row = [row[key] for key in keys]
    if isinstance(row[0], str | os.PathLike):
        return _cells({"image": row[0], "label": row[1]})
    return image_array(row[0]), _numpy(row[1])


def _cells(row: Mapping[Any, Any]) -> dict[str, bytes | str | None]:
    return {str(key): _cell(value) for key, value in row.items()}


def _cell(value: Any) -> bytes | str | None:
    if isinstance(value, dict) and "bytes" in value:
        value = value["bytes"] or value["path"]
    if isinstance(value, Image.Image) or getattr(value, "ndim", 0) > 1:
        (pixels,) = as_pixels(image_array(value)[None], "an image")
        as_image(pixels).save(file := io.BytesIO(), "PNG")
        return file.getvalue()
    if isinstance(value, bytes):
        return value
    text = as_cell(value.tolist() if hasattr(value, "tolist") else value)
    is_file = is_image(text) and Path(text).expanduser().is_file()
    return str(Path(text).expanduser().absolute()) if is_file else text or None


def _numpy(value: Any) -> NDArray[Any]:
    return value.numpy(force=True) if torch.is_tensor(value) else np.asarray(value)


def _items(part: Any, split: str) -> Any:
    """Arrays of the images and the labels, or else a list of rows."""
    try:
        if hasattr(part, "iloc"):  # a DataFrame, whose index may hold the files' names
            frame = part.reset_index(drop=part.index.dtype.kind in "iu").astype(object)
            return list(map(_cells, frame.where(frame.notna(), None).to_dict("records")))
        is_pair = isinstance(part, tuple | list) and len(part) == 2
        if is_pair and isinstance(next(iter(part[0]), None), str | os.PathLike):
            return list(map(_item, zip(*part, strict=True)))
        if is_pair:
            return _numpy(part[0]), _numpy(part[1])
        # Seeded, so that a Dataset with random transforms gives the same images when run again.
        with seeded(0, torch.device("cpu")):
            is_indexed = not isinstance(part, torch.utils.data.IterableDataset)
            items = (part[i] for i in range(len(part))) if is_indexed else part
            pairs = list(map(_item, items))
        if isinstance(pairs[0], dict):
            return pairs
        if len({image.shape for image, _ in pairs}) > 1:
            raise ValueError(
                "its images differ in size; resize them, or save them as files or Parquet"
            )
        return np.stack([image for image, _ in pairs]), np.stack([label for _, label in pairs])
    except Exception as error:  # a user's Dataset can raise anything
        raise InputError(
            f"cannot read the {split} data as (images, labels) or a Dataset of such pairs "
            f"({one_line(error)})"
        ) from None


def image_array(image: Any) -> NDArray[Any]:
    if not isinstance(image, Image.Image):
        return _numpy(image)
    return np.asarray(in_8_bits(image).convert("RGB")).transpose(2, 0, 1)
