"""The ways a command ends early. Each message is one line for the user."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

MAX_QUOTED = 400


class InputError(ValueError):
    """The user's input is at fault: exit code 2."""


class RunError(RuntimeError):
    """The work was begun and failed: exit code 1."""


class Stopped(BaseException):
    """A signal or the time limit. Not an `Exception`, so that nothing swallows it."""

    def __init__(self, cause: str, exit_code: int) -> None:
        super().__init__(cause)
        self.exit_code = exit_code


@contextmanager
def as_input_error() -> Iterator[None]:
    """Passes on a library's complaint about a name or a genome."""
    try:
        yield
    except ValueError as error:
        raise InputError(str(error)) from None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    matches = get_close_matches(word, list(choices), n=1)
    return f"; did you mean {matches[0]!r}?" if matches else ""


def one_line(error: BaseException) -> str:
    """A first line that ends with a colon has its cause on the next."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    kept = lines[: 2 if lines and lines[0].endswith(":") else 1]
    return (
        f"{type(error).__name__}: {' '.join(kept)[:MAX_QUOTED]}" if kept else type(error).__name__
    )
