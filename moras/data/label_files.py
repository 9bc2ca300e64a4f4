"""The one reading of a user's tables, lists and folders, or a refusal with the flag for each."""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path

from moras.data.arrays import read_arrays
from moras.data.candidates import Candidates, labels_flag
from moras.data.columns import Ambiguous, Table
from moras.data.folders import TABLE_SUFFIXES, own_folders, subfolders
from moras.data.reading import NONE, TableOptions
from moras.data.rows import ImageTable, Row, Rows, is_number, label_key
from moras.data.sources import Source, add_rows, are_numbered, contradiction
from moras.data.split_names import split_named, split_within, splits_among
from moras.errors import InputError

MAX_NAMED = 8


def read_own(place: Path, options: TableOptions) -> ImageTable:
    found = Candidates(place, options)
    try:
        if place.is_dir() or place.suffix.lower() in TABLE_SUFFIXES:
            return _merged(found, _chosen(found, found.sources()))
        if options.labels:
            raise InputError(f"{place} holds its own labels, so --labels does not apply to it")
        (arrays, classes), sources = read_arrays(place), []
        for name, columns in arrays.items():
            found.columns |= dict.fromkeys(columns)
            own = Table(place, columns, range(len(columns["image"])))
            sources.append(Source(own, found.finder, options, array=name, classes=classes))
            sources[-1].fill()
    except Ambiguous as error:
        raise InputError(str(error)) from None
    table = _merged(found, sources)
    empty = set(classes) - {row.label for row in table.rows.values()}
    if empty and "train" in table.splits:
        raise InputError(f"the class {min(empty)} has no training images")
    if not (classes or all(map(is_number, table.classes))):
        table.classes.sort()  # as numpy sorts them
    return table


def _chosen(found: Candidates, sources: list[Source]) -> list[Source]:
    """The labels are the given files', else the named files', else the folders', else any table's.

    Other tables may add splits and groups, but must agree.
    """
    options, given = found.options, [source for source in sources if source.path in found.given]
    labelling = [source for source in sources if source.gives("label")]
    if not (labelling or found.folders):
        _check_columns(found, sources)
        is_flat = len(subfolders(found.inner)) < 2 or not found.is_folder
        is_the_cause = is_flat or isinstance(found.failure, Ambiguous)
        if found.failure and is_the_cause and not options.labels:
            raise found.failure
        if sources and is_flat:
            raise InputError(f"{sources[0].path} has no column that could hold the labels")
        found.folders = own_folders(found.inner)  # which may name the mistake
    others = [] if found.folders and not options.label_column else labelling
    base = [source for source in labelling if source.is_named] or others
    chosen = dict.fromkeys([*given, *base])
    known = {*(found.folders.rows if found.folders else ())}.union(*(s.rows for s in base))
    has_splits = any(source.gives("split") for source in given)
    has_splits |= bool(options.split_column or (base and options.is_first_version))
    added = []
    for source in (source for source in sources if source not in chosen):
        is_asked = options.split_column and "split" in source.table.parts
        is_whole = source.gives("split") and source.gives("label")
        is_spare = has_splits and source.gives("split") and not is_asked
        if is_spare or (known.isdisjoint(source.rows) and not is_whole):
            found.pass_over(source.path, "other sources give the labels and splits; see --labels")
        else:
            added.append(source)
    _check_agreement([*chosen, *added], found.folders.rows if found.folders and not base else {})
    for source in (source for source in added if not source.gives("split")):
        source.rows = {origin: row for origin, row in source.rows.items() if origin in known}
    return [*chosen, *added]


def _check_agreement(sources: list[Source], folders: Rows) -> None:
    def flags(first: Source) -> str:
        kept, rows = [first], dict(first.rows)
        for other in sources:
            if other is not first and not contradiction(other.rows, rows):
                kept.append(other)
                add_rows(other.rows, rows)
        return " ".join(labels_flag(each.path) for each in kept)

    stored = (s.path for s in sources if s.holds_images and split_within(s.path.stem) == "train")
    if len(homes := sorted({path.parent for path in stored})) > 1:
        raise InputError(f"{homes[0]} and {homes[1]} each hold a data set; give one's folder")
    forms: dict[str | None, Source] = {}
    for source in (s for s in sources if s.holds_images and not s.is_named):
        first = forms.setdefault(split_within(source.path.stem), source)
        if first.table.parts["image"] != source.table.parts["image"]:
            choices = " or ".join(labels_flag(s.path) for s in (first, source))
            raise InputError(f"two tables may hold the same images in two forms; give {choices}")
    rows: Rows = {}
    for source in sources:
        if origin := contradiction(source.rows, rows):
            rival = next(other for other in sources if contradiction(source.rows, other.rows))
            raise InputError(
                f"{rival.path} and {source.path} differ in the label or the split of {origin}; "
                f"give {flags(rival)} or {flags(source)}"
            )
        add_rows(source.rows, rows)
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


def _check_columns(found: Candidates, sources: list[Source]) -> None:
    """What the user gave must have been followed."""
    for part in ("image", "label", "split", "group"):
        wanted = getattr(found.options, f"{part}_column")
        if wanted in (None, NONE) or f"{part}_column" in found.options.inherited:
            continue
        if not any(source.table.followed(part, wanted) for source in sources):
            there = f"; choose from {_some([*found.columns])}" if found.columns else ""
            raise InputError(f"no table in {found.root} has the --{part}-column {wanted}{there}")


def _merged(found: Candidates, sources: list[Source]) -> ImageTable:
    _check_columns(found, sources)
    table, rows, folders = ImageTable(found.root, {}), dict[str, Row](), found.folders
    table.classes = [*dict.fromkeys(name for source in sources for name in source.classes)]
    unused: dict[str, list[str]] = {}
    for source in sources:
        add_rows(source.rows, rows)
        name, parts = os.path.relpath(source.path, found.root), source.table.parts
        table.used.append(f"{name} ({', '.join(f'{p}: {c}' for p, c in parts.items())})")
        unused.setdefault(_some([*source.table.columns]), []).append(name)
    for names, files in (pair for pair in unused.items() if pair[0]):
        flags = "--label-column, --split-column and --group-column"
        table.notes.append(f"Not using the column(s) {names} of {_some(files)}; see {flags}")
    # Where a table says which images are for training, the others may be meant for testing.
    is_first = found.options.is_first_version
    is_strict = not is_first and any(row.split == "train" for row in rows.values())
    is_chosen = any(s.gives("label") for s in sources if s.holds_images or s.path in found.given)
    if folders and not (is_chosen or contradiction(rows, folders.rows, in_splits=False)):
        table.used, table.notes = folders.used + table.used, folders.notes + table.notes
        table.classes, by_folder = folders.classes, folders.rows
        rows = {origin: row for origin, row in rows.items() if row.label or origin in by_folder}
    else:
        if found.has_folders:
            table.notes.append("Not using the folders' names as labels; see --labels")
        by_folder = _along_paths(found, rows)
    held = {origin for origin, row in by_folder.items() if row.split in ("val", "test")}
    for source in () if found.options.split_column else sources:
        is_trained = any(row.split == "train" for o, row in source.rows.items() if o in held)
        if is_trained and (name := source.table.parts.get("split", "split")).lower() != "split":
            source.table.refuse("split", [name, NONE])
    add_rows(by_folder, rows)
    table.rows = {o: row for o, row in rows.items() if row.split or not (is_strict and row.label)}
    if count := len(rows) - len(table.rows):
        table.notes.append(f"Leaving out {count:,} images that are in none of your splits")
    table.notes += [f"Not using {_some(names)}: {why}" for why, names in found.passed.items()]
    if is_first:  # in which NA was a class
        return table.finished({row.label for row in rows.values()} - {""})
    return table.finished(found.options.classes or ())


def _along_paths(found: Candidates, rows: Rows) -> Rows:
    """Where tables give the labels, an image's folders may still give its split and its group."""
    splits_in, key = cache(lambda folder: splits_among(subfolders(Path(folder)))), cache(label_key)
    root, inner = f"{found.root}{os.sep}", str(found.inner)

    @cache
    def split_of(folder: str, label: str) -> str | None:
        if not folder.startswith(root):
            return None
        parent, name = os.path.split(folder)
        if found.options.is_first_version:
            return split_named(name) if parent == inner else split_of(parent, label)
        own = None if key(name) == label else splits_in(parent).get(name)
        return split_of(parent, label) or own

    own = {origin: Row(origin) for origin in found.finder.images} if found.is_folder else {}
    for origin, row in rows.items():
        inside = found.folders.rows.get(origin) if found.folders else None
        groups = inside.groups if inside and key(inside.label) == key(row.label) else {}
        split = split_of(origin.rpartition(os.sep)[0], key(row.label))
        own[origin] = Row(row.image, "", split, groups)
    return own


def _some(names: list[str]) -> str:
    more = f" and {len(names) - MAX_NAMED:,} more" if len(names) > MAX_NAMED else ""
    return ", ".join(names[:MAX_NAMED]) + more
