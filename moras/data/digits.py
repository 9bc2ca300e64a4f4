"""The 8 x 8 handwritten digits that come with scikit-learn."""

import numpy as np

from moras.data.labelled import Labelled

TEST_IMAGES = 360


class Digits:
    def __init__(self) -> None:
        from sklearn.datasets import load_digits  # slow to import, and only needed here

        digits = load_digits()
        pixels = (digits.images[:, None] * (255 / 16)).round().astype(np.uint8)
        self.images = Labelled.ordered(pixels, digits.target.astype(np.int64))
        self.classes = [str(name) for name in digits.target_names]

    def has(self, split: str) -> bool:
        return split != "val"

    def read(self, split: str) -> Labelled:
        return self.images[:TEST_IMAGES] if split == "test" else self.images[TEST_IMAGES:]
