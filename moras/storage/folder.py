"""A command's folder: who may write to it, and with which settings and data."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal, get_args

from filelock import FileLock, Timeout

from moras.errors import InputError
from moras.settings import migrate
from moras.settings.decision import Decision
from moras.settings.declarations import COMMANDS, SearchSettings
from moras.settings.parsing import DATASETS
from moras.settings.scopes import Scope, names_in
from moras.settings.sources import Values
from moras.storage.files import FORMAT, read_versioned, write_json, writing

Kind = Literal["search", "model", "calibration", "tuning", "comparison"]
COMMAND_OF = {"search": "search", "model": "retrain", "tuning": "tune", "comparison": "compare"}
SETTINGS_OF = {kind: COMMANDS[COMMAND_OF.get(kind, "search")] for kind in get_args(Kind)}

RUNS = Path("runs")
REPORT_FILE = "report.html"
RECORD_FIELDS = {"finished", "presets", "data", "environments", "settings"}
LIBRARIES = ("moras", "torch", "numpy", "pymoo", "pyautoattack", "scikit-learn", "optuna")
WORK_FILES = ("asked.jsonl", "networks.jsonl", "checkpoint.safetensors", "model.json")
RESULT_FILES = ("settings.json", "candidates.jsonl", "finalists.json", "model.json")


def library_versions() -> dict[str, str]:
    versions = {}
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):  # moras itself, run from a bare checkout
            versions[name] = version(name)
    return versions


@cache
def _free_names(kind: Kind) -> set[str]:
    if kind in ("search", "calibration"):  # a run's models have folders of their own
        return {*names_in(COMMANDS["run"], Scope.RESUMABLE), "retrain"}
    return names_in(SETTINGS_OF[kind], Scope.RESUMABLE | Scope.EVALUATION)


def binding(kind: Kind, values: Values) -> Values:
    """The settings that decide what a folder holds."""
    return {name: value for name, value in values.items() if name not in _free_names(kind)}


def differences(kind: Kind, record: Values, settings: Values) -> dict[str, tuple[Any, Any]]:
    """The stored and the asked value of each setting in which a folder differs from `settings`."""
    stored = record["settings"]
    if kind == "comparison":  # which stores only what was given
        unset = dict.fromkeys([*stored, *settings], "unset")
        stored, settings = unset | stored, unset | settings
    stored = _defaults(kind) | stored
    return {n: (stored[n], v) for n, v in binding(kind, settings).items() if stored[n] != v}


@cache
def _defaults(kind: Kind) -> Values:
    return SETTINGS_OF[kind]().model_dump(mode="json")


def is_path(name: str, values: tuple[Any, Any]) -> bool:
    is_own_data = name == "dataset" and not any(value in DATASETS for value in values)
    return is_own_data or name in names_in(SearchSettings, Scope.PATH)


def is_same_code(stored: str | None, code: str | None) -> bool:
    """Earlier formats stored only the start of a fingerprint, or none."""
    return (code or "").startswith(stored or "")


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

    decision: Decision
    data: str
    code: str | None = None  # a fingerprint of the user's plug-ins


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
        return migrate.record(record, self.path)

    def defaults(self) -> Values:
        return _defaults(self.kind)

    def check_settings(self, settings: Values) -> None:
        check_writable(self.path)
        record = self.record()
        found = differences(self.kind, record, settings) if record else {}
        changed = [
            f"{name.replace('_', '-')} {values[0]}, not {values[1]}"
            for name, values in found.items()
            if not is_path(name, values)
        ]
        if changed:
            raise InputError(
                f"{self.path} was made with {'; '.join(changed)}. Choose another --out"
            )

    def check(self, origin: Origin) -> None:
        self.check_settings(origin.decision.settings)
        record = self.record()
        if record and record["data"] != origin.data:
            raise InputError(
                f"{self.path} was made with other data (fingerprint {record['data']}, "
                f"not {origin.data}). Choose another --out"
            )
        is_edited = record and not is_same_code(record.get("code"), origin.code)
        if is_edited and any((self.path / name).exists() for name in WORK_FILES):
            raise InputError(
                f"your space, network, teacher, method or attack has changed since {self.path} "
                "was made. Choose another --out"
            )

    @contextmanager
    def claimed(self, origin: Origin, hardware: str) -> Iterator[None]:
        with locked(self.path):
            self.check(origin)
            record = self.record() or {
                "format": FORMAT,
                "kind": self.kind,
                "finished": None,
                "data": origin.data,
                "environments": [],
            }
            environment = {"hardware": hardware, "libraries": library_versions()}
            if environment not in record["environments"]:
                record["environments"].append(environment)
            decision, earlier = origin.decision, record.get("settings", {})
            if "retrain" in earlier:  # a search that extends a `run` keeps that run's settings
                decision = replace(decision, settings=earlier | decision.settings)
                if binding("model", earlier["retrain"]) != binding(
                    "model", decision.settings["retrain"]
                ):
                    record.pop("models", None)
            record |= asdict(decision) | {"format": FORMAT, "code": origin.code}
            write_json(self.path / "run.json", record)
            write_json(self.path / "settings.json", decision.as_config())
            yield

    def mark(self, *, finished: bool) -> None:
        record = self.record()
        if record and finished != bool(record["finished"]):
            when = datetime.now(UTC).isoformat() if finished else None
            write_json(self.path / "run.json", record | {"finished": when})


@dataclass(frozen=True)
class Result:
    folder: Path

    @property
    def report(self) -> Path:
        return self.folder / REPORT_FILE
