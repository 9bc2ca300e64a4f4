"""Which image file a table's cell names."""

import os
import re
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from moras.data.folders import all_files, is_image
from moras.data.rows import as_text, is_number, label_key
from moras.data.split_names import split_named, split_within


class Finder:
    """Finds an image by the end of its path, with or without its extension, in any letter case."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._by_end: dict[int, dict[str, list[str]]] = {}

    @cached_property
    def files(self) -> list[str]:
        return all_files(self.root)

    @cached_property
    def images(self) -> list[str]:
        return list(filter(is_image, self.files))

    def find(self, cell: str, table: Path, split: str | None = None, label: str = "") -> list[str]:
        """Several if the cell could mean any of them, even with its row's `split` and `label`."""
        cell = cell.replace("\\", "/")
        beside = os.path.normpath(f"{'' if os.path.isabs(cell) else f'{table.parent}/'}{cell}")  # noqa: PTH117
        if is_image(cell) and os.path.isfile(beside):  # noqa: PTH113  (pathlib is slow)
            return [beside]
        # Label Studio writes a URL, and puts a hash before the name of each uploaded file.
        found = self._ending(cell) or self._ending(re.sub(r"\b[0-9a-f]{8}-", "", unquote(cell)))
        if not found and is_number(cell):  # a spreadsheet drops the zeros in front
            found = self._ends(0).get(label_key(cell).lstrip("0"), [])
        # Where test.csv names an absent test/1.png, train/1.png is only a namesake.
        named = {split_named(part) for part in cell.split("/")[:-1] if found} - {None}
        if named and named == {split_within(table.stem)} - {"train"}:
            found = [file for file in found if self._split_of(file) != "train"]
        for fits in (
            lambda file: file.rpartition(".")[0] == beside,
            lambda file: file.startswith(f"{table.parent}{os.sep}"),
            lambda file: self._split_of(file) == (split or split_within(table.stem)),
            lambda file: label_key(as_text(Path(file).parent.name)) == label_key(label),
        ):
            found = found if len(found) < 2 else list(filter(fits, found)) or found
        return found

    def _split_of(self, file: str) -> str | None:
        return split_within(file[len(str(self.root)) :].rpartition(os.sep)[0])

    def _ending(self, cell: str) -> list[str]:
        parts, found = as_text(cell).casefold().split("/"), list[str]()
        for depth in range(1, len(parts) + 1):
            longer = self._ends(depth).get("/".join(parts[-depth:]), [])
            if len(longer) < 2:
                return longer or found
            found = longer
        return found

    def _ends(self, depth: int) -> dict[str, list[str]]:
        """The images by the last `depth` parts of their paths, and for 0 by their numbers."""
        if depth not in self._by_end:
            ends = self._by_end[depth] = {}
            for file in self.images:
                end = as_text("/".join(file.split(os.sep)[-max(1, depth) :])).casefold()  # noqa: PTH206
                stem = end.rpartition(".")[0]
                for spelling in (end, stem) if depth else (stem.lstrip("0"),):
                    ends.setdefault(spelling, []).append(file)
        return self._by_end[depth]
