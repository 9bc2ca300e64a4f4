"""The command line. Commands import their work late, so that --help does not wait for torch."""

import json
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import App, CycloptsError, Parameter
from pydantic import ValidationError

from moras import api, terminal
from moras.config import Sources, describe
from moras.errors import InputError, RunError, Stopped
from moras.formats import as_csv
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
from moras.workers import server

if TYPE_CHECKING:
    from moras.commands.plan import Plan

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
Model = Annotated[Path, Parameter(help="A model's folder, or a run's for its recommended model.")]
Checkpoint = Annotated[Literal["best", "last"], Parameter(help="Which weights. Default: best.")]
DryRun = Annotated[
    bool, Parameter(negative=(), help="Print the settings and the cost, and store nothing.")
]


def _sources(configs: list[str] | None, flags: Settings | None) -> Sources:
    sources = Sources.read(configs or [], flags.model_dump(exclude_unset=True) if flags else {})
    if not any(layer.get("ray") or layer.get("table") for layer in sources.layers):
        server.start_early()
    return sources


def _follow(plan: "Plan[Any]", *, dry_run: bool) -> None:
    from moras.costs.printing import print_costs

    if dry_run:
        print_costs(plan.context, plan.costs)
    elif words := plan.next_step(plan.carry_out()):
        terminal.suggest(*words)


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
    from moras.commands.searches import plan_search

    _follow(plan_search(sources, out), dry_run=dry_run)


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
    from moras.commands.models import plan_retrain

    _follow(plan_retrain(sources, out, search_folder), dry_run=dry_run)


@app.command(sort_key=2)
def evaluate(
    model: Annotated[str, Parameter(help="A model's or a run's folder, or module:function.")],
    /,
    *,
    config: Configs = None,
    out: Out = None,
    dry_run: DryRun = False,
    flags: Annotated[EvaluateSettings | None, FLAT] = None,
) -> None:
    """Attack a model on test images."""
    sources = _sources(config, flags)
    from moras.commands.models import plan_evaluate

    _follow(plan_evaluate(model, sources, out), dry_run=dry_run)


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
    from moras.commands.run import plan_run

    _follow(plan_run(sources, out), dry_run=dry_run)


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
    from moras.commands.studies import plan_tune

    _follow(plan_tune(sources, out, search_folder), dry_run=dry_run)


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
    from moras.commands.studies import plan_compare

    _follow(plan_compare(sources, out), dry_run=dry_run)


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
    from moras.commands.searches import plan_calibrate

    _follow(plan_calibrate(sources, out), dry_run=dry_run)


@app.command(sort_key=7)
def report(folder: Annotated[Path, Parameter(help="Any folder of results.")], /) -> None:
    """Build a folder's report.html again, also while it is in use."""
    terminal.say(str(api.report(folder)))


@app.command(sort_key=8)
def export(model: Model, /, *, out: Out = None, checkpoint: Checkpoint = "best") -> None:
    """Write a model as ONNX and for torch.export, and check both against the original."""
    files = api.export(model, out=out, checkpoint=checkpoint)
    for path in (files.onnx, files.torch_export):
        terminal.say(str(path))
    terminal.note(f"Their logits are within {files.largest_difference:.1e} of the original's")


@app.command(sort_key=9)
def predict(
    model: Model,
    images: Annotated[list[Path], Parameter(help="Image files, or folders of them.")],
    /,
    *,
    format: Annotated[Literal["table", "csv", "json"], Parameter(help="Default: table.")] = "table",
    checkpoint: Checkpoint = "best",
) -> None:
    """Print each image's class and the model's confidence."""
    found = api.predict(model, images, checkpoint=checkpoint)
    rows = [{"file": p.file, "class": p.label, "confidence": p.confidence} for p in found]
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
    sys.exit(execute(sys.argv[1:]))
