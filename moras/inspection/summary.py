"""The sources, counts, groups, copies and sizes of a user's data, as sentences and rows."""

from collections import Counter

import numpy as np

from moras.data import Dataset, Labelled
from moras.data.groups import Groups
from moras.data.split_names import SPELLINGS
from moras.output import terminal


def short_form(dataset: Dataset) -> list[str]:
    """What was read and passed over, and what makes the figures less sure."""
    table, sizes = dataset.images.table, {s: len(rows) for s, rows in dataset.images.rows.items()}
    splits = ", ".join(f"{count:,} {split}" for split, count in sizes.items())
    used = list(dict.fromkeys(table.used))
    lines = [
        f"Read {sum(sizes.values()):,} images{f' ({splits})' if table.has_splits else ''} "
        f"in {len(table.classes):,} classes from {', '.join(used[:6])}{', …' * (len(used) > 6)}",
        *dict.fromkeys(table.notes),
    ]
    tested = {row.label for row in dataset.images.rows.get("test", {}).values()}
    if len(tested) == 1 < len(table.classes):
        lines.append(
            f"Warning: all test images have the label {min(tested)}. If that is only a "
            "placeholder, remove it, or choose the other tables with --labels"
        )
    if paged := dataset.images.paged:
        lines.append(f"Reading only the first page of {len(paged):,} files, such as {paged[0]}")
    return lines + (_about_groups(dataset, dataset.groups) if dataset.groups else [])


def given_parts(dataset: Dataset) -> dict[str, Labelled]:
    return {split: dataset.part(split) for split in SPELLINGS if dataset.has(split)}


def _about_groups(dataset: Dataset, groups: Groups) -> list[str]:
    numbers = [groups.of(part).tolist() for part in given_parts(dataset).values()]
    sizes = Counter(number for own in numbers for number in own)
    lines = []
    if several := [size for size in sizes.values() if size > 1]:
        sources = " and ".join([*groups.sources, *["copies"] * groups.has_copies])
        lines.append(f"{sum(several):,} images are in {len(several):,} groups, by {sources}")
    if groups.too_coarse:
        names = " and ".join(groups.too_coarse)
        lines.append(f"Not grouping by {names}, which would leave too few groups")
    splits = Counter(number for own in numbers for number in set(own))
    if crossing := sum(count > 1 for count in splits.values()):
        lines.append(
            f"Warning: {crossing:,} groups cross your splits. The splits are kept, less any copies "
            "of held-out images; other images of those groups flatter the figures"
        )
    if groups.cut:
        lines.append(
            f"Warning: {terminal.classes([dataset.classes[label] for label in groups.cut])} have "
            "too few groups to fill the splits, so their groups are split in runs of neighbouring "
            "files. The figures flatter; for sound ones, add images of other objects or series"
        )
    return lines


def used_parts(dataset: Dataset) -> dict[str, Labelled]:
    """As a training would have them, with as many validation images as a preset may take."""
    if not dataset.has("train"):
        return given_parts(dataset)
    split = dataset.split(None, dataset.max_val_images)
    return {"train": split.train, "val": split.val, "test": dataset.test}


def counts(dataset: Dataset) -> dict[str, dict[str, int]]:
    """Of each class in each split."""
    tallies = {
        split: np.bincount(part.labels, minlength=len(dataset.classes)).tolist()
        for split, part in used_parts(dataset).items()
    }
    return {
        name: {split: own[label] for split, own in tallies.items()}
        for label, name in enumerate(dataset.classes)
    }


def details(dataset: Dataset) -> list[str]:
    """What the long form adds."""
    given, used = (sum(map(len, parts(dataset).values())) for parts in (given_parts, used_parts))
    sizes = sorted(dataset.images.sizes(), key=np.prod)
    smallest, largest = (f"{height} x {width}" for height, width in (sizes[0], sizes[-1]))
    span = smallest if len(sizes) == 1 else f"{len(sizes):,} sizes, from {smallest} to {largest}"
    parts = given_parts(dataset).values()
    equal = given - len(np.unique(np.concatenate([part.hashes for part in parts])))
    return [
        f"Copies: {equal:,} exact, and {len(dataset.groups.pairs) if dataset.groups else 0:,} "
        f"pairs of near copies; {given - used:,} copies of held-out images are left out",
        f"Heights and widths: {span}",
    ]
