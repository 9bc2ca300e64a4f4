"""The one table that every source gives: a row of image, label, split and groups for each image."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moras.data.split_names import SPELLINGS
from moras.errors import InputError

MAX_CLASSES, MAX_IMAGES = 5000, 5_000_000
MISSING = r"|#n/a|#nv|#\w+(/0)?[!?]|n/a|<na>|nan|null|na|unlabell?ed|\?"


@dataclass(slots=True)
class Row:
    image: Any  # a file's path, an array of pixels, or a cell of a Parquet file
    label: str = ""
    split: str | None = None
    groups: dict[str, str] = field(default_factory=dict)  # by where each comes from


Rows = dict[str, Row]  # by the image's path, or by its place in a file


@dataclass
class ImageTable:
    root: Path
    rows: Rows
    classes: list[str] = field(default_factory=list)  # if the source names them
    used: list[str] = field(default_factory=list)  # the sources, each as a phrase
    notes: list[str] = field(default_factory=list)  # what was passed over, each as a sentence
    has_splits: bool = False

    def finished(self, wanted: Collection[str] = ()) -> "ImageTable":
        """With clean labels, and only the rows that have one. `wanted` are surely classes."""
        counts = Counter(row.label for row in self.rows.values())
        missing = missing_labels(counts.keys()) - {*self.classes, *wanted}
        tested = {row.label for row in self.rows.values() if row.split == "test"}
        hidden = tested == {"-1"} and any(row.split != "test" for row in self.rows.values())
        names = _class_names(counts, missing, self.classes)
        rows = {
            origin: Row(row.image, names[row.label], row.split or "train", row.groups)
            for origin, row in self.rows.items()
            if row.label in names and not (hidden and row.split == "test")
        }
        if not rows:
            raise InputError(f"{self.root} holds no labelled images")
        notes = list(self.notes)
        if count := len(self.rows) - len(rows):
            marks = f" (marked {', '.join(sorted(missing - {''}))})" if missing - {""} else ""
            notes.append(f"Leaving out {count:,} images in {self.root} that have no label{marks}")
        has_splits = any(row.split for row in self.rows.values())
        table = ImageTable(self.root, rows, self.classes, self.used, notes, has_splits)
        first = {row.label for row in table.of(table.splits[0]).values()}
        table.classes = self.classes or [n for n in dict.fromkeys(names.values()) if n in first]
        table._check(first)
        return table

    @property
    def splits(self) -> list[str]:
        return list(filter({row.split for row in self.rows.values()}.__contains__, SPELLINGS))

    def of(self, split: str) -> Rows:
        return {origin: row for origin, row in self.rows.items() if row.split == split}

    def _check(self, in_first_split: set[str]) -> None:
        first, classes = self.splits[0], set(self.classes)
        if (count := len(classes)) > MAX_CLASSES:
            raise InputError(f"{self.root} holds {count:,} classes; the limit is {MAX_CLASSES:,}")
        if max(Counter(row.split for row in self.rows.values()).values()) > MAX_IMAGES:
            raise InputError(f"{self.root} has a split over the limit of {MAX_IMAGES:,} images")
        if row := next((row for row in self.rows.values() if row.label not in classes), None):
            raise InputError(
                f"the {row.split} split of {self.root} has the label {row.label}, "
                f"which is no class of the {first} split"
            )
        if first == "train" and (empty := {r.label for r in self.rows.values()} - in_first_split):
            raise InputError(f"the class {min(empty)} has no training images")


def as_text(value: Any) -> str:
    """macOS and others spell accents differently, and a name need not be UTF-8 at all."""
    raw = value if isinstance(value, bytes) else os.fsencode("" if value is None else str(value))
    return unicodedata.normalize("NFC", raw.decode(errors="backslashreplace"))


def label_key(label: str) -> str:
    """The same for all spellings of a class. Cat and cat are one, but A and a two."""
    label = re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(label.split()))  # a spreadsheet's 1.0
    return label if len(label) == 1 else label.casefold()


def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"-?\d+([.,]0+)?", text))


def missing_labels(labels: Collection[str]) -> set[str]:
    """None can be a class among words, and NA among codes such as EU, but neither among numbers."""
    missing = {label for label in labels if re.fullmatch(MISSING, label.strip().lower())}
    blanks = {"None", "none", "-", "."}.intersection(labels)
    others = set(labels) - missing - blanks
    if others and all(map(is_number, others)):
        return missing | blanks
    return missing - {"NA"} if all(re.fullmatch("[A-Z]{2}", each) for each in others) else missing


def _class_names(counts: Counter[str], missing: set[str], named: Sequence[str]) -> dict[str, str]:
    """The class of each spelling, in the classes' order. The most frequent spelling names it."""
    keys = {label: label_key(label) for label in counts if label not in missing}
    names, exact = {label_key(name): name for name in named}, set(named)
    for label in sorted(keys, key=lambda label: (-counts[label], label)):
        names.setdefault(keys[label], keys[label] if is_number(label) else label.strip())
    are_numbers = all(map(is_number, names))
    order = sorted(keys, key=lambda label: int(keys[label]) if are_numbers else keys[label])
    return {label: label if label in exact else names[keys[label]] for label in order}
