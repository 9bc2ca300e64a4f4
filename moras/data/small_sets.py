"""MNIST, Fashion-MNIST and SVHN, which torchvision downloads and reads."""

from pathlib import Path
from typing import Any

import numpy as np
from torchvision import datasets

from moras.data.arrays import as_pixels
from moras.data.labelled import Labelled
from moras.errors import InputError, one_line

KINDS = {"mnist": datasets.MNIST, "fashion-mnist": datasets.FashionMNIST, "svhn": datasets.SVHN}


class SmallSet:
    def __init__(self, name: str, root: Path) -> None:
        self.name, self.root = name, root
        is_of_digits = name != "fashion-mnist"
        self.classes = list("0123456789" if is_of_digits else datasets.FashionMNIST.classes)

    def has(self, split: str) -> bool:
        return split != "val"

    def read(self, split: str) -> Labelled:
        which: Any = {"split": split} if self.name == "svhn" else {"train": split == "train"}
        try:
            found = KINDS[self.name](str(self.root), download=True, **which)
        except Exception as error:  # of the network, or of a damaged file
            raise InputError(
                f"cannot get {self.name} ({one_line(error)}); "
                f"put torchvision's files for it into {self.root}"
            ) from None
        labels = found.labels if self.name == "svhn" else found.targets.tolist()
        pixels = found.data if self.name == "svhn" else found.data.numpy()
        return Labelled.ordered(as_pixels(pixels, self.name), np.asarray(labels, np.int64))
