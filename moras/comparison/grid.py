"""From a comparison's settings to the rows of its table."""

import json
import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fpbetter.recipe import Share
from moras.errors import InputError
from moras.settings.declarations import CompareSettings, RetrainSettings, SearchSettings
from moras.settings.scopes import Scope, names_in
from moras.settings.sources import (
    Sources,
    Values,
    checked,
    describe,
    known,
    preset_layers,
    preset_values,
)

Published = dict[str, dict[str, Share] | float]  # each checkpoint's accuracies, and `minutes`

MAX_TRAININGS, DEFAULT_SEEDS = 5000, 3
EVALUATION_SETTINGS = names_in(RetrainSettings, Scope.EVALUATION)
COMMON = sorted(
    RetrainSettings.model_fields.keys() - {*names_in(RetrainSettings, Scope.RESUMABLE), "seed"}
    | {"ranks"}
)
VARIABLE = [name for name in COMMON if name not in {*EVALUATION_SETTINGS, "ranks"}]
# Once a user overrides one of a row's own values of these, it is no longer the paper's row.
IDENTITY = {"arch", "dataset", "epsilon", "mu", "spatial"}


@dataclass(frozen=True)
class Row:
    settings: Values  # in which it differs from the comparison's own
    published: Published = field(default_factory=dict)
    search: Values | None = None  # the settings of a search, whose finalists take its place
    recommended_only: bool = False


@dataclass(frozen=True)
class Grid:
    settings: CompareSettings
    common: Values  # given to every retraining
    rows: list[Row]
    seeds: tuple[int, ...]
    source: str | None  # of the published figures
    listed: list[Values]  # the rows of a file or preset, as settings.json keeps them

    @cached_property
    def varied(self) -> set[str]:
        """The settings in which its rows differ."""
        names = {name for row in self.rows for name in row.settings}
        return {n for n in names if len({str(row.settings.get(n)) for row in self.rows}) > 1}

    @classmethod
    def read(cls, sources: Sources) -> "Grid":
        given = sources.request(CompareSettings, "compare").given
        settings = checked(CompareSettings, _preset_values(sources.presets) | given)
        axes = {name: getattr(settings, name) for name in ("arch", "method")}
        axes = {name: values for name, values in axes.items() if values}
        for name, values in _varied(settings.vary).items():
            if "vary" in given or name not in given:  # a flag overrides what a preset varies
                axes[name] = values
        listed, source = _listed_rows(sources)
        of_a_preset = "epsilon" in axes and "vary" not in given
        has_own_rows = any("rows" in layer for layer in sources.layers)
        of_a_preset |= not has_own_rows and any("epsilon" in row for row in listed)
        if settings.norm != "linf" and of_a_preset:
            raise InputError("that preset's epsilons are for linf; give --epsilon or --vary too")
        seeds = settings.seeds or tuple(range(settings.seed, settings.seed + DEFAULT_SEEDS))
        if (count := math.prod(map(len, [*axes.values(), seeds, listed or [{}]]))) > MAX_TRAININGS:
            raise InputError(f"that is {count:,} trainings; the limit is {MAX_TRAININGS:,}")
        rows: dict[str, Row] = {}
        for cell, entry in product(product(*axes.values()), listed or [{}]):
            row = _row(dict(zip(axes, cell, strict=True)), entry, axes)
            rows.setdefault(
                json.dumps([row.settings, row.search], sort_keys=True, default=str), row
            )
        common = {name: v for name, v in given.items() if name in COMMON and name not in axes}
        common.setdefault("checks", settings.checks)
        return cls(settings, common, list(rows.values()), seeds, source, listed)


def _preset_values(presets: tuple[str, ...]) -> Values:
    """Outside [compare], a preset's method is only the default of each training."""
    values = preset_values(presets, CompareSettings, "compare")
    if not any("method" in layer.get("compare", {}) for layer in preset_layers(presets)):
        values.pop("method", None)
    return values


def _of_training(table: Any, where: str, *others: str) -> Values:
    values = known(table, [*COMMON, *others], where)
    if names := values.keys() & EVALUATION_SETTINGS:
        raise InputError(f"all rows are evaluated alike, so {min(names)} cannot be in {where}")
    return values


def _varied(texts: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    axes: dict[str, tuple[str, ...]] = {}
    for text in texts:
        name, _, values = text.partition("=")
        (name,) = _of_training({name.strip(" -"): values}, "--vary")
        axes[name] = axes.get(name, ()) + tuple(
            value.strip() for value in values.split(",") if value.strip()
        )
        if not axes[name]:
            raise InputError(f"--vary takes a setting and its values, such as {name}=A,B")
    return axes


def _listed_rows(sources: Sources) -> tuple[list[Values], str | None]:
    """Those of the last preset or file that has any, less what later files or flags override."""
    presets = preset_layers(sources.presets)
    layers = [*presets, *sources.layers]
    place = max((i for i, layer in enumerate(layers) if "rows" in layer), default=None)
    if place is None:
        return [], None
    later = Sources((), tuple(layers[max(place + 1, len(presets)) :]))
    given = later.request(CompareSettings, "compare").given
    overridden = {*given, *_varied(given.get("vary", ()))}
    overridden |= {"search", "finalists"} if "arch" in overridden else set()
    if not isinstance(layers[place]["rows"], list):
        raise InputError("rows must be a list of tables, each written as [[rows]]")
    listed = []
    for entry in layers[place]["rows"]:
        entry = _of_training(entry, "[[rows]]", "published", "search", "finalists")
        lost = entry.keys() & overridden
        lost |= {"published"} if lost & IDENTITY or overridden & {"method", "norm"} else set()
        listed.append({name: value for name, value in entry.items() if name not in lost})
    return listed, layers[place].get("source")


def _row(cell: Values, entry: Values, axes: dict[str, Any]) -> Row:
    own = cell | {name: value for name, value in entry.items() if name in VARIABLE}
    search = entry.get("search")
    if search is not None:
        search = known(search, list(SearchSettings.model_fields), "a row's search")
        own.pop("arch", None)
    if entry.get("finalists", "all") not in ("all", "recommended"):
        raise InputError(f"a row's finalists are all or recommended, not {entry['finalists']!r}")
    try:
        published = TypeAdapter(Published).validate_python(entry.get("published", {}))
    except ValidationError as error:
        raise InputError(f"in a row's published figures, {describe(error)}") from None
    is_split = any(len(values) > 1 for name, values in axes.items() if name not in entry)
    settings = checked(RetrainSettings, own).model_dump(include=set(own))
    return Row(
        settings, {} if is_split else published, search, entry.get("finalists") == "recommended"
    )
