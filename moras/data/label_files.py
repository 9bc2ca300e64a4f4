"""Which of a user's tables, lists and folders give the labels, the splits and the groups."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from moras.data.arrays import read_arrays
from moras.data.columns import Ambiguous, Table, label_candidates
from moras.data.finding import Finder
from moras.data.folders import TABLE_SUFFIXES, is_image, own_folders, subfolders, unwrapped
from moras.data.reading import NONE, TableOptions
from moras.data.rows import ImageTable, Row, Rows, is_number, label_key
from moras.data.sources import LABEL_WORDS, Source, add_rows, are_numbered, contradiction
from moras.data.split_names import split_named, split_within, splits_among
from moras.errors import InputError

FIRST_LABEL_FILES = r"metadata|.*labels?|_?(annotations?|classes)|(train|val|test)\w*"
PREDICTIONS = r"(?i)pred(s?\b|s?_|ict)|submission|results?\b"
SHARDS = r"(?i)(.*[\W_])?(part|shard|batch|chunk|images)[\W_]?\d+"
UNREAD_SUFFIXES, MAX_NAMED = (".json", ".xls", ".xlsx", ".ods", ".xml", ".mat", ".npz"), 8


def read_own(place: Path, options: TableOptions) -> ImageTable:
    reader, wanted = _Reader(place, options), options.classes or ()
    if place.is_dir() or place.suffix.lower() in TABLE_SUFFIXES:
        return reader.merged(reader.chosen(reader.sources())).finished(wanted)
    arrays, classes = read_arrays(place)
    tables = {x: Table(place, own, range(len(own["image"]))) for x, own in arrays.items()}
    sources = [Source(t, reader.finder, options, True, x, classes) for x, t in tables.items()]
    for source in sources:
        source.fill()
    table = reader.merged(sources).finished(wanted)
    if not (classes or all(map(is_number, table.classes))):
        table.classes.sort()  # as numpy sorts them
    return table


class _Reader:
    def __init__(self, place: Path, options: TableOptions) -> None:
        self.is_folder, self.options = place.is_dir(), options
        self.root = (place if self.is_folder else place.parent).resolve()
        self.finder, self.inner = Finder(self.root), self.root
        named = [] if self.is_folder else [place.name]
        self.given = [
            self.root / name for name in (*named, *(options.labels or ())) if name != NONE
        ]
        self.passed: dict[str, list[str]] = {}  # the files that were passed over, by the reason
        self.failure: InputError | None = None  # to tell if nothing gives labels
        self.folders: ImageTable | None = None  # if they can be classes
        self.columns: list[str] = []
        self.has_folders = False  # that could be classes, if only by --labels none
        with suppress(InputError):
            if self.is_folder:
                self.inner = unwrapped(self.root)
                classes = (found := own_folders(self.inner)).classes
                are_shards = all(re.fullmatch(SHARDS, name) for name in classes)
                self.has_folders = len(classes) > 1
                self.folders = found if self.has_folders and not are_shards else None

    def _pass(self, path: Path, reason: str) -> None:
        self.passed.setdefault(reason, []).append(os.path.relpath(path, self.root))

    @contextmanager
    def _reading(self, path: Path, *, is_needed: bool) -> Iterator[None]:
        """A table that may be anything is passed over if it makes no sense."""
        try:
            yield
        except InputError as error:
            if path in self.given or (is_needed and not self.options.labels):
                raise
            self.failure = error if isinstance(error, Ambiguous) else self.failure or error
            self._pass(path, str(error).replace(str(path), "it"))

    def _paths(self) -> Iterator[tuple[Path, bool]]:
        """The tables, each with whether it has the name and the place of a labels file."""
        yield from ((path, True) for path in dict.fromkeys(self.given))
        files = self.finder.files if self.is_folder else []
        for path in (Path(file) for file in files if not is_image(file)):
            kind, stem = path.suffix.lower(), path.stem
            if path in self.given or re.match("(?i)~|readme|licen[cs]e", stem):
                continue
            is_home = self.inner.is_relative_to(path.parent) or split_named(path.parent.name)
            rest = re.sub(LABEL_WORDS, "", stem)
            is_named = kind != ".txt" and (not rest or split_named(rest))
            if is_first := self.options.is_first_version and kind != ".parquet":
                is_named = kind != ".txt" and re.fullmatch(FIRST_LABEL_FILES, stem.lower())
            if kind in UNREAD_SUFFIXES or (kind == ".txt" and self.finder.find(stem, path)):
                self._pass(path, "moras does not read such files in a folder")
            elif kind in TABLE_SUFFIXES and re.search(PREDICTIONS, stem):
                self._pass(path, "the name is one for predictions; see --labels")
            elif is_first and not (is_named and is_home) and (self.folders or kind == ".txt"):
                continue
            elif kind in TABLE_SUFFIXES:
                yield path, bool(is_named and (is_home or kind == ".parquet"))

    def sources(self) -> list[Source]:
        opened, filled = [], []
        for path, is_named in self._paths():
            with self._reading(path, is_needed=is_named and _is_of_labels(path)):
                opened.append(
                    Source(Table.read(path, self.finder), self.finder, self.options, is_named)
                )
                self.columns += opened[-1].names
        absent = [
            n
            for n in self.options.inherited
            if getattr(self.options, n) not in (NONE, *self.columns)
        ]
        self.options = replace(self.options, **dict.fromkeys(absent))
        for source in opened:
            source.options = self.options
            if source.is_own_output and source.path not in self.given:
                self._pass(source.path, "it is moras's own output")
            elif source.may_be_a_log and (self.folders or len(opened) > 1):
                self._pass(source.path, "its numbers may mean anything; see --labels")
            else:
                filled.append(source)
        wanted = self.options.label_column
        found = {source: label_candidates(source.table, wanted) for source in filled}
        sure = [source for source in filled if all(found[source])]
        own = (s.table.columns.get(found[s][0][0], ()) for s in sure if len(found[s][0]) == 1)
        known = {"", *(self.folders.classes if self.folders else ())}.union(*own)
        for source in list(filled):
            path = source.path
            # A competition's table of its test images lacks the column of labels.
            wider = (s for s in found if {*source.names} < {*s.names})
            is_narrower = any({*found[other][0]} - {*source.names} for other in wider)
            is_outranked = self.folders or any(s.is_named >= source.is_named for s in sure)
            may_guess = (
                path in self.given or (source.is_named and _is_of_labels(path))
            ) or not is_outranked
            filled.remove(source)
            with self._reading(
                path, is_needed=source.is_named or source in sure or bool(split_within(path.stem))
            ):
                source.fill(
                    known=known,
                    with_labels=path in self.given or not self.options.labels,
                    may_guess=may_guess and not (is_narrower and split_within(path.stem) == "test"),
                )
                filled.append(source)
        return filled

    def chosen(self, sources: list[Source]) -> list[Source]:
        """Those to use. It refuses if two of them, or one and the folders, contradict each other."""
        given = [source for source in sources if source.path in self.given]
        labelling = [source for source in sources if source.gives("label")]
        if not (labelling or self.folders):
            self._check_columns(sources)
            if sources and self.options.labels != (NONE,):
                raise InputError(f"{sources[0].path} has no column that could hold the labels")
            is_flat = len(subfolders(self.inner)) < 2 or isinstance(self.failure, Ambiguous)
            if self.failure and is_flat and not self.options.labels:
                raise self.failure
            self.folders = own_folders(self.inner)  # which may name the mistake
        others = [] if self.folders and not self.options.label_column else labelling
        base = given or [source for source in labelling if source.is_named] or others
        known = {*(self.folders.rows if self.folders else ())}.union(*(s.rows for s in base))
        has_splits = any(source.gives("split") for source in given)
        wants_lists = not (
            has_splits or self.options.split_column or (base and self.options.is_first_version)
        )
        chosen = list(base)
        for source in (source for source in sources if source not in base):
            is_asked = self.options.split_column and "split" in source.table.parts
            is_wanted = wants_lists or is_asked or not source.gives("split")
            is_whole = source.gives("split") and source.gives("label")
            if is_wanted and (is_whole or not known.isdisjoint(source.rows)):
                chosen.append(source)
            else:
                self._pass(source.path, "other sources give the labels and splits; see --labels")
        self._check_agreement(chosen, with_folders=not base)
        for source in (s for s in chosen if s not in base and not s.gives("split")):
            source.rows = {origin: row for origin, row in source.rows.items() if origin in known}
        return chosen

    def _check_agreement(self, sources: list[Source], *, with_folders: bool) -> None:
        def flags(first: Source) -> str:
            kept = [first]
            for other in sources:
                if other not in kept and not any(contradiction(other.rows, k.rows) for k in kept):
                    kept.append(other)
            return " ".join(f"--labels {shlex.quote(str(each.path))}" for each in kept)

        stored = [source for source in sources if source.holds_images]
        if len({s.path.parent for s in stored if split_within(s.path.stem) == "train"}) > 1:
            raise InputError(f"{self.root} holds several data sets; give one's folder")
        rows: Rows = {}
        for source in sources:
            if origin := contradiction(source.rows, rows):
                rival = next(other for other in sources if contradiction(source.rows, other.rows))
                raise InputError(
                    f"{rival.path} and {source.path} differ in the label or the split of {origin}; "
                    f"give {flags(rival)} or {flags(source)}"
                )
            add_rows(source.rows, rows)
        folders = self.folders.rows if self.folders and with_folders else {}
        if not (origin := contradiction(rows, folders, in_splits=False)):
            return
        if not are_numbered(rows, folders):
            rival = next(s for s in sources if contradiction(s.rows, folders, in_splits=False))
            raise InputError(
                f"{rival.path} and the folders differ in the label of {origin}; "
                f"give {flags(rival)} or --labels none"
            )
        for source in sources:
            source.table.parts.pop("label", None)
            source.rows = {origin: replace(row, label="") for origin, row in source.rows.items()}

    def _check_columns(self, sources: list[Source]) -> None:
        for part in ("image", "label", "split", "group"):
            wanted = getattr(self.options, f"{part}_column")
            is_free = wanted in (None, NONE) or f"{part}_column" in self.options.inherited
            taken = (source.table.parts.get(part, "") for source in sources)
            if not is_free and not any(
                own and (part != "image" or label_key(own) == label_key(wanted)) for own in taken
            ):
                there = (
                    f"; choose from {_some([*dict.fromkeys(self.columns)])}" if self.columns else ""
                )
                raise InputError(f"no table in {self.root} has the --{part}-column {wanted}{there}")

    def merged(self, sources: list[Source]) -> ImageTable:
        self._check_columns(sources)
        table, rows, folders = ImageTable(self.root, {}), dict[str, Row](), self.folders
        for source in sources:
            add_rows(source.rows, rows)
            table.classes += [name for name in source.classes if name not in table.classes]
            name, parts = os.path.relpath(source.path, self.root), source.table.parts
            table.used.append(f"{name} ({', '.join(f'{p}: {c}' for p, c in parts.items())})")
            if unused := list(source.table.columns):
                flags = "--label-column, --split-column and --group-column"
                table.notes.append(
                    f"Not using the column(s) {_some(unused)} of {name}; see {flags}"
                )
        # Where a table says which images are for training, others may be meant for testing.
        lists_training = any(row.split == "train" for row in rows.values())
        is_chosen = any(
            s.gives("label") and (s.holds_images or s.path in self.given) for s in sources
        )
        if folders and not (is_chosen or contradiction(rows, folders.rows, in_splits=False)):
            table.used, table.notes = folders.used + table.used, folders.notes + table.notes
            table.classes, by_folder = folders.classes, folders.rows
            rows = {o: row for o, row in rows.items() if row.label or o in folders.rows}
        else:
            table.notes += [
                "Not using the folders' names as labels; see --labels"
            ] * self.has_folders
            by_folder = self._along_paths(rows)
        held = {origin for origin, row in by_folder.items() if row.split in ("val", "test")}
        for source in () if self.options.split_column else sources:
            is_trained = any(source.rows[o].split == "train" for o in held & source.rows.keys())
            if is_trained and (name := source.table.parts.get("split", "split")).lower() != "split":
                source.table.refuse("split", [name, NONE])
        add_rows(by_folder, rows)
        is_strict = lists_training and not self.options.is_first_version
        table.rows = {o: r for o, r in rows.items() if r.split or not (is_strict and r.label)}
        if count := len(rows) - len(table.rows):
            table.notes.append(f"Leaving out {count:,} images that are in none of your splits")
        table.notes += [f"Not using {_some(names)}: {why}" for why, names in self.passed.items()]
        return table

    def _along_paths(self, rows: Rows) -> Rows:
        """Where tables give the labels, a folder on an image's path may still give its split."""
        splits_in = cache(lambda folder: splits_among(subfolders(folder)))

        @cache
        def split_of(folder: str, label: str) -> str | None:
            if self.root not in (path := Path(folder)).parents:
                return None
            is_deep = self.options.is_first_version and path.parent != self.inner
            own = None if is_deep or label_key(path.name) == label_key(label) else path.name
            return split_of(str(path.parent), label) or splits_in(path.parent).get(own)

        found = {origin: Row(origin) for origin in self.finder.images} if self.is_folder else {}
        for origin, row in rows.items():
            inside = self.folders.rows.get(origin) if self.folders else None
            groups = (
                inside.groups if inside and label_key(inside.label) == label_key(row.label) else {}
            )
            found[origin] = Row(
                row.image, "", split_of(origin.rpartition(os.sep)[0], row.label), groups
            )
        return found


def _is_of_labels(path: Path) -> bool:
    return "label" in path.stem.lower()


def _some(names: list[str]) -> str:
    more = f" and {len(names) - MAX_NAMED:,} more" if len(names) > MAX_NAMED else ""
    return ", ".join(names[:MAX_NAMED]) + more
