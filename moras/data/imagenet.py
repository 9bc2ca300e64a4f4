"""Tiny ImageNet and ImageNet. Their test labels are unpublished, so val/ is the test split."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from moras.data.decoding import Sizing
from moras.data.folders import class_folders, image_files, subfolders
from moras.data.reading import ReadOptions, TableImages
from moras.data.rows import Row
from moras.data.tables import read_rows
from moras.errors import InputError


class ImageNet(TableImages):
    inner_folder, side, central_share = "ILSVRC/Data/CLS-LOC", 224, 224 / 256

    def __init__(self, top: Path, options: ReadOptions) -> None:
        root = (top / self.inner_folder if (top / self.inner_folder).is_dir() else top).resolve()
        folders = {"train": root / "train", "test": root / "val"}
        folders = {s: f for s, f in folders.items() if subfolders(f) not in ([], ["images"])}
        table = class_folders(root, folders)
        if not table.classes:
            raise InputError(f"{top} holds no train/<class>/ folders, and no {self.inner_folder}")
        if "test" not in folders and (root / "val").is_dir():
            labels = root / "val/val_annotations.txt"
            labels = labels if labels.exists() else top / "LOC_val_solution.csv"
            # Each line has an image's name, and then starts a cell with its class.
            lines = (cells for _, cells in read_rows(labels) if any(cells[1:2]))
            class_of = {Path(cells[0]).stem: cells[1].split()[0] for cells in lines}
            for path in image_files(root / "val"):
                if Path(path).stem not in class_of:
                    raise InputError(f"{labels} gives no class for {path}")
                table.rows[path] = Row(path, class_of[Path(path).stem], "test")
        super().__init__(table.finished(), options, is_own=False)

    @cached_property
    def sizing(self) -> Sizing:
        sizing = self.options.sizing or Sizing(self.side, self.side)
        return replace(
            sizing, central_share=self.central_share, channels=self.options.channels or 3
        )


class TinyImageNet(ImageNet):
    inner_folder, side, central_share = "tiny-imagenet-200", 64, 1.0
