"""Images stored as train/<class>/ and test/<class>/ folders."""

import os
from functools import cached_property
from pathlib import Path

from moras.data.decoding import Sizing, decode
from moras.data.labelled import Labelled
from moras.data.reading import read_files
from moras.errors import InputError

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".pgm", ".ppm", ".tif", ".tiff", ".webp")

Listing = dict[str, list[str]]  # each class's files


class ClassFolders:
    test_folder = "test"

    def __init__(self, root: Path, size: int | None = None, stream: bool | None = None) -> None:
        self.root, self.size, self.stream = root.resolve(), size, stream
        self.classes = subfolders(self.folder("train" if self.has("train") else "test"))

    def folder(self, split: str) -> Path:
        return self.root / (self.test_folder if split == "test" else split)

    def has(self, split: str) -> bool:
        return bool(subfolders(self.folder(split)))

    def listing(self, split: str) -> Listing:
        folder = self.folder(split)
        return {name: image_files(folder / name) for name in subfolders(folder)}

    @cached_property
    def sizing(self) -> Sizing:
        if self.size:
            return Sizing(self.size, self.size)
        folder = self.folder("train" if self.has("train") else "test") / self.classes[0]
        if not (files := image_files(folder)):
            raise InputError(f"{folder} holds no images")
        _, height, width = decode(files[0]).shape
        return Sizing(height, width)

    def read(self, split: str) -> Labelled:
        folder, paths, labels = self.folder(split), [], []
        for name, files in self.listing(split).items():
            if name not in self.classes:
                raise InputError(f"{folder / name} is a class that {self.folder('train')} lacks")
            if not files and split == "train":
                raise InputError(f"{folder / name} holds no images")
            paths += files
            labels += [self.classes.index(name)] * len(files)
        if not paths:
            raise InputError(f"{folder} holds no images")
        return read_files(folder, paths, labels, self.sizing, self.stream)


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted((e for e in entries if e.name[0] != "."), key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in _visible(folder) if entry.is_dir()] if folder.is_dir() else []


def image_files(folder: Path) -> list[str]:
    return [entry.path for entry in _visible(folder) if entry.name.lower().endswith(SUFFIXES)]
