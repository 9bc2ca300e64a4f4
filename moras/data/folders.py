"""Images stored as train/<class>/ and test/<class>/ folders."""

from pathlib import Path

import numpy as np
from PIL import Image

from moras.data.labelled import Labelled
from moras.errors import InputError

SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".pgm", ".ppm", ".tif", ".tiff", ".webp"}


class ClassFolders:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.classes = _class_names(root / "train" if self.has("train") else root / "test")

    def has(self, split: str) -> bool:
        return bool(_class_names(self.root / split))

    def read(self, split: str) -> Labelled:
        paths, labels = [], []
        for name in _class_names(self.root / split):
            folder = self.root / split / name
            if name not in self.classes:
                raise InputError(f"{folder} is a class that {self.root / 'train'} lacks")
            files = [path for path in _visible(folder) if path.suffix.lower() in SUFFIXES]
            if not files and split == "train":
                raise InputError(f"{folder} holds no images")
            paths += files
            labels += [self.classes.index(name)] * len(files)
        if not paths:
            raise InputError(f"{self.root / split} holds no images")
        pixels = np.empty((len(paths), *_decode(paths[0]).shape), np.uint8)
        for row, path in enumerate(paths):
            image = _decode(path)
            if image.shape != pixels.shape[1:]:
                raise InputError(f"{path} differs in size from {paths[0]}")
            pixels[row] = image
        return Labelled.ordered(pixels, np.array(labels, np.int64))


def _visible(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(p.name for p in folder.iterdir()) if name[0] != "."]


def _class_names(folder: Path) -> list[str]:
    return [path.name for path in _visible(folder) if path.is_dir()] if folder.is_dir() else []


def _decode(path: Path) -> np.typing.NDArray[np.uint8]:
    try:
        with Image.open(path) as image:
            return np.asarray(image.convert("RGB")).transpose(2, 0, 1)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from None
