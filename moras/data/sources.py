"""The rows that one table gives, and how the rows of several sources compare and add up."""

import re
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

from moras.data import columns
from moras.data.columns import Ambiguous, Table
from moras.data.finding import Finder
from moras.data.reading import TableOptions
from moras.data.rows import Row, Rows, is_number, label_key, missing_labels
from moras.data.split_names import split_named, split_value, split_within
from moras.errors import InputError

LABEL_WORDS = r"(?i)[-_ ]?(labels?|metadata|annotations?|^_classes|-\d+-of-\d+.*)[-_ ]?"
COUNTER_NAMES = r"epochs?|(global)?steps?|iter(ations?)?"
OWN_OUTPUTS = ({"file", "class", "confidence"}, {"split", "file", "label", "image"})


@dataclass(eq=False)
class Source:
    table: Table
    finder: Finder
    options: TableOptions
    is_named: bool = True  # by the user, or as the manual names labels files
    is_alone: bool = False  # then a name like pap-test-2020 is the data's, and not a split's
    array: str = ""  # of the images, in an .npz file
    classes: list[str] = field(default_factory=list)
    rows: Rows = field(default_factory=dict)

    def __post_init__(self) -> None:
        table, self.path = self.table, self.table.path
        self.names = list(table.columns)
        is_hash = re.fullmatch("h[0-9a-f]{16}", str(table.columns.get("image", [""])[0]))
        is_worded = str(table.columns.get("confidence", [""])[0]).isalpha()  # such as "high"
        self.is_own_output = OWN_OUTPUTS[bool(is_hash)] <= set(self.names) and not is_worded
        self.images: list[Any] = columns.take_images(table, self.finder, self.options.image_column)
        self.holds_images = not isinstance(self.images[0], str)

    @property
    def may_be_a_log(self) -> bool:
        """Epochs, steps and the numbers of classes match numbered files by chance."""
        if columns.is_named(self.table.parts["image"], COUNTER_NAMES):
            return True
        if self.is_named or self.holds_images or not is_number(self.images[0]):
            return False
        if any(all(map(split_value, map(str, {*own}))) for own in self.table.columns.values()):
            return False
        if not split_within(self.path.stem) and 2 * len(self.images) < len(self.finder.images):
            return True
        is_id = columns.is_named(self.table.parts["image"], f"{columns.IMAGE_NAMES}|.*id")
        return not is_id and any(map(columns.is_measured, self.table.columns.values()))

    def gives(self, part: str) -> bool:
        return any(getattr(row, part) for row in self.rows.values())

    def fill(
        self, *, with_labels: bool = True, may_guess: bool = True, known: Set[str] = frozenset()
    ) -> None:
        """To guess is to take labels from a column that only repeats its values.

        A column that holds `known` labels, which other sources give, needs no guess.
        """
        table, splits = self.table, columns.take_splits(self.table, self.options)
        candidates, is_sure = columns.label_candidates(table, self.options.label_column)
        alike = [n for n, own in table.columns.items() if known >= {*own} > {*own} & {"", "0", "1"}]
        if alike and not is_sure:
            candidates, is_sure = alike, True
        labels = [""] * len(splits)
        if candidates and with_labels and (is_sure or may_guess):
            labels, self.classes = columns.take_labels(table, candidates, self.classes)
        groups = columns.take_groups(table, self.options.group_column, labels)
        missing, named = missing_labels(set(labels)), self._split_by_name()
        for place, (image, label) in enumerate(zip(self.images, labels, strict=True)):
            origin = f"{self.array or self.path}[{place}]"
            if not self.holds_images:
                found = self.finder.find(image, self.path, splits[place], label)
                if not found and label in missing:
                    continue
                if len(found) != 1:
                    fault = f"could be {found[0]} or {found[1]}" if found else "is no image there"
                    kind = Ambiguous if splits[place] else InputError  # no split may get lost
                    raise kind(f"{table.where(place)} names {image!r}, which {fault}")
                origin = image = found[0]
            own = {name: cells[place] for name, cells in groups.items()}
            row = {origin: Row(image, label, splits[place] or named, own)}
            if contradiction(row, self.rows):
                raise Ambiguous(
                    f"{table.where(place)} gives {origin} a second label or split, but moras "
                    "takes only one for each image"
                )
            add_rows(row, self.rows)

    def _lists_all(self) -> bool:
        return not self.holds_images and len({*self.images}) >= len(self.finder.images) > 0

    def _split_by_name(self) -> str | None:
        stem, folder = self.path.stem, self.path.parent
        if self.array:
            return None
        if self.holds_images and folder != self.finder.root:
            return split_within(stem) or split_within(folder.name)
        home = None if self.options.is_first_version else split_named(folder.name)
        if home in ("val", "test") and folder != self.finder.root:  # wherever its images lie
            return split_within(stem) or home
        if self.options.is_first_version or self.is_alone or self._lists_all():
            return split_named(stem) or split_named(re.sub(LABEL_WORDS, "", stem))
        return split_within(stem)


def contradiction(rows: Rows, others: Rows, *, in_splits: bool = True) -> str | None:
    """The first image about which they differ."""
    for origin, row in rows.items():
        if other := others.get(origin):
            if in_splits and row.split and other.split and row.split != other.split:
                return origin
            differ = row.label != other.label and label_key(row.label) != label_key(other.label)
            if differ and not missing_labels({row.label, other.label}):
                return origin
    return None


def are_numbered(rows: Rows, folders: Rows) -> bool:
    """Whether the labels are just a number for each folder."""
    pairs = {(row.label, folders[o].label) for o, row in rows.items() if row.label and o in folders}
    numbers, names = map(set, zip(*pairs, strict=True))
    is_renamed = all(map(is_number, numbers)) and numbers != names
    return is_renamed and len(pairs) == len(numbers) == len(names)


def add_rows(rows: Rows, into: Rows) -> None:
    """They only fill the gaps of rows that are already there."""
    for origin, row in rows.items():
        if (own := into.setdefault(origin, row)) is not row:
            label = row.label if row.label and missing_labels({own.label}) else own.label
            into[origin] = Row(row.image, label, own.split or row.split, row.groups | own.groups)
