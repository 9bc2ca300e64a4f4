"""The command line. Commands import their work late, so that --help does not wait for torch."""

import io
import json
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from cyclopts import App, CycloptsError, Parameter
from pydantic import ValidationError

from moras import api, commands
from moras.errors import InputError, RunError, Stopped
from moras.help import Help
from moras.output import terminal
from moras.output.formats import as_csv
from moras.settings import declarations as kinds
from moras.settings.declarations import (
    Settings,
)
from moras.settings.early import check_early
from moras.settings.guide import EXAMPLES
from moras.settings.sources import Sources, describe
from moras.workers import server

app = App(
    name="moras",
    help="Finds image classifiers that stay accurate under adversarial attack.",
    help_format="plaintext",
    # Many defaults depend on the data, so help.py words them; --dry-run prints the real ones.
    default_parameter=Parameter(show_default=False, negative_iterable=(), allow_repeating=True),
    result_action="return_none",
)


@dataclass
class Options:
    config: list[str] = field(default_factory=list)
    """A preset (such as cpu or gpu), a TOML file or a settings.json. Repeatable."""
    out: Path | None = None
    """The folder for the results. Default: a new one in ./runs, or that of the model."""
    dry_run: Annotated[bool, Parameter(negative=())] = False
    """Print the cost and the main settings with their reasons, and store nothing."""
    verbose: Annotated[bool, Parameter(negative=())] = False
    """With --dry-run, list every setting."""


T = TypeVar("T")
Flat = Annotated[T | None, Parameter(name="*")]
Common = Flat[Options]
Out = Annotated[Path | None, Parameter(help="The folder for the results.")]
AnyModel = Annotated[
    str, Parameter(help="A model's or a run's folder, module:function or timm:NAME.")
]
From = Annotated[
    Path | None, Parameter(name="--from", help="The search whose finalist --arch names.")
]
Model = Annotated[Path, Parameter(help="A model's folder, or a run's for its recommended model.")]
Checkpoint = Annotated[Literal["best", "last"], Parameter(help="Which weights. Default: best.")]


def _with_examples(place: int, command: str, summary: str) -> Callable[[Any], None]:
    examples = (f"  moras {command} {flags}" for flags in EXAMPLES[command])
    text = "\n".join([summary, "", "For example,", *examples])
    register: Callable[[Any], Any] = app.command(
        sort_key=place, help=text, help_formatter=Help(command)
    )
    return register


def _perform(command: str, options: Options | None, flags: Settings | None, **own: Any) -> None:
    options = options or Options()
    given = flags.model_dump(exclude_unset=True) if flags else {}
    sources = Sources.read(options.config, given)
    check_early(command, sources, **own)
    if not any(layer.get("ray") or layer.get("table") for layer in sources.layers):
        server.start_early()
    plan = getattr(commands, f"plan_{command}")(sources=sources, out=options.out, **own)
    if options.dry_run:
        plan.print_costs(verbose=options.verbose)
    elif words := plan.next_step(plan.run()):
        terminal.say(f"Next: {terminal.command(*words)}")


@_with_examples(1, "search", "Search for architectures that are accurate and robust.")
def search(*, options: Common = None, flags: Flat[kinds.SearchSettings] = None) -> None:
    _perform("search", options, flags)


@_with_examples(2, "retrain", "Train one architecture fully, then evaluate it.")
def retrain(
    *, search: From = None, options: Common = None, flags: Flat[kinds.RetrainSettings] = None
) -> None:
    _perform("retrain", options, flags, search=search)


@_with_examples(3, "evaluate", "Attack a model on test images.")
def evaluate(
    model: AnyModel, /, *, options: Common = None, flags: Flat[kinds.EvaluateSettings] = None
) -> None:
    _perform("evaluate", options, flags, model=model)


@_with_examples(0, "run", "Find, train and evaluate a robust model for your images. Start here.")
def run(*, options: Common = None, flags: Flat[kinds.RunSettings] = None) -> None:
    _perform("run", options, flags)


@_with_examples(4, "tune", "Tune FP-Better's settings for one architecture, on validation images.")
def tune(
    *, search: From = None, options: Common = None, flags: Flat[kinds.TuneSettings] = None
) -> None:
    _perform("tune", options, flags, search=search)


@_with_examples(
    5, "compare", "Train and evaluate a grid of architectures, methods, seeds and other settings."
)
def compare(*, options: Common = None, flags: Flat[kinds.CompareSettings] = None) -> None:
    _perform("compare", options, flags)


@_with_examples(
    6,
    "calibrate",
    "Train the reference networks that the paper's search measures robustness against.",
)
def calibrate(*, options: Common = None, flags: Flat[kinds.CalibrateSettings] = None) -> None:
    _perform("calibrate", options, flags)


@app.command(sort_key=7)
def inspect(
    data: Annotated[str, Parameter(help="Your images: a folder, a table, Parquet or .npz.")],
    /,
    *,
    out: Out = None,
    flags: Flat[kinds.DataSettings] = None,
) -> None:
    """Show how your data is read, and write a page of samples and suspected copies."""
    given = flags.model_dump(exclude_unset=True) if flags else {}
    commands.inspect_data(given | {"dataset": data}, out)


@app.command(sort_key=10)
def report(folder: Annotated[Path, Parameter(help="Any folder of results.")], /) -> None:
    """Build a folder's report.html again, also while it is in use."""
    terminal.say(str(api.report(folder)))


@app.command(sort_key=8)
def export(model: Model, /, *, out: Out = None, checkpoint: Checkpoint = "best") -> None:
    """Write a model as ONNX and for torch.export, and check both against the original."""
    files = api.export(model, out=out, checkpoint=checkpoint)
    for path in (files.onnx, files.torch_export):
        terminal.say(str(path))
    if files.largest_difference is not None:
        terminal.note(f"Their logits are within {files.largest_difference:.1e} of the original's")
    terminal.note(f"To try it: {terminal.command('predict', model, 'IMAGE_OR_FOLDER')}")


@app.command(sort_key=9)
def predict(
    model: Model,
    images: Annotated[list[Path], Parameter(help="Image files, folders of them, or .npy arrays.")],
    /,
    *,
    format: Annotated[Literal["table", "csv", "json"], Parameter(help="Default: table.")] = "table",
    checkpoint: Checkpoint = "best",
) -> None:
    """Print each image's class and the model's confidence."""
    found = api.predict(model, images, checkpoint=checkpoint)
    rows = found.records()
    if format == "json":
        whole = [row | {"confidences": p.confidences} for row, p in zip(rows, found, strict=True)]
        print(json.dumps(whole, indent=2))
    elif format == "csv":
        print(as_csv(rows), end="")
    else:
        terminal.table(list(rows[0]), ([p.file, p.label, f"{p.confidence:.1%}"] for p in found))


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
    for stream in (sys.stdout, sys.stderr):  # a Windows pipe has no ε
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    sys.exit(execute(sys.argv[1:]))
