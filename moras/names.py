"""MORNet names, and the search that each one refers to."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from moras.config import CONFIGS, Values
from moras.errors import InputError
from moras.evolution.archive import Finalist
from moras.storage.files import read_json, read_versioned
from moras.storage.folder import RUNS, RunFolder

PAPER_FAMILIES = {"cifar10": "V1", "cifar100": "V2"}


def family(dataset: str) -> str:
    return f"MORNet-{PAPER_FAMILIES.get(dataset, dataset)}"


def is_finalist_name(text: str) -> bool:
    return text.lower().startswith("mornet")


@dataclass(frozen=True)
class Found:
    finalist: Finalist
    recommended: Finalist
    settings: Values  # of its search
    where: str
    finished: bool

    def inherited(self, dataset: str | None) -> Values:
        """What a retraining takes from the search; on other data, only the skeleton."""
        names = ["skeleton"]
        if self.settings["skeleton"] == "plain":
            names += ["method"]  # the default method cannot train that skeleton
        if dataset in (None, self.settings["dataset"]):
            names += ["dataset", "data_dir", "epsilon", "flip"]
        return {name: self.settings[name] for name in names if self.settings[name] is not None}


def find_finalist(name: str, search: Path | None) -> Found:
    """Looks in `search`, else in the latest finished search, else among the shipped finalists."""
    match = re.fullmatch(r"mornet-(\w+)-\d+", name.lower())
    if not match:
        raise InputError(f"unknown architecture {name!r}; a finalist is named like MORNet-V1-1")
    datasets = {short.lower(): dataset for dataset, short in PAPER_FAMILIES.items()}
    dataset = datasets.get(match[1], match[1])
    shipped = CONFIGS / "finalists" / dataset
    folder = search or _latest_search(dataset) or shipped
    if not (folder / "finalists.json").is_file():
        if search:
            raise InputError(f"--from {search} is not a search with finalists")
        raise InputError(f"unknown architecture {name!r}: {RUNS}/ has no finished {dataset} search")
    record = (
        RunFolder(folder, "search").record() if search and (search / "run.json").exists() else None
    )
    finished = record is None or bool(record["finished"])
    where = "the finalists shipped with moras" if folder == shipped else str(folder)
    try:
        finalists = TypeAdapter(list[Finalist]).validate_python(
            read_json(folder / "finalists.json")
        )
    except ValidationError:
        raise InputError(f"{folder / 'finalists.json'} is damaged") from None
    for finalist in finalists:
        if finalist.name.lower() == name.lower():
            recommended = max(finalists, key=lambda other: other.recommended)
            return Found(
                finalist, recommended, read_json(folder / "settings.json"), where, finished
            )
    known = ", ".join(finalist.name for finalist in finalists)
    raise InputError(f"unknown architecture {name!r}; in {where} there are {known}")


def _latest_search(dataset: str) -> Path | None:
    finished = []
    for path in RUNS.rglob("run.json"):
        with suppress(InputError, KeyError):  # another program's file is no reason to fail
            record = read_versioned(path)
            matches = record["kind"] == "search" and record["settings"]["dataset"] == dataset
            if matches and record["finished"]:
                finished.append((record["finished"], path.parent))
    return max(finished)[1] if finished else None
