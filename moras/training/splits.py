"""Which images a model was trained, chosen and tested on."""

import os
from pathlib import Path
from typing import Any

from moras.data import Dataset, Split
from moras.output.formats import as_csv
from moras.storage.files import read_json, write_bytes, write_json


def write_split(folder: Path, dataset: Dataset, split: Split) -> None:
    parts = {"train": split.train, "val": split.val} | (
        {"test": dataset.test} if dataset.own else {}
    )
    hashes = {name: images.hex_hashes() for name, images in parts.items()}
    write_json(folder / "split.json", hashes | {"kept_out": split.kept_out})
    if not dataset.own:
        return
    root = os.fsencode(dataset.own)
    rows = [
        # With ./ in front, no spreadsheet takes a file's name for a formula.
        {
            "split": name,
            "file": os.fsdecode(origin.replace(root, b".", 1)),
            "label": label,
            "image": h,
        }
        for name, images in parts.items()
        for origin, label, h in zip(
            images.origins, images.labels.tolist(), hashes[name], strict=True
        )
    ]
    write_bytes(folder / "split.csv", as_csv(rows).encode(errors="surrogateescape"))


def read_split(folder: Path) -> dict[str, Any]:
    """Empty for a model that was copied without it."""
    return dict(read_json(folder / "split.json")) if (folder / "split.json").exists() else {}
