"""A named data set, read when first needed, and its training and validation images."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from moras.data.decoding import Sizing, resized
from moras.data.digits import Digits
from moras.data.folders import ClassFolders
from moras.data.imagenet import ImageNet, TinyImageNet
from moras.data.labelled import Labelled
from moras.errors import InputError

DEFAULT_DATA_DIR = Path("data")
IMAGENETS = {"imagenet": ImageNet, "tiny-imagenet": TinyImageNet}
CIFAR_BY_CLASSES = {10: "cifar10", 100: "cifar100"}


class Source(Protocol):
    classes: list[str]

    def has(self, split: str) -> bool: ...

    def read(self, split: str) -> Labelled: ...


@dataclass(frozen=True)
class Split:
    train: Labelled
    val: Labelled

    def fingerprint(self) -> str:
        return self.train.fingerprint() + self.val.fingerprint()

    def arrays(self) -> dict[str, NDArray[Any]]:
        return self.train.arrays("train") | self.val.arrays("val")

    def image_hashes(self) -> dict[str, list[str]]:
        return {"train": self.train.hex_hashes(), "val": self.val.hex_hashes()}


class Dataset:
    def __init__(
        self, name: str, folder: Path | None, size: int | None = None, stream: bool | None = None
    ) -> None:
        if folder and not folder.is_dir():
            raise InputError(f"the data folder {folder} does not exist; see --data-dir")
        self.name, self.folder = name, folder or DEFAULT_DATA_DIR
        self.size, self.stream = size, stream
        self._splits: dict[tuple[int | None, int], Split] = {}

    @cached_property
    def _source(self) -> Source:
        if self.name == "digits":
            return Digits()
        if self.name in IMAGENETS:
            return IMAGENETS[self.name](self.folder, self.size, self.stream)
        folders = ClassFolders(self.folder, self.size, self.stream)
        count = len(folders.classes)
        if count == 0:
            from moras.data.cifar import CifarBatches  # torchvision is slow to import

            return CifarBatches(self.name, self.folder)
        if count == 1:
            raise InputError(f"{self.folder} holds a single class")
        if CIFAR_BY_CLASSES.get(count, self.name) != self.name:
            raise InputError(f"{self.folder} holds {count} classes, so it is not {self.name}")
        return folders

    @property
    def classes(self) -> list[str]:
        return self._source.classes

    @cached_property
    def test(self) -> Labelled:
        return self._read("test")

    @cached_property
    def available(self) -> Labelled:
        """The training split, less any image that is also a test image."""
        images = self._read("train")
        if not self._source.has("test"):
            return images
        return images.without(self.test)

    def _read(self, split: str) -> Labelled:
        if not self._source.has(split):
            raise InputError(f"{self.folder} holds no {split} images of {self.name}")
        images = self._source.read(split)
        if self.size and images.image_shape[1:] != (self.size, self.size):
            pixels = resized(np.asarray(images.pixels), Sizing(self.size, self.size))
            return Labelled.ordered(pixels, images.labels)
        return images

    def split(self, train_images: int | None, val_images: int) -> Split:
        """The same for every seed; a smaller validation set is the start of a larger one."""
        if (train_images, val_images) not in self._splits:
            self._splits[train_images, val_images] = self._split(train_images, val_images)
        return self._splits[train_images, val_images]

    def _split(self, train_images: int | None, val_images: int) -> Split:
        val = self.available[:val_images]
        rest = self.available[val_images:].without(val)
        if len(rest) < (train_images or 2):
            raise InputError(
                f"{self.name} has {len(self.available):,} usable training images, too few for "
                f"--val-images {val_images} and --train-images {train_images or '2 or more'}"
            )
        return Split(rest[:train_images], val)
