"""Results on standard output; notes and progress on standard error."""

import io
import os
import re
import shlex
import statistics
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

from rich import box
from rich.console import Console
from rich.table import Table

from moras.output.formats import cells_of

MAX_NAMED_CLASSES = 12


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader that has gone, as with `| head`, is no reason to stop the work."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


_plain = partial(_Console, markup=False, emoji=False, highlight=False, force_jupyter=False)
_out, stderr = _plain(soft_wrap=True), _plain(soft_wrap=True, stderr=True)


class Output(Protocol):
    def write(self, text: str) -> None: ...

    def show_status(self, line: str) -> None: ...


redirected: Output | None = None  # in a notebook


def _print(console: Console, content: str | Table) -> None:
    if not redirected:
        console.print(content)
        return
    text = io.StringIO()
    _plain(file=text, width=1000, soft_wrap=isinstance(content, str), color_system=None).print(
        content
    )
    redirected.write(text.getvalue())


def _printable(text: str) -> str:
    """A file's or a class's name must not steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def say(text: str) -> None:
    _print(_out, _printable(text))


def note(text: str) -> None:
    _print(stderr, _printable(text))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    grid = Table(
        *header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for column in grid.columns[1:]:
        column.justify = "right"
    for row in rows:
        grid.add_row(*map(_printable, row))
    # Wider than any table, since a narrow terminal would otherwise cut the figures short.
    _print(_plain(width=1000), grid)


def command(*words: object) -> str:
    """A command line that can be pasted, for this program as it was started."""
    from_checkout = Path(sys.argv[0]).name == "cli.py"
    program = ["python", sys.argv[0]] if from_checkout else ["moras"]
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([*program, *map(_word, words)])


def _word(value: object) -> str:
    """A path that starts with a dash would be taken for a flag."""
    is_misread = isinstance(value, Path) and str(value).startswith("-")
    return f".{os.sep}{value}" if is_misread else str(value)


def flags(values: Mapping[str, object]) -> list[str]:
    """Settings as a command's words, less those that are None."""
    pairs = ((f"--{n.replace('_', '-')}", _word(v)) for n, v in values.items() if v is not None)
    return [word for pair in pairs for word in pair]


def percent(share: float) -> str:
    return f"{share:.1%}"


def heading(attack: str) -> str:
    """Of a column of accuracies."""
    return {"clean": "clean", "worst": "under all attacks"}.get(attack, f"under {attack}")


def spread(shares: Sequence[float]) -> str:
    """The mean and, if there are several, the deviation."""
    deviation = f" ± {100 * statistics.stdev(shares):.1f}" if len(shares) > 1 else ""
    return f"{100 * statistics.fmean(shares):.1f}{deviation}%"


def accuracies(accuracy: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {percent(share)}" for name, share in accuracy.items())


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def in_255ths(epsilon: float) -> str:
    steps = epsilon * 255
    return f"{round(steps)}/255" if steps and abs(steps - round(steps)) < 1e-9 else f"{epsilon:g}"


def radius(norm: str, epsilon: float) -> str:
    return in_255ths(epsilon) if norm == "linf" else f"{epsilon:g}"


def threat(norm: str, epsilon: float) -> str:
    return f"{'L∞' if norm == 'linf' else 'L2'} at ε = {radius(norm, epsilon)}"


def print_rows(rows: Sequence[Mapping[str, str]]) -> None:
    header, *cells = cells_of(rows)
    table(header, cells)


def classes(names: Sequence[str]) -> str:
    shown = names if len(names) <= MAX_NAMED_CLASSES else [*names[: MAX_NAMED_CLASSES - 2], "…"]
    return f"{len(names):,} classes ({', '.join(shown)})"


def size(image_shape: Sequence[int]) -> str:
    channels, height, width = image_shape
    return f"{height} x {width} {'grey' if channels == 1 else 'RGB'} pixels"
