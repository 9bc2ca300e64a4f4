"""Where settings come from: defaults, then presets, then files, then flags."""

import json
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar, cast, get_args

from pydantic import ValidationError

from fpbetter.threat import DEFAULT_EPSILON
from moras.errors import InputError, did_you_mean
from moras.settings import migrate, parsing
from moras.settings.decision import Values as Values
from moras.settings.declarations import (
    COMMANDS,
    Settings,
    Shared,
)
from moras.settings.scopes import Scope, names_in

Stage = Literal["search", "retrain", "tune", "compare"]
S = TypeVar("S", bound=Settings)

SECTIONS = {name: COMMANDS[name] for name in get_args(Stage)}
# A wheel carries configs/ inside the package; a checkout has it beside the package.
_IN_WHEEL = Path(__file__).parents[1] / "presets"
CONFIGS = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[2] / "configs"

MACHINES = ("cpu", "gpu", "demo")
BUILT_IN = (*MACHINES, "fine-tuning")  # presets that are not files; see choosing/recipes.py
LENGTHS = {"steps", "epochs", "budget"}
TIMED = {"channels", "validations", "crop", "shift", "noise", "max_channels", "rungs", *LENGTHS}
TIMED |= {"population", "lag"}
OF_ALL_STAGES = Shared.model_fields.keys() - names_in(Shared, Scope.EVALUATION)
OPEN_IF_NONE = {"image_size", "train_images", "steps", "population", "lag", "max_channels", "arch"}


def under_norm(values: Values, given: Values) -> Values:
    """An epsilon belongs to its norm, so another norm in `given` brings its own."""
    own = parsing.norm(values.get("norm", "linf"))
    asked = parsing.norm(given.get("norm", own))
    if "epsilon" not in values or asked == own or asked not in DEFAULT_EPSILON:
        return values
    return values | {"epsilon": DEFAULT_EPSILON[asked]}


def check_threat(settings: Shared) -> None:
    """Only once all sources are in, since the norm and epsilon may come from different ones."""
    if settings.norm == "linf" and (epsilon := settings.epsilon) >= 1:
        advice = f"did you mean {epsilon:g}/255?" if epsilon < 255 else "it must be below 1"
        raise InputError(f"invalid epsilon {epsilon:g}: pixels lie in 0..1; {advice}")


@dataclass(frozen=True)
class Request:
    """What the user asked for: presets by name, and settings from files and flags."""

    presets: tuple[str, ...]
    given: Values
    inherited: frozenset[str] = frozenset()  # those of `given` that a finalist's search gave
    chosen: frozenset[str] = (
        frozenset()
    )  # those that moras chose, for the settings.json they are in
    is_repeat: bool = False  # they are from a settings.json, and so have met their time budget
    defaults: dict[str, tuple[Any, str]] = field(default_factory=dict)  # a command's, with reasons
    rivals: tuple[str, ...] = ()  # the architectures that it will be compared with

    @property
    def named(self) -> tuple[str, ...]:
        return self.presets or (("table",) if self.given.get("table") else ())

    @property
    def own(self) -> Values:
        """What the user gave by hand, and so must be possible as it stands."""
        return {name: value for name, value in self.given.items() if name not in self.chosen}

    def spelled(self, kind: type[Settings]) -> Values:
        """What was given, as a folder stores it."""
        given = {n: v for n, v in self.given.items() if v is not None or n not in OPEN_IF_NONE}
        return as_json(kind, given)

    def effort(self) -> Values:
        """Whoever gives the number of test images means it for AutoAttack too, not a preset's."""
        return {"autoattack_images": None} if self.given.get("test_images") else {}

    def over(self, inherited: Values) -> "Request":
        given = under_norm(inherited, self.given) | self.given
        return replace(self, given=given, inherited=frozenset(given.keys() - self.given.keys()))

    def with_network(self, architecture: Any) -> "Request":
        """Folders are keyed by genes, since names move."""
        return self.overriding(arch=str(architecture), space=architecture.space)

    def overriding(self, **values: Any) -> "Request":
        return replace(self, given=self.given | values)


@dataclass(frozen=True)
class Sources:
    """The presets that were named, and each file's settings followed by the flags'."""

    presets: tuple[str, ...]
    layers: tuple[Values, ...]

    @classmethod
    def read(cls, configs: Sequence[str], flags: Values) -> "Sources":
        named: list[str] = []
        files = []
        for name in configs:
            files += [] if name in preset_names() else [_read_file(Path(name))]
            named += [name] if name in preset_names() else files[-1].get("presets", [])
        return cls(tuple(dict.fromkeys(named)), (*files, flags))

    def request(
        self, kind: type[Settings], section: Stage, shared: Collection[str] | None = None
    ) -> Request:
        """`shared` limits which settings outside the section's own table apply."""
        given: Values = {}
        chosen, is_repeat = set[str](), False
        for layer in self.layers:
            # A run's settings.json has its search's values at the top, and they reach no further.
            is_apart = "chosen" in layer and "retrain" in layer and section != "search"
            reach = OF_ALL_STAGES & {*(layer if shared is None else shared)}
            own = _select(layer, kind, section, reach if is_apart else shared)
            if is_repeat:
                new = {n for n in own.keys() | {*layer} & {"time_budget"} if (layer | own)[n]}
                gone = {name for name in given if _is_reopened(name, new, chosen)}
                gone |= LENGTHS if own.get("time_budget") else set()
                gone |= {"time_budget"} if new & LENGTHS and section != "search" else set()
                given = {name: value for name, value in given.items() if name not in gone}
                is_repeat = "time_budget" not in new
            given, chosen = under_norm(given, own) | own, chosen - own.keys()
            if "chosen" in layer:
                prefix = "retrain." * is_apart
                names = (name for name in layer["chosen"] if name.startswith(prefix))
                chosen, is_repeat = {name.removeprefix(prefix) for name in names}, True
        # A preset's data set counts as given: it is needed before the rest is resolved.
        given = preset_values(self.presets, kind, section, only={"dataset"}) | given
        given = checked(kind, given).model_dump(include=set(given))
        return Request(self.presets, given, chosen=frozenset(chosen), is_repeat=is_repeat)


def _is_reopened(name: str, new: set[str], chosen: set[str]) -> bool:
    """Whether a value of a settings.json gives way to the `new` settings beside that file."""
    if name in ("steps", "epochs") and new & {"steps", "epochs"}:
        return True
    if "time_budget" in new and name in chosen & TIMED:
        return True
    return name == "learning_rate" and name in chosen and bool(new & {"optimizer", "batch_size"})


def preset_names() -> list[str]:
    return sorted([*BUILT_IN, *(path.stem for path in CONFIGS.rglob("*.toml"))])


def preset_layers(names: Sequence[str]) -> list[Values]:
    """Each preset, after those that it builds on."""
    layers = []
    for name in (name for name in names if name not in BUILT_IN):
        layer = _read_file(next(CONFIGS.rglob(f"{name}.toml")))
        layers += [*preset_layers(layer.get("presets", [])), layer]
    return layers


def preset_values(
    names: Sequence[str], kind: type[Settings], section: Stage, only: Collection[str] = ()
) -> Values:
    values: Values = {}
    for layer in preset_layers(names):
        values |= _select(layer, kind, section)
    return {name: value for name, value in values.items() if not only or name in only}


def section_of(kind: type[Settings]) -> Stage:
    return cast(Stage, next(name for name, own in SECTIONS.items() if own is kind))


def checked(kind: type[S], values: Values) -> S:
    try:
        return kind(**values)
    except ValidationError as error:
        raise InputError(describe(error)) from None


def as_json(kind: type[Settings], values: Values) -> Values:
    """Spelled as a folder stores them."""
    return checked(kind, values).model_dump(mode="json", include=set(values))


def describe(error: ValidationError) -> str:
    first = error.errors()[0]
    name = ".".join(str(part) for part in first["loc"]).replace("_", "-")
    reason = first["msg"].removeprefix("Value error, ").replace("Input should", "should")
    return f"invalid {name} {first['input']!r}: {reason}"


def config_file(presets: Sequence[str], section: Stage, values: Values) -> bytes:
    """What --config takes: the data's settings at the top, and the others in the stage's table."""
    shared = {name: value for name, value in values.items() if name in Shared.model_fields}
    own = {name: value for name, value in values.items() if name not in shared}
    return _as_toml({"presets": presets, **shared, section: own}).encode()


def _as_toml(values: Values, within: str = "") -> str:
    """Of plain values and tables of them. JSON spells those as TOML does."""
    lines = []
    for name, value in sorted(values.items(), key=lambda pair: isinstance(pair[1], dict)):
        if isinstance(value, dict):
            lines += [f"\n[{within}{name}]", _as_toml(value, f"{within}{name}.")]
        elif value is not None:
            lines += [f"{name} = {json.dumps(value, ensure_ascii=False)}"]
    return "\n".join([*lines, ""])


def _select(
    layer: Values, kind: type[Settings], section: Stage, shared: Collection[str] | None = None
) -> Values:
    values = {name: value for name, value in layer.items() if shared is None or name in shared}
    if isinstance(values.get("tune"), dict):  # the table, not the setting of that name
        del values["tune"]
    # Tunings and comparisons are made of retrainings.
    for name in ("retrain", section) if section in ("tune", "compare") else (section,):
        values |= layer[name] if isinstance(layer.get(name), dict) else {}
    if values.get("autoattack_images"):  # a fixed number replaces an earlier layer's audit
        values.setdefault("audit_images", None)
    return {name: value for name, value in values.items() if name in kind.model_fields}


def _read_file(path: Path) -> Values:
    if not path.is_file():
        advice = did_you_mean(str(path), preset_names())
        raise InputError(f"config file {path} does not exist, and is not a preset{advice}")
    try:
        text = path.read_text(encoding="utf-8-sig")
        content = json.loads(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read config file {path}: {error}") from None
    settings = [name for kind in SECTIONS.values() for name in kind.model_fields]
    others = ["presets", "rows", "source", "chosen", *COMMANDS["run"].model_fields]
    values = migrate.config(known(content, [*settings, *SECTIONS, *others], str(path)))
    for section in SECTIONS.keys() & values.keys():
        if section != "tune" or isinstance(values[section], dict):
            fields = list(SECTIONS[section].model_fields)
            values[section] = known(values[section], fields, f"[{section}] of {path}")
    presets = values.get("presets", [])
    if not isinstance(presets, list) or not all(name in preset_names() for name in presets):
        raise InputError(f"presets in {path} must be a list of presets' names, not {presets!r}")
    return values


def known(table: Any, names: Sequence[str], where: str) -> Values:
    if not isinstance(table, dict):
        raise InputError(f"{where} is not a table of settings")
    values = {name.replace("-", "_"): value for name, value in table.items()}
    for name in values:
        if name not in names:
            raise InputError(f"unknown setting {name!r} in {where}{did_you_mean(name, names)}")
    return values
