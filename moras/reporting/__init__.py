"""report.html, built from nothing but the folder that it describes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from moras import terminal
from moras.errors import InputError, RunError, Stopped


def write_report(folder: Path) -> Path:
    from moras.reporting.page import write_page  # matplotlib is slow to import

    return write_page(folder)


@contextmanager
def reporting(folder: Path) -> Iterator[None]:
    """Leaves a report, also of work that was stopped or that failed."""
    try:
        yield
    except (RunError, Stopped, KeyboardInterrupt):
        with suppress(InputError, RunError):  # the first cause is the one to tell
            write_report(folder)
        raise
    terminal.say(f"Report: {write_report(folder)}")
