"""Images in a folder for each class, with or without a folder for each split above those."""

import os
from collections.abc import Iterator
from pathlib import Path

from moras.data.decoding import SUFFIXES
from moras.data.rows import ImageTable, Row, as_text
from moras.data.split_names import SPELLINGS, split_named, splits_among
from moras.errors import InputError

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".txt", ".parquet")
NOT_CLASSES = ("images", "unknown", "unlabeled", "unlabelled")
LEFT_BY_TOOLS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
SUBFOLDERS = ("subfolders", "top subfolders")  # as sources of groups
INSPECTION_FILE, MAX_DEPTH = "inspection.html", 16


def class_folders(root: Path, folders: dict[str, Path]) -> ImageTable:
    """`folders` are the splits'. The folders inside a class's folder are groups."""
    table = ImageTable(root, {}, used=["the folders' names"] if folders else [])
    for split, folder in folders.items():
        names, count = subfolders(folder), len(table.rows)
        table.classes = table.classes or sorted(set(map(as_text, names)))
        classes = set(table.classes)
        for name in names:
            if (label := as_text(name)) not in classes:
                first = next(iter(folders))
                raise InputError(f"{folder} has the class {name}, which the {first} split lacks")
            if not (files := image_files(folder / name)) and split == "train":
                raise InputError(f"{folder / name} holds no images")
            start = len(str(folder / name)) + 1
            for file in files:
                inner = file[start:].rpartition(os.sep)[0]
                groups = dict(zip(SUBFOLDERS, (inner, inner.partition(os.sep)[0]), strict=True))
                own = None if folder == root else split
                table.rows[file] = Row(file, label, own, groups if inner else {})
        if len(table.rows) == count:
            raise InputError(f"{folder} holds no images")
    return table


def split_folders(root: Path) -> dict[str, Path]:
    """A folder named train is a class, not a split, if it holds images and no folders."""
    found: dict[str, Path] = {}
    names = subfolders(root)
    hold_classes = all(subfolders(root / name) for name in names)
    for name, split in sorted(splits_among(names, hold_classes=hold_classes).items()):
        folder = root / name
        if subfolders(folder) and found.setdefault(split, folder) != folder:
            raise InputError(f"both {found[split]} and {folder} look like the {split} split")
    return {split: found[split] for split in SPELLINGS if split in found}


def own_folders(root: Path) -> ImageTable:
    folders, inside = split_folders(root), [root / name for name in subfolders(root)]
    if not inside:
        raise InputError(f"{root} holds no class folders, and no labels file such as labels.csv")
    if folders:
        notes = _settle_splits(folders, inside)
    else:
        _refuse_splits_among(inside)
        folders, notes = {"train": root}, _shared_subfolders(inside)
    for folder in {root, *folders.values()}:
        if loose := sum(is_image(entry.name) for entry in _visible(folder)):
            notes.append(f"Leaving out {loose:,} images in {folder} that are in no class")
    table = class_folders(root, folders)
    table.notes = sorted(notes)
    return table


def _settle_splits(folders: dict[str, Path], inside: list[Path]) -> list[str]:
    """Leaves in `folders` those that hold the classes, and returns notes on the others."""
    others, notes = sorted(filter(image_files, set(inside) - set(folders.values()))), []
    folders |= {split: _undoubled(folder) for split, folder in folders.items()}
    if {"train", "test"} <= folders.keys() and _is_unlabelled(folders["test"]):
        notes.append(f"Leaving out {folders.pop('test')}, whose images have no labels")
    for other in others:
        if split_named(other.name) == "test" and "train" in folders and "test" not in folders:
            notes.append(f"Leaving out {other}, whose images have no labels")
        elif split_named(other.name) not in (None, *folders):
            raise InputError(f"{other} holds images, but no folder for each class")
        elif len(folders) == 1:
            (split,) = folders.values()
            raise InputError(
                f"{split} looks like a split, but {other} like a class; rename or move one"
            )
        else:
            notes.append(f"Leaving out {other}, which is not a split")
    return notes


def unwrapped(folder: Path) -> Path:
    """An archive often unpacks to a folder that holds nothing but the data's folder."""
    for _ in range(MAX_DEPTH):
        names = subfolders(folder)
        if len(names) != 1 or split_named(names[0]):
            break
        files = [entry.name.lower() for entry in _visible(folder / names[0])]
        has_table = any(name.endswith(TABLE_SUFFIXES) for name in files)
        if any(map(is_image, files)) and not has_table:  # so it is a class
            break
        folder /= names[0]
    return folder


def _undoubled(split: Path) -> Path:
    """Such as seg_train/seg_train/<class>/."""
    names = subfolders(split)
    is_doubled = len(names) == 1 and (split_named(names[0]) or names[0].lower() == "images")
    return split / names[0] if is_doubled and subfolders(split / names[0]) else split


def _is_unlabelled(test: Path) -> bool:
    names = subfolders(test)
    return len(names) == 1 and bool(split_named(names[0]) or names[0].lower() in NOT_CLASSES)


def _refuse_splits_among(classes: list[Path]) -> None:
    """Or a model would learn to tell training from test images, or be tested on a mix of both."""
    for siblings in (classes, [classes[0] / name for name in subfolders(classes[0])]):
        if len({*splits_among([folder.name for folder in siblings]).values()}) > 1:
            raise InputError(
                f"{siblings[0].parent} holds splits without classes in them; "
                "lay the images out as train/<class>/ and test/<class>/"
            )


def _shared_subfolders(classes: list[Path]) -> list[str]:
    """Splits under names of their own cannot be told from classes that hold, say, cameras."""
    inner = subfolders(classes[0])
    if len(inner) < 2 or any(subfolders(folder) != inner for folder in classes[1:5]):
        return []
    return [
        f"{classes[0].name} and the folders beside it are taken as the classes, although each "
        f"holds {inner[0]} and {inner[1]}. If they are splits, name them train, val and test"
    ]


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def _visible(folder: Path | str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = (e for e in entries if e.name[0] != "." and e.name not in LEFT_BY_TOOLS)
        return sorted(shown, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[str]:
    """Without those of results, or of nothing but tables, which are neither classes nor splits."""
    inside = (Path(e) for e in _visible(folder) if e.is_dir()) if folder.is_dir() else ()
    return [each.name for each in inside if not (_holds_results(each) or _holds_tables(each))]


def _holds_tables(folder: Path) -> bool:
    with os.scandir(folder) as entries:
        if any(entry.is_dir() or is_image(entry.name) for entry in entries):
            return False
    return any(entry.name.lower().endswith(TABLE_SUFFIXES) for entry in _visible(folder))


def _holds_results(folder: Path) -> bool:
    """They land among the classes when a command is run from there."""
    homes = [folder, *folder.iterdir()] if folder.name == "runs" else [folder]
    markers = ("run.json", "evaluations/chunks.jsonl", INSPECTION_FILE)
    return any(os.access(f"{home}/{name}", os.F_OK) for home in homes for name in markers)


def _walk(folder: Path | str, depth: int) -> Iterator[str]:
    if depth > MAX_DEPTH:
        raise InputError(f"{folder} is over {MAX_DEPTH} folders deep; is a link going in circles?")
    for entry in _visible(folder):
        if not entry.is_dir():
            yield entry.path
        elif not _holds_results(Path(entry)):
            yield from _walk(entry.path, depth + 1)


def all_files(folder: Path) -> list[str]:
    """In it and in the folders below."""
    return list(_walk(folder, 0))


def image_files(folder: Path) -> list[str]:
    return list(filter(is_image, _walk(folder, 0)))
