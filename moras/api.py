"""The Python API. Keywords are the command line's settings, with underscores for hyphens.

`dataset` is a name, a path, (images, labels), a Dataset, a DataFrame, or a dict of such by split.
Each function imports its work late, so that importing moras does not wait for torch.
"""

import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from inspect import getdoc
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar

from moras import commands
from moras.errors import InputError
from moras.output.notebook import one_output
from moras.results import (
    ComparisonResult,
    EvaluationResult,
    Exported,
    Inspection,
    ModelResult,
    Predictions,
    RunResult,
    SearchResult,
    TuningResult,
)
from moras.settings.declarations import (
    COMMANDS,
    DataSettings,
)
from moras.settings.early import check_exists
from moras.settings.guide import main_settings
from moras.settings.sources import Sources, checked, known
from moras.storage.folder import Result

if TYPE_CHECKING:
    from torch import nn

Place = str | os.PathLike[str]
Config = Place | Sequence[Place]
Model = Place | ModelResult | RunResult
Checkpoint = Literal["best", "last"]
P = ParamSpec("P")
R = TypeVar("R")


def _command(function: Callable[P, R]) -> Callable[P, R]:
    """Lists the main settings for `help`, and keeps a notebook's output in one piece."""

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        with one_output():
            return function(*arguments, **keywords)

    lines = (
        textwrap.fill(f"{name}: {text}", 92, initial_indent="  ", subsequent_indent="      ")
        for name, text in main_settings(function.__name__).items()
    )
    others = f"Any other setting of `moras {function.__name__} --help` is a keyword too."
    call.__doc__ = "\n".join([getdoc(function) or "", "", "Main settings:", *lines, "", others])
    return call


@_command
def search(
    dataset: Any = None,
    *,
    config: Config = (),
    out: Place | None = None,
    epsilon: float | str | None = None,
    norm: str | None = None,
    time_budget: float | str | None = None,
    space: str | None = None,
    budget: int | None = None,
    max_latency: float | str | None = None,
    seed: int | None = None,
    device: str | None = None,
    **settings: Any,
) -> SearchResult:
    """Searches for architectures that are accurate and robust."""
    settings |= _named(locals(), "search")
    sources = _sources("search", dataset, config, settings)
    return commands.plan_search(sources, _path(out)).run()


@_command
def retrain(
    arch: Any = None,
    dataset: Any = None,
    *,
    search: Place | SearchResult | None = None,
    config: Config = (),
    out: Place | None = None,
    epsilon: float | str | None = None,
    norm: str | None = None,
    time_budget: float | str | None = None,
    epochs: int | None = None,
    method: Any = None,
    image_size: int | str | None = None,
    seed: int | None = None,
    device: str | None = None,
    **settings: Any,
) -> ModelResult:
    """Trains and evaluates a name, genes, a torch module, or a search's recommended finalist."""
    settings |= _named(locals(), "retrain")
    named, folder = _architecture(arch, search)
    sources = _sources("retrain", dataset, config, {**settings, **named})
    return commands.plan_retrain(sources, _path(out), folder).run()


@_command
def evaluate(
    model: "Model | nn.Module",
    dataset: Any = None,
    *,
    config: Config = (),
    out: Place | None = None,
    epsilon: float | str | None = None,
    norm: str | None = None,
    attacks: Any = None,
    test_images: int | None = None,
    image_size: int | str | None = None,
    device: str | None = None,
    **settings: Any,
) -> EvaluationResult:
    """Attacks a stored model, a torch module, or the model that `module:function` makes."""
    settings |= _named(locals(), "evaluate")
    sources = _sources("evaluate", dataset, config, settings)
    target: Any = model.folder if isinstance(model, ModelResult | RunResult) else model
    if not (hasattr(target, "state_dict") or isinstance(target, str)):
        target = _by_name(target) if callable(target) else _place(target)
    return commands.plan_evaluate(target, sources, _path(out)).run()


@_command
def run(
    dataset: Any = None,
    *,
    config: Config = (),
    out: Place | None = None,
    epsilon: float | str | None = None,
    norm: str | None = None,
    time_budget: float | str | None = None,
    pretrained: bool | None = None,
    max_latency: float | str | None = None,
    image_size: int | str | None = None,
    seed: int | None = None,
    device: str | None = None,
    **settings: Any,
) -> RunResult:
    """Searches, then retrains and evaluates every finalist. `retrain={...}` sets that stage."""
    settings |= _named(locals(), "run")
    return commands.plan_run(_sources("run", dataset, config, settings), _path(out)).run()


@_command
def tune(
    arch: Any = None,
    dataset: Any = None,
    *,
    search: Place | SearchResult | None = None,
    config: Config = (),
    out: Place | None = None,
    epsilon: float | str | None = None,
    budget: int | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    **settings: Any,
) -> TuningResult:
    """Tunes FP-Better's mu for one architecture, on validation images."""
    settings |= _named(locals(), "tune")
    named, folder = _architecture(arch, search)
    sources = _sources("tune", dataset, config, {**settings, **named})
    return commands.plan_tune(sources, _path(out), folder).run()


@_command
def compare(
    dataset: Any = None,
    *,
    config: Config = (),
    out: Place | None = None,
    arch: Any = None,
    method: Any = None,
    seeds: Any = None,
    epsilon: float | str | None = None,
    norm: str | None = None,
    time_budget: float | str | None = None,
    device: str | None = None,
    **settings: Any,
) -> ComparisonResult:
    """Trains and evaluates a grid of architectures, methods, seeds and other settings."""
    settings |= _named(locals(), "compare")
    sources = _sources("compare", dataset, config, settings)
    return commands.plan_compare(sources, _path(out)).run()


@_command
def calibrate(
    dataset: Any = None, *, config: Config = (), out: Place | None = None, **settings: Any
) -> dict[str, tuple[float, float]]:
    """Trains the reference networks, and returns a search's `error_statistics`."""
    sources = _sources("calibrate", dataset, config, settings)
    return commands.plan_calibrate(sources, _path(out)).run()


def inspect(dataset: Any, *, out: Place | None = None, **settings: Any) -> Inspection:
    """Shows how your data is read, and writes a page of samples and suspected copies.

    The keywords are the settings of `moras inspect --help`, such as `labels` and `group_column`.
    """
    given = known(settings, list(DataSettings.model_fields), "the keywords")
    checked(DataSettings, given)  # before any images are stored
    with one_output():
        return commands.inspect_data(given | {"dataset": _stored(dataset)}, _path(out))


def load(folder: Model, checkpoint: Checkpoint = "best", *, arch: Any = None) -> "nn.Module":
    """A stored model, in eval mode on the CPU: N x C x H x W floats in [0, 1] to logits.

    If its network was passed as a Python object in another process, give that again as `arch`.
    """
    from moras.training.model import StoredModel

    return StoredModel.open(_folder(folder), checkpoint).module(_by_name(arch))


def report(folder: Place | Result) -> Path:
    """Builds a folder's report.html again."""
    path = _existing("folder", getattr(folder, "folder", folder))
    return commands.write_report(path)


def export(model: Model, *, out: Place | None = None, checkpoint: Checkpoint = "best") -> Exported:
    """Writes ONNX and torch.export files, by default into the folder that was named."""
    folder = _folder(model)
    from moras.deployment.exporting import export_model

    return export_model(folder, _path(out), checkpoint)


def predict(model: Model, images: Any, *, checkpoint: Checkpoint = "best") -> Predictions:
    """Classifies image files, those in folders, arrays, tensors and PIL images."""
    folder = _folder(model)
    from moras.deployment.predicting import predict_images

    return predict_images(folder, images, checkpoint)


def _named(arguments: Mapping[str, Any], command: str) -> dict[str, Any]:
    """The settings among a function's named keywords, which are there for editors to show."""
    names = COMMANDS[command].model_fields.keys() - {"dataset"}
    names -= set() if command == "compare" else {"arch"}
    return {name: value for name, value in arguments.items() if name in names and value is not None}


def _place(place: Any) -> Path:
    if not isinstance(place, str | os.PathLike):
        raise InputError(f"expected a path, not the {type(place).__name__} {place!r:.80}")
    return Path(place)


def _existing(what: str, place: Any) -> Path:
    check_exists(what, _place(place))
    return _place(place)


def _path(place: Place | None) -> Path | None:
    return None if place is None else _place(place)


def _folder(model: Model) -> Path:
    return model.folder if isinstance(model, ModelResult | RunResult) else _existing("model", model)


def _architecture(arch: Any, search: Any) -> tuple[dict[str, Any], Path | None]:
    from moras.nas.archive import Finalist

    if isinstance(arch, SearchResult):
        arch, search = arch.recommended, arch
    if isinstance(arch, Finalist):
        if search is None:  # another search may have given its name to other genes
            raise InputError("with a finalist, give its search too, as search=result")
        arch = arch.name
    folder = search.folder if isinstance(search, SearchResult) else _path(search)
    return ({} if arch is None else {"arch": arch}), folder


def _by_name(value: Any) -> Any:
    """A function, a class or a module as the plug-in that it is."""
    if isinstance(value, ModelResult | RunResult):
        return str(value.folder)
    if hasattr(value, "state_dict"):
        from moras.training.modules import registered

        return registered(value)
    if isinstance(value, list | tuple):
        return [_by_name(item) for item in value]
    if isinstance(value, dict):
        return {name: _by_name(item) for name, item in value.items()}
    if not callable(value):
        return value
    if not getattr(value, "__qualname__", "").isidentifier():
        raise InputError(f"{value!r} must be defined at the top level of a module or notebook")
    return f"{value.__module__}:{value.__qualname__}"


def _stored(dataset: Any) -> Place:
    if isinstance(dataset, str | os.PathLike):
        return dataset
    from moras.data.memory import stored_as_file

    return stored_as_file(dataset)


def _sources(command: str, dataset: Any, config: Config, settings: Mapping[str, Any]) -> Sources:
    kind = COMMANDS[command]
    given = _by_name(known(dict(settings), list(kind.model_fields), "the keywords"))
    checked(kind, given)  # before any images are stored
    if dataset is not None:
        given["dataset"] = _stored(dataset)
    configs = config if isinstance(config, list | tuple) else [config]
    flags = checked(kind, given).model_dump(exclude_unset=True)
    return Sources.read([str(_place(name)) for name in configs], flags)
