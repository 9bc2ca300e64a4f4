"""report.html, built from nothing but the folder that it describes."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock
from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import ValidationError

from moras.errors import InputError, RunError, Stopped, one_line
from moras.evaluation.result import EvaluationResult
from moras.output import terminal
from moras.output.formats import cells_of
from moras.retraining.summary import ModelSummary
from moras.settings import migrate
from moras.settings.declarations import EvaluateSettings
from moras.storage.files import read_versioned, write_bytes, writing
from moras.storage.folder import COMMAND_OF, REPORT_FILE

TEMPLATES = Environment(
    loader=PackageLoader("moras.output", "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


if TYPE_CHECKING:
    from moras.output.parts import Content


def write_report(folder: Path) -> Path:
    names = [
        n for n in ("run.json", "evaluation.json", "validation.json") if (folder / n).is_file()
    ]
    if not names:
        raise InputError(f"{folder} holds no results of moras")
    record = read_versioned(folder / names[0])
    record = migrate.record(record, folder)
    if record.get("kind") == "calibration":
        raise InputError(f"{folder} holds a calibration, which has no report")
    # The folder's own lock belongs to the command that is running in it.
    with writing(folder / REPORT_FILE):
        (folder / "figures").mkdir(exist_ok=True)
        with FileLock(folder / "figures" / ".lock"):
            try:
                page = _rendered(folder, record)
            except (KeyError, TypeError, ValidationError) as error:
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


def _content(folder: Path, record: dict[str, Any]) -> "Content":
    # matplotlib and Optuna are slow to import, so no training waits for them.
    from moras.comparison.report import comparison_content
    from moras.pipeline.report import run_content
    from moras.retraining.report import model_content, retraining_content

    match record.get("kind"):
        case "search":
            return run_content(folder, record["settings"])
        case "tuning":
            from moras.tuning.report import tuning_content

            return tuning_content(folder, record)
        case "comparison":
            return comparison_content(folder, record)
        case "model":
            return retraining_content(folder)
    result = EvaluationResult.of(folder, record)  # an evaluation in a folder of its own
    return model_content(folder, ModelSummary(result.model, "", folder, False, [], None, result))


def _commands(folder: Path, record: dict[str, Any]) -> list[list[str]]:
    if "kind" not in record:
        result = EvaluationResult.of(folder, record)
        return [_evaluation_words("MODEL" if result.checkpoint else result.model, result)]
    again = f"../{folder.resolve().name}-again"
    command = "run" if "retrain" in record["settings"] else COMMAND_OF[record["kind"]]
    commands = [[command, "--config", "settings.json", "--out", again]]
    if (folder / "evaluation.json").exists():  # which may have had settings of its own
        commands.append(_evaluation_words(again, EvaluationResult.read(folder)))
    return commands


def _evaluation_words(model: str, result: EvaluationResult) -> list[str]:
    flags = {n: v for n, v in vars(result).items() if n in EvaluateSettings.model_fields}
    flags["attacks"] = ",".join(name for name in result.accuracy if name != "clean")
    flags["classes"] = result.classes and ",".join(result.classes)
    flags["test_images"] = result.images
    flags["autoattack_images"] = result.attack_images.get("autoattack")
    words = ["evaluate", model, *terminal.flags(flags | {"checks": None})]
    return words if result.checks else [*words, "--no-checks"]


@contextmanager
def reporting(folder: Path) -> Iterator[None]:
    """Leaves a report, also of work that was stopped or that failed."""
    try:
        yield
    except (RunError, Stopped, KeyboardInterrupt):
        with suppress(InputError, RunError):  # the first cause is the one to tell
            write_report(folder)
        raise
    terminal.say(f"Report: {write_report(folder)}")
