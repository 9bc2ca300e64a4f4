"""What each column of a table holds, judged by its values and its name together."""

import math
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from moras.data.arrays import as_pixels
from moras.data.finding import Finder
from moras.data.folders import is_image
from moras.data.parquet import read_parquet
from moras.data.reading import NONE, TableOptions
from moras.data.rows import as_text, is_number, label_key, missing_labels
from moras.data.split_names import split_value, split_within, words
from moras.data.tables import MAX_TITLE_LINES, Line, read_rows
from moras.errors import InputError

IMAGE_NAMES = r"(image|img|file|photo|picture)s?(file)?(name|path|id)?|path|pixelvalues|x"
LABEL_NAMES = r"labels?|finelabel|class|classname|category|target|y"
SPLIT_NAMES = r".*split.*|(sub|data)?set|usage|partition|phase"
GEOMETRY_NAMES = r"(roi|b?box)?[xy](min|max|\d)?|[wh]|width|height|left|top|row|col"
GROUP_NAMES = r"patient|subject|lesion|person|specimen|video|session|series|study|groups?"
MARK_WORDS = {"is", "in", "for", "use", "used", "set", "split", "flag", "image", "img", "data"}
TRUTHS = dict.fromkeys(("1", "true", "yes", "t", "y", "x", "wahr"), True)
TRUTHS |= dict.fromkeys(("0", "false", "no", "f", "n", "falsch", ""), False)
SAMPLED_ROWS, MIN_PIXELS = 200, 16


def is_named(name: str, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, _plain(name)))


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _matters(name: str, cells: list[Any]) -> bool:
    """An empty column of labels does, or another column would be taken for them."""
    return any(cells) or (bool(cells) and is_named(name, "labels?"))


@dataclass
class Table:
    path: Path
    columns: dict[str, list[Any]]  # each is taken out once its part is known
    lines: Sequence[int]
    class_names: dict[str, list[str]] = field(default_factory=dict)  # of columns of numbers
    parts: dict[str, str] = field(default_factory=dict)  # the columns that were taken, by part

    @classmethod
    def read(cls, path: Path, finder: Finder) -> "Table":
        if path.suffix.lower() == ".parquet":
            columns, names = read_parquet(path)
            columns = {name: cells for name, cells in columns.items() if _matters(name, cells)}
            return cls(path, columns, range(1, 1 + len(next(iter(columns.values()), ()))), names)
        header, rows = _header_and_rows(read_rows(path), path, finder)
        columns = {}
        for place, name in enumerate(header):
            cells = [row[place] if place < len(row) else "" for _, row in rows]
            if _matters(name, cells):  # with a space, a repeated name is a candidate too
                columns[f"{name} " if name in columns else name or f"column{place + 1}"] = cells
        return cls(path, columns, [number for number, _ in rows])

    @property
    def is_legend(self) -> bool:
        """A list of the classes names no files, and repeats no value."""
        return len(self.columns) > 1 and all(
            isinstance(cells[0], str) and not is_image(cells[0]) and len({*cells}) == len(cells)
            for cells in self.columns.values()
        )

    def where(self, row: int) -> str:
        unit = "row" if isinstance(self.lines, range) else "line"
        return f"{unit} {self.lines[row]} of {self.path}"

    def given(self, wanted: str) -> list[str]:
        found = [name for name in self.columns if name == wanted]
        return found or [name for name in self.columns if _plain(name) == _plain(wanted)]

    def take(self, part: str, names: Sequence[str]) -> list[list[Any]]:
        self.parts[part] = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
        return [self.columns.pop(name) for name in names]

    def followed(self, part: str, wanted: str) -> bool:
        first = _plain(wanted.split(",")[0])
        return part in self.parts and _plain(self.parts[part]).startswith(first)

    def refuse(self, part: str, names: Iterable[str]) -> NoReturn:
        flags = " or ".join(f"--{part}-column {shlex.quote(name)}" for name in names)
        raise Ambiguous(f"{self.path} can be read in several ways; give {flags}")


class Ambiguous(InputError):
    """Two readings fit, so the table cannot be passed over as one that means nothing."""


def _header_and_rows(lines: list[Line], path: Path, finder: Finder) -> tuple[list[str], list[Line]]:
    """The header is above the first row that names an image, and may be below a title."""
    start, first = None, 1
    for place, (_, cells) in enumerate(lines[:MAX_TITLE_LINES]):
        others = [cell for cell in cells if not is_named(cell, f"{IMAGE_NAMES}|{LABEL_NAMES}")]
        has_names = len(others) < len(cells)
        # A heading or a pixel may be a number that a file is named after.
        may_number = len(cells) <= 2 and not has_names
        names = (cell for cell in others[:MIN_PIXELS] if may_number or not is_number(cell))
        if any(map(is_image, cells)) or any(finder.find(name, path) for name in names):
            first = place
            break
        if has_names and (start is None or len(cells) >= len(lines[start][1])):
            start = place
    start = first - 1 if start is None else start
    header = lines[start][1] if 0 <= start < len(lines) else []
    rows = [line for line in lines[start + 1 :] if line[1] != header]
    width = max((len(cells) for _, cells in rows), default=0)
    if not header:
        is_pair = sum(any(c[n : n + 1] != [""] for _, c in rows) for n in range(width)) == 2
        has_labels = is_pair and not all(split_value(cells[-1]) for _, cells in rows)
        return ["", "label"] if has_labels and is_image(rows[0][1][0]) else [""] * width, rows
    longer = [number for number, cells in rows if any(cells[len(header) :])]
    if len(longer) == len(rows) > 0 and not (is_image(rows[0][1][0]) and len(header) > 1):
        return ["", *header], rows  # R writes no heading above the rows' names
    if longer:
        raise Ambiguous(f"line {longer[0]} of {path} has more cells than the header; add quotes")
    return header, rows


def take_images(table: Table, finder: Finder, wanted: str | None) -> list[Any]:
    """Cells that name files, or else the images themselves."""
    names = (table.given(wanted) if wanted else []) or list(table.columns)
    top = {name: table.columns[name][:SAMPLED_ROWS] for name in names}
    found = [name for name in names if top[name] and not isinstance(top[name][0], str)]
    files = found or [name for name in names if any(map(is_image, top[name]))]
    if not found:
        numbers = [] if files else _pixel_columns(table, names)
        others = files or [name for name in names if name not in numbers]
        matches = {n: [finder.find(cell, table.path)[:1] for cell in top[n]] for n in others}
        counts = {name: len({m[0] for m in own if m}) for name, own in matches.items()}
        # Beside a column that names the files, many numbers are features or classes.
        names_files = any(2 * counts[name] > len(top[name]) for name in others)
        if numbers and not names_files and (pixels := _take_pixels(table, numbers)) is not None:
            return list(pixels)
        found = [name for name in counts if 2 * counts[name] > max(counts.values())]
        found = [n for n in found if files or not is_measured(top[n])]
        # Row numbers and other ids match the names of numbered files by chance.
        found = [name for name in found if not is_number(top[name][0])] or found
        found = [name for name in found if not is_named(name, r"column1|unnamed0|index")] or found
        found = found[:1] if all(matches[name] == matches[found[0]] for name in found) else found
    if not (found := [name for name in found if is_named(name, IMAGE_NAMES)] or found):
        raise InputError(f"no column of {table.path} names the images in {finder.root}")
    if len(found) > 1:
        table.refuse("image", found)
    return table.take("image", found)[0]


def _pixel_columns(table: Table, names: list[str]) -> list[str]:
    """Those whose names differ only in a number, or one whose cells list many numbers."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"\d+", "0", name), []).append(name)
    if len(found := max(alike.values(), key=len, default=[])) >= MIN_PIXELS:
        return found
    many = rf"\[?([\d.]+[\s,]+){{{MIN_PIXELS - 1},}}[\d.]+\]?"
    return [name for name in names if re.fullmatch(many, table.columns[name][0])][:1]


def _take_pixels(table: Table, names: list[str]) -> Any:
    rows = zip(*(table.columns[name] for name in names), strict=True)
    texts = (" ".join(row).strip("[]").replace(",", " ") for row in rows)
    try:
        values = np.array([np.array(text.split(), np.float32) for text in texts])
    except ValueError:
        raise InputError(f"the pixels in {table.path} are not equally many numbers") from None
    if np.isin(values, (0, 1)).all() and values.sum(1).max() <= 1:  # one-hot labels
        return None
    if 3 * (side := math.isqrt(values.shape[1] // 3)) ** 2 == values.shape[1]:
        forms = [values.reshape(-1, 3, side, side)]
        forms += [values.reshape(-1, side, side, 3).transpose(0, 3, 1, 2)]
        values = min(forms, key=lambda x: np.abs(np.diff(x[:SAMPLED_ROWS])).mean())  # the smoother
    table.take("image", names)
    return as_pixels(values, f"the table of pixels {table.path}")


def _truths(cells: list[Any]) -> list[bool] | None:
    known = {cell: TRUTHS.get(label_key(str(cell)).lower()) for cell in set(cells)}
    return None if None in known.values() else [bool(known[cell]) for cell in cells]


def _one_hot(table: Table) -> list[str]:
    """The columns of 0 and 1, if nearly every row marks one class. One may be called train."""
    marks = {name: own for name, cells in table.columns.items() if (own := _truths(cells))}
    classes = [name for name in marks if not split_within(name)]
    for names in (list(marks), classes) if classes else ():
        sums = np.sum([marks[name] for name in names], 0)
        if len(names) > 1 and sums.max() == 1 and sums.mean() > 0.9:
            return names
    return []


def take_splits(table: Table, options: TableOptions) -> list[str | None]:
    wanted, readings = options.split_column, dict[str, list[str | None]]()
    names = table.given(wanted or "split") if wanted != NONE else []
    searched = [] if wanted or options.is_first_version else list(table.columns)
    classes = {*_one_hot(table), *table.given(options.label_column or "label")} if searched else ()
    marked: dict[str, list[bool]] = {}
    for name in names if wanted else dict.fromkeys([*names, *searched]):
        cells = table.columns[name]
        if name in classes or not all(isinstance(cell, str) for cell in cells[:1]):
            continue
        if split_within(name) and (truths := _truths(cells)):
            marked[name] = truths
            continue
        known = {cell: split_value(cell) for cell in set(cells[:SAMPLED_ROWS])}
        if name in names or any(known.values()):
            known = {cell: split_value(cell) for cell in set(cells)}
            strange = {cell for cell in known if not known[cell]} - missing_labels(known)
            if not strange:
                readings[name] = [known[cell] for cell in cells]
            elif name in names or is_named(name, SPLIT_NAMES) or len({*known.values()}) > 2:
                raise Ambiguous(
                    f"{table.where(cells.index(min(strange)))} has the split {min(strange)!r}, "
                    "not train, val or test; correct it, or give --split-column none"
                )
    if marked:
        marks = {str(split_within(name)): truths for name, truths in marked.items()}
        rest = "test" if "train" in marks and "test" not in marks else None
        order = [split for split in ("test", "val", "train") if split in marks]
        own = [next((s for s in order if marks[s][n]), rest) for n in range(len(table.lines))]
        # A mostly true is_valid may mean that the images are sound, and pcr_test is a finding.
        says_more = any(len({*words(name)} - MARK_WORDS) > 1 for name in marked)
        if not (wanted or readings) and (says_more or 2 * own.count("val") > len(own)):
            table.refuse("split", [*marked, NONE])
        readings[next(iter(marked))] = own
    if len({tuple(split or "train" for split in own) for own in readings.values()}) > 1:
        table.refuse("split", readings)
    if readings:
        table.take("split", list(readings | marked))
    return next(iter(readings.values()), [None] * len(table.lines))


def take_groups(table: Table, wanted: str | None, labels: list[str]) -> dict[str, list[str]]:
    """Identifiers that repeat. One that only restates the class, like species_id, is none."""
    names = table.given(wanted) if wanted else []
    for name in () if wanted else filter(is_group_name, table.columns):
        pairs = [pair for pair in zip(table.columns[name], labels, strict=True) if pair[0]]
        distinct = len({cell for cell, _ in pairs})
        restates = len(set(pairs)) == len({label for _, label in pairs}) and any(labels)
        if distinct < len(pairs) and (not restates or re.match(GROUP_NAMES, _plain(name))):
            names.append(name)
    groups = {}
    for name, cells in zip(names, table.take("group", names) if names else (), strict=True):
        missing = missing_labels(set(cells))
        groups[f"the column {name}"] = ["" if c in missing else label_key(c) for c in cells]
    return groups


def is_measured(cells: list[Any]) -> bool:
    return any(re.fullmatch(r"-?\d*\.\d*[1-9]\d*(e.+)?", str(c)) for c in cells[:SAMPLED_ROWS])


def is_group_name(name: str) -> bool:
    is_id = words(name)[-1:] in (["id"], ["ids"], ["uid"]) and not is_named(name, "(class|label)id")
    return is_id or is_named(name, f"({GROUP_NAMES})(id|name|no|nr|number)?")


def label_candidates(table: Table, wanted: str | None) -> tuple[list[str], bool]:
    """Each as --label-column would name it, and whether their names or form leave no doubt."""
    if wanted:
        is_there = table.given(wanted) or all(map(table.given, wanted.split(",")))
        return [wanted] if is_there else [], True
    names = [name for name, cells in table.columns.items() if isinstance(cells[0], str)]
    if table.given("x") or len(names) > 1:
        numeric = (name for name in names if is_number(table.columns[name][0]))
        places = {n for n in numeric if is_named(n, GEOMETRY_NAMES) and (n != "y" or "x" in names)}
        names = [name for name in names if name not in places]
    named = [name for name in names if is_named(name, LABEL_NAMES)]
    if named := named or [name for name in names if name in table.class_names]:
        return _without_renamings(table, named), True
    hot = _one_hot(table)
    names = [name for name in names if name not in hot]
    # Ids, remarks and measurements hardly repeat.
    distinct = {name: len(set(table.columns[name])) / len(table.lines) for name in names}
    likely = [name for name in names if distinct[name] < 1]
    likely = [name for name in likely if distinct[name] <= 0.5] or likely
    others = [n for n in likely if not (is_group_name(n) or is_measured(table.columns[n]))]
    likely = others or ([] if hot or len(names) > 1 else likely)
    if hot:
        return [",".join(hot), *likely], True
    return likely, len(likely) == 1 and is_named(likely[0], r"column\d+|classid|labelid")


def _without_renamings(table: Table, names: list[str]) -> list[str]:
    """Columns that divide the images alike are one reading, and words tell more than numbers."""
    readings: dict[tuple[int, ...], str] = {}
    for name in sorted(names, key=lambda name: is_number(table.columns[name][0])):
        firsts: dict[str, int] = {}
        division = tuple(firsts.setdefault(cell, len(firsts)) for cell in table.columns[name])
        readings.setdefault(division, name)
    return [name for name in names if name in readings.values()]


def take_labels(
    table: Table, candidates: list[str], classes: list[str]
) -> tuple[list[str], list[str]]:
    """Each row's label, and the classes if the file names them."""
    marks = [_truths(table.columns[name]) for name in candidates if name in table.columns]
    if len(candidates) > 1 and not (len(marks) == len(candidates) > 2 and all(marks)):
        table.refuse("label", candidates)
    names = table.given(candidates[0]) or [table.given(n)[0] for n in candidates[0].split(",")]
    columns = table.take("label", names := candidates if len(candidates) > 1 else names)
    if len(columns) > 1:
        rows = zip(*(_truths(cells) or [False] * len(cells) for cells in columns), strict=True)
        marked = [[name for name, mark in zip(names, row, strict=True) if mark] for row in rows]
        several = next((row for row, own in enumerate(marked) if len(own) > 1), None)
        labels, classes = [as_text("".join(own)) for own in marked], []
    else:
        classes = list(map(as_text, table.class_names.get(names[0], classes)))
        known = {cell: as_text(cell) for cell in set(columns[0])}
        known |= {"-1": "", **{str(n): name for n, name in enumerate(classes)}} if classes else {}
        labels = [known[cell] for cell in columns[0]]
        lists = set() if classes else _lists_among(set(labels))
        several = next((row for row, label in enumerate(labels) if label in lists), None)
    if several is not None:
        raise Ambiguous(
            f"{table.where(several)} gives an image several labels, but moras takes one class for "
            "each; keep one, or name a column of single labels with --label-column"
        )
    return labels, classes


def _lists_among(labels: set[str]) -> set[str]:
    """Such as ['cat', 'dog'], or cat|dog where cat and dog are labels too."""
    parts = {label: re.split(r"\s*[|;,]\s*|\s+", label_key(label)) for label in labels}
    single = {own[0] for own in parts.values() if len(own) == 1}
    lists = {label for label, own in parts.items() if len(own) > 1 and single.issuperset(own)}
    return lists | {label for label in labels if re.search(r"\[.*['\"\d], ?['\"\d].*\]}?$", label)}
