"""CIFAR-10 and CIFAR-100 in torchvision's format, and their download."""

import pickle
import socket
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
from torchvision.datasets import CIFAR10, CIFAR100
from torchvision.datasets.utils import download_and_extract_archive

from moras.data.labelled import Labelled
from moras.errors import InputError, one_line
from moras.output import terminal

LAYOUTS = {"cifar10": CIFAR10, "cifar100": CIFAR100}
DOWNLOAD_TIMEOUT_SECONDS = 30


class CifarBatches:
    def __init__(self, name: str, root: Path) -> None:
        self.layout = LAYOUTS[name]
        self.folder = root / self.layout.base_folder
        meta = self.folder / self.layout.meta["filename"]
        unpacked = meta.exists() and (self.has("train") or self.has("test"))
        if not unpacked or ((root / self.layout.filename).exists() and not self._is_whole()):
            self._download(root)
        self.classes = [_text(name) for name in _read(meta, self.layout.meta["key"])[0]]

    def _files(self, split: str) -> list[Path]:
        listed = self.layout.train_list if split == "train" else self.layout.test_list
        return [self.folder / name for name, _checksum in listed]

    def _is_whole(self) -> bool:
        return all(path.exists() for path in (*self._files("train"), *self._files("test")))

    def has(self, split: str) -> bool:
        return split != "val" and any(path.exists() for path in self._files(split))

    def read(self, split: str) -> Labelled:
        key = "fine_labels" if self.layout is CIFAR100 else "labels"
        pixels, labels = [], []
        for path in self._files(split):
            array, numbers = _read(path, "data", key)
            content = array.content() if isinstance(array, _Inert) else b""
            known = isinstance(numbers, list) and all(
                n in range(len(self.classes)) for n in numbers
            )
            if not known or not numbers or len(content) != len(numbers) * 3 * 32 * 32:
                raise InputError(f"{path} does not hold labelled 32 x 32 images")
            pixels.append(np.frombuffer(content, np.uint8).reshape(-1, 3, 32, 32))
            labels += numbers
        return Labelled.ordered(np.concatenate(pixels), np.array(labels, np.int64))

    def _download(self, root: Path) -> None:
        layout, previous = self.layout, socket.getdefaulttimeout()
        if not (root / layout.filename).exists():
            terminal.note(f"Downloading {layout.url} to {root}")
        socket.setdefaulttimeout(DOWNLOAD_TIMEOUT_SECONDS)
        try:
            download_and_extract_archive(layout.url, root, None, layout.filename, layout.tgz_md5)
        except (OSError, RuntimeError, HTTPException) as error:
            raise InputError(
                f"the download failed ({one_line(error)}); put {layout.filename} from {layout.url} "
                f"into {root}, or give a --data-dir that holds train/<class>/ folders"
            ) from None
        finally:
            socket.setdefaulttimeout(previous)


class _Inert:
    """Stands in for whatever a batch file names, and only keeps the arguments."""

    parts: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any) -> None:
        self.parts = arguments

    def __setstate__(self, state: Any) -> None:
        self.parts = tuple(state)

    def content(self) -> bytes:
        """An array's bytes, which are the longest of its parts."""
        if len(self.parts) == 2 and self.parts[1] == "latin1":  # how protocol 2 spells bytes
            return str(self.parts[0]).encode("latin1")
        found = [part.content() if isinstance(part, _Inert) else part for part in self.parts]
        return max(
            (bytes(p) for p in found if isinstance(p, bytes | bytearray)), key=len, default=b""
        )


class _BatchReader(pickle.Unpickler):
    """The batches are pickles, so they are read as data: nothing is imported or called."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in ("_reconstruct", "_frombuffer", "ndarray", "dtype", "encode"):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return type(name, (_Inert,), {})


def _read(path: Path, *keys: str) -> list[Any]:
    try:
        with path.open("rb") as file:
            entries = _BatchReader(file, encoding="bytes").load()
        entries = {_text(key): value for key, value in entries.items()}
        return [entries[key] for key in keys]
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(
            f"cannot read the CIFAR file {path} ({one_line(error)}); "
            f"remove {path.parent} to have it unpacked or downloaded again"
        ) from None


def _text(value: Any) -> str:
    if isinstance(value, _Inert):
        value = value.content()
    return value.decode() if isinstance(value, bytes) else str(value)
