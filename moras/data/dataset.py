"""A data set, read when first needed, and its training, validation and test images."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from moras.data.copies import Sketches, remembered_pairs, with_copies
from moras.data.decoding import Files, Sizing, resized, with_channels
from moras.data.digits import Digits
from moras.data.first_copies import with_copies_grouped
from moras.data.folders import class_folders, split_folders
from moras.data.groups import Groups
from moras.data.imagenet import ImageNet, TinyImageNet
from moras.data.label_files import read_own
from moras.data.labelled import Labelled
from moras.data.reading import MAX_KEPT_SIDE, NONE, ReadOptions, TableImages, TableOptions
from moras.data.rows import ImageTable
from moras.data.split_names import SPELLINGS
from moras.errors import InputError
from moras.settings.early import check_dataset
from moras.settings.parsing import DATASETS, dataset_label

DEFAULT_DATA_DIR = Path("data")
IMAGENETS = {"imagenet": ImageNet, "tiny-imagenet": TinyImageNet}
CIFAR_BY_CLASSES = {10: "cifar10", 100: "cifar100"}
LARGER_BY = 1.5
HELD_OUT_SHARE, MAX_TEST_IMAGES, MIN_IMAGES = 0.2, 10_000, 10


class Source(Protocol):
    classes: list[str]

    def has(self, split: str) -> bool: ...

    def read(self, split: str) -> Labelled: ...


@dataclass(frozen=True)
class Split:
    train: Labelled
    val: Labelled
    kept_out: int  # training images that are copies of validation or test images

    def fingerprint(self) -> str:
        return self.train.fingerprint() + self.val.fingerprint()

    def arrays(self) -> dict[str, NDArray[Any]]:
        return self.train.arrays("train") | self.val.arrays("val")


class Dataset:
    def __init__(self, name: str, folder: Path | None, **options: Any) -> None:
        """`name` is a built-in data set's, or the path of the user's own. See `ReadOptions`."""
        self.own = None if name in DATASETS else Path(name)
        check_dataset(name, folder)
        self.name, self.folder = dataset_label(name), self.own or folder or DEFAULT_DATA_DIR
        self.options, self._named = ReadOptions(**options), (name, folder)
        self.left_out: dict[str, int] = {}  # of each split, the images of other classes
        self._variants = {self.options: self}
        self._tables: dict[TableOptions, ImageTable] = {}
        self._parts: dict[str, Labelled] = {}
        self._splits: dict[tuple[int | None, int], Split] = {}

    @cached_property
    def images(self) -> TableImages:
        """Of a user's own data."""
        if (options := self.options.for_table) not in self._tables:
            self._tables[options] = read_own(self.folder, options)
        return TableImages(self._tables[options], self.options)

    @cached_property
    def _source(self) -> Source:
        if self.own:
            return self.images
        if self.name in ("mnist", "fashion-mnist", "svhn"):
            from moras.data.small_sets import SmallSet

            return SmallSet(self.name, self.folder)
        if self.name == "digits":
            return Digits()
        if self.name in IMAGENETS:
            return IMAGENETS[self.name](self.folder, self.options)
        folders = class_folders(root := self.folder.resolve(), split_folders(root))
        count = len(folders.classes)
        if count == 0:
            from moras.data.cifar import CifarBatches  # torchvision is slow to import

            return CifarBatches(self.name, self.folder)
        if CIFAR_BY_CLASSES.get(count, self.name) != self.name:
            raise InputError(f"{self.folder} holds {count} classes, so it is not {self.name}")
        return TableImages(folders.finished(), self.options, is_own=False)

    @property
    def classes(self) -> list[str]:
        return list(self.options.classes or self._source.classes)

    @property
    def found_classes(self) -> list[str]:
        """Those that the data has, whatever was asked for."""
        return self._source.classes

    @property
    def bit_depth(self) -> int:
        """8 for data without 16-bit files."""
        return self.images.sizing.bit_depth if self.own and self.images.are_files else 8

    @property
    def typical_side(self) -> float:
        """The longer one of a user's own images, before they are resized."""
        return float(np.median([max(size) for size in self.images.sizes()]))

    @property
    def is_of_photos(self) -> bool:
        """Whether these are a user's own images, too large to be used at their own size."""
        return bool(self.own) and self.typical_side > MAX_KEPT_SIDE

    @property
    def photos(self) -> int:
        return len(next(iter(self.images.rows.values())))

    def larger(self, train: Labelled) -> Labelled | None:
        """Copies with more pixels, so that zoomed crops of them are sharp."""
        channels, *size = train.image_shape
        height, width = (round(LARGER_BY * side) for side in size)
        if not self.own or self.typical_side <= max(size):
            return None
        options = {"channels": channels, "near_copies": False}
        larger = self.reading(sizing=Sizing(height, width), **options)
        return larger.part("train").at(train.origins)

    def reading(self, **changes: Any) -> "Dataset":
        """The same data, read with other options."""
        if (options := replace(self.options, **changes)) not in self._variants:
            self._variants[options] = Dataset(*self._named, **vars(options))
            self._variants[options]._tables = self._tables
        return self._variants[options]

    @property
    def central_share(self) -> float | None:
        return self._source.central_share if isinstance(self._source, ImageNet) else None

    def has(self, split: str) -> bool:
        return self._source.has(split)

    def part(self, split: str) -> Labelled:
        """As it is stored, before any split is made from it."""
        if not self.has(split):
            raise InputError(f"{self.folder} holds no {split} images of {self.name}")
        if self.own:
            return self._grouped[0][split]
        if split not in self._parts:
            self._parts[split] = self._read(split)
        return self._parts[split]

    @property
    def groups(self) -> Groups | None:
        """None for built-in data, and under --split-version 1."""
        return self._grouped[1] if self.own else None

    @cached_property
    def _grouped(self) -> tuple[dict[str, Labelled], Groups | None]:
        options = self.options
        parts = {split: self._read(split) for split in filter(self.has, SPELLINGS)}
        if options.is_first_version and options.near_copies:
            grouped = with_copies_grouped([*parts.values()], [self.own, options])
            parts = dict(zip(parts, grouped, strict=True))
        if options.is_first_version:
            return parts, None
        pairs = np.empty((0, 2), np.uint64)
        if options.near_copies:
            pairs = remembered_pairs(Sketches.of(*parts.values()), [self.own, options.for_table])
        rows = {} if options.group_column == NONE else self.images.table.rows
        groups = Groups(parts, rows, pairs, asked=bool(options.group_column))
        return {s: replace(p, groups=groups.copy_numbers(p)) for s, p in parts.items()}, groups

    def _read(self, split: str) -> Labelled:
        images, options = self._source.read(split), self.options
        if not isinstance(pixels := images.pixels, Files):
            pixels = resized(pixels, options.sizing) if options.sizing else pixels
            if (pixels := with_channels(pixels, options.channels)) is not images.pixels:
                images = Labelled.ordered(pixels, images.labels)
        if not options.classes:
            return images
        numbers = {name: number for number, name in enumerate(options.classes)}
        labels = np.array([numbers.get(name, -1) for name in self.found_classes])[images.labels]
        self.left_out[split] = int((labels < 0).sum())
        if (labels < 0).all():
            raise InputError(
                f"the {split} images are of none of --classes, but of {self.found_classes[0]} "
                "and the like"
            )
        return replace(images, labels=labels)[labels >= 0].in_order()

    def _divided(self, images: Labelled, count: int, spare: int = 0) -> tuple[Labelled, Labelled]:
        """About `count` images to hold out, and the rest."""
        if not self.groups:
            return images[:count], images[count:]
        held = self.groups.held_out(images, count, spare=spare)
        if count and not held.any():
            raise InputError(f"{self.folder} has too few distinct images a class to hold any out")
        if not (held[:count].all() and held.sum() == count):  # so that prefixes stay stratified
            return images[held].in_order(), images[~held].in_order()
        return images[:count], images[count:]

    def are_copies(self, images: Labelled, others: Labelled) -> NDArray[np.bool_]:
        if self.groups:
            return np.isin(images.hashes, with_copies(others.hashes, self.groups.pairs))
        return np.isin(images.hashes, others.hashes) | np.isin(images.groups, others.groups)

    def _without(self, images: Labelled, held: Labelled) -> Labelled:
        """Less the copies of `held`. Near ones stay in a class that has nothing else."""
        is_copy = self.are_copies(images, held)
        if self.groups:
            has_others = np.isin(images.labels, images.labels[~is_copy])
            is_copy &= has_others | np.isin(images.hashes, held.hashes)
        return images[~is_copy] if is_copy.any() else images

    @property
    def makes_test(self) -> bool:
        return bool(self.own) and not self.has("test")

    @cached_property
    def test(self) -> Labelled:
        return self._made_test[0] if self.makes_test else self.part("test")

    @cached_property
    def _made_test(self) -> tuple[Labelled, Labelled]:
        count = min(MAX_TEST_IMAGES, round(HELD_OUT_SHARE * len(self.part("train"))))
        return self._divided(self.part("train"), count, spare=not self.has("val"))

    @property
    def _unheld(self) -> Labelled:
        return self._made_test[1] if self.makes_test else self.part("train")

    @cached_property
    def _given_val(self) -> Labelled | None:
        return self._without_test(self.part("val")) if self.has("val") else None

    def _without_test(self, images: Labelled) -> Labelled:
        return self._without(images, self.test) if self.own or self.has("test") else images

    @cached_property
    def available(self) -> Labelled:
        """The training split, less any image that is also in another."""
        if len(self.classes) == 1:
            raise InputError(
                f"{self.folder} holds a single class, {self.classes[0]}; "
                "it must hold a folder or a label for each class"
            )
        if self.own and (count := len(self.part("train"))) < MIN_IMAGES:
            raise InputError(f"{self.folder} holds {count} images; it takes at least {MIN_IMAGES}")
        if self.options.classes and (absent := set(self.classes) - set(self.found_classes)):
            raise InputError(f"--classes names {min(absent)}, which {self.folder} lacks")
        images = self._without_test(self._unheld)
        images = images if self._given_val is None else self._without(images, self._given_val)
        if self.groups and len(lost := np.setdiff1d(self.part("train").labels, images.labels)):
            name = self.classes[min(lost)]
            raise InputError(f"all training images of the class {name} are also held out")
        return images

    @property
    def max_val_images(self) -> int:
        """That a preset may take."""
        held = int(HELD_OUT_SHARE * len(self.available))
        return max(2, held if self._given_val is None else len(self._given_val))

    def split(self, train_images: int | None, val_images: int) -> Split:
        """The same for every seed; a smaller validation set is the start of a larger one."""
        if (train_images, val_images) not in self._splits:
            self._splits[train_images, val_images] = self._split(train_images, val_images)
        return self._splits[train_images, val_images]

    def _split(self, train_images: int | None, val_images: int) -> Split:
        rest, taken = self.available, 0
        if self._given_val is None:
            val, rest = self._divided(rest, val_images)
            rest, taken = self._without(rest, val), len(val)
        elif len(val := self._given_val[:val_images]) < val_images:
            raise InputError(
                f"{self.folder} has {len(val):,} validation images that are not test images, "
                f"too few for --val-images {val_images}"
            )
        if len(rest) < (train_images or 2) or (taken and val_images > len(self.available) - 2):
            raise InputError(
                f"{self.name} has {len(self.available):,} usable training images, too few for "
                f"--val-images {val_images} and --train-images {train_images or '2 or more'}"
            )
        return Split(rest[:train_images], val, len(self._unheld) - taken - len(rest))
