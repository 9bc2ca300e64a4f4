"""A command's folder: who may write to it, and with which settings and data."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from moras.config import DEFAULT_PRESETS, SECTIONS, Request, Section, Values, preset_values
from moras.errors import InputError
from moras.parsing import DATASETS
from moras.settings import CHANGEABLE, Testing
from moras.storage.files import FORMAT, read_versioned, short_hash, write_json, writing

Kind = Literal["search", "model", "calibration", "tuning", "comparison"]
SECTION_OF: dict[Kind, Section] = {
    "search": "search",
    "model": "retrain",
    "calibration": "search",
    "tuning": "tune",
    "comparison": "compare",
}
# Besides those that may always change. A model may be evaluated in many ways, and a grid may grow.
EVALUATION_SETTINGS = {*Testing.model_fields, "transfer_epochs", "transfer_source"}
FREE_SETTINGS = {
    "model": EVALUATION_SETTINGS,
    "tuning": {"leaders", "repeats", "autoattack_images"},
    "comparison": {*EVALUATION_SETTINGS, "seeds", "landscape"},
}

RUNS = Path("runs")
RECORD_FIELDS = {"finished", "presets", "data", "environments", "base", "settings"}
LIBRARIES = ("moras", "torch", "numpy", "pymoo", "pyautoattack", "scikit-learn", "optuna")
RESULT_FILES = ("settings.json", "candidates.jsonl", "finalists.json", "model.json")


def library_versions() -> dict[str, str]:
    versions = {}
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):  # moras itself, run from a bare checkout
            versions[name] = version(name)
    return versions


def _binding(kind: Kind, values: Values) -> Values:
    """The settings that decide what a folder holds."""
    free = {*CHANGEABLE, "retrain", *FREE_SETTINGS.get(kind, ())}
    return {name: value for name, value in values.items() if name not in free}


def _may_move(name: str, *values: Any) -> bool:
    """Of a path, the content is compared instead."""
    is_own_data = name == "dataset" and not any(value in DATASETS for value in values)
    return is_own_data or name in ("data_dir", "table")


def nested_name(kind: Kind, dataset: str, request: Request) -> str:
    """Within a folder that already fixes the data, wherever that has moved."""
    given, is_own = request.given | {"data_dir": None}, dataset not in DATASETS
    unplaced = {name: value for name, value in given.items() if name != "dataset"}
    return default_name(kind, "own" if is_own else dataset, Request(request.presets, unplaced))


def default_name(kind: Kind, dataset: str, request: Request) -> str:
    """A setting that only spells out a default, and that no preset changes, is not part of it."""
    section = SECTION_OF[kind]
    model = SECTIONS[section]
    in_presets = preset_values([*DEFAULT_PRESETS, *request.presets], model, section)
    plain = {n: field.default for n, field in model.model_fields.items() if n not in in_presets}
    given = {
        name: value
        for name, value in _binding(kind, request.given).items()
        if (name != "dataset" or value not in DATASETS) and (name, value) not in plain.items()
    }
    suffix = f"-{short_hash([request.presets, given])}" if given or request.presets else ""
    return f"{kind}-{dataset}{suffix}"


def check_writable(path: Path) -> None:
    existing = next(place for place in (path, *path.absolute().parents) if os.path.lexists(place))
    if not existing.is_dir():
        raise InputError(f"cannot use {path} for results: {existing} is not a folder")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"cannot use {path} for results: {existing} is not writable")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """The system drops the lock when its process dies, so none is ever stale."""
    lock = FileLock(path / ".lock", timeout=0)
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"{path} is in use by another moras process") from None
    try:
        yield
    finally:
        lock.release()


@dataclass(frozen=True)
class Origin:
    """What a folder's results come from."""

    presets: tuple[str, ...]
    base: Values  # the defaults and presets as they were, so that a new release changes no run
    settings: Values
    data: str


@dataclass(frozen=True)
class RunFolder:
    path: Path
    kind: Kind

    def record(self) -> dict[str, Any] | None:
        """The content of run.json, or None for a folder that is free to use."""
        if not (self.path / "run.json").exists():
            for name in RESULT_FILES:
                if (self.path / name).exists():
                    raise InputError(f"{self.path} already holds a {name}; choose another --out")
            return None
        record = read_versioned(self.path / "run.json")
        if record.get("kind") != self.kind:
            raise InputError(f"{self.path} holds a {record.get('kind')}, not a {self.kind}")
        if missing := RECORD_FIELDS - record.keys():
            raise InputError(f"{self.path / 'run.json'} is damaged: it lacks {min(missing)}")
        return record

    def check_settings(self, settings: Values) -> None:
        check_writable(self.path)
        stored = (self.record() or {}).get("settings", {})
        if stored and self.kind == "comparison":  # which stores only what was given
            unset = dict.fromkeys([*stored, *settings], "unset")
            stored, settings = unset | stored, unset | settings
        differences = [
            f"{name.replace('_', '-')} {stored[name]}, not {value}"
            for name, value in _binding(self.kind, settings).items()
            if not _may_move(name, value, stored.get(name)) and stored.get(name, value) != value
        ]
        if differences:
            raise InputError(
                f"{self.path} was made with {'; '.join(differences)}. Choose another --out"
            )

    def check(self, origin: Origin) -> None:
        self.check_settings(origin.settings)
        record = self.record()
        if record and record["data"] != origin.data:
            raise InputError(
                f"{self.path} was made with other data (fingerprint {record['data']}, "
                f"not {origin.data}). Choose another --out"
            )

    @contextmanager
    def claimed(self, origin: Origin, hardware: str) -> Iterator[None]:
        with locked(self.path):
            self.check(origin)
            record = self.record() or {
                "format": FORMAT,
                "kind": self.kind,
                "finished": None,
                "presets": origin.presets,
                "data": origin.data,
                "environments": [],
                "base": origin.base,
            }
            environment = {"hardware": hardware, "libraries": library_versions()}
            if environment not in record["environments"]:
                record["environments"].append(environment)
            # A search that extends a `run` keeps that run's retraining settings.
            settings = origin.settings
            if "retrain" in record.get("settings", {}):
                settings = record["settings"] | settings
            write_json(self.path / "run.json", record | {"settings": settings})
            write_json(self.path / "settings.json", settings)
            yield

    def mark(self, *, finished: bool) -> None:
        record = self.record()
        if record and finished != bool(record["finished"]):
            when = datetime.now(UTC).isoformat() if finished else None
            write_json(self.path / "run.json", record | {"finished": when})
