"""Which split a folder's or an array's name stands for."""

import re
from collections.abc import Sequence

SPELLINGS = {"train": "train(ing)?", "val": "val(id(ation)?)?", "test": "test(ing)?"}
OTHER_SPELLINGS = {
    "train": "train(ing)?|trn",
    "test": "test(ing)?|tst|eval(uation)?|h[oe]ld.?out",
    "val": "val(id(ation)?)?|dev",
}


def split_named(name: str) -> str | None:
    """Such as Train, validation, test_set, seg_test or xtest."""
    for split, spelling in SPELLINGS.items():
        if re.fullmatch(
            rf"(\w+[-_ ]|[xy])?{spelling}([-_ ]?(set|data|images|imgs|labels|[xy]))?", name.lower()
        ):
            return split
    return None


def splits_among(names: Sequence[str], *, hold_classes: bool = False) -> dict[str, str]:
    """The split of each of some siblings that stands for one.

    A name that only contains a split's, like train_v2, counts if another differs from it in just
    that word. If all of the siblings `hold_classes`, it is enough that each has such a word.
    """
    alike: dict[str, dict[str, str]] = {}
    for name in names:
        for split, spelling in OTHER_SPELLINGS.items():
            rest, count = re.subn(spelling, "", name.lower(), count=1)
            if count:
                alike.setdefault(re.sub(r"[\W\d_]", "", rest), {})[name] = split
                break
    everyone = {name: split for group in alike.values() for name, split in group.items()}
    groups = [everyone] if hold_classes and len(everyone) == len(names) else alike.values()
    found = {n: s for group in groups if len({*group.values()}) > 1 for n, s in group.items()}
    return found | {name: own for name in names if (own := split_named(name))}


def words(name: str) -> list[str]:
    name = re.sub(r"(?i)h[oe]ld[\W_]?out", "Holdout", name)
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def split_within(name: str) -> str | None:
    """The one split that a table's or a column's name mentions, as testlist01 and is_valid do."""
    endings = "(set|list|data|labels?|images|imgs|split|files)?"
    found = [
        split
        for split, spelling in OTHER_SPELLINGS.items()
        if any(re.fullmatch(f"(is)?({spelling}){endings}", word) for word in words(name))
    ]
    return found[0] if len(found) == 1 else None


def split_value(cell: str) -> str | None:
    """A competition's public test images are for choosing, and its private ones for testing."""
    own = {"publictest": "val", "privatetest": "test"}.get("".join(words(cell)))
    return own or split_named(cell) or (split_within(cell) if len(words(cell)) == 1 else None)
