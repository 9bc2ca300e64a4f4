"""Mistakes that show without torch, which takes seconds to import."""

import re
from pathlib import Path

from moras.errors import InputError, did_you_mean
from moras.settings.declarations import COMMANDS, Shared
from moras.settings.parsing import DATASETS
from moras.settings.sources import Sources, Stage, check_threat, checked

SECTIONS: dict[str, Stage] = {"retrain": "retrain", "evaluate": "retrain", "tune": "tune"}
SECTIONS |= {"compare": "compare"}
PATHS = {"table": "table", "extra_data": "extra data", "transfer_from": "model", "teacher": "model"}


def check_early(
    command: str, sources: Sources, model: object = None, search: object = None
) -> None:
    if command == "run":
        check_early("search", sources)
        command = "retrain"
    names = COMMANDS[command].model_fields.keys() & {*Shared.model_fields, *PATHS, "arch"}
    given = sources.request(COMMANDS[command], SECTIONS.get(command, "search"), names).given
    shared = checked(Shared, {n: v for n, v in given.items() if n in Shared.model_fields})
    if "norm" in given or not (model or search or given.get("arch") or sources.presets):
        check_threat(shared)  # otherwise the norm may still come from elsewhere
    if not given.get("table"):
        check_dataset(shared.dataset, shared.data_dir)
    for name, what in PATHS.items():
        check_exists(what, given.get(name))
    check_exists("model", model)
    check_exists("search", search)


def check_exists(what: str, place: object) -> None:
    is_name = re.match(r"[\w.]{2,}:", str(place)) or ".py:" in str(place)
    if isinstance(place, str | Path) and not is_name and not Path(place).exists():
        raise InputError(f"the {what} {place} does not exist")


def check_dataset(name: str, folder: Path | None) -> None:
    if name not in DATASETS and not (own := Path(name)).exists():
        advice = did_you_mean(own.name, DATASETS) or f", and is none of {', '.join(DATASETS)}"
        raise InputError(f"the data set {own} does not exist{advice}")
    if folder and name in DATASETS and not folder.is_dir():
        raise InputError(f"the data folder {folder} does not exist; see --data-dir")
