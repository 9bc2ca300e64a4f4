"""The cells of a CSV, TSV, JSON Lines or text file, however a spreadsheet saved it."""

import csv
import io
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from moras.data.decoding import SUFFIXES
from moras.data.split_names import split_value
from moras.errors import InputError

MAX_BYTES, MAX_TITLE_LINES = 500_000_000, 100
SEPARATORS, ENCODINGS = ",;\t", ["utf_8", "utf_16", "cp1252"]
LISTED_IMAGE = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, SUFFIXES))}))(?:\s+(.*))?", re.I)
Line = tuple[int, list[str]]  # its number, and its cells


def read_rows(path: Path) -> list[Line]:
    """Without empty rows. JSON Lines get their keys as a first row."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES // 10**6} MB")
        fitting = from_bytes(path.read_bytes(), cp_isolation=ENCODINGS, threshold=100)
        # Its own ranking can take UTF-8 with few words for Windows-1252.
        decoded = min(fitting, key=lambda match: ENCODINGS.index(match.encoding), default=None)
        if decoded is None:
            raise ValueError("it is not text; save it as CSV UTF-8")
        text, kind = re.sub(r"\r\n?", "\n", str(decoded)), path.suffix.lower()
        rows = _json_rows(text) if kind == ".jsonl" else _csv_rows(text, is_list=kind == ".txt")
    except OSError as error:
        raise InputError(f"cannot read the table {path}: {error.strerror}") from None
    except (csv.Error, ValueError) as error:
        raise InputError(f"cannot read the table {path}: {str(error).strip()}") from None
    stripped = ((number, list(map(str.strip, cells))) for number, cells in rows)
    return [(number, cells) for number, cells in stripped if any(cells)]


def _csv_rows(text: str, *, is_list: bool) -> list[Line]:
    """Lines of one cell above the table are a title, or Excel's `sep=;`."""
    import pandas  # slow to import

    lines = text.split("\n")
    top = {sep: [_cells(line, sep) for line in lines[:MAX_TITLE_LINES]] for sep in SEPARATORS}

    def evidence(separator: str) -> tuple[int, int]:
        """The true one splits many lines alike. One in a title or in remarks splits fewer."""
        counts = Counter(len(cells) for cells in top[separator] if any(map(str.strip, cells[1:])))
        return max(((count, width) for width, count in counts.items()), default=(0, 0))

    separator = max(SEPARATORS, key=evidence)
    if is_list and evidence(separator)[0] < 0.9 * sum(map(bool, lines[:MAX_TITLE_LINES])) - 2:
        return list(enumerate(_listed(lines), 1))
    start = next((n for n, cells in enumerate(top[separator]) if "".join(cells[1:]).strip()), 0)
    frame = pandas.read_csv(
        io.StringIO("\n".join(lines[start:])),
        sep=separator,
        names=range(1 + max(line.count(separator) for line in lines)),
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    # pandas pads the rows, but a row with more cells than its header must show.
    rows = zip(frame.to_numpy().tolist(), lines[start:], strict=False)
    cut = (c if any(c[(n := line.count(separator) + 1) :]) else c[:n] for c, line in rows)
    return list(enumerate(cut, start + 1))


def _listed(lines: list[str]) -> list[list[str]]:
    """Spaces part the cells, but a file's name and a class's name may have some too."""
    found = [LISTED_IMAGE.fullmatch(line.strip()) for line in lines]
    starts = {split_value(word) for word in {match[1].split()[0] for match in found if match}}
    if len(starts) > 1 and all(starts):  # the split comes first
        parted = [line.strip().partition(" ") for line in lines]
        others = _listed([rest for _, _, rest in parted])
        return [[parts[0], *cells] for parts, cells in zip(parted, others, strict=True)]
    rests = {match[2] or "" for match in found if match}
    ends_in_split = all(split_value(rest.rpartition(" ")[2]) for rest in rests)
    cuts = -1 if all(re.fullmatch(r"[-\d.\s]*", rest) for rest in rests) else int(ends_in_split)
    return [
        [match[1], *(match[2] or "").rsplit(maxsplit=cuts)] if match else line.split()
        for line, match in zip(lines, found, strict=True)
    ]


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator), [])


def _json_rows(text: str) -> list[Line]:
    records = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            records += [(number, {**json.loads(line)})] if line.strip() else []
        except (json.JSONDecodeError, TypeError):
            raise ValueError(f"line {number} is not one JSON object") from None
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    return [(0, keys)] + [(n, [as_cell(record.get(key)) for key in keys]) for n, record in records]


def as_cell(value: Any) -> str:
    """A value of JSON, Parquet or pandas, as a CSV file would hold it."""
    if isinstance(value, list) and len(value) < 2:
        return as_cell(value[0] if value else None)
    if isinstance(value, dict) and "path" in value:
        return as_cell(value["path"])
    return "" if value is None or value != value else str(value).strip()
