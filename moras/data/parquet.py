"""Parquet files as Hugging Face stores them: a column of encoded images, or of their paths."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from moras.data.tables import as_cell
from moras.errors import InputError, one_line

ROWS_AT_A_TIME = 256


class Cell(NamedTuple):
    """Where an encoded image lies. It is read when needed, since all of them may not fit."""

    file: Path
    column: str
    row: int


class Encoded(io.BytesIO):
    """An image file in memory, which an error can name."""

    origin = ""

    def __str__(self) -> str:
        return self.origin


def read_parquet(file: Path) -> tuple[dict[str, list[Any]], dict[str, list[str]]]:
    """The columns, and for those that hold numbers of classes the names of these."""
    stored, columns = _opened(file), dict[str, list[Any]]()
    for column in stored.schema_arrow:
        is_encoded = re.search(r"^(struct<.*bytes: )?(large_)?binary", str(column.type))
        if is_encoded and isinstance(next(_contents(file, column.name), None), bytes):
            rows = range(stored.metadata.num_rows)
            columns[column.name] = [Cell(file, column.name, row) for row in rows]
        else:
            columns[column.name] = list(map(as_cell, stored.read([column.name])[0].to_pylist()))
    about = json.loads((stored.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {})
    return columns, {n: f["names"] for n, f in features.items() if "names" in f}


def _contents(file: Path, column: str) -> Iterator[bytes | str | None]:
    for batch in _opened(file).iter_batches(ROWS_AT_A_TIME, columns=[column]):
        for cell in batch[0].to_pylist():
            yield (cell["bytes"] or cell.get("path")) if isinstance(cell, dict) else cell


def encoded(cells: Iterable[Cell]) -> Iterator[Any]:
    """Each as Pillow can open it. The cells of a file come in their order."""
    for (file, column), own in groupby(cells, lambda cell: cell[:2]):
        contents = enumerate(_contents(file, column))
        for cell in own:
            if not (content := next(found for row, found in contents if row == cell.row)):
                raise InputError(f"row {cell.row} of {file} holds no image")
            if isinstance(content, str):
                yield str(file.parent / content)
            else:
                image = Encoded(content)
                image.origin = f"{file}[{cell.row}]"
                yield image


def _opened(file: Path) -> Any:
    from pyarrow import ArrowException, parquet  # slow to import

    try:
        return parquet.ParquetFile(file)
    except (OSError, ArrowException) as error:
        raise InputError(f"cannot read {file} as Parquet ({one_line(error)})") from None
