"""Tiny ImageNet and ImageNet. Their test labels are unpublished, so val/ is the test split."""

import csv
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from moras.data.decoding import Sizing
from moras.data.folders import ClassFolders, Listing, image_files, subfolders
from moras.data.reading import ReadOptions
from moras.errors import InputError


class ImageNet(ClassFolders):
    inner_folder, side, central_share = "ILSVRC/Data/CLS-LOC", 224, 224 / 256

    def __init__(self, root: Path, options: ReadOptions) -> None:
        self.top, inner = root, root / self.inner_folder
        super().__init__(inner if inner.is_dir() else root, options)
        if not self.classes:
            raise InputError(f"{root} holds no train/<class>/ folders, and no {self.inner_folder}")

    @cached_property
    def sizing(self) -> Sizing:
        sizing = self.options.sizing or Sizing(self.side, self.side)
        return replace(
            sizing, central_share=self.central_share, channels=self.options.channels or 3
        )

    def split_folders(self) -> dict[str, Path]:
        folders = {"train": self.root / "train", "test": self.root / "val"}
        return {split: folder for split, folder in folders.items() if folder.is_dir()}

    def listing(self, split: str) -> Listing:
        if split == "train" or subfolders(self.folders[split]):
            return super().listing(split)
        return self._labelled(self.folders[split], self.top / "LOC_val_solution.csv", ",")

    def _labelled(self, folder: Path, labels: Path, delimiter: str) -> Listing:
        """Each line of `labels` has an image's name, and then starts a cell with its class."""
        try:
            with labels.open(encoding="utf-8-sig", newline="") as file:
                rows = [row for row in csv.reader(file, delimiter=delimiter) if len(row) > 1]
        except (OSError, UnicodeError, csv.Error) as error:
            raise InputError(
                f"{folder} has no class folders, and {labels} cannot be read: {error}"
            ) from None
        class_of = {Path(row[0]).stem: row[1].partition(" ")[0] for row in rows}
        listing: Listing = {}
        for path in image_files(folder):
            if Path(path).stem not in class_of:
                raise InputError(f"{labels} gives no class for {path}")
            listing.setdefault(class_of[Path(path).stem], []).append(path)
        return listing


class TinyImageNet(ImageNet):
    inner_folder, side, central_share = "tiny-imagenet-200", 64, 1.0

    def listing(self, split: str) -> Listing:
        folder = self.folders[split]
        if (folder / "images").is_dir():
            return self._labelled(folder / "images", folder / "val_annotations.txt", "\t")
        return ClassFolders.listing(self, split)
