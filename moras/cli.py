"""The command line. Commands import their work late, so that --help does not wait for torch."""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter
from pydantic import ValidationError

from moras import terminal
from moras.config import Sources, describe
from moras.errors import InputError, RunError, Stopped
from moras.settings import (
    CalibrateSettings,
    CompareSettings,
    EvaluateSettings,
    RetrainSettings,
    RunSettings,
    SearchSettings,
    Settings,
    TuneSettings,
)

app = App(
    name="moras",
    help="Finds image classifiers that stay accurate under adversarial attack.",
    help_format="plaintext",
    # Presets override most defaults, so showing them would mislead; --dry-run prints the real ones.
    default_parameter=Parameter(show_default=False, negative_iterable=(), allow_repeating=True),
    result_action="return_none",
)

FLAT = Parameter(name="*")
Configs = Annotated[
    list[str] | None,
    Parameter(help="A preset (such as cpu or gpu), a TOML file or a settings.json. Repeatable."),
]
Out = Annotated[Path | None, Parameter(help="The folder for the results.")]
From = Annotated[
    Path | None, Parameter(name="--from", help="The search whose finalist --arch names.")
]
DryRun = Annotated[
    bool, Parameter(negative=(), help="Print the settings and the cost, and store nothing.")
]


def _sources(configs: list[str] | None, flags: Settings | None) -> Sources:
    return Sources.read(configs or [], flags.model_dump(exclude_unset=True) if flags else {})


@app.command(sort_key=0)
def search(
    *,
    config: Configs = None,
    out: Out = None,
    dry_run: DryRun = False,
    flags: Annotated[SearchSettings | None, FLAT] = None,
) -> None:
    """Search for architectures that are accurate and robust."""
    sources = _sources(config, flags)
    from moras.commands import search_command

    search_command(sources, out, dry_run=dry_run)


@app.command(sort_key=1)
def retrain(
    *,
    config: Configs = None,
    out: Out = None,
    search_folder: From = None,
    dry_run: DryRun = False,
    flags: Annotated[RetrainSettings | None, FLAT] = None,
) -> None:
    """Train one architecture fully, then evaluate it."""
    sources = _sources(config, flags)
    from moras.commands import retrain_command

    retrain_command(sources, out, search_folder, dry_run=dry_run)


@app.command(sort_key=2)
def evaluate(
    model: Annotated[Path, Parameter(help="A folder that retrain wrote.")],
    /,
    *,
    config: Configs = None,
    out: Out = None,
    dry_run: DryRun = False,
    flags: Annotated[EvaluateSettings | None, FLAT] = None,
) -> None:
    """Attack a stored model on test images."""
    sources = _sources(config, flags)
    from moras.commands import evaluate_command

    evaluate_command(model, sources, out, dry_run=dry_run)


@app.command(sort_key=3)
def run(
    *,
    config: Configs = None,
    out: Out = None,
    dry_run: DryRun = False,
    flags: Annotated[RunSettings | None, FLAT] = None,
) -> None:
    """Search, then retrain and evaluate every finalist.

    Sizes apply to the search; --retrain.epochs and the like apply to the retraining.
    """
    sources = _sources(config, flags)
    from moras.commands import run_command

    run_command(sources, out, dry_run=dry_run)


@app.command(sort_key=4)
def tune(
    *,
    config: Configs = None,
    out: Out = None,
    search_folder: From = None,
    dry_run: DryRun = False,
    flags: Annotated[TuneSettings | None, FLAT] = None,
) -> None:
    """Tune FP-Better's mu for one architecture, on validation images."""
    sources = _sources(config, flags)
    from moras.studies import tune_command

    tune_command(sources, out, search_folder, dry_run=dry_run)


@app.command(sort_key=5)
def compare(
    *,
    config: Configs = None,
    out: Out = None,
    dry_run: DryRun = False,
    flags: Annotated[CompareSettings | None, FLAT] = None,
) -> None:
    """Train and evaluate a grid of architectures, methods, seeds and other settings."""
    sources = _sources(config, flags)
    from moras.studies import compare_command

    compare_command(sources, out, dry_run=dry_run)


@app.command(sort_key=6)
def calibrate(
    *,
    config: Configs = None,
    out: Out = None,
    dry_run: DryRun = False,
    flags: Annotated[CalibrateSettings | None, FLAT] = None,
) -> None:
    """Train the reference networks like candidates, for the means and deviations in f2."""
    sources = _sources(config, flags)
    from moras.commands import calibrate_command

    calibrate_command(sources, out, dry_run=dry_run)


@contextmanager
def _stopping_on_signals() -> Iterator[None]:
    """Every write is atomic, so a command can be stopped between any two statements."""
    signals = (signal.SIGINT, signal.SIGTERM)

    def stop(number: int, _frame: Any) -> None:
        for other in signals:  # a second one must not cut the tidying short
            signal.signal(other, signal.SIG_IGN)
        raise Stopped("Ctrl-C" if number == signal.SIGINT else "SIGTERM", 128 + number)

    previous = [signal.signal(number, stop) for number in signals]
    try:
        yield
    finally:
        for number, handler in zip(signals, previous, strict=True):
            signal.signal(number, handler)


def execute(arguments: Sequence[str]) -> int:
    """Runs one command line, and returns its exit code."""
    try:
        with _stopping_on_signals():
            app(list(arguments), exit_on_error=False, print_error=False)
    except CycloptsError as error:
        cause = error.__cause__
        return _fail(describe(cause) if isinstance(cause, ValidationError) else str(error), 2)
    except InputError as error:
        return _fail(str(error), 2)
    except RunError as error:
        return _fail(str(error), 1)
    except OSError as error:  # a path that the system refuses to read, or cannot hold
        return _fail(str(error), 2 if error.filename else 1)
    except Stopped as stop:
        terminal.say(f"Stopped by {stop}; finished work is kept.")
        terminal.say(f"To continue: {terminal.command(*arguments)}")
        return stop.exit_code
    return 0


def _fail(message: str, exit_code: int) -> int:
    terminal.note(f"error: {' '.join(message.splitlines())}")
    return exit_code


def main() -> None:
    sys.exit(execute(sys.argv[1:]))
