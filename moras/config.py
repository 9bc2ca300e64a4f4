"""Where settings come from: defaults, then presets, then files, then flags."""

import json
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import ValidationError

from moras.errors import InputError, did_you_mean
from moras.settings import RetrainSettings, SearchSettings, Settings

Values = dict[str, Any]
Section = Literal["search", "retrain"]
S = TypeVar("S", bound=Settings)

SECTIONS: dict[str, type[Settings]] = {"search": SearchSettings, "retrain": RetrainSettings}
DEFAULT_PRESETS = ("demo", "cpu", "gpu", "table")
# A wheel carries configs/ inside the package; a checkout has it beside the package.
_IN_WHEEL = Path(__file__).parent / "presets"
CONFIGS = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[1] / "configs"


@dataclass(frozen=True)
class Request:
    """What the user asked for: presets by name, and settings from files and flags."""

    presets: tuple[str, ...]
    given: Values

    def over(self, inherited: Values) -> "Request":
        return replace(self, given=inherited | self.given)


@dataclass(frozen=True)
class Sources:
    """The presets that were named, and each file's settings followed by the flags'."""

    presets: tuple[str, ...]
    layers: tuple[Values, ...]

    @classmethod
    def read(cls, configs: Sequence[str], flags: Values) -> "Sources":
        named = tuple(name for name in configs if name in preset_names())
        files = (_read_file(Path(name)) for name in configs if name not in named)
        return cls(named, (*files, flags))

    def request(
        self, kind: type[Settings], section: Section, shared: Sequence[str] | None = None
    ) -> Request:
        """`shared` limits which settings outside the section's own table apply."""
        given: Values = {}
        for layer in self.layers:
            given |= _select(layer, kind, section, shared)
        return Request(self.presets, checked(kind, given).model_dump(include=set(given)))


def preset_names() -> list[str]:
    return sorted(path.stem for path in CONFIGS.glob("*.toml"))


def preset_values(names: Sequence[str], kind: type[Settings], section: Section) -> Values:
    values: Values = {}
    for name in names:
        values |= _select(_read_file(CONFIGS / f"{name}.toml"), kind, section)
    return values


def default_preset(dataset: str, device: str) -> str:
    return "demo" if dataset == "digits" else "cpu" if device == "cpu" else "gpu"


def checked(kind: type[S], values: Values) -> S:
    try:
        return kind(**values)
    except ValidationError as error:
        raise InputError(describe(error)) from None


def describe(error: ValidationError) -> str:
    first = error.errors()[0]
    name = ".".join(str(part) for part in first["loc"]).replace("_", "-")
    reason = first["msg"].removeprefix("Value error, ").replace("Input should", "should")
    return f"invalid {name} {first['input']!r}: {reason}"


def _select(
    layer: Values, kind: type[Settings], section: Section, shared: Sequence[str] | None = None
) -> Values:
    outer = {name: value for name, value in layer.items() if shared is None or name in shared}
    values = outer | (layer.get(section) or {})
    if "test_images" in values:
        values.setdefault("autoattack_images", None)
    return {name: value for name, value in values.items() if name in kind.model_fields}


def _read_file(path: Path) -> Values:
    if not path.is_file():
        presets = ", ".join(preset_names())
        raise InputError(f"config file {path} does not exist, and is not a preset ({presets})")
    try:
        text = path.read_text(encoding="utf-8-sig")
        content = json.loads(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read config file {path}: {error}") from None
    everything = [*SearchSettings.model_fields, *RetrainSettings.model_fields, *SECTIONS]
    values = _known(content, everything, str(path))
    for section in SECTIONS.keys() & values.keys():
        fields = list(SECTIONS[section].model_fields)
        values[section] = _known(values[section], fields, f"[{section}] of {path}")
    return values


def _known(table: Any, names: list[str], where: str) -> Values:
    if not isinstance(table, dict):
        raise InputError(f"{where} is not a table of settings")
    values = {name.replace("-", "_"): value for name, value in table.items()}
    for name in values:
        if name not in names:
            raise InputError(f"unknown setting {name!r} in {where}{did_you_mean(name, names)}")
    return values
