"""Which split a folder's or an array's name stands for."""

import re

SPELLINGS = {"train": "train(ing)?", "val": "val(id(ation)?)?", "test": "test(ing)?"}


def split_named(name: str) -> str | None:
    """Such as Train, validation, test_set, seg_test or xtest."""
    for split, spelling in SPELLINGS.items():
        if re.fullmatch(
            rf"(\w+[-_ ]|[xy])?{spelling}([-_ ]?(set|data|images|imgs|labels|[xy]))?", name.lower()
        ):
            return split
    return None
