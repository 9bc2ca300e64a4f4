"""All that could give a user's labels and splits: the folders' names, and each table and list."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from moras.data import columns
from moras.data.columns import LABEL_NAMES, Ambiguous, Table, label_candidates
from moras.data.finding import Finder
from moras.data.folders import TABLE_SUFFIXES, is_image, own_folders, unwrapped
from moras.data.reading import NONE, TableOptions
from moras.data.rows import ImageTable
from moras.data.sources import LABEL_WORDS, Source
from moras.data.split_names import split_named, split_within
from moras.errors import InputError

FIRST_LABEL_FILES = r"metadata|.*labels?|_?(annotations?|classes)|(train|val|test)\w*"
PREDICTIONS, RESULTS = r"(?i)pred(s?\b|s?_|ict)|submission", r"(?i)results?\b"
PREDICTED = r"(?i)(^|[\W_])pred(s?$|s?[\W_]|ict)"
SHARDS = r"(?i)(.*[\W_])?(part|shard|batch|chunk|images)[\W_]?\d+"
FIRST_VERSION = "--split-version 1 does not look for it"
UNREAD_SUFFIXES = (".json", ".xls", ".xlsx", ".ods", ".xml", ".mat", ".npz")


def labels_flag(path: Path) -> str:
    return f"--labels {shlex.quote(str(path))}"


class Candidates:
    def __init__(self, place: Path, options: TableOptions) -> None:
        self.is_folder, self.options = place.is_dir(), options
        self.root = (place if self.is_folder else place.parent).resolve()
        self.finder = Finder(self.root)
        self.inner = unwrapped(self.root) if self.is_folder else self.root
        names = [*([] if self.is_folder else [place.name]), *(options.labels or ())]
        self.given = [self.root / name for name in dict.fromkeys(names) if name != NONE]
        self.passed: dict[str, list[str]] = {}  # the files that were passed over, by the reason
        self.failure: InputError | None = None  # of a table, to tell if nothing gives labels
        self.columns: dict[str, None] = {}
        found = ImageTable(self.root, {})
        with suppress(InputError):  # the folders need not be classes
            found = own_folders(self.inner) if self.is_folder else found
        self.has_folders = len(found.classes) > 1
        are_shards = all(re.fullmatch(SHARDS, name) for name in found.classes)
        self.folders = found if self.has_folders and not are_shards else None

    def pass_over(self, path: Path, reason: str) -> None:
        self.passed.setdefault(reason, []).append(os.path.relpath(path, self.root))

    def _distrust(self, path: Path, reason: str) -> None:
        flag = f"if it holds true labels, give {labels_flag(path)}"
        self.failure = self.failure or InputError(f"{path} is not used, since {reason}; {flag}")
        self.pass_over(path, f"{reason}; see --labels")

    @contextmanager
    def _reading(self, path: Path, needed: type[InputError] | None) -> Iterator[None]:
        """A table that may be anything is passed over if it makes no sense.

        The `needed` kind of error is a refusal all the same.
        """
        try:
            yield
        except InputError as error:
            if path in self.given:
                raise
            if needed and isinstance(error, needed) and not self.options.labels:
                way_out = ". To use the folders' names, give --labels none" * self.has_folders
                raise InputError(f"{error}{way_out}") from None
            self.failure = error if isinstance(error, Ambiguous) else self.failure or error
            self.pass_over(path, str(error).replace(str(path), "it"))

    def _paths(self) -> Iterator[tuple[Path, bool]]:
        """The tables, each with whether it has the name and the place of a labels file."""
        yield from ((path, True) for path in self.given)
        for path in () if self.is_folder else sorted(set(self.root.glob("*.*")) - {*self.given}):
            if path.suffix.lower() in TABLE_SUFFIXES and split_within(path.stem):
                self.pass_over(path, "only the file that you gave is read; see --labels")
        files = self.finder.files if self.is_folder else []
        for path in (Path(file) for file in files if not is_image(file)):
            kind, stem = path.suffix.lower(), path.stem
            if path in self.given or re.match("(?i)~|readme|licen[cs]e", stem):
                continue
            is_first = self.options.is_first_version and kind != ".parquet"
            rest = re.sub(LABEL_WORDS, "", stem)
            fits = bool(not rest or split_named(rest))
            fits = bool(re.fullmatch(FIRST_LABEL_FILES, stem.lower())) if is_first else fits
            is_home = self.inner.is_relative_to(path.parent) or split_named(path.parent.name)
            is_named = fits and kind != ".txt" and bool(is_home or kind == ".parquet")
            if kind in UNREAD_SUFFIXES or (kind == ".txt" and self.finder.find(stem, path)):
                self.pass_over(path, "moras does not read such files in a folder")
            elif kind not in TABLE_SUFFIXES:
                continue
            elif re.search(PREDICTIONS, stem) or (re.search(RESULTS, stem) and not is_first):
                self._distrust(path, "the name is one for predictions")
            elif is_first and not is_named and (self.has_folders or kind == ".txt"):
                self.pass_over(path, FIRST_VERSION)
            else:
                yield path, is_named

    def _yields_to_folders(self, table: Table) -> str | None:
        """The reason, if it does."""
        if table.path in self.given or not self.has_folders or self.options.label_column:
            return None
        if table.is_legend and not split_within(table.path.stem):
            return "no value in it repeats, so it holds no images' labels"
        has_labels = any(columns.is_named(n, f"{LABEL_NAMES}|column2") for n in table.columns)
        is_older = self.options.is_first_version and table.path.suffix.lower() != ".parquet"
        return FIRST_VERSION if is_older and not has_labels else None

    def _opened(self) -> list[Source]:
        """The tables that hold or name images."""
        opened = []
        for path, is_named in self._paths():
            is_needed = is_named and "label" in path.stem.lower()
            with self._reading(path, InputError if is_needed else None):
                table = Table.read(path, self.finder)
                self.columns |= dict.fromkeys(table.columns)
                if reason := self._yields_to_folders(table):
                    self.pass_over(path, reason)
                    continue
                source = Source(table, self.finder, self.options, is_named)
                is_stray = not (is_named or self.options.is_first_version)
                if source.is_own_output and path not in self.given:
                    self._distrust(path, "it is moras's own output")
                elif is_stray and any(re.search(PREDICTED, name) for name in source.names):
                    self._distrust(path, "it holds predictions")
                else:
                    opened.append(source)
        logs = [s for s in opened if s.may_be_a_log and s.path not in self.given]
        for source in logs if self.folders or len(opened) > 1 else ():
            self.pass_over(source.path, "its numbers may mean anything; see --labels")
            opened.remove(source)
        if not all(source.holds_images for source in opened):
            for source in [s for s in opened if s.holds_images and not s.is_named]:
                self.pass_over(source.path, "it may hold the image files again; see --labels")
                opened.remove(source)
        options, there = self.options, {NONE, *self.columns}
        absent: Any = {n: None for n in options.inherited if getattr(options, n) not in there}
        self.options = replace(options, **absent)
        return opened

    def sources(self) -> list[Source]:
        """With their rows. Labels are only guessed where no better source has any."""
        opened, filled, options = self._opened(), [], self.options
        found = {source: label_candidates(source.table, options.label_column) for source in opened}
        sure = {source: names[0] for source, (names, is_sure) in found.items() if names and is_sure}
        known = {"", *(self.folders.classes if self.folders else ())}
        known.update(*(source.table.columns.get(name, ()) for source, name in sure.items()))
        ranks = {source.is_named for source in sure}
        forms = {
            (frozenset(source.names), frozenset(names)) for source, (names, _) in found.items()
        }
        is_settled = options.labels == (NONE,) or any(
            found[s][0] for s in opened if s.path in self.given
        )
        for source in opened:
            stem, own, source.options = source.path.stem, {*source.names}, options
            source.is_alone = len(opened) == 1 and not self.folders
            is_meant = source.path in self.given or (source.is_named and "label" in stem.lower())
            is_outranked = self.folders or any(rank >= source.is_named for rank in ranks)
            # A competition's table of its test images lacks the column of labels.
            is_narrower = any(own < wider and not own >= names for wider, names in forms)
            is_unlabelled = is_narrower and split_within(stem) == "test"
            is_needed = source.is_named or source in sure or split_within(stem)
            with self._reading(source.path, InputError if is_needed else Ambiguous):
                source.fill(
                    with_labels=source.path in self.given or not is_settled,
                    may_guess=(is_meant or not is_outranked) and not is_unlabelled,
                    known=known,
                )
                filled.append(source)
        return filled
