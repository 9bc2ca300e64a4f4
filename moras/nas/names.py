"""Finalists' names, and the search that each one refers to."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from fpbetter.plugins import MAIN
from moras.errors import InputError, as_input_error
from moras.nas.archive import Finalist
from moras.output import terminal
from moras.settings import migrate
from moras.settings.declarations import SearchSettings
from moras.settings.parsing import dataset_label
from moras.settings.scopes import Scope, names_in
from moras.settings.sources import CONFIGS, Request, Values
from moras.storage.files import read_json, read_versioned, short_hash
from moras.storage.folder import RUNS, RunFolder
from moras.training.model import WEIGHTS_SUFFIXES, how_to_load
from search_spaces import find_architecture
from search_spaces.blueprint import DEFAULT_SPACE, Architecture
from search_spaces.resnet import DEEP, ResNet

SHIPPED = "the finalists shipped with moras"
RESNETS = {"default-resnet": ResNet.default, "deep-resnet": DEEP}
PAPER_NAMES = {
    "MORNet-cifar10": "MORNet-V1",
    "MORNet-cifar100": "MORNet-V2",
    "MORNet-cifar10-fgsm": "MORNet-F1",
    "MORNet-cifar100-fgsm": "MORNet-F2",
    "SGANet-cifar10": "SGANet",
}


def family(settings: SearchSettings) -> str:
    """Another objective, another space or a table gives other names, so that none is shadowed."""
    parts = [
        "SGANet" if settings.objective == "clean" else "MORNet",
        "table" if settings.table else dataset_label(settings.dataset),
        settings.space.rpartition(":")[2] if settings.space != DEFAULT_SPACE else None,
        settings.objective if settings.objective not in ("mean", "clean") else None,
    ]
    name = "-".join(filter(None, parts))
    return PAPER_NAMES.get(name, name)


def is_finalist_name(text: str) -> bool:
    return text.lower().startswith(("mornet", "sganet")) and ":" not in text


@dataclass(frozen=True)
class NamedFinalist:
    finalist: Finalist
    recommended: Finalist
    settings: Values  # of its search
    where: str
    finished: bool
    chosen: set[str]  # the settings in which its search departs from its presets

    @property
    def architecture(self) -> Architecture:
        return Architecture(self.finalist.genes, space=self.settings.get("space", DEFAULT_SPACE))

    def inherited(self, dataset: str | None) -> Values:
        """What a retraining takes from the search. To other data go only the user's own choices."""
        if self.settings.get("table"):
            return {}
        names = names_in(SearchSettings, Scope.INHERITED)
        if self.where == SHIPPED:  # they take the presets' skeleton
            names.remove("skeleton")
        if self.settings["skeleton"] == "plain":
            names.add("method")  # the default method cannot train that skeleton
        with_data = names_in(SearchSettings, Scope.INHERITED_WITH_DATA)
        if dataset in (None, self.settings["dataset"]):
            names |= with_data
        else:
            names |= with_data & self.chosen - {"dataset", "data_dir", "classes", "bit_depth"}
            names -= {"labels", "image_column", "split_column", "group_column"}
        values = {n: self.settings[n] for n in names if self.settings.get(n) is not None}
        if self.settings.get("objective") == "latency":  # a wider one would lose its speed
            values["max_channels"] = self.finalist.channels
        return values


def read_finalists(folder: Path) -> list[NamedFinalist]:
    path, shipped = folder / "finalists.json", folder.is_relative_to(CONFIGS)
    if not path.is_file():
        raise InputError(f"{folder} is not a search with finalists")
    record = RunFolder(folder, "search").record() if (folder / "run.json").exists() else None
    try:
        finalists = TypeAdapter(list[Finalist]).validate_python(read_json(path))
        recommended = max(finalists, key=lambda finalist: finalist.recommended)
    except (ValidationError, ValueError):
        raise InputError(f"{path} is damaged") from None
    where = SHIPPED if shipped else str(folder)
    settings = migrate.settings(read_json(folder / "settings.json"))
    finished, chosen = (
        not record or bool(record["finished"]),
        set(record["overridden"] if record else ()),
    )
    return [NamedFinalist(f, recommended, settings, where, finished, chosen) for f in finalists]


def find_finalist(name: str, search: Path | None, given: Values | None = None) -> NamedFinalist:
    """Looks in `search`, else in the latest finished search, else among the shipped finalists."""
    match = re.fullmatch(r"(.+)-\d+", "SGANet-1" if name.lower() == "sganet" else name)
    if not match:
        raise InputError(f"unknown architecture {name!r}; a finalist is named like MORNet-V1-1")
    folder = search or _latest_search(match[1].lower(), given or {})
    if folder is None:
        raise InputError(
            f"unknown architecture {name!r}: no finished search in {RUNS}/ names {match[1]}-k"
        )
    finalists = read_finalists(folder)
    for found in finalists:
        if found.finalist.name.lower() == match[0].lower():
            return found
    known = ", ".join(found.finalist.name for found in finalists)
    raise InputError(f"unknown architecture {name!r}; in {finalists[0].where} there are {known}")


def named_network(request: Request, search: Path | None) -> tuple[Request, str | None]:
    """With `arch` spelled out, and whatever a finalist passes on. The default has no name yet."""
    text = request.given.get("arch")
    if not text and search:
        text = read_finalists(search)[0].recommended.name
    if not text:
        return request, None
    architecture, name, request = _named(text, request, search)
    return request.with_network(architecture), name


def default_name(architecture: Architecture) -> str:
    is_deep = architecture == Architecture(DEEP, space="resnet")
    return "deep-resnet" if is_deep else f"default-{architecture.space.rpartition(':')[2]}"


def _named(text: str, request: Request, search: Path | None) -> tuple[Architecture, str, Request]:
    if (name := text.lower()) in RESNETS:
        return Architecture(RESNETS[name], space="resnet"), name, request
    if Path(text).suffix.lower() in WEIGHTS_SUFFIXES and os.path.isfile(text):  # noqa: PTH113
        raise InputError(how_to_load(Path(text)))
    if not is_finalist_name(text):
        if search:
            raise InputError(f"--from looks up a finalist's name, and {text!r} is not one")
        with as_input_error():
            architecture = find_architecture(text, request.given.get("space", DEFAULT_SPACE))
        spelled = (
            str(architecture) if len(str(architecture)) < 20 else short_hash(architecture.genes)
        )
        if architecture.space == "resnet" and architecture.genes in RESNETS.values():
            return architecture, default_name(architecture), request
        name = re.sub(rf"^{MAIN}|_[0-9a-f]{{10}}$", "", architecture.name or f"genes-{spelled}")
        return architecture, name, request
    found = find_finalist(text, search, request.given)
    finalist = found.finalist
    terminal.note(f"{finalist.name} is taken from {found.where}")
    if not found.finished:
        terminal.note("That search is unfinished, so its names may still move")
    if not finalist.on_front:
        terminal.note(f"It is off that search's front; {found.recommended.name} is recommended")
    inherited = found.inherited(request.given.get("dataset"))
    return found.architecture, finalist.name, request.over(inherited)


def _latest_search(wanted_family: str, given: Values) -> Path | None:
    dated = [("", folder) for folder in (CONFIGS / "finalists").iterdir()]
    for path in RUNS.rglob("run.json"):
        with suppress(InputError, KeyError):  # another program's file is no reason to fail
            record = read_versioned(path)
            if record["kind"] == "search" and record["finished"]:
                dated.append((record["finished"], path.parent))
    found: dict[Path, Values] = {}
    for _, folder in sorted(dated, reverse=True):
        with suppress(InputError):
            if (first := read_finalists(folder)[0]).finalist.name.lower() == f"{wanted_family}-1":
                found[folder] = first.settings
    # Two folders of images can have one name, and so can their finalists.
    data = {name: str(given[name]) for name in ("dataset", "data_dir") if given.get(name)}
    for names in (data, {"dataset"} & data.keys()):
        for folder, settings in found.items():
            if all(settings.get(name) == data[name] for name in names):
                return folder
    for folder, settings in found.items():
        if dataset_label(settings["dataset"]) == dataset_label(data["dataset"]):
            raise InputError(
                f"that name is from a search of {settings['dataset']}, not of {data['dataset']}; "
                f"to use it anyway, give --from {folder}"
            )
    return next(iter(found), None)
