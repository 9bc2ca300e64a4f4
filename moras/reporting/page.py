"""From a folder to its page."""

import json
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from jinja2 import Environment, PackageLoader, StrictUndefined

from moras import terminal
from moras.errors import InputError, one_line
from moras.formats import cells_of
from moras.lineup import Member
from moras.reporting.models import of_model, training_section
from moras.reporting.parts import Content
from moras.reporting.searches import cell_section, of_search
from moras.results import REPORT_FILE
from moras.storage.files import read_versioned, write_bytes, writing

COMMANDS = {"search": "search", "model": "retrain", "tuning": "tune", "comparison": "compare"}
TEMPLATES = Environment(
    loader=PackageLoader("moras.reporting", "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(folder: Path) -> Path:
    names = [
        n for n in ("run.json", "evaluation.json", "validation.json") if (folder / n).is_file()
    ]
    if not names:
        raise InputError(f"{folder} holds no results of moras")
    record = read_versioned(folder / names[0])
    if record.get("kind") == "calibration":
        raise InputError(f"{folder} holds a calibration, which has no report")
    # The folder's own lock belongs to the command that is running in it.
    with writing(folder / REPORT_FILE):
        (folder / "figures").mkdir(exist_ok=True)
        with FileLock(folder / "figures" / ".lock"):
            try:
                page = _rendered(folder, record)
            except (KeyError, TypeError) as error:
                raise InputError(f"a file in {folder} is damaged ({one_line(error)})") from None
            write_bytes(folder / REPORT_FILE, page.encode(errors="backslashreplace"))
    return folder / REPORT_FILE


def _rendered(folder: Path, record: dict[str, Any]) -> str:
    environments = record.get("environments") or [record]
    return TEMPLATES.get_template("page.html").render(
        name=folder.resolve().name,
        unfinished=record.get("finished", True) is None,
        content=_content(folder, record),
        command="\n".join(shlex.join(["moras", *words]) for words in _commands(folder, record)),
        settings=json.dumps(record.get("settings", {}), indent=2, ensure_ascii=False),
        environments=[
            f"{each['hardware']}; " + ", ".join(f"{n} {v}" for n, v in each["libraries"].items())
            for each in environments
        ],
        cells_of=cells_of,
    )


def _content(folder: Path, record: dict[str, Any]) -> Content:
    kind = record.get("kind")
    if kind == "search":
        return of_search(folder, record["settings"])
    if kind in ("tuning", "comparison"):
        from moras.reporting import studies  # Optuna is slow to import

        return (studies.of_tuning if kind == "tuning" else studies.of_comparison)(folder, record)
    if kind is None:  # an evaluation in a folder of its own
        return of_model(folder, Member(record["model"], "", folder, False, [], None, record))
    member = Member.read(folder, "", "")
    card = member.card
    name = (member.evaluation or {}).get("model") or (card.name if card else "this model")
    member = replace(member, name=name)
    content = of_model(folder, member)
    content.sections.extend(training_section(folder, [member]))
    if card and card.genes:
        content.sections.extend(
            cell_section(folder, name, card.genes, card.blueprint.architecture.space)
        )
    return content


def _commands(folder: Path, record: dict[str, Any]) -> list[list[str]]:
    if "kind" not in record:
        return [_evaluation_words("MODEL" if record["checkpoint"] else record["model"], record)]
    again = f"../{folder.resolve().name}-again"
    command = "run" if "retrain" in record["settings"] else COMMANDS[record["kind"]]
    commands = [[command, "--config", "settings.json", "--out", again]]
    if (folder / "evaluation.json").exists():  # which may have had settings of its own
        commands.append(_evaluation_words(again, read_versioned(folder / "evaluation.json")))
    return commands


def _evaluation_words(model: str, result: dict[str, Any]) -> list[str]:
    names = ("dataset", "image_size", "epsilon", "seed", "restarts", "checkpoint", "split")
    flags = {name: result.get(name) for name in (*names, "transfer_from")}
    flags["attacks"] = ",".join(name for name in result["accuracy"] if name != "clean")
    flags["test_images"] = result["images"]
    flags["autoattack_images"] = result["attack_images"].get("autoattack")
    words = ["evaluate", model, *terminal.flags(flags)]
    return words if result.get("checks") else [*words, "--no-checks"]
